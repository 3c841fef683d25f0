"""The operations that a GPU would launch, and the bytes that they read and write.

usage: operations.py [step] [flow] [--lines N]

These are counts on the pretend GPU, not timings. Views and allocations launch nothing, and are left
out. `step` is one default step at batch 64 that adapts DINOv2-S, with its batch's augmentation and
the optimiser. `flow` is a standard flow at 854x480. A backward operation counts towards the
function that made the forward one.
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from measuring import report
from medosjepa.tests.pretend_gpu import pretend_gpu, tensor
from torch import Tensor
from torch.utils._pytree import tree_leaves

import medosjepa
from medosjepa.pretraining.adaptation import starting_model
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.pretraining.trial import _steps_on_noise
from medosjepa.weights.default_start import default_start_shape

GPU = torch.device("cuda:0")
PACKAGE = re.escape(str(Path(medosjepa.__file__).parent)) + "(?!.tests)"
NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "detach", "squeeze_", "unsqueeze_", "set_")


def caller(makers: dict[int, str]) -> str:
    """The innermost function of the package that is running, or whose backward pass is."""
    frame = sys._getframe()
    while frame.f_back and not re.match(PACKAGE, frame.f_code.co_filename):
        if frame.f_code.co_name == "_visit":  # the pretend GPU's backward pass
            return makers.get(frame.f_locals["node"]._sequence_nr(), "adding up gradients")
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}"


def touched_bytes(values: Tensor) -> int:
    """An axis that is only broadcast is read once."""
    sizes = [size for size, stride in zip(values.shape, values.stride(), strict=True) if stride]
    return torch.Size(sizes).numel() * values.element_size()


def count(name: str, work: Callable[[], object], lines: int) -> None:
    launches: Counter[str] = Counter()
    moved: Counter[str] = Counter()
    makers: dict[int, str] = {}  # by the number of an autograd node
    dispatch = tensor._dispatch

    def counting(operator: torch._ops.OpOverload, args: tuple, kwargs: dict) -> object:
        place = caller(makers)
        makers.setdefault(torch.autograd._get_sequence_nr() - 1, place)
        result = dispatch(operator, args, kwargs)
        if not operator.is_view and not operator.overloadpacket.__name__.startswith(NO_LAUNCH):
            launches[place] += 1
            # What picks values reads, and what scatters them writes, only as many as it moves.
            is_sparse = operator.overloadpacket.__name__.startswith(("index", "gather"))
            leaves = tree_leaves((args[1:] if is_sparse else args, kwargs, result))
            moved[place] += sum(touched_bytes(each) for each in leaves if isinstance(each, Tensor))
        return result

    work()  # the first step also makes the optimiser's state
    with mock.patch.object(tensor, "_dispatch", counting):
        work()
    report(name, {"operations": launches.total(), "gigabytes": round(moved.total() / 1e9, 2)})
    for place, operations in launches.most_common(lines):
        print(f"{operations:6} {moved[place] / 1e9:8.2f} GB  {place}")


def step(lines: int) -> None:
    config = recipe_config("base", start=default_start_shape("small"))
    with pretend_gpu(memory=1e12, values=False):
        steps = _steps_on_noise(starting_model(config, None), None, config, GPU, 1)
        count(f"step at batch {config.batch_size}", steps.__next__, lines)


@torch.no_grad()
def flow(lines: int) -> None:
    scene = torch.rand(1, 3, 120, 220, generator=torch.Generator().manual_seed(0))
    scene = torch.nn.functional.interpolate(scene, (480, 860), mode="bilinear")
    with pretend_gpu():
        model = medosjepa.load("starter").to(GPU)
        first, second = scene[..., :854].to(GPU), scene[..., 6:].to(GPU)
        count("flow", lambda: model.flow(first, second), lines)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (step, flow)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--lines", type=int, default=0)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.lines)
