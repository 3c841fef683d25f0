"""Migrating the record of an older run, and deciding whether that run can train on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from medosjepa.core.constants import RUN_MARKER
from medosjepa.core.errors import UserError
from medosjepa.core.settings.loading import flatten
from medosjepa.core.settings.model_names import UNFINISHED_PREFIX
from medosjepa.formats.settings import upgraded_settings


def upgraded_record(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a run's record, with its settings in today's format."""
    return {**stored, "settings": upgraded_settings(stored["settings"])}


def record_to_resume(folder: Path, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The upgraded record, for a training command whose output is `folder`.

    An older run that cannot train on is marked `closed`. If it is finished, its command still
    reports it.

    Raises:
        UserError: for a run that today's command could not even report as it was.
    """
    record = upgraded_record(stored)
    settings = flatten(stored["settings"])
    is_pretraining = stored["command"] == "pretrain"
    # Pretraining that came before this setting kept no averaged model, and held out other frames.
    is_current = "loss.gram" in settings if is_pretraining else stored["format_version"] > 2
    if is_current or not stored.get("standing"):
        return record
    if is_pretraining:
        remedy = (
            f"To train on from its weights, give a new --out and --init {folder}, or "
            f"--init {UNFINISHED_PREFIX}{folder} if it was cut short."
        )
    else:
        remedy = "To train again, give a new --out."
    refusal = (
        f"{folder} holds a run of an earlier release, which this one cannot resume or extend. "
        f"Its model and its scores stay usable. {remedy}"
    )
    has_old_labels = not settings.get("reading.infer", True)
    if stored["format_version"] == 1 or has_old_labels or settings.get("heads.design") == 1:
        raise UserError(refusal)
    return record | {"closed": refusal}


def settings_of_run(folder: Path) -> dict[str, Any]:
    """The settings of the run in `folder`, in today's format. Any rank may ask.

    There are none if there is no run, or a damaged one, which opening the folder reports.
    """
    try:
        return upgraded_settings(json.loads((folder / RUN_MARKER).read_bytes())["settings"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
