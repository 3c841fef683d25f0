"""The flags that say how labels are read, which `labels`, `probe` and `finetune` share."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.core.storage.files import StrPath
from medosjepa.formats.runs import settings_of_run
from medosjepa.workflows.arguments import split_names

Columns = str | Mapping[str, str] | None


def reading_from_flags(
    labels: StrPath | None,
    columns: Columns,
    time_unit: str | None,
    label_fps: float | None,
    folder_fps: float | None,
    layout: str | None = None,
    tone: str | None = None,
    signals: str | Sequence[str] = (),
) -> ReadingConfig:
    """The flags as settings, of which only those that were given count as set."""
    if isinstance(columns, Mapping):  # punctuation does not matter in a heading
        columns = ",".join(
            f"{role}={str(name).replace(',', ' ')}" for role, name in columns.items()
        )
    flags = {
        "labels": None if labels is None else str(Path(labels).absolute()),
        "columns": columns,
        "signals": ",".join(split_names(signals)) or None,
        "time_unit": time_unit and time_unit.lower(),
        "label_fps": label_fps,
        "folder_fps": folder_fps,
        "layout": layout,
        "tone": tone,
    }
    return build_config(ReadingConfig, {k: v for k, v in flags.items() if v is not None})


def reading_of_run(
    out: Path, settings: ReadingConfig, flags: ReadingConfig, note: Callable[[str], None]
) -> dict[str, Any]:
    """A fine-tuning run's `reading.` settings, by dotted keys.

    The flags come first, then a preset's or --set's `settings`, then what the run in `out` stored.
    """
    given = settings.model_dump(exclude_unset=True) | flags.model_dump(exclude_unset=True)
    stored = settings_of_run(out).get("reading", {})
    kept = {key: value for key, value in stored.items() if key not in given}
    if listed := [f"--{k.replace('_', '-')} {v}" for k, v in kept.items() if v]:
        note(f"The labels are read as the run in {out} read them: {' '.join(listed)}.")
    return {f"reading.{key}": value for key, value in (kept | given).items()}
