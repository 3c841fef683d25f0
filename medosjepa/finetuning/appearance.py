"""The choice between absolute and relative appearance for recognising the surgical step.

Relative appearance is a frame's features minus their mean over its video so far.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.evaluation.classifiers import linear
from medosjepa.finetuning.data.training_set import TrainingSet
from medosjepa.medos.layers import Standardise

_NUM_FOLDS = 6  # of the probe's cross-validation over the training patients
_MAX_SAMPLES = 4000  # that the probe is given
# Absolute appearance wins if its mean gain in accuracy exceeds either of these.
_MIN_STANDARD_ERRORS = 3.0
_LARGE_GAIN = 0.2  # accuracy runs from 0 to 1


def needs_absolute_appearance(data: TrainingSet, width: int) -> bool:
    """Whether a linear probe for the step does clearly better on the absolute CLS token.

    It does where each video shows one step, for instance. A tie goes to the relative token: the
    training videos may share a camera or a lamp, so they understate how a new video can differ.

    Args:
        width: the ViT's width, which is the length of the CLS token.
    """
    rows = (data.step >= 0).nonzero()[:, 0]
    rows = rows[:: math.ceil(len(rows) / _MAX_SAMPLES)]
    steps = data.step[rows].cpu()
    _, patients = data.patients[rows].cpu().unique(return_inverse=True)
    if patients.max() == 0:  # a single patient leaves nothing to hold out
        return False
    cls = data.visual[:, :width]
    absolute = cls[rows].cpu()
    relative = (cls - torch.cat([*map(_running_mean, cls.split(data.lengths))]))[rows].cpu()
    scale = Standardise(width)
    scale.fit(absolute)
    absolute_accuracies = _held_out_accuracies(scale(absolute), steps, patients)
    relative_accuracies = _held_out_accuracies(scale.of_difference(relative), steps, patients)
    gains = absolute_accuracies - relative_accuracies
    standard_error = float(gains.std()) / math.sqrt(len(gains))
    return float(gains.mean()) > min(_MIN_STANDARD_ERRORS * standard_error, _LARGE_GAIN)


def _running_mean(values: Tensor) -> Tensor:
    """The mean of the rows of (N, C) up to and including each one."""
    return values.cumsum(0) / torch.arange(1, len(values) + 1, device=values.device)[:, None]


def _held_out_accuracies(features: Tensor, steps: Tensor, patients: Tensor) -> Tensor:
    """The step accuracy on each patient, of a linear probe that was fitted without it."""
    correct = torch.zeros(len(steps))
    folds = patients % _NUM_FOLDS
    targets = F.one_hot(steps).float()
    for fold in folds.unique():
        held_out = folds == fold
        probs = linear(features[~held_out], targets[~held_out], features[held_out], exclusive=True)
        correct[held_out] = (probs.argmax(1) == steps[held_out]).float()
    return patients.bincount(correct) / patients.bincount()
