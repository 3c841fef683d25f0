"""What a pretraining run starts from: the preset and the first weights, named or by default."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from medosjepa.compute.devices import default_preset
from medosjepa.core.observer import Observer
from medosjepa.core.settings.loading import flatten
from medosjepa.core.storage.files import StrPath
from medosjepa.training.run_folder import RunFolder
from medosjepa.weights.default_start import default_start_name, fetch_default_start

RANDOM = "random"  # as `--init`, it asks for random weights


@dataclass(frozen=True)
class Start:
    preset: StrPath
    init: StrPath | None  # the model to adapt; None is random weights
    # What was chosen by default. The run keeps it, so that the same command resumes it on
    # another card, and whether or not the hub can be reached by then.
    defaults: dict[str, str] = field(default_factory=dict)
    missed: str | None = None  # the public model that the run would have adapted, but lacks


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
    may_adapt: bool,
    device: torch.device,
    observer: Observer,
) -> Start:
    """Fill in the preset and the first weights, where the user named none. Only rank 0 asks.

    Args:
        may_adapt: whether the other arguments leave the model open, so that it can be a public one.
    """
    named_model = None if is_random(init) else init
    if preset:
        return Start(preset, named_model)
    earlier = run.earlier_defaults()
    preset = (earlier or {}).get("preset") or default_preset(device)
    if init or not may_adapt:
        return Start(preset, named_model, {"preset": preset})
    public = fetch_default_start(preset, observer) if earlier is None else earlier.get("init")
    if public is None:
        return Start(preset, None, {"preset": preset}, missed=default_start_name(preset))
    return Start(preset, public, {"preset": preset, "init": public})


def cost_of_random_weights(missed: str) -> str:
    """What a user loses without the public model `missed`, and how to get it."""
    folder = missed.partition("/")[2]
    return (
        f"Without many hours of footage and a GPU, its encoder is weaker than {missed} as it "
        "comes, and far weaker than that model adapted. To bring the weights in, run "
        f"`hf download {missed} --local-dir {folder}` on a machine with a network, copy that "
        f"folder here, and add --init {folder}. --init random silences this."
    )
