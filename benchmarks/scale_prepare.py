"""Whether `prepare` and the start of `pretrain` take time in proportion to their work.

usage: scale_prepare.py [--files N ...] [--hours H ...]

Each is a whole command on generated video, under a limit of 1,024 open files. `pretrain` runs with
--steps 0, which does all that comes before the first step: once on the bare archive, of which it
prepares excerpts, and once when the archive is prepared.
"""

import argparse
import os
import tempfile
from contextlib import chdir
from pathlib import Path

from generated_archive import generated_archive, long_video, measured_command
from measuring import report

START = ["--preset", "mini", "--steps", 0, "--device", "cpu"]


def measure(archive: Path) -> dict[str, dict[str, float]]:
    def start(out: str) -> dict[str, float]:
        result, cost = measured_command("pretrain", archive, "--out", out, *START)
        return cost | {"videos": result["videos"]}

    def prepare() -> dict[str, float]:
        result, cost = measured_command("prepare", archive)
        return cost | {"videos": len(result["videos"]), "hours": round(result["hours"], 2)}

    # Each half has its own working folder, so that `prepare` finds nothing from the short run.
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        figures = {"pretrain, unprepared": start("run")}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        figures["prepare"] = prepare()
        figures["prepare again"] = prepare()
        figures["pretrain, prepared"] = start("run")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--files", type=int, nargs="*", default=[100, 1000, 10_000])
    parser.add_argument("--hours", type=float, nargs="*", default=[1, 4], help="of one file")
    options = parser.parse_args()
    os.environ.pop("MEDOSJEPA_CACHE", None)
    with tempfile.TemporaryDirectory() as scratch:
        for count in options.files:
            report(f"{count} files", measure(generated_archive(Path(scratch), count)))
        for hours in options.hours:
            report(f"one file of {hours:g} h", measure(long_video(Path(scratch), hours)))


if __name__ == "__main__":
    main()
