"""Ablate the flow's loss terms in groups, on a `tiny` that learns motion alone from random weights.

The scores are end-point errors in pixels, of the final flow and on the ViT's patch grid. With
one seed, the final error is 0.19 on `near` and 0.21 on `far` whichever group is left out. On the
patch grid it is:

    Without         near   far
    nothing         3.20  5.63
    features        3.26  5.57
    regularisers    3.19  5.49
    photometric     3.78  6.15

So only `photometric` shows an effect. The other two groups are kept because they are MC-JEPA's own.
These runs also had the census, smoothness and backward terms on the patch grid. Without those, as
today, the errors are 3.06 and 5.34.
"""

import argparse
import os
from pathlib import Path

from measuring import flow_errors, report, run_command, unlabelled_footage

GROUPS = {
    "none": (),
    "features": ("feature_prediction", "feature_spread"),
    "regularisers": ("smoothness", "backward"),
    "photometric": ("photometric",),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-flow-terms"))
    options = parser.parse_args()
    os.environ.setdefault("MEDOSJEPA_CACHE", str(options.out / "cache"))
    for group in options.without:
        out = options.out / f"without-{group}-{options.seed}"
        flags = ["--preset", "tiny", "--steps", options.steps, "--seed", options.seed, "--out", out]
        flags += [f"--set=loss.{name}=0" for name in ("content", "salience", *GROUPS[group])]
        run_command("pretrain", *unlabelled_footage(operations=False), *flags)
        report(out.name, {label: flow_errors(out, label) for label in ("near", "far")})


if __name__ == "__main__":
    main()
