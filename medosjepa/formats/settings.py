"""Migrating the settings that an older run stored, in its record or in its `config.yaml`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from medosjepa.core.settings.config import TrainingConfig
from medosjepa.core.settings.loading import REMOVED_SETTINGS, flatten, nest
from medosjepa.core.settings.presets import Preset
from medosjepa.core.storage.files import StrPath

# What pretraining did in format 1, in the words of the settings that it lacks.
_FORMAT_1_RECIPE: dict[str, Any] = {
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
    "loss.matching": 0.0,
    "loss.salience": 0.0,
    "loss.focus": 0.0,
    "loss.distil": 0.0,
    "drop_path": 0.0,
    "mimetic_init": False,
    "muon": False,
    "epochs": 40.0,  # it is not used, since such a run has a length
}
# A run stores every setting. A file that was written by hand hardly has all of these.
_SIGNS_OF_A_RUN = {"steps", "max_minutes", "cuda_graph", "compile", "gradient_clip", "log_every"}


def open_preset(preset: StrPath, kind: type[TrainingConfig]) -> Preset:
    """Read a preset that the user named, which may be the `config.yaml` of an older run."""
    read = Preset.read(preset, kind)
    if read.own.keys() >= _SIGNS_OF_A_RUN:
        return replace(read, own=upgraded_settings(read.own))
    return read


def upgraded_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's stored settings in today's format."""
    settings = flatten(stored)
    if "adapt.anchor" in settings and "data.views" not in settings:
        settings = _FORMAT_1_RECIPE | settings
    if settings.get("heads.rgb_resize") is None:  # fine-tuning then chose today's default
        settings.pop("heads.rgb_resize", None)
    return nest({key: value for key, value in settings.items() if key not in REMOVED_SETTINGS})
