"""`table`: fine-tuning runs side by side, for a paper."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from medosjepa.comparing import tables
from medosjepa.comparing.figures import label_efficiency
from medosjepa.comparing.run_scores import SPREADS, RunScores
from medosjepa.comparing.run_table import TableRow, table_rows
from medosjepa.comparing.saved_runs import read_run_scores
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.scores import SCORES
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.editable_files import is_replaceable, write_editable
from medosjepa.core.storage.files import StrPath, check_outputs
from medosjepa.workflows.arguments import Paths, as_paths, split_names

_TABLES = ("table.csv", "table.md", "table.tex")
_CURVES = ("label-efficiency.png", "label-efficiency.pdf")
_WRITERS: dict[str, Callable[[Sequence[TableRow], Sequence[str]], bytes]] = {
    ".csv": tables.csv,
    ".md": tables.markdown,
    ".tex": tables.latex,
    ".png": partial(label_efficiency, kind="png"),
    ".pdf": partial(label_efficiency, kind="pdf"),
}


@dataclass(frozen=True)
class TableResult:
    out: Path
    files: list[Path]
    scores: list[str]  # the columns' keys
    rows: list[TableRow]
    warnings: list[str]


def table(
    runs: Paths,
    *,
    out: StrPath | None = None,
    scores: str | Sequence[str] = (),
    spread: str | None = None,
    observer: Observer | None = None,
) -> TableResult:
    """Set the runs' test scores side by side, with their spread and their paired differences."""
    recorder = WarningRecorder(observer)
    if spread and spread not in SPREADS:
        raise UserError(f"--spread is {spread}. Use one of {', '.join(SPREADS)}.")
    folders = {path.resolve(): path for path in as_paths(runs)}
    saved = [read_run_scores(folder) for folder in folders.values()]
    keys = _chosen_scores(saved, split_names(scores))
    rows = table_rows(saved, keys, spread, recorder.warn)
    out = Path(out or default_folder("table", sorted(folders), name="table"))
    files = _files(out, has_curve=rows[0].train_videos != rows[-1].train_videos)
    check_outputs([*files], [], lambda _: None, _refuse_to_replace_edits)
    for path in files:
        write_editable(path, _WRITERS[path.suffix.lower()](rows, keys))
    for path in {out / name for name in _CURVES} - {*files}:
        if path.is_file() and is_replaceable(path):  # an earlier table's, of other runs
            path.unlink()
    return TableResult(out, files, keys, rows, recorder.warnings)


def _chosen_scores(runs: Sequence[RunScores], asked: list[str]) -> list[str]:
    known = dict.fromkeys(key for run in runs for key in run.metrics)
    if unknown := [key for key in asked if key not in known]:
        raise UserError(f"No run has the score {unknown[0]}. Use any of {', '.join(known)}.")
    usual = [key for key, score in SCORES.items() if score.in_table]
    shared = [key for key in usual if all(key in run.metrics for run in runs)]
    if not (asked or shared):
        raise UserError("These runs have no main score in common. Name some with --scores.")
    return list(dict.fromkeys(asked)) or shared


def _files(out: Path, has_curve: bool) -> list[Path]:
    """The one file that `out` names, or else all that go into it as a folder."""
    if out.suffix.lower() in _WRITERS:
        return [out]
    if out.suffix[1:].isalpha() and not out.is_dir():
        raise UserError(f"Cannot write {out}. Name a folder, or a {', '.join(_WRITERS)} file.")
    return [out / name for name in (*_TABLES, *(_CURVES if has_curve else ()))]


def _refuse_to_replace_edits(path: Path) -> None:
    if not is_replaceable(path):
        raise UserError(
            f"{path} was edited, or table did not write it. Move it away, or choose another --out."
        )
