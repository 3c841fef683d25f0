"""Signal the long commands at seeded random moments, and count what is lost.

`kills` compares each broken and resumed job with an unbroken one, byte for byte. `endurance`
watches the memory and open files of one long run. Both use generated video.

All 16 killed jobs resumed to identical results. Over 30 minutes of pretraining, memory went from
1.68 to 1.74 GB.
"""

import argparse
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

import psutil
from measuring import report

from medosjepa.synthetic.episodes import GeneratedEpisode

ON_CPU = ["--device", "cpu"]
SMALL = ["--preset", "mini", *ON_CPU]
SAVING = ["--set", "checkpoint_every=2", "--out", "out"]
PRETRAIN = ["pretrain", "prepared", *SMALL, "--batch-size", "2", "--set", "model.depth=1"]
JOBS = {  # the command, a file that appears once it has started, and a glob of its results
    "prepare": (["prepare", "episodes", "--out", "out"], "medosjepa-prepared.json", "*/*.*"),
    "pretrain": ([*PRETRAIN, "--steps", "30", *SAVING], "config.yaml", "model.safetensors"),
    "finetune": (
        ["finetune", "episodes", "--model", "start", *SMALL, "--steps", "80", *SAVING],
        "config.yaml",
        "model.safetensors",
    ),
    "encode": (
        ["encode", "episodes", "--model", "start", *ON_CPU, "--out", "out/embeddings.npz"],
        ".embeddings.npz.parts",
        "*",  # with hidden files, so that nothing may be left behind
    ),
    "predict": (
        ["predict", "episodes", "--model", "tuned", *ON_CPU, "--out", "out", "--overlay", "o.mp4"],
        "case0",
        "**/[!.]*.*",
    ),
}
SIGNALS = [signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGINT]


def launch(arguments: list[str]) -> subprocess.Popen:
    command = [sys.executable, "-m", "medosjepa", *arguments]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdout=quiet, stderr=quiet, start_new_session=True)


def start_job(arguments: list[str], marker: str) -> subprocess.Popen:
    shutil.rmtree("out", ignore_errors=True)
    process = launch(arguments)
    while not Path("out", marker).exists() and process.poll() is None:
        time.sleep(0.01)
    return process


def results(pattern: str) -> dict[Path, bytes]:
    paths = Path("out").glob(pattern)
    visible = (path for path in paths if not path.parent.name.startswith("."))
    return {path: content(path) for path in visible}


def content(path: Path) -> bytes:
    """A file's bytes, but for the moment of writing that ELAN's format demands."""
    stored = path.read_bytes() if path.is_file() else b""
    return re.sub(rb' DATE="[^"]*"', b"", stored) if path.suffix == ".eaf" else stored


def survivors(group: int) -> int:
    count = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            count += os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE
    return count


def kills(count: int, seed: int, names: list[str]) -> None:
    """Signal and resume jobs, until `count` SIGKILLs have hit one that was still running."""
    rng = random.Random(seed)
    unbroken = {}
    outcomes = Counter[str]()
    hits = 0
    for name in names:
        arguments, marker, pattern = JOBS[name]
        process = start_job(arguments, marker)
        started = time.monotonic()
        if process.wait():
            sys.exit(f"An unbroken {name} failed.")
        unbroken[name] = time.monotonic() - started, results(pattern)
    while hits < count:
        name = rng.choice(names)
        signal_number = rng.choice(SIGNALS)
        arguments, marker, pattern = JOBS[name]
        seconds, expected = unbroken[name]
        process = start_job(arguments, marker)
        time.sleep(rng.uniform(0, 0.8 * seconds))
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal_number)
        if process.wait(60) == 0:
            continue
        hits += signal_number == signal.SIGKILL
        if launch(arguments).wait():
            outcome = "did not resume"
        elif survivors(process.pid):
            outcome = "left a process"
        else:
            outcome = "identical" if results(pattern) == expected else "different"
        outcomes[f"{name}, {signal_number.name}: {outcome}"] += 1
        print(f"{name}, {signal_number.name}: {outcome}", file=sys.stderr)
    report("outcomes", dict(sorted(outcomes.items())))


def endurance(minutes: float) -> None:
    """Report the peak memory and open files in each sixth of a run, workers included."""
    process = start_job([*PRETRAIN, "--max-minutes", str(minutes), "--out", "out"], "config.yaml")
    main_process = psutil.Process(process.pid)
    samples = []
    while process.poll() is None:
        with suppress(psutil.Error):
            processes = [main_process, *main_process.children(recursive=True)]
            memory = sum(member.memory_info().rss for member in processes)
            samples.append((round(memory / 1e9, 2), sum(member.num_fds() for member in processes)))
        time.sleep(1)
    sixths = [samples[len(samples) * n // 6 : len(samples) * (n + 1) // 6] for n in range(6)]
    gigabytes, files = ([max(sample[i] for sample in part) for part in sixths] for i in (0, 1))
    report("endurance", {"status": process.returncode, "gb": gigabytes, "open_files": files})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("check", choices=["kills", "endurance"])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.pop("MEDOSJEPA_CACHE", None)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for seed in range(5):
            GeneratedEpisode(seed, 16).save(Path(f"episodes/case{seed}.mp4"))
        launch(["prepare", "episodes", "--out", "prepared"]).wait()
        launch([*PRETRAIN, "--steps", "1", "--out", "start"]).wait()
        if options.check == "kills":
            if "predict" in options.jobs:
                tuning = ["finetune", "episodes", "--model", "start", *SMALL, "--steps", "1"]
                launch([*tuning, "--out", "tuned"]).wait()
            kills(options.kills, options.seed, options.jobs)
        else:
            endurance(options.minutes)


if __name__ == "__main__":
    main()
