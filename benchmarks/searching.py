"""How alike the matches of `search` are, and what it costs on two million rows.

`alike` takes files that `encode` made of cholect50/videos. `rows` takes any file of `encode` whose
model is at hand, and repeats its rows with noise.

In `alike`, with a DINOv2-S that was briefly adapted to the clips, the best match in another
`cholect50/` video has the same instruments for 57.3% of frames (chance: 13.7), and the same phase
for 34.7% (16.4). Its similarity was chosen on these frames. In `rows`, two million rows take 3.7
CPU-seconds.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path

import numpy as np
from generated_archive import measured_command
from measuring import data_folder, report

from medosjepa.embeddings.search_index import SearchIndex
from medosjepa.embeddings.store import open_embeddings
from medosjepa.video.images import write_image

ROWS = 2_000_000
VIDEO_ROWS = 4000  # of each made-up source


def cholect50_labels() -> dict[tuple[str, int], dict[str, object]]:
    """Each labelled frame's set of instruments, phase and set of triplets."""
    labels = {}
    for path in (data_folder() / "cholect50/labels").glob("*.json"):
        for frame, rows in json.loads(path.read_bytes())["annotations"].items():
            labels[path.stem, int(frame)] = {
                "instruments": {row[1] for row in rows} - {-1},
                "phase": rows[0][-1],
                "triplets": {row[0] for row in rows} - {-1},
            }
    return labels


def alike(path: Path) -> None:
    """The percent of labelled frames whose best match in another video has the same labels."""
    known = cholect50_labels()
    with open_embeddings(path) as stored:
        index = SearchIndex(stored)
        videos = [Path(index.names[source]).name for source in index.sources]
        labels = [known.get((video, index.frame_number(row))) for row, video in enumerate(videos)]
        rows = np.flatnonzero([each is not None for each in labels])
        vectors = np.array(stored.arrays["embedding"].mapped()[rows])
        ours = np.stack([index.similarity.to_all(vector)[rows] for vector in vectors])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    is_other = index.sources[rows, None] != index.sources[rows]
    for kind in ("instruments", "phase", "triplets"):
        same = np.array([[labels[a][kind] == labels[b][kind] for b in rows] for a in rows])
        shares = {"chance": ((same & is_other).sum(1) / is_other.sum(1)).mean()}
        for name, scores in (("plain_cosine", vectors @ vectors.T), ("search", ours)):
            best = np.where(is_other, scores, -2).argmax(1)
            shares[name] = same[np.arange(len(rows)), best].mean()
        percents = {name: round(100 * float(share), 1) for name, share in shares.items()}
        report(kind, {"embeddings": path.name, "queries": len(rows), **percents})


def write_large_file(path: Path, large: Path, save) -> None:
    """The file's own rows, and then noisy repeats of them under made-up names."""
    arrays = dict(np.load(path))
    own = arrays["embedding"]
    rng = np.random.default_rng(0)
    embedding = rng.standard_normal((ROWS, own.shape[1]), np.float32)
    embedding *= own.std(0)
    for start in range(0, ROWS, len(own)):
        embedding[start : start + len(own)] += own[: ROWS - start]
    embedding[: len(own)] = own
    added = np.arange(ROWS - len(own))
    names = np.array([f"archive/tower2/case{n:05d}.mp4" for n in range(ROWS // VIDEO_ROWS + 1)])
    arrays["source"] = np.concatenate([arrays["source"], names[added // VIDEO_ROWS]])
    arrays["frame"] = np.concatenate([arrays["frame"], added % VIDEO_ROWS * 25])
    arrays["time"] = np.concatenate([arrays["time"], added % VIDEO_ROWS])
    save(large, **arrays | {"embedding": embedding})


def rows(path: Path) -> None:
    """Search two million rows, as `numpy.savez` and `numpy.savez_compressed` write them."""
    with open_embeddings(path) as stored:
        index = SearchIndex(stored)
        row = len(index.times) // 2
        source = index.names[index.sources[row]]
        picture = index.frame(row).pixels(None)
    queries = {"moment": f"{index.path_of(source)}@{index.times[row]}", "picture": "query.png"}
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_image(Path("query.png"), picture)
        for save in (np.savez, np.savez_compressed):
            # A command's peak memory starts from its parent's, so another process holds the rows.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_large_file, path, Path("large.npz"), save).result()
            for kind, query in queries.items():
                started = time.monotonic()
                result, cost = measured_command("search", query, "--in=large.npz", "--device=cpu")
                figures = {
                    "saved_by": save.__name__,
                    "width": index.width,
                    "file_gb": round(Path("large.npz").stat().st_size / 1e9, 2),
                    "found_itself": result["matches"][0]["source"] == source,
                    "wall_seconds": round(time.monotonic() - started, 1),
                }
                report(kind, figures | cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("check", choices=["alike", "rows"])
    parser.add_argument("embeddings", type=Path, nargs="+")
    options = parser.parse_args()
    for path in options.embeddings:
        {"alike": alike, "rows": rows}[options.check](path.absolute())


if __name__ == "__main__":
    main()
