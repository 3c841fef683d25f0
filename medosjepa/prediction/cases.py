"""The videos that `predict` is to do, where their results go, and what is done already."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import file_hash
from medosjepa.core.storage.outputs import Guard, check_outputs
from medosjepa.datasets.predictions import PREDICTIONS_CSV
from medosjepa.datasets.readers.pairing import find_label_files
from medosjepa.datasets.sources import relative_name, unique_name
from medosjepa.video.drawings import DRAWN_VIDEO
from medosjepa.video.frames import NoVideo, Source
from medosjepa.video.reader import VideoFile
from medosjepa.video.source_reading import fingerprints

PREDICTIONS_FILE = "predictions.csv"
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm")


@dataclass(frozen=True)
class Case:
    """A video to predict, with its inputs and the places of its results."""

    name: str
    source: Source
    episode: Path | None  # the CSV of its vitals, context and robot poses
    predictions: Path
    overlay: Path | None

    @property
    def step_files(self) -> list[Path]:
        """The segments, the timeline and the ELAN file. They take after a CSV's custom name."""
        stem = self.predictions.stem
        names = [f"{stem}-segments.csv", f"{stem}-timeline.png", f"{stem}.eaf"]
        if self.predictions.name == PREDICTIONS_FILE:
            names = ["segments.csv", "timeline.png", f"{Path(self.name).name}.eaf"]
        return [self.predictions.with_name(name) for name in names]

    @property
    def record_file(self) -> Path:
        return self.predictions.with_name(f".{self.predictions.stem}.json")

    def check_outputs(self, note: Callable[[str], None]) -> None:
        """Refuse to replace an input, labels, a recording, or predictions that were corrected."""
        video = Path(self.source.name)
        inputs = [video, video.absolute().with_suffix(".csv"), self.episode or video]
        written = read_record(self.record_file).csv_hash
        unedited = Guard(
            lambda path: not (written and path.is_file()) or file_hash(path) == written,
            "was edited. Move it away, or choose another --out.",
            ".csv",
        )
        outputs = [self.predictions, self.overlay]
        check_outputs(outputs, inputs, note, unedited, PREDICTIONS_CSV, DRAWN_VIDEO)


class Record(BaseModel):
    """What is kept of a video's prediction, so that a later command need not repeat it."""

    inputs: str = ""  # a hash of the model, the video and its episode, once all files are written
    csv_hash: str = ""
    overlay: str = ""  # its file's name
    hidden: str = ""  # a hash of the masks and exclusions that are blacked out in that overlay
    rows: int = 0
    minutes: dict[str, float] = {}
    warnings: list[str] = []


def read_record(path: Path) -> Record:
    with suppress(OSError, ValueError):
        return Record.model_validate_json(path.read_bytes())
    return Record()


def holds_predictions_of(sources: list[Source], folder: Path) -> bool:
    """Whether a folder has finished predictions, and all are of these videos."""
    records = map(read_record, folder.rglob(f".{Path(PREDICTIONS_FILE).stem}.json"))
    known = {record.inputs.split()[1] for record in records if " " in record.inputs}
    return bool(known) and known <= fingerprints(sources)


def own_table(source: Source) -> Path | None:
    """The table that an episode without a video is."""
    return source.files[0] if isinstance(source, NoVideo) else None


def tables_in(path: Path, out: Path | None) -> list[Source]:
    """A table, or those in a folder but for the results in `out`, as episodes without a video."""
    files = [path] if path.is_file() else find_label_files(path, None)
    files = [each for each in files if each.suffix.lower() in TABLE_SUFFIXES]
    if out and path.is_dir():
        files = [each for each in files if not each.resolve().is_relative_to(out.resolve())]
    return [NoVideo(str(each), [each]) for each in files]


def cases_of_folder(
    root: Path, sources: list[Source], out: Path, overlay: Path | None, episodes: Path | None
) -> list[Case]:
    """A case for each video, with a folder under `out` that is named as it is under `root`."""
    many = f"{root} holds {len(sources)} videos, so"
    if out.suffix.lower() == ".csv" or out.is_file():
        raise UserError(f"{many} --out must be a folder, not {out}.")
    if overlay and overlay != Path(overlay.name):
        raise UserError(f"{many} --overlay must be a bare name, which goes into each one's folder.")
    if episodes and not episodes.is_dir():
        raise UserError(f"{many} --episode must be a folder with a CSV named after each.")
    names = [relative_name(source, root).as_posix() for source in sources]
    counts = Counter(name.casefold() for name in names)
    taken: set[str] = set()
    cases = []
    for source, name in zip(sources, names, strict=True):
        episode = episodes / f"{name}.csv" if episodes else own_table(source)
        if counts[name.casefold()] > 1 and isinstance(source, VideoFile):
            name += source.files[0].suffix  # such as case1.mp4 beside case1.avi
        name = unique_name(Path(name), taken).as_posix()
        folder = out / name
        episode = episode if episode and episode.is_file() else None
        cases.append(
            Case(name, source, episode, folder / PREDICTIONS_FILE, overlay and folder / overlay)
        )
    return cases
