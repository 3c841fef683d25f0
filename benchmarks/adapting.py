"""Adapt a public ViT to surgical video, and distil the result into `tiny`."""

import argparse
import os
from pathlib import Path

from measuring import DINOV2, flow_errors, report, run_command, unlabelled_footage
from surgical_scores import surgical_scores

# The recipe's ablations, as settings for `--set`.
ABLATIONS = {
    "no-salience": "loss.salience=0",
    "no-focus": "loss.focus=0",
    "no-vicreg": "loss.content=0",
    "no-long-pairs": "data.long_share=0",
}


def pretrain_and_score(out: Path, final: bool, *flags: object) -> None:
    run = run_command("pretrain", *unlabelled_footage(), "--out", out, *flags)
    figures = {key: run[key] for key in ("steps", "peak_gb")} | surgical_scores(str(out), final)
    report(out.name, figures | {label: flow_errors(out, label) for label in ("near", "far")})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", default="20")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--without", choices=ABLATIONS, help="Run this ablation instead.")
    parser.add_argument("--distil", action="store_true", help="Distil each result into tiny too.")
    parser.add_argument("--final", action="store_true", help="Score the held-out data too.")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-adapting"))
    options = parser.parse_args()
    os.environ.setdefault("MEDOSJEPA_CACHE", str(options.out / "cache"))
    report("start", surgical_scores(DINOV2, options.final))
    ablation = ["--set", ABLATIONS[options.without]] if options.without else []
    for seed in options.seeds:
        flags = ["--preset", "tiny", "--max-minutes", options.minutes, "--seed", seed]
        adapted = options.out / f"{options.without or 'recipe'}-{options.minutes}-{seed}"
        pretrain_and_score(adapted, options.final, *flags, "--init", DINOV2, *ablation)
        if options.distil:
            student = Path(f"{adapted}-distilled")
            pretrain_and_score(student, options.final, *flags, "--teacher", adapted)


if __name__ == "__main__":
    main()
