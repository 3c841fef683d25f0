"""Opening the weights files of formats 1 and 2: their cards, and the networks that they need."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field
from torch import nn

from medosjepa.core.constants import RUN_MARKER
from medosjepa.core.model_card import FORMAT_VERSION, WEIGHTS_FILE
from medosjepa.core.settings.config import Quality
from medosjepa.core.settings.medos import MedOSConfig
from medosjepa.formats.design_1 import Design1
from medosjepa.formats.design_2 import Design2
from medosjepa.formats.patch_attention import WithPatchAttention
from medosjepa.mcjepa.flow.quality import QualityPreset
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.medos.model import MedOS

FIRST_STARTER = "starter-1"  # the starter of format 1, from which stored runs and embeddings came
_FLOW_PRESETS_2: dict[Quality, QualityPreset] = {
    # The patches, the pixels, the iterations' budget and their limit, and the rounds.
    "fast": QualityPreset(120, 12_000, 2_000, 2, 0),
    "standard": QualityPreset(700, 120_000, 62_000, 4, 1),
    "best": QualityPreset(1000, 2_400_000, 700_000, 6, 3),
}


class _RemovedHeadSettings(BaseModel):
    """The `heads.` settings that only old cards have, with what a card means by naming none."""

    design: Annotated[int, Field(ge=1, le=2)] = 1
    queries: Annotated[int, Field(ge=0, le=64)] = 4  # of patch attention, in design 2
    slow_layers: Annotated[int, Field(ge=1, le=24)] = 1  # of System 2's transformer


def migrated_card(header: dict[str, Any], path: Path) -> dict[str, Any]:
    """The card in the header of the weights file `path`, in the current format."""
    if header["format_version"] >= 3:
        return header
    stored = header.get("heads", {})
    removed = _RemovedHeadSettings.model_validate(stored)
    heads = {key: value for key, value in stored.items() if key not in removed.model_fields_set}
    for key in ("relative_appearance", "rgb_resize"):
        heads[key] = heads.get(key) or False
    if removed.design == 1:
        # It was not calibrated, and ignored the ablations.
        heads |= {"direct_share": heads.get("direct_share") or 0.0, "motion": True, "system2": True}
    card = {**header, "format_version": FORMAT_VERSION, "heads": heads}
    card["model"] = {"salience": False, "global_matching": False, **header["model"]}
    if "unfinished" not in header and path.name == WEIGHTS_FILE:
        card["unfinished"] = _record_shows_a_kill(path.parent)
    return card


def medos_for(header: dict[str, Any], config: MedOSConfig) -> MedOS:
    """An untrained MedOS that can hold the weights of a file with this header, of any format."""
    if header["format_version"] >= 3:
        return MedOS(config)
    removed = _RemovedHeadSettings.model_validate(header.get("heads", {}))
    if removed.design == 1:
        return Design1(config, removed.slow_layers)
    if removed.queries and "picture" not in config.vocabulary.without:
        return WithPatchAttention(config, removed.slow_layers, removed.queries)
    return Design2(config, removed.slow_layers)


def keep_flow_budgets(model: nn.Module, header: dict[str, Any]) -> None:
    """Give a model with this header the flow of its own release."""
    if header["format_version"] == 2:
        for part in model.modules():
            if isinstance(part, MCJEPA):
                part.guided_presets = _FLOW_PRESETS_2


def _record_shows_a_kill(folder: Path) -> bool:
    """Whether a run stopped early, by its record. This serves for cards that do not say."""
    try:
        record = json.loads((folder / RUN_MARKER).read_bytes())
        settings = record["settings"]
        steps = settings["steps"]
        minutes = settings["max_minutes"]
        saved = record["standing"] or {"step": 0, "seconds": 0}
        if steps is None:
            return saved["seconds"] < 60 * minutes
        # A run with both limits pauses at any step, while a killed one is left at a checkpoint.
        is_paused = bool(minutes) and saved["step"] % settings["checkpoint_every"] != 0
        return saved["step"] < steps and not is_paused
    except (OSError, ValueError, KeyError, TypeError):
        return False  # weights that were moved away from their run
