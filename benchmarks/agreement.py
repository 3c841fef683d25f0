"""The gradients of each fast step, with its real kernels, against plain float32's."""

import argparse

from measuring import report

from medosjepa.checks.reference_step import ReferenceStep
from medosjepa.compute.devices import choose_device, default_preset, uses_bfloat16
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.training.steps.agreement import relative_errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--preset")
    options = parser.parse_args()
    device = choose_device(options.device)
    step = ReferenceStep(recipe_config(options.preset or default_preset(device)))
    exact = step.run(device)
    variants = {"compiled": (False, True)}
    if uses_bfloat16(device, "auto"):
        variants |= {"bfloat16": (True, False), "bfloat16, compiled": (True, True)}
    for name, (bfloat16, compiled) in variants.items():
        errors = relative_errors(step.run(device, bfloat16, compiled), exact)
        report(f"relative error, {name}", {key: float(f"{e:.2g}") for key, e in errors.items()})


if __name__ == "__main__":
    main()
