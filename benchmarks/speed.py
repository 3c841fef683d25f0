"""Pairs a second of `pretrain`, beside what a user would run instead.

Each arm has a process of its own, and they take turns, so that a machine's moods hit all alike.
A ratio is the median of the turns, decoding included. The peers have the paper's content objective,
two random crops, so `pretrain` is set to it too. The plain model is eager, with a cost volume of 81
shifted products, the full covariance matrix, and augmentation sample by sample. The arm `lightly`
needs `pip install lightly`.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import peers
import torch
from measuring import data_folder

import medosjepa
from medosjepa.archive.store import PreparedCopy
from medosjepa.compute.devices import choose_device, default_preset, device_name
from medosjepa.core.constants import PREPARED_MARKER
from medosjepa.core.settings.loading import parse_assignments
from medosjepa.pretraining.data.loader import default_workers

PEERS: dict[str, Callable[[peers.Setup], peers.Steps]] = {
    "plain": peers.plain,
    "ceiling": peers.ceiling,
    "lightly": peers.lightly,
    "plain_bf16": partial(peers.plain, bfloat16=True),
    "plain_seeking": partial(peers.plain, seek=True),
}
# As `pretrain` with these settings. Those after the first two can be named as arms too.
OURS = {
    "ours": {},
    "ours_content": {"loss.flow": 0},
    "ours_eager": {"compile": False, "cuda_graph": False},
    "ours_graph": {"compile": False},
    "ours_default": {},  # the preset as it is, with salient views
}
NEVER = 10**9


class Turns(medosjepa.Observer):
    """Told of each step. It times a turn, reports it, and then holds its process until the next."""

    def __init__(self, line: Connection, setup: peers.Setup, seconds: float, unready: int) -> None:
        """The first `unready` steps use up what the loader made ready during the wait."""
        self.line, self.setup, self.seconds = line, setup, seconds
        self.steps, self.unready, self.started = -unready, unready, 0.0

    def progress(self, task: str, *_: object) -> None:
        if task != "Pretraining":
            return
        self.steps += 1
        if self.steps == 0:
            self.started = self.now()
        elif self.steps > 1 and time.perf_counter() - self.started > self.seconds:
            rate = self.steps * self.setup.config.batch_size / (self.now() - self.started)
            on_gpu = self.setup.device.type == "cuda"
            peak = torch.cuda.max_memory_allocated(self.setup.device) if on_gpu else None
            torch.cuda.empty_cache()
            self.line.send((rate, peak and round(peak / 1e9, 2)))
            if not self.line.recv():
                raise SystemExit
            self.steps = -self.unready

    def now(self) -> float:
        if self.setup.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def run_arm(name: str, setup: peers.Setup, seconds: float, line: Connection) -> None:
    multiprocessing.set_start_method(None, force=True)  # loaders start as in any program
    if not line.recv():
        return
    if name in PEERS:
        turns = Turns(line, setup, seconds, unready=5 if setup.device.type == "cuda" else 3)
        for _ in PEERS[name](setup):
            turns.progress("Pretraining")
    else:
        length = {"steps": NEVER, "checkpoint_every": NEVER, "evaluate_every": NEVER}
        settings = setup.config.model_dump()
        if name == "ours_default":
            settings = {key: settings[key] for key in ("precision", "batch_size", "log_every")}
        medosjepa.pretrain(
            setup.copies[0].folder.parent,
            out=setup.scratch / name,
            preset=setup.preset,
            settings=settings | length | OURS[name],
            device=str(setup.device),
            observer=Turns(line, setup, seconds, 2 * default_workers(setup.device) + 1),
        )


class Arm:
    def __init__(self, name: str, setup: peers.Setup, seconds: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.line, theirs = context.Pipe()
        self.process = context.Process(target=run_arm, args=(name, setup, seconds, theirs))
        self.process.start()
        theirs.close()

    def turn(self) -> float:
        """Pairs a second. On a GPU it also sets `peak_gb`."""
        self.line.send(True)
        rate, self.peak_gb = self.line.recv()
        return rate

    def close(self) -> None:
        with suppress(OSError):  # it has ended already
            self.line.send(False)
        self.process.join()


def training_copies(sources: list[Path], folder: Path) -> list[PreparedCopy]:
    """Those of a prepared folder, or new ones in `folder`."""
    is_prepared = (sources[0] / PREPARED_MARKER).exists()
    prepared = medosjepa.prepare(sources, out=None if is_prepared else folder)
    return [video.copy for video in prepared.videos]


def data_wait_share(run: Path) -> float | None:
    """The median over the log's rows, which passes over those that hold a wait for a turn."""
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    fastest = sorted(rows[1:], key=lambda row: -row["samples_per_second"])[: len(rows) // 2]
    return round(max(row["data_wait_share"] for row in fastest), 4) if fastest else None


def compare(
    names: list[str], setup: peers.Setup, seconds: float, rounds: int, running: ExitStack
) -> dict[str, dict]:
    found: dict[str, dict] = {"pairs_per_second": {}, "ratios": {}, "data_wait_share": {}}
    for own in ("ours", "ours_content"):
        if not (rivals := [n for n in names if (n == "lightly") == (own == "ours_content")]):
            continue
        ours, *others = (
            running.enter_context(closing(Arm(name, setup, seconds))) for name in (own, *rivals)
        )
        own_rates = []
        for name, other in zip(rivals, others, strict=True):
            turns = [(ours.turn(), other.turn()) for _ in range(rounds)]
            other.close()
            own_rates += [rate for rate, _ in turns]
            found["pairs_per_second"][name] = round(statistics.median(b for _, b in turns), 1)
            found["ratios"][name] = round(statistics.median(a / b for a, b in turns), 2)
            listed = ", ".join(f"{a:.1f} against {b:.1f}" for a, b in turns)
            print(f"{name}: {found['ratios'][name]} times ({listed} pairs/s)", file=sys.stderr)
        ours.close()
        found["pairs_per_second"][own] = round(statistics.median(own_rates), 1)
        found["data_wait_share"][own] = data_wait_share(setup.scratch / own)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=[*PEERS, *list(OURS)[2:]], default=list(PEERS))
    parser.add_argument("--videos", type=Path, nargs="+", help="By default the real 1080p ones.")
    parser.add_argument("--device")
    parser.add_argument("--preset")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seconds", type=float, default=8, help="Of each turn.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    device = choose_device(options.device)
    preset = options.preset or default_preset(device)
    settings = {"log_every": 20 if device.type == "cuda" else 3} | parse_assignments(options.set)
    config = peers.paper_config(preset, settings)
    sources = options.videos or sorted((data_folder() / "videos").glob("autolaparo_*"))
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        copies = training_copies(sources, Path(scratch, "prepared"))
        setup = peers.Setup(config, device, copies, sources, Path(scratch), preset)
        found = compare(options.arms, setup, options.seconds, options.rounds, running)
    result = {"device": device_name(device), "preset": preset, **found}
    print(json.dumps(result, indent=None if options.json else 1))


if __name__ == "__main__":
    main()
