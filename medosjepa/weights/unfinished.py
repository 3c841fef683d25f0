"""Telling the model of a run that was cut short from a whole one, and asking for it anyway."""

import json
from pathlib import Path

from medosjepa.core.constants import RUN_MARKER
from medosjepa.core.errors import UserError
from medosjepa.core.settings.model_names import UNFINISHED_PREFIX
from medosjepa.core.storage.files import StrPath


def refuse_unless_asked(model: StrPath, steps: int) -> None:
    """Refuse an unfinished model that has trained for `steps`, unless its name has the prefix."""
    if not str(model).startswith(UNFINISHED_PREFIX):
        raise UserError(
            f"{model} is unfinished: it was saved at step {steps} of a run that was stopped, or "
            "is still going. Repeat that run's command, which resumes it. To use these weights as "
            f"they are, name them {UNFINISHED_PREFIX}{model}"
        )


def record_shows_a_kill(folder: Path) -> bool:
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
