"""`labels`: show what is read from a dataset's label files, and write it as one table."""

from dataclasses import replace
from pathlib import Path

from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.storage.files import StrPath, require_suffix
from medosjepa.core.storage.outputs import check_outputs
from medosjepa.datasets.labels import sample_rate_of
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.datasets.survey import SAMPLES_CSV, LabelsResult, survey_labels
from medosjepa.workflows.reading_flags import Columns, reading_from_flags


def labels(
    dataset: StrPath,
    *,
    out: StrPath | None = None,
    labels: StrPath | None = None,
    columns: Columns = None,
    time_unit: str | None = None,
    label_fps: float | None = None,
    folder_fps: float | None = None,
    observer: Observer | None = None,
) -> LabelsResult:
    """Read a dataset's or one video's labels as training would. `out` gets a row a sample."""
    recorder = WarningRecorder(observer)
    reading = reading_from_flags(labels, columns, time_unit, label_fps, folder_fps)
    out = None if out is None else Path(out)
    require_suffix(out, ".csv")
    data = read_dataset(Path(dataset), recorder.warn, reading)
    data.note_assumptions(recorder.note)
    data = replace(data, sample_rate=sample_rate_of(data, FinetuneConfig()))
    files = {series.file for each in data.episodes for series in each.label_series().values()}
    check_outputs([out], list(files), recorder.note, SAMPLES_CSV)
    return survey_labels(data, out, recorder)
