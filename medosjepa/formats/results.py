"""Migrating the `scores.json` of a fine-tuning run that an earlier release wrote.

The file has no version number, so each change is recognised by the keys that are absent.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_LEAK_WARNING = re.compile(r"pretrained on the test video|test video .* is a copy of")
_REMEDY = "An earlier release scored it: fine-tune again, with a new --out."


@dataclass(frozen=True)
class Shortfall:
    """Something that stored results lack, and that no migration can supply."""

    warning: str
    score: str | None = None  # the key of the score that it affects, or None for all
    caveat: str | None = None  # a few words to show beside the run's name


def migrate_results(saved: dict[str, Any], seed: int, folder: Path) -> dict[str, Any]:
    """The content of a `scores.json` with the keys that `table` reads, and its "shortfalls".

    Args:
        seed: The run's setting. Format 1 had one seed, and did not store it with each fold.
        folder: The run's, for the warnings.
    """
    folds = [{"seed": seed, "videos": {}, "calibration": {}} | fold for fold in saved["folds"]]
    for fold in folds:
        if not fold["videos"] and len(fold["test"]) == 1:
            fold["videos"] = {fold["test"][0]: fold["metrics"]}
    migrated: dict[str, Any] = {"backbone": None, "patients": {}} | saved | {"folds": folds}
    if not saved.get("leaks"):  # leaks used to be stored only as warnings
        warnings = " ".join(filter(_LEAK_WARNING.search, saved["warnings"]))
        migrated["leaks"] = {"any test video": warnings} if warnings else {}

    shortfalls = []
    tested = {name for fold in folds for name in fold["test"]}
    if len(tested) > 1 and not any(fold["calibration"] for fold in folds):
        warning = f"The step_ece of {folder} is a mean over videos, which is too large. {_REMEDY}"
        shortfalls.append(Shortfall(warning, "step_ece", "step_ece not pooled"))
    if not all(fold["videos"] for fold in folds):
        warning = f"{folder} has no scores for each video, which an interval needs. {_REMEDY}"
        shortfalls.append(Shortfall(warning))
    return migrated | {"shortfalls": shortfalls}
