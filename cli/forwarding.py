"""Passing a command's flags on to the public function of the same name."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rich.console import Console

import medosjepa
from medosjepa.core.settings.loading import parse_assignments

from .display import Display
from .launching import relaunch
from .running import run

Result = TypeVar("Result")


def run_workflow(
    name: str, flags: Mapping[str, Any], show: Callable[[Result, Console], None]
) -> Result:
    """Call a public function with a command's flags, and print its result.

    Args:
        name: the function's name in `medosjepa`. It is imported here, so `--help` needs no torch.
        flags: the command's `locals()`. Each goes to the parameter of its name, and one that is
            None leaves the function's default. `as_json` and `devices` stay in the command line,
            and `assignments` become `settings`.
    """
    arguments = {key: value for key, value in flags.items() if value is not None}
    as_json = arguments.pop("as_json")
    devices = arguments.pop("devices", None)

    def work(display: Display) -> Result:
        if devices is not None:
            relaunch(devices, arguments.get("device"))
        if "assignments" in arguments:
            arguments["settings"] = parse_assignments(arguments.pop("assignments"))
        return getattr(medosjepa, name)(**arguments, observer=display)

    return run(work, show, as_json)
