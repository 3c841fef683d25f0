"""System 2: a learned memory of the whole operation, which corrects System 1 and the step chain.

It is slow in the plain sense: its LSTM (Hochreiter and Schmidhuber, 1997) takes the mean of every
few samples, so that an hour is a few hundred steps. Each sample's correction is read from the last
of those states and from the sample itself. The cost of a sample never grows.
"""

import torch
from torch import Tensor, nn

from medosjepa.medos.layers import Standardise, zero_linear

MEMBERS = 4  # each is trained without a part of the patients, on which it is then judged


class Member(nn.Module):
    """One LSTM with its read-out. Untrained, it corrects nothing."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, width, batch_first=True)
        self.read = nn.Sequential(
            nn.Linear(width + inputs, width), nn.SiLU(), zero_linear(width, outputs)
        )
        with torch.no_grad():  # forget gates that start at time scales from 2 to 500 steps
            scales = torch.logspace(1, 9, width, base=2)
            self.lstm.get_parameter("bias_hh_l0")[: 2 * width] = torch.cat(
                [-scales.log() / 2, scales.log()]
            )

    def corrections(self, remembered: Tensor, present: Tensor) -> Tensor:
        """(..., outputs), from the LSTM's states (..., width) and the samples (..., inputs)."""
        return self.read(torch.cat([remembered, present], -1))


class System2(nn.Module):
    """An ensemble of `Member`s. `outputs` has the number of corrections for each answer."""

    stride: Tensor  # a scalar: the samples in one step of the LSTM

    def __init__(self, inputs: int, width: int, outputs: dict[str, int]) -> None:
        super().__init__()
        self.outputs = outputs
        self.width = width
        self.scale = Standardise(inputs)
        self.members = nn.ModuleList(
            Member(inputs, width, sum(outputs.values())) for _ in range(MEMBERS)
        )
        self.register_buffer("stride", torch.tensor(1))

    def by_answer(self, corrections: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.outputs, corrections.split([*self.outputs.values()], -1), strict=True))


class Remembering:
    """System 2 over one video. `state` has all that it knows, and starts as zeros."""

    def __init__(self, system: System2, stride: int) -> None:
        self._system = system
        self._stride = stride
        self.state = {
            "cells": torch.zeros(MEMBERS, 2, 1, 1, system.width),
            # The sum and the number of the samples since the LSTM's last step.
            "sum": torch.zeros(len(system.scale.mean)),
            "count": torch.zeros((), dtype=torch.long),
        }

    def __call__(self, inputs: Tensor) -> dict[str, Tensor]:
        """Each member's corrections (members, n, outputs) for the next (n, inputs) samples."""
        state, stride = self.state, self._stride
        present = self._system.scale(inputs)
        # No shape depends on a value here, so that this can be exported. Of these steps, the
        # samples complete all, or all but the last.
        steps = -(-len(inputs) // stride)
        step_of = (state["count"] + torch.arange(len(inputs))) // stride
        sums = (step_of == torch.arange(steps + 1)[:, None]).float() @ present
        sums = torch.cat([sums[:1] + state["sum"], sums[1:]])
        count = state["count"] + len(inputs)
        is_complete = count >= steps * stride
        corrections, kept = [], []
        for member, cells in zip(self._system.members, state["cells"], strict=True):
            assert isinstance(member, Member)
            remembered = [cells[0]]
            if steps > 1:
                earlier, pair = member.lstm(sums[None, : steps - 1] / stride, tuple(cells))
                remembered.append(earlier)
                cells = torch.stack(pair)
            last, pair = member.lstm(sums[None, steps - 1 : steps] / stride, tuple(cells))
            kept.append(torch.where(is_complete, torch.stack(pair), cells))
            corrections.append(
                member.corrections(torch.cat([*remembered, last], 1)[0, step_of], present)
            )
        state["cells"] = torch.stack(kept)
        state["sum"] = torch.where(is_complete, sums[-1], sums[-2])
        state["count"] = count % stride
        return self._system.by_answer(torch.stack(corrections))
