"""The CPU time and peak memory of `encode`, `search` and `finetune` as an archive grows.

The videos are generated and tiny, and so is the model, so that what is measured is the cost of
many files and of one long file. Every command may have 1,024 files open.
"""

import argparse
import csv
import json
import os
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import yaml
from generated_archive import (
    CLIP_FRAMES,
    FPS,
    generated_archive,
    long_video,
    measured_command,
    write_generated_video,
)
from measuring import report

MODEL = {"image_size": 32, "patch_size": 8, "width": 32, "depth": 1, "heads": 2}
PRETRAINING = {
    "batch_size": 2,
    "workers": 0,
    "model": MODEL | {"flow_width": 8, "refiner_width": 8, "projector_width": 32},
    "data": {"view_size": 32, "content_frames_per_pair": 2, "clip_frames": 4},
}
ON_CPU = ["--device", "cpu"]
CLIP_SECONDS = CLIP_FRAMES / FPS


def tiny_model() -> Path:
    Path("tiny.yaml").write_text(yaml.safe_dump(PRETRAINING))
    clips = generated_archive(Path(), 4)
    measured_command("pretrain", clips, "--preset=tiny.yaml", "--steps=1", "--out=model", *ON_CPU)
    return Path("model")


def encode_and_search(name: str, archive: Path, model: Path) -> None:
    """Encode the archive, then again with one more video, and search it in both ways."""
    out = Path(f"{archive.name}.npz")
    out.unlink(missing_ok=True)
    result, cost = measured_command("encode", archive, "-m", model, "--out", out, *ON_CPU)
    report("encode", {"archive": name, "rows": result["rows"], **cost})
    new = Path("new.mp4")
    write_generated_video(new, 10**7)
    result, cost = measured_command("encode", archive, new, "-m", model, "--out", out, *ON_CPU)
    report("encode one more", {"archive": name, "encoded": result["encoded"], **cost})

    unseen = Path("unseen.mp4")
    write_generated_video(unseen, 10**7 + 1)
    for kind, video in (("a stored moment", new), ("a new frame", unseen)):
        result, cost = measured_command("search", f"{video}@3", "--in", out, *ON_CPU)
        report(f"search for {kind}", {"archive": name, "rows": result["rows"], **cost})


def finetune(name: str, archive: Path, seconds: float, model: Path) -> None:
    """Twenty steps, with an empty feature cache, with a full one, and then end to end.

    One sheet gives each video of the archive, which lasts `seconds`, two steps.
    """
    videos = sorted(archive.rglob("*.mp4"))
    lengths = dict.fromkeys(videos, seconds)
    flags = []
    if len(videos) == 1:  # a second video is needed to test on
        both = Path(f"{archive.name}-and-a-clip")
        shutil.copytree(archive, both, copy_function=os.link, dirs_exist_ok=True)
        write_generated_video(both / "clip.mp4", 10**7)
        lengths[both / "clip.mp4"] = CLIP_SECONDS
        archive = both
        flags = ["--test", "clip"]
    with Path("steps.csv").open("w", newline="") as file:
        sheet = csv.writer(file)
        sheet.writerow(["video", "start (s)", "end (s)", "step"])
        for video, end in lengths.items():
            sheet.writerows([[video.stem, 0, end / 2, "early"], [video.stem, end / 2, end, "late"]])
    flags += ["--labels=steps.csv", "--preset=mini", "--steps=20", "--out=tuned", *ON_CPU]
    shutil.rmtree("runs/features", ignore_errors=True)
    for run, more in (("empty cache", []), ("full cache", []), ("end to end", ["--no-freeze"])):
        shutil.rmtree("tuned", ignore_errors=True)
        _, cost = measured_command("finetune", archive, "-m", model, *flags, *more)
        last_row = json.loads(Path("tuned/metrics.jsonl").read_text().splitlines()[-1])
        cost["seconds_a_step"] = last_row["seconds"] / last_row["step"]
        report("finetune", {"archive": name, "run": run, **cost})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("check", choices=["encode", "finetune"], help="encode includes search")
    parser.add_argument("--files", type=int, nargs="*", default=[100, 1000, 10_000])
    parser.add_argument("--hours", type=float, default=4, help="of the long file; 0 for none")
    parser.add_argument("--scratch", type=Path, help="a folder that keeps the videos for a rerun")
    options = parser.parse_args()
    os.environ.pop("MEDOSJEPA_CACHE", None)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = options.scratch or Path(temporary)
        scratch.mkdir(parents=True, exist_ok=True)
        with chdir(scratch):
            model = tiny_model()
            archives = {
                f"{count} files": (generated_archive(Path(), count), CLIP_SECONDS)
                for count in options.files
            }
            if hours := options.hours:
                archives[f"{hours:g} hours"] = long_video(Path(), hours), 3600 * hours
            for name, (archive, seconds) in archives.items():
                if options.check == "encode":
                    encode_and_search(name, archive, model)
                else:
                    finetune(name, archive, seconds, model)


if __name__ == "__main__":
    main()
