"""The batch that `pretrain` chooses on each common card, counted on the pretend GPU.

Its tensors have shapes but no data. So the count is that of an uncompiled step's tensors, without
the CUDA context, cuDNN's workspaces or gaps between the allocator's blocks.

In bfloat16, random weights take 10.6 GB with `small` and 28.1 GB with `base`. A real card needs
more.
"""

import itertools
from unittest import mock

import torch
from measuring import report
from medosjepa.tests.pretend_gpu import pretend_gpu

from medosjepa.compute.devices import default_preset
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.batch_size import fit_to_gpu
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.pretraining.trial import Trial
from medosjepa.weights.default_start import default_start_shape

CARDS_GB = (80, 40, 24, 16, 12, 8)  # large ones first, so that the small ones reuse their counts
CAPABILITIES = {"bfloat16": (8, 0), "float32": (7, 5)}
GPU = torch.device("cuda:0")


def default_config(preset: str, adapted: bool) -> PretrainConfig:
    """The preset from random weights, or from the DINOv2 of its own size."""
    return recipe_config(preset, start=default_start_shape(preset) if adapted else None)


def fit_on_each_card(precision: str, adapted: bool) -> None:
    peaks: dict[PretrainConfig, int | None] = {}
    count = Trial.peak_bytes

    def counted_once(trial: Trial, config: PretrainConfig, world_size: int) -> int | None:
        if config not in peaks:
            peaks[config] = count(trial, config, world_size)
        return peaks[config]

    for card in CARDS_GB:
        with (
            pretend_gpu(CAPABILITIES[precision], memory=1e9 * card, values=False),
            mock.patch.object(Trial, "peak_bytes", counted_once),
        ):
            preset = default_preset(GPU)
            config = fit_to_gpu(default_config(preset, adapted), GPU, (), False, lambda _: None)
        figures = {
            "preset": preset,
            "batch_size": config.batch_size,
            "recompute": config.recompute,
            "peak_gb": round((peaks[config] or 0) / 1e9, 1),
        }
        report(f"{card} GB, {precision}{', from DINOv2' * adapted}", figures)


if __name__ == "__main__":
    for precision, adapted in itertools.product(CAPABILITIES, (False, True)):
        fit_on_each_card(precision, adapted)
