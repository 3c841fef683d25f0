"""What a new MedOS takes from its training set before the first step."""

import numpy as np
import torch

from medosjepa.core.indices import run_bounds
from medosjepa.finetuning.data.training_set import TrainingSet
from medosjepa.finetuning.loss import with_instruments
from medosjepa.medos.course.learned import Anticipation
from medosjepa.medos.course.step_chain import USUAL_EVIDENCE, StepChain
from medosjepa.medos.heads import Readout
from medosjepa.medos.model import MedOS


@torch.no_grad()
def fit_statistics(medos: MedOS, data: TrainingSet) -> None:
    """Fit the input scales, the order of the steps, the waits and the read-outs' biases."""
    medos.scale("picture").fit(data.visual)
    for name, values in zip(("vitals", "robot", "context", "signals"), data.inputs, strict=True):
        if values.shape[1]:
            medos.scale(name).fit(values)
    if medos.clock:
        medos.clock.fit(data.times[:, None])
    medos.waypoint_scale.fit(data.waypoints, centred=False)
    if medos.world:
        # The recognised actions are probabilities, which keep their scale.
        own = torch.cat(
            [data.own_motion, data.visual.new_ones(len(data.visual), medos.recognised)], 1
        )
        medos.world.scale.fit(data.moves if medos.config.vocabulary.tools else own, centred=False)
    if medos.step_chain:
        _fit_step_chain(medos.step_chain, data, 1 / medos.config.vocabulary.sample_rate)
        typical_seconds = float(medos.step_chain.typical_seconds)
        medos.calibration["evidence_seconds"] = USUAL_EVIDENCE * typical_seconds
    _start_at_class_priors(medos, data)
    if medos.anticipation:
        _count_waits(medos.anticipation, data, medos.step_chain.stages if medos.step_chain else 0)


def _count_waits(ahead: Anticipation, data: TrainingSet, stages: int) -> None:
    """Each run of a step is cut into its `stages` evenly. Without steps, all is one stage."""
    steps = data.step.cpu().numpy()
    stage = np.full(len(steps), -1 if stages else 0)
    rows = np.flatnonzero(steps >= 0) if stages else np.empty(0, int)
    if len(rows):
        runs = data.first_rows.cpu().numpy()[rows] * (steps.max() + 1) + steps[rows]
        for start, end in zip(*run_bounds(runs), strict=True):
            own = rows[start:end]
            stage[own] = steps[own] * stages + np.arange(len(own)) * stages // len(own)
    stage_of = torch.from_numpy(stage)
    ahead.soon.fit(stage_of, data.soon.cpu(), len(data.lengths))
    ahead.remaining.fit(stage_of, data.remaining.cpu()[:, None], len(data.lengths))
    counts = np.full(ahead.next_steps.shape, 1e-3)
    following = data.next_step.cpu().numpy()
    is_known = (stage >= 0) & (following >= 0)
    np.add.at(counts, (stage[is_known], following[is_known]), 1)
    ahead.next_steps.copy_(torch.from_numpy(counts / counts.sum(1, keepdims=True)))


def _fit_step_chain(chain: StepChain, data: TrainingSet, period: float) -> None:
    columns = (each.cpu().split(data.lengths) for each in (data.times, data.step, data.remaining))
    videos = [
        (times[steps >= 0].numpy(), steps[steps >= 0].numpy(), bool(remaining.isfinite().any()))
        for times, steps, remaining in zip(*columns, strict=True)
    ]
    chain.fit(videos, period)


def _start_at_class_priors(medos: MedOS, data: TrainingSet) -> None:
    """Set each classifier's bias to the logits of its smoothed label frequencies."""
    targets_by_head = {"step": data.step, "action": data.action, "risk": data.risk[:, None]}
    for head, readout in medos.readouts.items():
        assert isinstance(readout, Readout)
        if head not in targets_by_head:
            continue
        targets = targets_by_head[head]
        if targets.is_floating_point():
            if head == "action":
                targets = with_instruments(medos, targets)
            frequencies = (targets.nansum(0) + 0.1) / (targets.isfinite().sum(0) + 1)
            readout.init_bias(frequencies.logit())
        else:
            counts = targets[targets >= 0].bincount(minlength=readout.deep.out_features)
            readout.init_bias((counts + 0.01).log() - counts.max().log())
