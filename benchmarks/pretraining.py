"""Pretrain on real video from random weights, then score flow and content on other patients.

Retrieval takes two views of each of 282 frames: crops of 0.6 to 0.9 of the side near the centre,
mirrored at random and recoloured, at 128 px. It is the percent of first views whose nearest second
view, by the cosine of centred CLS tokens, is their twin, over five draws.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from measuring import FLOW_SETS, data_folder, flow_errors, report, run_command, unlabelled_footage

import medosjepa
from medosjepa.compute.rng import BatchRNG
from medosjepa.evaluation.embedding_metrics import view_retrieval
from medosjepa.pretraining.data.views import retrieval_views
from medosjepa.video.frames import resize_pixels
from medosjepa.video.images import read_image
from medosjepa.video.tensors import to_tensor

RETRIEVAL_FRAMES = 282
RETRIEVAL_DRAWS = 5


@torch.inference_mode()
def retrieval(model: Path, images: list[Path]) -> float:
    network = medosjepa.load(model)
    cpu = torch.device("cpu")
    chosen = np.linspace(0, len(images) - 1, RETRIEVAL_FRAMES).astype(int)
    frames = to_tensor([resize_pixels(read_image(images[i]), (224, 224)) for i in chosen], cpu)
    scores = []
    for draw in range(RETRIEVAL_DRAWS):
        batch_rng = BatchRNG(cpu, draw)
        views = [network.encode(retrieval_views(batch_rng, frames, 128)) for _ in range(2)]
        scores.append(view_retrieval(*views))
    return round(float(np.mean(scores)), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", default="15")
    parser.add_argument("--steps", help="In place of the minutes, for a busy machine.")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-pretraining"))
    options, extra_flags = parser.parse_known_args()
    data = data_folder()
    length = ["--steps", options.steps] if options.steps else ["--max-minutes", options.minutes]
    lengths = {"trained": length, "untrained": ["--steps", "0"]}
    for name, length in lengths.items():
        out = options.out / name
        flags = ["--init", "random", *length, *extra_flags]  # a later --init wins
        run = run_command("pretrain", *unlabelled_footage(), "--out", out, *flags)
        figures = {key: run[key] for key in ("steps", "wall_minutes", "peak_gb")}
        figures |= {label: flow_errors(out, label) for label in FLOW_SETS}
        figures["view_retrieval"] = retrieval(out, sorted(data.glob("cholect50/videos/*/*")))
        report(name, figures)


if __name__ == "__main__":
    main()
