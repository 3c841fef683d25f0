"""What `probe` finds, and the two files in which `--out` saves it."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medosjepa.core.constants import SCORES_FILE
from medosjepa.core.json_values import json_value
from medosjepa.core.scores import KNN_PREFIX
from medosjepa.core.storage.files import make_folder, write_atomically
from medosjepa.core.storage.outputs import Guard, check_outputs
from medosjepa.datasets.segmentation import MASKS_KIND, UNKNOWN, MaskDataset
from medosjepa.evaluation.leakage import LEAK_MARK
from medosjepa.evaluation.scoring import Scores
from medosjepa.evaluation.significance import Comparison
from medosjepa.probing.candidates import Role
from medosjepa.reporting.mask_overlays import MaskPainter
from medosjepa.reporting.page import REPORT_FILE, Page
from medosjepa.video.images import read_image

_MAX_SCORES_BYTES = 50_000_000  # a larger file is not a probe's


@dataclass(frozen=True)
class ProbedModel:
    name: str
    role: Role
    metrics: Scores  # the linear probe's scores, and any k-NN probe's with the prefix `knn_`
    spread: Scores  # the standard deviation over videos
    leaks: dict[str, str]  # by test video, how the model had already seen it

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
    out: Path | None  # the folder of the saved scores and report

    @property
    def unit(self) -> str:
        """What the splits keep whole, and the noise is measured over."""
        return "patient" if self.dataset == MASKS_KIND else "video"

    @property
    def score_keys(self) -> list[str]:
        """The linear probe's keys, and then the k-NN probe's."""
        return sorted(self.models[0].metrics, key=lambda key: key.startswith(KNN_PREFIX))


def claim_folder(out: Path, note: Callable[[str], None]) -> None:
    """Makes the output folder. Only an earlier probe's files may be replaced, never a run's."""
    guard = Guard(
        lambda path: path.is_file() and _is_probe_scores(out / SCORES_FILE),
        "exists, and probe did not write it. Choose another --out.",
    )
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


def scores_page(result: ProbeResult, title: str) -> Page:
    """A report with the scores beside the baselines, the comparisons and the spread."""
    page = Page(title, result.warnings)
    page.section(
        "Scores",
        f"Frozen features, scored on {len(result.test_videos)} held-out {result.unit}(s) in "
        f"{result.folds} fold(s). The models are followed by answers that do not see the image.",
    )
    keys = result.score_keys
    metrics = [(model.label, model.metrics) for model in result.models]
    page.scores([*metrics, *result.baselines.items()], keys=keys)
    if result.models[0].spread:
        spreads = [(model.label, model.spread) for model in result.models]
        page.scores(spreads, f"Standard deviation over {result.unit}s", keys)
    tested = ([name] for name in result.test_videos)
    page.table([result.unit], tested, folded_as=f"Test {result.unit}s")
    page.section(
        "Comparisons",
        "Of the linear probes. The noise is a 95% interval over the same patients.",
    )
    for comparison in result.comparisons:
        page.text(comparison.sentence)
    return page


def add_mask_examples(
    page: Page,
    data: MaskDataset,
    truth: np.ndarray,
    predictions: Mapping[str, Mapping[int, np.ndarray]],
) -> None:
    """Adds a row for each example: the image, its mask, and each model's prediction.

    Args:
        page: The report.
        data: The images and classes.
        truth: (N, H, W) class indices, at the size that is scored.
        predictions: By the model's name and then the image's index, (H, W) class indices.
    """
    page.section(
        "Predictions",
        "Test images at even steps through the test set, with masks at the size that is scored.",
    )
    painter = MaskPainter(data.classes)
    painter.add_key(page, with_unknown=UNKNOWN in truth)
    for row in sorted(next(iter(predictions.values()))):
        masks = [(truth[row], "truth")]
        masks += [(examples[row], name) for name, examples in predictions.items()]
        painter.add_row(page, read_image(data.images[row]), data.images[row].name, masks)
