"""What a new MedOS takes from its training set before the first step."""

import torch

from medosjepa.core.constants import STEP_CHANGE_CAP
from medosjepa.finetuning.data.training_set import TrainingSet
from medosjepa.finetuning.loss import with_instruments
from medosjepa.medos.heads import Readout
from medosjepa.medos.model import MedOS
from medosjepa.medos.step_chain import StepChain


@torch.no_grad()
def fit_statistics(medos: MedOS, data: TrainingSet) -> None:
    """Fit the input scales, the order of the steps and the read-outs' biases."""
    medos.scale("picture").fit(data.visual)
    for name, values in zip(("vitals", "robot", "context"), data.inputs, strict=True):
        medos.scale(name).fit(values)
    medos.waypoint_scale.fit(data.waypoints, centred=False)
    if medos.world:
        # The recognised actions are probabilities, which keep their scale.
        own = torch.cat(
            [data.own_motion, data.visual.new_ones(len(data.visual), medos.recognised)], 1
        )
        medos.world.scale.fit(data.moves if medos.config.vocabulary.tools else own, centred=False)
    if medos.step_chain:
        _fit_step_chain(medos.step_chain, data, 1 / medos.config.vocabulary.sample_rate)
        # This is the usual choice of calibration, and stays if nothing can be held out.
        medos.calibration["evidence_seconds"] = float(medos.step_chain.typical_seconds) / 8
    _start_at_class_priors(medos, data)
    if medos.forecast:
        change = (data.step_change.nanmedian() / STEP_CHANGE_CAP).clamp(0.01, 0.9).logit()
        for layer in (medos.forecast.with_world, medos.forecast.alone):
            layer.bias[-2:] = torch.stack([change, data.remaining.nanmedian().log()]).nan_to_num()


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
    if medos.fast_step:
        medos.fast_step.bias.copy_(medos.readouts["step"].get_parameter("deep.bias"))
