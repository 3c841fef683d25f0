"""Scaling a run to its data: the learning rates follow the batch, and the length the footage."""

import math
from collections.abc import Collection

import torch

from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.observer import Observer
from medosjepa.core.settings.presets import Preset
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.core.text import counted, rough_duration
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.data.timelines import Timelines
from medosjepa.pretraining.trial import expected_seconds
from medosjepa.training.out_of_memory import explain_out_of_memory

_RATES = ("learning_rate", "head_learning_rate")
_MAX_RATE_FACTOR = 4  # the rule holds only while a batch's gradient is mostly noise
MIN_STEPS = 500  # of a run whose length follows its footage


def with_scaled_rates(
    config: PretrainConfig, preset: Preset, fixed_keys: Collection[str]
) -> PretrainConfig:
    """`config` with learning rates that follow the square root of its batch size.

    That is the rule for Adam (Malladi et al., NeurIPS 2022). A size states its rates for its own
    batch size, and a user's file for the default one. A rate among `fixed_keys` stays.
    """
    stated_batch_size = preset.size_alone().resolve(PretrainConfig).batch_size
    factor = min(math.sqrt(config.batch_size / stated_batch_size), _MAX_RATE_FACTOR)
    scaled = [name for name in _RATES if name not in fixed_keys]
    return config.model_copy(
        update={name: float(f"{getattr(config, name) * factor:.3g}") for name in scaled}
    )


def steps_for(config: PretrainConfig, worth: float) -> int:
    """The length, in hundreds of steps, that draws `config.epochs` frames for each second of worth.

    More steps on the same patients gain nothing, so `Timelines.worth` discounts long recordings.
    """
    steps = config.epochs * worth / config.content_frames
    return max(100 * round(steps / 100), MIN_STEPS)


def follow_batch(
    config: PretrainConfig, preset: Preset, fixed_keys: Collection[str], observer: Observer
) -> PretrainConfig:
    """`config` with learning rates for its batch size. A change is announced."""
    scaled = with_scaled_rates(config, preset, fixed_keys)
    if scaled != config:
        observer.note(
            f"For a batch of {config.batch_size}, the learning rates are {scaled.learning_rate:g} "
            f"for the ViT and {scaled.head_learning_rate:g} for the heads."
        )
    return scaled


def follow_footage(
    config: PretrainConfig,
    timelines: Timelines,
    device: torch.device,
    teacher: MCJEPA | None,
    observer: Observer,
) -> PretrainConfig:
    """`config` with a length for this much footage, which is announced with its expected time."""
    footage = rough_duration(sum(track.seconds for track in timelines.training_tracks))
    patients = counted(len(timelines.training), "patient")
    config = config.model_copy(update={"steps": steps_for(config, timelines.worth().sum())})
    dist_ctx = current_dist_context()
    if dist_ctx.is_main:
        seconds = explain_out_of_memory(
            lambda: expected_seconds(config, device, teacher, dist_ctx.world_size), config, device
        )
        observer.note(
            f"For {footage} of footage of {patients} the run has {config.steps:,} steps, "
            f"which should take roughly {rough_duration(seconds)}. "
            "--steps or --max-minutes sets another length."
        )
    dist_ctx.barrier()
    return config
