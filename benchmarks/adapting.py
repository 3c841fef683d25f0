"""Adapt a public ViT to surgical video, and distil the result into `tiny`.

`--without NAME` ablates the recipe. These runs have 150 steps, two flow pairs a step,
`loss.progress=3` and one seed, so gaps under 2 points may be noise. Their probes are quicker ones:
on every second frame, and on three folds of the first 30 patients of Endoscapes.

                                          Instrument mAP  Phase  Salience AP  miou
    DINOv2-S                                        54.2   32.8               38.2
    The recipe                                      81.4   58.4         88.5  40.5
    Without whole operations                        80.4   49.2         90.2  40.9
    Without `order`                                 81.0   54.9         89.1  41.4
    Without `progress`                              83.2   55.5         89.2  40.5
    Without `dense`                                 78.8   60.2         88.4  39.9
    Without `jepa`                                  81.6   59.2         89.1  40.5
    The patches' values held, in place of `gram`    83.1   55.7         89.1  40.1
    A later frame's crop, paired by the flow        80.2   58.9         88.6  40.7

So `jepa` shows no gain at this length. The last two rows are not settings.

With the full probes and all flow pairs, 540 steps give a phase accuracy of 55.7, or 50.9 without
whole operations, and 1,620 steps give 59.3. Their instrument mAPs are 86.1, 85.4 and 87.0.

Without both long pairs and `jepa`, 318 steps give Points and Jumps of 70.1 and 88.8, against 69.6
and 86.6, and a phase accuracy of 54.4, against 58.0. So long pairs show no gain at that length.
They are the only real long motion that a longer run would learn from, and that is unmeasured.

`order` and `progress` take a taught `tiny`'s phase accuracy from 21.2 to 29.6 in 200 steps. From
random weights they take it from 22.8 to 18.9, so that recipe is without them.
"""

import argparse
import os
from pathlib import Path

from measuring import DINOV2, report, run_command, unlabelled_footage
from surgical_scores import surgical_scores

# The recipe's ablations, as settings for `--set`.
ABLATIONS = {
    "salience": "loss.salience=0",
    "focus": "loss.focus=0",
    "vicreg": "loss.content=0",
    "gram": "loss.gram=0",
    "order": "loss.order=0",
    "progress": "loss.progress=0",
    "jepa": "loss.jepa=0",
    "dense": "loss.dense=0",
    "long-pairs": "data.long_share=0",
}
OPERATIONS = "operations"  # the ablation that leaves `phases/` out of the footage


def pretrain_and_score(out: Path, final: bool, *arguments: object) -> None:
    run = run_command("pretrain", *arguments, "--out", out)
    figures = {key: run[key] for key in ("steps", "kept_step", "peak_gb")}
    figures["frame_order"] = run["metrics"].get("frame_order")
    report(out.name, figures | surgical_scores(str(out), final))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", default="30")
    parser.add_argument("--steps", help="In place of the minutes, for a busy machine.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--without", choices=[*ABLATIONS, OPERATIONS], help="Run this ablation.")
    parser.add_argument("--distil", action="store_true", help="Distil each result into tiny too.")
    parser.add_argument("--final", action="store_true", help="Score the held-out data too.")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-adapting"))
    options = parser.parse_args()
    os.environ.setdefault("MEDOSJEPA_CACHE", str(options.out / "cache"))
    report("start", surgical_scores(DINOV2, options.final))
    footage = unlabelled_footage(operations=options.without != OPERATIONS)
    length = ["--steps", options.steps] if options.steps else ["--max-minutes", options.minutes]
    ablation = ["--set", ABLATIONS[options.without]] if options.without in ABLATIONS else []
    name = f"without-{options.without}" if options.without else "recipe"
    for seed in options.seeds:
        arguments = [*footage, "--preset", "tiny", *length, "--seed", seed]
        adapted = options.out / f"{name}-{length[1]}-{seed}"
        pretrain_and_score(adapted, options.final, *arguments, "--init", DINOV2, *ablation)
        if options.distil:
            student = Path(f"{adapted}-distilled")
            pretrain_and_score(student, options.final, *arguments, "--teacher", adapted)


if __name__ == "__main__":
    main()
