"""Settings of format 1, which keep the recipe that they were stored with."""

from collections.abc import Mapping
from typing import Any

# What format 1 did, in the words of the settings that it lacks.
FORMAT_1_RECIPE: dict[str, Any] = {
    "data.views": "random",
    "data.frame_size": None,
    "model.salience": False,
    "model.global_matching": False,
    "data.jitter": 0.0,
    "data.reframing": 0.0,
    "data.shuffled_clips": 0,
    "data.jump_share": 0.0,
    "data.long_share": 0.0,
    "refiner.error_power": 1.0,
    "loss.chained_motion": 0.0,
    "loss.occluded": 1.0,
    "loss.jumping": 1.0,
    "loss.patch_grid_unsupervised": 0.0,
    "loss.matching": 0.0,
    "loss.salience": 0.0,
    "loss.focus": 0.0,
    "loss.distil": 0.0,
    "drop_path": 0.0,
    "mimetic_init": False,
    "muon": False,
    "epochs": 40.0,  # it is not used, since such a run has a length
}
# Format 1 has these settings, but its presets gave them other values than today's.
CHANGED_DEFAULTS = frozenset(
    {"learning_rate", "head_learning_rate", "loss.content"}
    | {"data.content_frames_per_pair", "data.view_size", "data.reads_per_pair", "data.clip_frames"}
    | {"adapt.frozen_share", "adapt.trained_blocks", "adapt.layer_decay", "adapt.anchor"}
    | {"model.depth", "model.projector_width", "data.crop_size", "data.max_jump"}
    | {"data.max_gap_seconds"}
    | {"refiner.start", "refiner.finest_stride", "refiner.relative_error"}
)
# A run's config.yaml has every setting. A preset that was written by hand hardly has all these.
_SIGNS_OF_A_RUN = {*CHANGED_DEFAULTS, "steps", "max_minutes", "cuda_graph"}

# The same three, for fine-tuning.
FORMAT_1_FINETUNING: dict[str, Any] = {"heads.design": 1}
CHANGED_FINETUNING_DEFAULTS = frozenset(
    {"epochs", "heads.dropout", "heads.direct_share", "heads.step_memory"}
)
_SIGNS_OF_A_FINE_TUNE = {*CHANGED_FINETUNING_DEFAULTS, "steps", "max_minutes", "cuda_graph"}


def missing_recipe(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What the settings of a run of format 1 lack, by dotted keys. For any others it is empty."""
    if settings.keys() >= _SIGNS_OF_A_FINE_TUNE and "heads.design" not in settings:
        return FORMAT_1_FINETUNING
    return FORMAT_1_RECIPE if is_format_1(settings) else {}


def is_format_1(settings: Mapping[str, Any]) -> bool:
    """Whether these settings, by dotted keys, are those that a run of format 1 stored."""
    return settings.keys() >= _SIGNS_OF_A_RUN and "data.views" not in settings
