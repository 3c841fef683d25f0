"""`table`: fine-tuning runs side by side, for a paper."""

from collections.abc import Sequence
from pathlib import Path

from medosjepa.comparing.other_tools import scores_of_files
from medosjepa.comparing.run_scores import SPREADS
from medosjepa.comparing.run_table import chosen_scores, table_rows
from medosjepa.comparing.saved_runs import read_run_scores
from medosjepa.comparing.tables import TableResult, write_tables
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.files import StrPath
from medosjepa.workflows.arguments import Paths, as_paths, split_names
from medosjepa.workflows.reading_flags import Columns, reading_from_flags


def table(
    runs: Paths,
    *,
    out: StrPath | None = None,
    scores: str | Sequence[str] = (),
    spread: str | None = None,
    predictions: Paths = (),
    columns: Columns = None,
    time_unit: str | None = None,
    label_fps: float | None = None,
    observer: Observer | None = None,
) -> TableResult:
    """Set the runs' test scores side by side, with their spread and their paired differences.

    `predictions` are other tools' files or folders, which are scored on the first run's labels.
    """
    recorder = WarningRecorder(observer)
    if spread and spread not in SPREADS:
        raise UserError(f"--spread is {spread}. Use one of {', '.join(SPREADS)}.")
    folders = {path.resolve(): path for path in as_paths(runs)}
    saved = [each for path in folders.values() for each in read_run_scores(path).with_rivals()]
    reading = reading_from_flags(None, columns, time_unit, label_fps, None)
    for place in as_paths(predictions) if predictions else ():
        saved.append(scores_of_files(place, saved[0], reading, recorder.warn))
    keys = chosen_scores(saved, split_names(scores))
    rows = table_rows(saved, keys, spread, recorder.warn)
    out = Path(out or default_folder("table", sorted(folders), name="table"))
    files = write_tables(out, rows, keys, recorder.warn)
    return TableResult(out, files, keys, rows, recorder.warnings)
