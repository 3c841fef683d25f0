"""What the benchmarks share: finding the data, measuring a command, and scoring flow."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import medosjepa

FLOW_SETS = {"near": "near/*", "far": "far/*", "middlebury": "middlebury_*"}
VIT_B = "google/vit-base-patch16-224"
DINOV2 = "facebook/dinov2-small"
JIGSAWS_TEST = "Knot_Tying_H003,Knot_Tying_I003"


class Silent(medosjepa.Observer):
    def warn(self, message: str) -> None:
        pass


def data_folder() -> Path:
    if "MEDOSJEPA_TEST_DATA" not in os.environ:
        sys.exit("Set MEDOSJEPA_TEST_DATA to the folder that docs/evaluation.md describes.")
    return Path(os.environ["MEDOSJEPA_TEST_DATA"])


def unlabelled_footage(operations: bool = True) -> list[Path]:
    """All that may be pretrained on: clips, and the frames of four whole operations."""
    names = ["videos", "archive", "phases"] if operations else ["videos", "archive"]
    return [data_folder() / name for name in names]


def run_command(*arguments: object) -> dict[str, Any]:
    """A command's JSON, with `wall_minutes` and `peak_gb`: the RSS of it and its workers."""
    command = [sys.executable, "-m", "medosjepa", *map(str, arguments), "--json"]
    started = time.monotonic()
    peak = 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(command, stdout=output)
        while process.poll() is None:
            with suppress(psutil.Error):
                processes = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in processes))
            time.sleep(0.2)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        result = json.load(output)
    minutes = (time.monotonic() - started) / 60
    return result | {"wall_minutes": round(minutes, 2), "peak_gb": round(peak / 1e9, 2)}


def flow_errors(model: Path, flow_set: str) -> dict[str, float]:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for pair in sorted((data_folder() / "flow").glob(FLOW_SETS[flow_set])):
            first, second = sorted(pair.glob("*.png"))
            truth = next(pair.glob("*.flo"))
            out = Path(scratch, "flow.png")
            result = medosjepa.flow(first, second, model=model, truth=truth, out=out)
            rows.append(result.metrics | {"zero_flow": result.baselines["zero_flow"]["epe"]})
    return {key: round(float(np.mean([row[key] for row in rows])), 3) for key in rows[0]}


def report(name: str, figures: dict[str, Any]) -> None:
    print(json.dumps({name: figures}), flush=True)
