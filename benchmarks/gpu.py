"""Every figure that needs a real GPU, the most valuable first, within nine minutes.

Each stage has a process and a time limit of its own, and its result is saved at once. Running the
command again repeats only the stages that gave none, and they then find the compiler's cache warm.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

# Each stage's most seconds, in the order of running. Compiling comes after the figures that need
# none, and a stage that the time does not reach is left for the next run.
LIMITS = {
    "verify": 90,
    "plain": 60,
    "ours_eager": 60,
    "ours_graph": 60,
    "ceiling": 80,
    "ours": 300,
    "memory": 70,
    "verify_compiled": 300,
}
TIMED_SECONDS = 6
# The speed of `pretrain` over each peer's.
GOALS = {"plain": 6.0, "ceiling": 0.7}


def verify(options: argparse.Namespace) -> dict[str, Any]:
    import medosjepa
    from medosjepa.checks.pytest_runner import SuiteResult

    # Only the full command compiles. Its test suite would take all the time there is.
    no_suite = mock.patch("medosjepa.checks.verification.run_suite", return_value=SuiteResult(1, 1))
    with no_suite:
        result = medosjepa.verify(quick=options.stage == "verify", device=options.device)
    result = replace(result, tests=None)
    return asdict(result) | ({} if result.ok else {"error": result.problems})


def memory(options: argparse.Namespace) -> dict[str, Any]:
    """Peak GB of each default's largest uncompiled step, to hold against memory.py's counts."""
    from memory import default_config

    from medosjepa.compute.devices import choose_device
    from medosjepa.pretraining.trial import Trial

    peaks = {}
    for preset in ("small", "base"):
        for adapted in (False, True):
            config = default_config(preset, adapted)
            trial = Trial(config, choose_device(options.device))
            for recompute in (False, True):
                peak = trial.peak_bytes(config.model_copy(update={"recompute": recompute}))
                name = f"{preset}{', from DINOv2' * adapted}{', recompute' * recompute}"
                peaks[name] = peak and round(peak / 1e9, 2)
            del trial
    return peaks


def speed(options: argparse.Namespace) -> dict[str, Any]:
    """One arm of speed.py, alone on the device, with decoding."""
    import peers
    from speed import Arm, data_wait_share, training_copies

    from medosjepa.compute.devices import choose_device
    from medosjepa.synthetic.episodes import GeneratedEpisode

    videos = options.videos
    if not videos:
        videos = [options.out.parent / "generated.mp4"]
        if not videos[0].exists():
            GeneratedEpisode(0, seconds=30).save(videos[0])
    config = peers.paper_config(options.preset, {"log_every": 5})
    copies = training_copies(videos, options.out.parent / "prepared")
    with tempfile.TemporaryDirectory() as scratch:
        setup = peers.Setup(
            config, choose_device(options.device), copies, videos, Path(scratch), options.preset
        )
        with closing(Arm(options.stage, setup, TIMED_SECONDS)) as arm:
            figures = {"pairs_per_second": round(arm.turn(), 1), "peak_gb": arm.peak_gb}
        if options.stage.startswith("ours"):
            figures["data_wait_share"] = data_wait_share(setup.scratch / options.stage)
    return figures


def run_stage(name: str, seconds: float) -> dict[str, Any]:
    command = [sys.executable, __file__, *sys.argv[1:], "--stage", name]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, start_new_session=True)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return {"error": f"not done in {seconds:.0f} s"}
        finally:
            with suppress(ProcessLookupError):  # its workers and compilers too
                os.killpg(process.pid, signal.SIGKILL)
        if status:
            return {"error": f"exit status {status}"}
        output.seek(0)
        return json.loads(output.read().splitlines()[-1])


def ratios(results: dict[str, Any]) -> dict[str, Any]:
    rates = {name: stage.get("pairs_per_second") for name, stage in results.items()}
    return {
        f"{ours} over {peer}": {"ratio": round(rates[ours] / rates[peer], 2), "goal": goal}
        for ours in ("ours", "ours_graph", "ours_eager")
        for peer, goal in GOALS.items()
        if rates.get(ours) and rates.get(peer)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--videos", type=Path, nargs="+", help="Or a prepared folder. By default a generated one."
    )
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-gpu/gpu.json"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--preset", default="base")
    parser.add_argument("--minutes", type=float, default=8.8)
    parser.add_argument("--only", nargs="+", choices=LIMITS, help="Run these stages, also again.")
    parser.add_argument("--stage", choices=LIMITS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stage:
        measure = {"verify": verify, "verify_compiled": verify, "memory": memory}.get(
            options.stage, speed
        )
        print(json.dumps(measure(options)))
        return

    deadline = time.monotonic() + 60 * options.minutes
    options.out.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.out.read_bytes()) if options.out.exists() else {}
    due = options.only or [n for n in LIMITS if n not in results or "error" in results[n]]
    # Stages that were never reached go before those that failed, so that a rerun gets further.
    due.sort(key=lambda name: name in results)
    for name in due:
        started = time.monotonic()
        available = deadline - started
        if available < min(LIMITS.values()) / 2:
            break
        # A stage that runs alone may take all the time there is.
        results[name] = run_stage(
            name, available if len(due) == 1 else min(LIMITS[name], available)
        )
        results[name]["seconds"] = round(time.monotonic() - started)
        results["ratios"] = ratios(results)
        options.out.write_text(json.dumps(results, indent=1))
        print(json.dumps({name: results[name]}), flush=True)
    print(json.dumps({"ratios": ratios(results)}))


if __name__ == "__main__":
    main()
