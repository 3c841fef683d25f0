"""The sections of a pretraining or fine-tuning report: curves, flow and settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medosjepa.core.scores import score_panels
from medosjepa.core.settings.config import TrainingConfig
from medosjepa.core.settings.loading import flatten
from medosjepa.core.settings.losses import TERMS
from medosjepa.reporting import charts
from medosjepa.reporting.charts import Panel
from medosjepa.reporting.page import Page

Log = Sequence[Mapping[str, Any]]

_LOSSES = [Panel("Loss", ["loss"])] + [
    Panel(title, [name for name, term in TERMS.items() if term.panel == title], logarithmic=True)
    for title in dict.fromkeys(term.panel for term in TERMS.values())
]
_HELD_OUT = [
    Panel(title, keys, logarithmic="epe" in keys) for title, keys in score_panels().items()
]
_COLLAPSE = [
    Panel("Embedding spread", ["embedding_spread"]),
    Panel("Effective rank", ["effective_rank"]),
    Panel("Gradient norm", ["gradient_norm"], logarithmic=True),
]
_THROUGHPUT = [
    Panel("Samples a second", ["samples_per_second"]),
    Panel("Share of time spent waiting for data", ["data_wait_share"]),
    Panel("Skipped steps", ["skipped_steps"]),
]


def add_curves(page: Page, log: Log) -> None:
    """Adds a section for each group of training curves that the log has values for."""
    collapse = "A spread near 0, or a rank near 1, means that all frames get the same features."
    has_spread = any("embedding_spread" in row for row in log)
    for heading, explanation, panels in (
        ("Held-out scores", "On data that no step was taken on.", _HELD_OUT),
        ("Loss", "The weighted sum, then each term without its weight.", _LOSSES),
        ("Signs of collapse", collapse, _COLLAPSE if has_spread else []),
        ("Throughput", "If the share spent waiting is large, raise --workers.", _THROUGHPUT),
    ):
        if chart := charts.curves(log, panels):
            page.section(heading, explanation)
            page.image(chart, heading)


def add_flow_previews(page: Page, folder: Path) -> None:
    """Adds the latest of the flow previews in `folder`, if there are any."""
    if previews := sorted(folder.glob("flow-*.png")):
        page.section(
            "Flow",
            f"At step {int(previews[-1].stem.removeprefix('flow-'))}, on held-out frames: known "
            "warps, then real pairs, whose truth is black. White is still, red right, yellow "
            "down, light blue left and violet up. The patch grid is the ViT's own flow.",
        )
        page.image(previews[-1].read_bytes(), "Flow previews")


def add_settings(page: Page, config: TrainingConfig) -> None:
    """Adds a folded table of every setting."""
    settings = flatten(config.model_dump(mode="json"))
    rows = ([key, str(value)] for key, value in settings.items())
    page.table(["setting", "value"], rows, folded_as="Settings")
