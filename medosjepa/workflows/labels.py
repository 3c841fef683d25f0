"""`labels`: show what is read from a dataset's label files, and write it as one table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.storage.files import StrPath, require_suffix
from medosjepa.core.storage.outputs import check_outputs
from medosjepa.datasets.labels import sample_rate_of
from medosjepa.datasets.masks.reading import holds_masks, read_masks
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.datasets.survey import (
    PIXELS_CSV,
    SAMPLES_CSV,
    LabelsResult,
    MaskLabelsResult,
    survey_labels,
    survey_masks,
)
from medosjepa.workflows.reading_flags import Columns, reading_from_flags


def labels(
    dataset: StrPath,
    *,
    out: StrPath | None = None,
    labels: StrPath | None = None,
    columns: Columns = None,
    signals: str | Sequence[str] = (),
    time_unit: str | None = None,
    label_fps: float | None = None,
    folder_fps: float | None = None,
    observer: Observer | None = None,
) -> LabelsResult | MaskLabelsResult:
    """Read a dataset's or one video's labels as training would. `out` gets a row a sample.

    For segmentation masks it counts each class's pixels, and `out` gets a row a picture.
    """
    recorder = WarningRecorder(observer)
    reading = reading_from_flags(labels, columns, time_unit, label_fps, folder_fps, signals=signals)
    out = None if out is None else Path(out)
    require_suffix(out, ".csv")
    root = Path(dataset)
    if not labels and holds_masks(root):
        check_outputs([out], [], recorder.note, PIXELS_CSV)
        return survey_masks(read_masks(root, recorder), root, out, recorder)
    data = read_dataset(root, recorder.warn, reading)
    data.note_assumptions(recorder.note)
    data = replace(data, sample_rate=sample_rate_of(data, FinetuneConfig()))
    files = {series.file for each in data.episodes for series in each.label_series().values()}
    check_outputs([out], list(files), recorder.note, SAMPLES_CSV)
    return survey_labels(data, out, recorder)
