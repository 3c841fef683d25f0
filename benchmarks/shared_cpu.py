"""How much longer a job takes when a second one shares its cores. With fair shares, twice.

Two `pretrain` commands on the same cores each take 1.43 times as long as one.
"""

import argparse
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import report, run_command

import medosjepa
from medosjepa.synthetic.episodes import GeneratedEpisode


def timed(job: list[object], scratch: Path) -> tuple[float, float]:
    """Seconds of the whole command, and of its training steps."""
    out = Path(tempfile.mkdtemp(dir=scratch))
    result = run_command(*job, "--device", "cpu", "--out", out)
    last_row = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    return 60 * result["wall_minutes"], last_row["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        scratch = Path(folder)
        episodes = scratch / "episodes"
        for seed in range(4):
            GeneratedEpisode(seed, seconds=8).save(episodes / f"case{seed}.mp4")
        prepared = medosjepa.prepare(episodes, out=scratch / "prepared").out
        # This fills the feature cache, so that no timed job has to.
        medosjepa.finetune(episodes, model="starter", out=scratch / "first", steps=1, device="cpu")
        jobs = {
            "finetune": ["finetune", episodes, "--model", "starter", "--steps", 150],
            "pretrain": ["pretrain", prepared, "--init", "random", "--steps", 20],
        }
        for name, job in jobs.items():
            ratios = []
            for _ in range(options.rounds):
                alone = timed(job, scratch)
                together = list(pool.map(timed, [job, job], [scratch, scratch]))
                ratios.append([max(each[i] for each in together) / alone[i] for i in (0, 1)])
            command, steps = (round(statistics.median(r), 2) for r in zip(*ratios, strict=True))
            report(name, {"whole_command": command, "training_steps": steps, "alone": alone})


if __name__ == "__main__":
    main()
