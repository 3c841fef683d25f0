"""The paper's claim: motion and content learned together, against each by itself.

These ranges cover three seeds, without averaged weights or drawing by patient. Salience is scored
on the first 30 patients of Endoscapes. `adapting.py --distil` trains the last row.

                           Instrument mAP  Phase accuracy   Salience AP
    Untrained                        28.1            20.9
    Content alone            32.3 to 34.1    16.6 to 17.9
    Motion and content       41.8 to 45.0    20.9 to 23.7  59.2 to 62.0
    Taught for 20 minutes    42.2 to 47.5    23.5 to 27.2  62.5 to 67.0
"""

import argparse
import os
from pathlib import Path

from measuring import flow_errors, report, run_command, unlabelled_footage
from surgical_scores import surgical_scores

OBJECTIVES = {
    "joint": [],
    "content-only": ["--set", "loss.flow=0", "--set", "model.flow_width=0"],
    "motion-only": ["--set", "loss.content=0"],
    "untrained": ["--steps", "0"],
}


def measure(objective: str, seed: int, steps: int, folder: Path) -> None:
    out = folder / f"{objective}-{seed}"
    flags = ["--preset", "tiny", "--seed", seed, "--steps", steps, *OBJECTIVES[objective]]
    run_command("pretrain", *unlabelled_footage(operations=False), "--out", out, *flags)
    figures: dict[str, object] = {**surgical_scores(str(out))}
    if objective != "content-only":
        figures |= {label: flow_errors(out, label) for label in ("near", "far")}
    report(out.name, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=OBJECTIVES, default=list(OBJECTIVES))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-objectives"))
    options = parser.parse_args()
    os.environ.setdefault("MEDOSJEPA_CACHE", str(options.out / "cache"))
    for seed in options.seeds:
        for objective in options.only:
            measure(objective, seed, options.steps, options.out)


if __name__ == "__main__":
    main()
