"""What `probe` finds, and the two files in which `--out` saves it."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from medosjepa.core.constants import SCORES_FILE
from medosjepa.core.errors import UserError
from medosjepa.core.json_values import json_value
from medosjepa.core.storage.files import check_outputs, make_folder, write_atomically
from medosjepa.datasets.segmentation import MASKS_KIND
from medosjepa.evaluation.leakage import LEAK_MARK
from medosjepa.evaluation.scoring import Scores
from medosjepa.evaluation.significance import Comparison
from medosjepa.reporting.page import REPORT_FILE, Page

_MAX_SCORES_BYTES = 50_000_000  # a larger file is not a probe's
Role = Literal["given", "start", "untrained"]


@dataclass(frozen=True)
class ProbedModel:
    name: str
    role: Role
    metrics: Scores  # the linear probe's scores, and any k-NN probe's with the prefix `knn_`
    spread: Scores  # the standard deviation over videos
    leaks: dict[str, str] = field(default_factory=dict)  # by test video, how it had seen that

    @property
    def label(self) -> str:
        return f"{self.name} ({LEAK_MARK})" if self.leaks else self.name


@dataclass(frozen=True)
class ProbeResult:
    dataset: str
    test_videos: list[str]  # for masks, the patients
    folds: int
    models: list[ProbedModel]  # the user's in order, then their initial models, then untrained
    baselines: dict[str, Scores]
    comparisons: list[Comparison]
    warnings: list[str]
    out: Path | None = None  # the folder of the saved scores and report

    @property
    def unit(self) -> str:
        """What the splits keep whole, and the noise is measured over."""
        return "patient" if self.dataset == MASKS_KIND else "video"


def claim_folder(out: Path, note: Callable[[str], None]) -> None:
    """Makes the output folder. Only an earlier probe's files may be replaced, never a run's."""

    def guard(path: Path) -> None:
        if not path.is_file() or not _is_probe_scores(out / SCORES_FILE):
            raise UserError(f"{path} exists, and probe did not write it. Choose another --out.")

    check_outputs([out / SCORES_FILE, out / REPORT_FILE], [], note, guard)
    make_folder(out)


def _is_probe_scores(path: Path) -> bool:
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size <= _MAX_SCORES_BYTES:
            content = json.loads(path.read_bytes())
            return isinstance(content, dict) and {"test_videos", "comparisons"} <= content.keys()
    return False


def save_scores(result: ProbeResult, out: Path) -> None:
    """Writes the object that `--json` prints."""
    write_atomically(out / SCORES_FILE, json.dumps(json_value(result), indent=2).encode())


def scores_page(result: ProbeResult, dataset_name: str) -> Page:
    """A report with the scores beside the baselines, the comparisons and the spread."""
    page = Page(f"Probe of {dataset_name}", result.warnings)
    page.section(
        "Scores",
        f"Frozen features, scored on {len(result.test_videos)} held-out {result.unit}(s) in "
        f"{result.folds} fold(s). The models are followed by answers that do not see the image.",
    )
    names = [model.label for model in result.models]
    keys = sorted(result.models[0].metrics, key=lambda key: key.startswith("knn_"))
    columns = [*(model.metrics for model in result.models), *result.baselines.values()]
    rows = ([key, *(scores.get(key) for scores in columns)] for key in keys)
    page.table(["score", *names, *result.baselines], rows)
    if result.models[0].spread:
        rows = ([key, *(model.spread.get(key) for model in result.models)] for key in keys)
        page.table(["score", *names], rows, folded_as=f"Standard deviation over {result.unit}s")
    tested = ([name] for name in result.test_videos)
    page.table([result.unit], tested, folded_as=f"Test {result.unit}s")
    page.section(
        "Comparisons",
        "Of the linear probes. The noise is a 95% interval over the same patients.",
    )
    for comparison in result.comparisons:
        page.text(comparison.sentence)
    return page
