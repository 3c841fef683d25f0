"""Every score that the commands report: its name, direction, format and where it is shown.

docs/evaluation.md defines them. A new one needs a row in `SCORES`, and the code that computes it.
"""

from dataclasses import dataclass
from typing import Literal

HORIZONS = (2, 3, 5)  # minutes, of the anticipation scores
KNN_PREFIX = "knn_"  # before a key: that score, of `probe`'s k-NN classifier
PROBE_PREFIX = "probe_"  # before a key: that score, of the linear probe during pretraining


@dataclass(frozen=True)
class Score:
    """How a score is read and shown. The defaults suit a percentage."""

    label: str  # for reports and figures, with the unit
    decimals: int = 1
    lower_is_better: bool = False
    in_table: bool = False  # whether `table` shows it without --scores
    headline: bool = False  # whether `probe` compares models on it, and `pretrain --probe` logs it
    panel: str = ""  # the title of the report's plot of it against the training step
    # Whether it only warns of collapse. A good run lowers it too, so no table of results has it.
    is_diagnostic: bool = False


_FLOW = "Flow error, pixels"
_LABELS = "Accuracy and AP, percent"
_RATIOS = "Risk AUROC and rollout error"

# By key. `table`'s columns and the report's plots follow this order.
SCORES = {
    # Pretraining and flow
    "epe": Score("End-point error (pixels)", 2, lower_is_better=True, panel=_FLOW),
    "epe_patch_grid": Score("Patch grid's error (pixels)", 2, lower_is_better=True, panel=_FLOW),
    "epe_zero_flow": Score("Zero flow's error (pixels)", 2, lower_is_better=True, panel=_FLOW),
    "frame_order": Score("Frames in order (%)", panel="Frames in order, percent"),
    "embedding_spread": Score("Embedding spread", 3, is_diagnostic=True),
    "effective_rank": Score("Effective rank", is_diagnostic=True),
    # Steps
    "step_accuracy": Score("Step accuracy (%)", in_table=True, headline=True, panel=_LABELS),
    "step_accuracy_offline": Score("Step accuracy, offline (%)"),
    "step_accuracy_no_start": Score("Step accuracy, no start given (%)"),
    "step_accuracy_clips": Score("Step accuracy in one-minute clips (%)"),
    "step_accuracy_relaxed": Score("Step accuracy, relaxed (%)"),
    "step_jaccard": Score("Step Jaccard, over steps first (%)"),
    "step_ece": Score("Step calibration error", 3, lower_is_better=True),
    "phase_precision": Score("Phase precision (%)"),
    "phase_recall": Score("Phase recall (%)"),
    "phase_f1": Score("Phase F1 (%)", in_table=True),
    "phase_jaccard": Score("Phase Jaccard (%)", in_table=True),
    "phase_ap": Score("Phase AP (%)"),
    "phase_precision_relaxed": Score("Phase precision, relaxed (%)"),
    "phase_recall_relaxed": Score("Phase recall, relaxed (%)"),
    "phase_f1_relaxed": Score("Phase F1, relaxed (%)"),
    "phase_jaccard_relaxed": Score("Phase Jaccard, relaxed (%)"),
    "step_edit": Score("Segmental edit score (%)", in_table=True),
    "step_f1_10": Score("Segmental F1@10 (%)"),
    "step_f1_25": Score("Segmental F1@25 (%)"),
    "step_f1_50": Score("Segmental F1@50 (%)"),
    # Forecasts
    "next_step_accuracy": Score("Next-step accuracy (%)"),
    "step_change_mae": Score("Error of the time to the next step (min)", 2, lower_is_better=True),
    "remaining_mae": Score("Error of the remaining time (min)", 2, lower_is_better=True),
    "remaining_coverage": Score("Remaining times inside their 80% interval (%)"),
    **{
        f"{prefix}_{kind.lower()}_{horizon}": Score(
            f"{things} {kind} at {horizon} min (min)",
            2,
            lower_is_better=True,
            in_table=(prefix, kind, horizon) == ("anticipation", "wMAE", 5),
        )
        for prefix, things in (
            ("anticipation", "Steps'"),
            ("instrument_anticipation", "Instruments'"),
        )
        for kind in ("wMAE", "inMAE", "eMAE")
        for horizon in HORIZONS
    },
    "anticipation_coverage": Score("Waits inside their 80% interval (%)"),
    # Actions with one class a frame, and then with several
    "action_accuracy": Score("Action accuracy (%)", in_table=True, headline=True, panel=_LABELS),
    "action_precision": Score("Action precision (%)"),
    "action_recall": Score("Action recall (%)"),
    "action_f1": Score("Action F1 (%)"),
    "action_jaccard": Score("Action Jaccard (%)"),
    "action_ap": Score("Action AP (%)"),
    "ap_i": Score("Instrument AP (%)", in_table=True, headline=True, panel=_LABELS),
    "ap_v": Score("Verb AP (%)"),
    "ap_t": Score("Target AP (%)"),
    "ap_iv": Score("Instrument-verb AP (%)"),
    "ap_it": Score("Instrument-target AP (%)"),
    "ap_ivt": Score("Triplet AP (%)", in_table=True, headline=True, panel=_LABELS),
    # The other heads
    "risk_auroc": Score("Risk AUROC", 3, in_table=True, headline=True, panel=_RATIOS),
    "risk_ap": Score("Risk AP", 3),
    "risk_ece": Score("Risk calibration error", 3, lower_is_better=True),
    "risk_false_alarms": Score("False alarms an hour, at 50% recall", lower_is_better=True),
    "heatmap_hit": Score("Heatmap peaks inside a box (%)", in_table=True, panel=_LABELS),
    "waypoint_mm": Score(
        "Waypoint error (mm)", 2, lower_is_better=True, in_table=True, panel="Waypoint error, mm"
    ),
    "rollout_error": Score("Relative rollout error", 3, lower_is_better=True, panel=_RATIOS),
    "state_deviation": Score("State's standard deviation", 3),
    # Masks and point tracks
    "miou": Score("Mean IoU (%)", in_table=True, headline=True, panel="Mean IoU, percent"),
    "mean_dice": Score("Mean Dice (%)", in_table=True),
    "surface_dice": Score("Surface Dice, of the outlines (%)", in_table=True),
    "position_accuracy": Score("Position accuracy (%)"),
    "occlusion_accuracy": Score("Occlusion accuracy (%)"),
    "average_jaccard": Score("Average Jaccard (%)"),
    # Instruments against boxes
    "tip_recall": Score("Boxes that hold a tip (%)"),
    "tip_precision": Score("Tips that lie in a box (%)"),
    "hota": Score("Higher-order tracking accuracy (%)"),
    "mota": Score("Multiple-object tracking accuracy (%)"),
    "idf1": Score("Identity F1 (%)"),
}
# `finetune`'s terminal shows the first five of these that a run has. Its files have every score.
MAIN_SCORES = (
    *("miou", "mean_dice", "surface_dice", "step_accuracy", "ap_ivt", "ap_i", "action_accuracy"),
    *("risk_auroc", "waypoint_mm", "anticipation_wmae_5", "remaining_mae", "heatmap_hit"),
    *("risk_false_alarms", "phase_f1", "step_accuracy_offline", "step_edit", "risk_ap", "risk_ece"),
    *("action_f1", "instrument_anticipation_wmae_5", "rollout_error"),
)
HEADLINE_SCORES = [key for key, score in SCORES.items() if score.headline]


def score_info(key: str) -> Score:
    """The row of a key, which may have a prefix. One without a row, as "iou_liver", is percent."""
    return SCORES.get(key.removeprefix(PROBE_PREFIX).removeprefix(KNN_PREFIX), Score(key))


def format_score(key: str, value: float, sign: Literal["", "+"] = "") -> str:
    """A score, its spread or a difference in it, rounded as every table shows it."""
    return f"{value:{sign}z.{score_info(key).decimals}f}"


def gain(key: str, difference: float) -> float:
    """A difference in a score, with the sign that makes an improvement positive."""
    return -difference if score_info(key).lower_is_better else difference


def score_panels() -> dict[str, list[str]]:
    """The log's keys that each plot of held-out scores draws, by the plot's title."""
    panels: dict[str, list[str]] = {}
    for key, score in SCORES.items():
        if score.panel:
            keys = [key, PROBE_PREFIX + key] if score.headline else [key]
            panels.setdefault(score.panel, []).extend(keys)
    return panels
