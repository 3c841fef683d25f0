"""Does every way of reading a video give the frame that it names? Exits with 1 if one does not.

usage: formats.py FOLDER

FOLDER holds videos of 300 frames at 25 fps, whose upright image is wide and has four rows of 16
cells: the frame's index in binary, lowest bit first; its complement; the four patches of PATCHES;
and anything. The tables below name the files that differ.

Of 37 odd videos in 8 codecs, 34 give the right frames, and the three unreadable ones are refused.
"""

import csv
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import av
import numpy as np
from measuring import Silent, report

import medosjepa
from medosjepa.synthetic.episodes import GeneratedEpisode

PATCHES = np.array([(200, 40, 40), (40, 200, 40), (30, 30, 30), (225, 225, 225)])
COLOUR_TOLERANCE = 8  # the wrong matrix or range is off by twice that
UNREADABLE = {"empty.mp4", "audio_only.mp4", "truncated_no_moov.mp4"}
CUT_OFF = {"truncated.ts", "truncated_faststart.mp4"}
FIRST_INDEX = {"trimmed_editlist.mp4": 80}
VARIABLE = "vfr.mp4"  # frames 100 to 200 are three times as far apart; its muxer may hide the last


def shown_index(pixels: np.ndarray) -> int | None:
    """The index that a frame shows, or None if it is turned, blended or wrongly coloured."""
    height, width = pixels.shape[:2]
    rows = height * np.array([1, 3, 5]) // 8
    columns = width * np.arange(1, 32, 2) // 32
    cells = pixels[np.ix_(rows, columns)].astype(int)
    bits = cells[0, :, 1] > 128
    complement = cells[1, :, 1] > 128
    if (bits == complement).any() or np.abs(cells[2, 1::4] - PATCHES).max() > COLOUR_TOLERANCE:
        return None
    return int((bits << np.arange(16)).sum())


def has_square_pixels(pixels: np.ndarray, path: Path) -> bool:
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        codec = stream.codec_context
        stated = codec.width / codec.height * float(stream.sample_aspect_ratio or 1)
    return abs(pixels.shape[1] / pixels.shape[0] / max(stated, 1 / stated) - 1) < 0.015


def true_times(path: Path, numbers: np.ndarray) -> np.ndarray:
    dropped = 2 * np.clip(numbers - 100, 0, 100) if path.name == VARIABLE else 0
    return (numbers + dropped) / 25


def rows_fit(path: Path, numbers: object, times: object, count: int, fps: float) -> bool:
    """Whether these are the first frames of each 1/fps seconds, with their times."""
    all_times = true_times(path, np.arange(count))
    expected = np.unique(np.floor(all_times * fps + 1e-6), return_index=True)[1]
    same = np.array_equal(np.array(numbers, int), expected)
    return same and np.allclose(np.array(times, float), all_times[expected], atol=2e-3)


def faults(path: Path, model: Path) -> Iterator[str]:
    first = FIRST_INDEX.get(path.name, 0)
    with medosjepa.open_video(path) as video:
        count = len(video)
        complete_counts = range(299, 301) if path.name == VARIABLE else [300 - first]
        if count not in (range(150, 200) if path.name in CUT_OFF else complete_counts):
            yield f"open_video: {count} frames"
        if not has_square_pixels(video[0], path):
            yield f"open_video: shape {video[0].shape}"
        asked = [*range(count), *np.random.default_rng(0).integers(count, size=25)]
        if wrong := [int(n) for n in asked if shown_index(video[n]) != first + n]:
            yield f"open_video: frames {wrong[:5]}"

    with tempfile.TemporaryDirectory() as out:
        prepared = medosjepa.prepare(path, out=out, observer=Silent())
        copy = prepared.videos[0].copy
        table = copy.table()
        images = copy.read(0, range(copy.summary.frames))
        if [shown_index(image) for image in images] != list(first + table["number"]):
            yield "prepare: wrong images"
        if not rows_fit(path, table["number"], table["time"], count, 25):
            yield "prepare: wrong numbers or times"
        if not has_square_pixels(images[0], path):
            yield f"prepare: shape {images.shape[1:]}"

    dense = medosjepa.encode(path, model=model, device="cpu", observer=Silent())
    sparse = medosjepa.encode(path, model=model, fps=1, device="cpu", observer=Silent())
    for result, fps in ((dense, 25), (sparse, 1)):
        if not rows_fit(path, result.frame, result.time, count, fps):
            yield f"encode at {fps} fps: wrong numbers or times"
    distances = np.linalg.norm(sparse.embedding[:, None] - dense.embedding, axis=-1)
    if not np.array_equal(dense.frame[distances.argmin(1)], sparse.frame):
        yield "encode at 1 fps: wrong images"

    predicted = medosjepa.predict(path, model=model, device="cpu", observer=Silent())
    with predicted.out.open(encoding="utf-8-sig") as file:
        numbers, times = zip(*((r["frame"], r["time"]) for r in csv.DictReader(file)), strict=True)
    if not rows_fit(path, numbers, times, count, predicted.sample_rate):
        yield "predict: wrong numbers or times"
    for result in (prepared, dense, sparse, predicted):
        warnings = [warning for warning in result.warnings if path.name in warning]
        if bool(warnings) != (path.name in CUT_OFF):
            yield f"{type(result).__name__}: warnings {warnings}"


def refusal_faults(path: Path, model: Path) -> Iterator[str]:
    for name in ("open_video", "prepare", "encode", "predict"):
        options = {"model": model, "observer": Silent()} if name in ("encode", "predict") else {}
        try:
            getattr(medosjepa, name)(path, **options)
            yield f"{name}: not refused"
        except medosjepa.UserError as error:
            if path.name not in str(error):
                yield f"{name}: {error}"


def small_model() -> Path:
    for seed in range(3):
        GeneratedEpisode(seed, seconds=8).save(Path(f"episodes/{seed}.mp4"))
    shared = {"steps": 1, "device": "cpu", "observer": Silent()}
    pretrained = medosjepa.pretrain("episodes", preset="mini", **shared).out
    return medosjepa.finetune("episodes", model=pretrained, **shared).out


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    paths = sorted(Path(sys.argv[1]).absolute().glob("[!.]*"))
    failed = 0
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("episodes").mkdir()
        model = small_model()
        for path in paths:
            try:
                messages = list(
                    (refusal_faults if path.name in UNREADABLE else faults)(path, model)
                )
            except medosjepa.UserError as error:
                messages = [str(error)]
            failed += bool(messages)
            report(path.name, {"faults": messages})
    report("files", {"right": len(paths) - failed, "wrong": failed})
    sys.exit(bool(failed or not paths))


if __name__ == "__main__":
    main()
