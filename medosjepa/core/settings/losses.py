"""The loss terms: the settings that weigh them, and one table of them all."""

from collections.abc import Callable
from typing import NamedTuple

from medosjepa.core.settings.config import Fraction, Settings, Weight


class LossConfig(Settings):
    """Weights of the pretraining terms. Those of the flow are multiplied by `flow`."""

    flow: Weight = 1.0  # the whole motion objective; the paper's w_f
    content: Weight = 0.12  # VICReg; the paper's w_ssl
    salience: Weight = 100.0  # predicting each patch's own motion. It needs `flow` above 0
    # The next three need a teacher, and `--init` or `--teacher` sets them.
    focus: Weight = 0.0  # the CLS token's distance to the teacher's salient patch tokens
    distil: Weight = 0.0  # the patch tokens' distance to those of a `--teacher`
    gram: Weight = 0.0  # the change in the patches' similarities to each other since the start
    order: Weight = 0.0  # which of two frames of one recording is first
    progress: Weight = 0.0  # in which tenth of its operation a frame lies
    jepa: Weight = 0.0  # hidden patches' distance to the averaged model's tokens
    dense: Weight = 0.0  # a crop's patches finding their places in the whole frame
    photometric: Weight = 1.0
    smoothness: Weight = 0.5  # the paper's w_s
    backward: Weight = 0.05  # forward-backward consistency; the paper's w_b
    known_motion: Weight = 1.0  # end-point error on pairs whose flow is known
    chained_motion: Weight = 1.0  # the same on long real pairs, against chained short flows
    # The weights, in `known_motion`, of pixels that get hidden, and of those that jump.
    occluded: Weight = 0.1
    jumping: Weight = 6.0
    patch_grid: Weight = 1.0  # the terms on the ViT's own flow, before the refiner
    matching: Weight = 0.5  # the cross-entropy of global matching, where the flow is known
    feature_prediction: Weight = 0.2  # error between a frame's features and the other's, warped
    feature_spread: Weight = 0.2  # variance and covariance terms on those features
    occlusion_start: Fraction = 0.5  # fraction of the run after which occluded pixels are masked


class Term(NamedTuple):
    """A scalar that a training step logs by name, without its weight."""

    panel: str  # the title of the report's plot that shows it
    # Its factor in the pretraining loss. None for a part of another term, and in fine-tuning.
    weight: Callable[[LossConfig], float] | None = None


def _on_patch_grid(w: LossConfig) -> float:
    return w.flow * w.patch_grid


_REAL = "Real pairs"
_KNOWN = "Known and chained motion"
_TEACHER = "Salience and the teacher"
TERMS: dict[str, Term] = {
    "photometric": Term(_REAL, lambda w: w.flow * w.photometric),
    "smoothness": Term(_REAL, lambda w: w.flow * w.smoothness),
    "backward": Term(_REAL, lambda w: w.flow * w.backward),
    # Terms on the patch grid are on the flow head's own flow, so they reach the ViT.
    "photometric_patch_grid": Term(_REAL, lambda w: _on_patch_grid(w) * w.photometric),
    "known_motion": Term(_KNOWN, lambda w: w.flow * w.known_motion),
    "chained_motion": Term(_KNOWN, lambda w: w.flow * w.chained_motion),
    "known_motion_patch_grid": Term(_KNOWN, lambda w: _on_patch_grid(w) * w.known_motion),
    "chained_motion_patch_grid": Term(_KNOWN, lambda w: _on_patch_grid(w) * w.chained_motion),
    "matching": Term(_KNOWN, lambda w: _on_patch_grid(w) * w.matching),
    "feature_prediction": Term("Features", lambda w: w.flow * w.feature_prediction),
    "feature_variance": Term("Features", lambda w: w.flow * w.feature_spread),
    # The covariance has 1/25 of the variance's weight, as in VICReg.
    "feature_covariance": Term("Features", lambda w: w.flow * w.feature_spread / 25),
    "vicreg": Term("VICReg", lambda w: w.content),
    "invariance": Term("VICReg"),
    "variance": Term("VICReg"),
    "covariance": Term("VICReg"),
    "salience": Term(_TEACHER, lambda w: w.salience),
    "focus": Term(_TEACHER, lambda w: w.focus),
    "distil": Term(_TEACHER, lambda w: w.distil),
    "gram": Term(_TEACHER, lambda w: w.gram),
    "order": Term("The course of the operation", lambda w: w.order),
    "progress": Term("The course of the operation", lambda w: w.progress),
    "jepa": Term("Patches", lambda w: w.jepa),
    "dense": Term("Patches", lambda w: w.dense),
    "step_loss": Term("Heads"),
    "action_loss": Term("Heads"),
    "risk_loss": Term("Heads"),
    "heatmap_loss": Term("Heads"),
    "waypoint_loss": Term("Heads"),
    "forecast_loss": Term("Heads"),
    "mask_entropy": Term("Masks"),
    "mask_dice": Term("Masks"),
    "world_prediction": Term("World model"),
    "world_representation": Term("World model"),
    "inverse_dynamics": Term("World model"),
}
