"""What a pretraining run starts from: the preset and the first weights, named or by default."""

from collections.abc import Mapping
from typing import Any

import torch

from medosjepa.compute.devices import default_preset
from medosjepa.core.observer import Observer
from medosjepa.core.settings.loading import flatten
from medosjepa.core.storage.files import StrPath
from medosjepa.pretraining.run import Choices
from medosjepa.training.run_folder import RunFolder
from medosjepa.weights.default_start import default_start_name, fetch_default_start

RANDOM = "random"  # as `--init`, it asks for random weights


def is_random(init: StrPath | None) -> bool:
    """Whether `init` is the word for random weights. A folder of that name is `./random`."""
    return isinstance(init, str) and init.lower() == RANDOM


def names_a_model(settings: Mapping[str, Any]) -> bool:
    """Whether settings give a shape, or generated scenes, on which there is nothing to adapt."""
    return any(key.startswith("model.") or key == "data.generated" for key in flatten(settings))


def choose_start(
    run: RunFolder,
    preset: StrPath | None,
    init: StrPath | None,
    teacher: StrPath | None,
    may_adapt: bool,
    device: torch.device,
    observer: Observer,
) -> Choices:
    """Fill in the preset and the first weights, where the user named none. Only rank 0 asks.

    Args:
        may_adapt: whether the videos and settings allow a public model as the start.
    """
    named_model = None if is_random(init) else init
    if preset:
        return Choices(preset, named_model, teacher)
    earlier = run.earlier_defaults()
    preset = (earlier or {}).get("preset") or default_preset(device)
    if init or teacher or not may_adapt:  # a student starts from its teacher
        return Choices(preset, named_model, teacher, {"preset": preset})
    public = fetch_default_start(preset, observer) if earlier is None else earlier.get("init")
    if public is None:
        return Choices(preset, None, teacher, {"preset": preset}, missed=default_start_name(preset))
    return Choices(preset, public, teacher, {"preset": preset, "init": public})
