"""Train the starter model, and put it into the package. Other flags go to `pretrain`."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from measuring import DINOV2, report, run_command

from medosjepa.training.saving import save_weights
from medosjepa.weights.store import STARTER_FILE, load, read_card

PATCH_SIZE = 16
# The ViT is DINOv2-S's first four blocks, frozen: generated scenes cannot teach what real
# instruments look like. Only the flow head and the refiner learn.
SETTINGS = (
    "model.depth=4",
    "adapt.trained_blocks=0",
    "loss.content=0",
    "loss.matching=0",
)


def pack(run: Path) -> None:
    """Write a run's model into the package, in half precision and with patches of 16 px.

    Programs count on that patch size. The new embedding shrinks each patch for the old one.
    """
    model = load(run)
    embedding = model.encoder.vit.patch_embed.proj
    pixels = torch.eye(PATCH_SIZE**2).view(-1, 1, PATCH_SIZE, PATCH_SIZE)
    shrunk = F.interpolate(pixels, embedding.kernel_size, mode="bicubic", antialias=True)
    weight = embedding.weight.flatten(2) @ shrunk.flatten(1).T
    embedding.weight.data = weight.unflatten(2, (PATCH_SIZE, PATCH_SIZE))
    card = read_card(run)
    shape = card.model.model_copy(update={"patch_size": PATCH_SIZE})
    card = card.model_copy(update={"model": shape, "started_from": "the starter model"})
    save_weights(STARTER_FILE, model.half(), card)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/starter"))
    options, extra_flags = parser.parse_known_args()
    flags = ["--preset", "starter", "--init", DINOV2, *(f"--set={each}" for each in SETTINGS)]
    run = run_command("pretrain", *flags, "--out", options.out, *extra_flags)
    if run["finished"]:
        pack(options.out)
    report("starter", {key: run[key] for key in ("finished", "steps", "minutes", "metrics")})


if __name__ == "__main__":
    main()
