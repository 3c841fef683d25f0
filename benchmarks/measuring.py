"""What the benchmarks share: the data's place, and running a command under watch."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil


def data_folder() -> Path:
    if "MEDOSJEPA_TEST_DATA" not in os.environ:
        sys.exit("Set MEDOSJEPA_TEST_DATA to the folder that docs/evaluation.md describes.")
    return Path(os.environ["MEDOSJEPA_TEST_DATA"])


def run_command(*arguments: object) -> dict[str, Any]:
    """A command's JSON, with `wall_minutes` and `peak_gb`: the RSS of it and its workers."""
    command = [sys.executable, "-m", "medosjepa", *map(str, arguments), "--json"]
    started, peak = time.monotonic(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(command, stdout=output)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.2)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        result = json.load(output)
    minutes = (time.monotonic() - started) / 60
    return result | {"wall_minutes": round(minutes, 2), "peak_gb": round(peak / 1e9, 2)}


def report(name: str, figures: dict[str, Any]) -> None:
    print(json.dumps({name: figures}), flush=True)
