"""The plain sequence models that a reviewer asks for, on the same features and labels as MedOS.

A GRU (Cho et al., 2014) and a causal temporal convolutional network, as in TeCNO (Czempiel et al.,
MICCAI 2020), read every few samples. Each answer holds until the next.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medosjepa.compute.ops import masked_mean
from medosjepa.core.constants import STEP_CHANGE_CAP
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.datasets.predictions import Predictions
from medosjepa.features.labelled_video import LabelledVideo
from medosjepa.finetuning.data.training_set import TrainingSet
from medosjepa.medos.layers import Standardise

_WIDTH = 64
_LENGTH = 500  # steps in a typical video, which sets the stride
_STEPS = 400  # of training
_LEARNING_RATE = 3e-3
_BATCH = 8  # videos
_CPU = torch.device("cpu")


class _GRU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(_WIDTH, _WIDTH, batch_first=True)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.gru(inputs)[0]


class _TCN(nn.Module):
    """Nine dilated residual layers, which see a thousand steps back."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.ZeroPad1d((2 ** (depth + 1), 0)),
                nn.Conv1d(_WIDTH, _WIDTH, 3, dilation=2**depth),
                nn.ReLU(),
                nn.Conv1d(_WIDTH, _WIDTH, 1),
            )
            for depth in range(9)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs.mT
        for layer in self.layers:
            hidden = hidden + F.dropout1d(layer(hidden), 0.3, self.training)
        return hidden.mT


RIVALS: dict[str, Callable[[], nn.Module]] = {"gru": _GRU, "tcn": _TCN}


class Rival:
    """One of RIVALS, trained on the CPU. Call it with a video for its predictions."""

    def __init__(
        self,
        name: str,
        train: list[LabelledVideo],
        vocabulary: Vocabulary,
        seed: int,
        progress: Callable[[float], None],
    ) -> None:
        self._vocabulary = vocabulary
        self._stride = math.ceil(np.median([len(video.clock) for video in train]) / _LENGTH)
        sets = [TrainingSet([video], vocabulary, _CPU) for video in train]
        inputs = [self._inputs(each) for each in sets]
        self._scale = Standardise(inputs[0].shape[1])
        self._scale.fit(torch.cat(inputs))
        sizes = {"step": len(vocabulary.steps), "action": len(vocabulary.actions), "risk": 1}
        sizes |= {"until": len(vocabulary.anticipated), "remaining": 1}
        self._sizes = {
            k: v for k, v in sizes.items() if k in (*vocabulary.heads, *vocabulary.forecasts)
        }
        self._minutes = torch.cat([each.remaining for each in sets]).nanmean().nan_to_num(1)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            dropout = nn.Dropout(0 if "picture" in vocabulary.without else 0.5)
            ends = (
                nn.Linear(inputs[0].shape[1], _WIDTH),
                nn.Linear(_WIDTH, sum(self._sizes.values())),
            )
            self._network = nn.Sequential(dropout, ends[0], RIVALS[name](), ends[1])
            self._train([*map(self._scale, inputs)], sets, progress)

    @torch.no_grad()
    def __call__(self, video: LabelledVideo) -> Predictions:
        inputs = self._scale(self._inputs(TrainingSet([video], self._vocabulary, _CPU)))
        outputs = self._outputs(self._network(inputs[None])[0])
        for name in outputs.keys() & {"step", "action", "risk"}:
            is_class = name == "step" or (name == "action" and not self._vocabulary.action_groups)
            outputs[name] = outputs[name].softmax(1) if is_class else outputs[name].sigmoid()
        rows = np.arange(len(video.clock)) // self._stride
        return {
            name: (values[:, 0] if name in ("risk", "remaining") else values)
            .clamp(min=0)
            .numpy()[rows]
            for name, values in outputs.items()
        }

    def _inputs(self, data: TrainingSet) -> Tensor:
        """The features, the other inputs, how long each switch has been on, and the clock."""
        vocabulary = self._vocabulary
        names = ("picture", "vitals", "robot", "context", "signals")
        given = zip(names, (data.visual, *data.inputs), strict=True)
        parts = [values for name, values in given if name not in vocabulary.without]
        seen = data.inputs[-1][:, vocabulary.switch_columns].nan_to_num().cumsum(0) / self._stride
        return torch.cat([*parts, seen.log1p(), data.times[:, None]], 1)[:: self._stride]

    def _outputs(self, raw: Tensor) -> dict[str, Tensor]:
        outputs = dict(zip(self._sizes, raw.split([*self._sizes.values()], 1), strict=True))
        if "until" in outputs:  # a little beyond both ends, so that those can be reached
            outputs["until"] = STEP_CHANGE_CAP * (1.2 * outputs["until"].sigmoid() - 0.1)
        if "remaining" in outputs:
            outputs["remaining"] = self._minutes * F.softplus(outputs["remaining"])
        return outputs

    def _train(
        self,
        inputs: list[Tensor],
        sets: list[TrainingSet],
        progress: Callable[[float], None],
    ) -> None:
        network = self._network
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, _STEPS)
        for step in range(_STEPS):
            batch = torch.randperm(len(sets))[:_BATCH].tolist()
            raw = network(nn.utils.rnn.pad_sequence([inputs[n] for n in batch], batch_first=True))
            raw = torch.cat([each[: len(inputs[n])] for each, n in zip(raw, batch, strict=True)])
            losses = []
            for name, values in self._outputs(raw).items():
                targets = (
                    sets[n].soon[:, 1:] if name == "until" else getattr(sets[n], name)
                    for n in batch
                )
                losses.append(
                    self._loss(name, values, torch.cat([t[:: self._stride] for t in targets]))
                )
            optimiser.zero_grad()
            torch.stack(losses).sum().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1)
            optimiser.step()
            schedule.step()
            progress((step + 1) / _STEPS)
        network.eval()

    def _loss(self, name: str, outputs: Tensor, targets: Tensor) -> Tensor:
        if not targets.is_floating_point():
            errors = F.cross_entropy(outputs, targets.clamp(min=0), reduction="none")
            return masked_mean(errors, (targets >= 0).float())
        targets = targets.view_as(outputs)
        known, targets = (~targets.isnan()).float(), targets.nan_to_num(posinf=STEP_CHANGE_CAP)
        if name == "until":
            errors = F.smooth_l1_loss(outputs, targets, reduction="none") / 2
        elif name == "remaining":
            errors = 0.6 * (outputs - targets).abs() / self._minutes
        else:
            errors = len(outputs.T) * F.binary_cross_entropy_with_logits(
                outputs, targets, reduction="none"
            )
        return masked_mean(errors, known)
