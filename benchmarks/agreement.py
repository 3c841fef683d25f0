"""The gradients of each fast step, with its real kernels, against plain float32's."""

import argparse
import copy
from functools import partial

import torch
from measuring import report

from medosjepa.config import PretrainConfig
from medosjepa.config_files import build_config, read_preset
from medosjepa.data.loader import pretraining_batches
from medosjepa.data.sampling import TextureSampler
from medosjepa.devices import choose_device, default_preset, uses_bfloat16
from medosjepa.distributed import ALONE
from medosjepa.models.mcjepa import MCJEPA
from medosjepa.training.gradients import Gradients, RecordedGradients
from medosjepa.training.pretraining_objective import pretraining_losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--preset")
    options = parser.parse_args()
    device = choose_device(options.device)
    preset = read_preset(options.preset or default_preset(device))
    config = build_config(PretrainConfig, preset, {"data.generated": True})
    batch, _ = next(pretraining_batches(TextureSampler(config), config, device, 0))
    start = MCJEPA(config.model).to(device)
    for parameter in start.parameters():  # untrained decoders output zeros, and pass no gradient
        if parameter.min() == parameter.max():
            parameter.data += 0.01 * torch.randn_like(parameter)

    def step(bfloat16: bool, compiled: bool) -> dict[str, torch.Tensor]:
        model = copy.deepcopy(start)
        losses = partial(pretraining_losses, model, config=config)
        gradients = Gradients(
            model,
            lambda b, done: losses(b, progress=done),
            ALONE,
            bfloat16=bfloat16,
            compiled=compiled,
        )
        recorded = compiled and device.type == "cuda"
        loss = (RecordedGradients(gradients, bool) if recorded else gradients)(batch, 0)["loss"]
        return {"loss": loss.clone()} | {
            name: torch.cat([parameter.grad.flatten() for parameter in part.parameters()])
            for name, part in model.named_children()
        }

    exact, bfloat16 = step(False, False), uses_bfloat16(device, config.precision)
    ways = {"bfloat16": (True, False)} if bfloat16 else {}
    for name, way in (ways | {"as in training": (bfloat16, True)}).items():
        errors = {
            k: ((v - exact[k]).norm() / exact[k].norm()).item() for k, v in step(*way).items()
        }
        report(f"relative error, {name}", {key: float(f"{e:.2g}") for key, e in errors.items()})


if __name__ == "__main__":
    main()
