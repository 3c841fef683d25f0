"""Passing a command's flags on to the public function of the same name."""

import gc
import json
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, TypeVar

from rich.console import Console

import medosjepa
from medosjepa.core.errors import PeerRankFailed, TrainingError, UserError
from medosjepa.core.json_values import json_value
from medosjepa.core.settings.loading import parse_assignments

from .display import Display, plain_console
from .launching import relaunch
from .running import exit_with_error, exit_with_status, is_main_process

Result = TypeVar("Result")


def _imported(name: str) -> Callable[..., Any]:
    """A public function. Importing torch makes objects that last, so none is looked at again."""
    if "torch" not in sys.modules:
        gc.disable()
        getattr(medosjepa, name)
        gc.freeze()
        gc.enable()
    return getattr(medosjepa, name)


def run_workflow(
    name: str, flags: Mapping[str, Any], show: Callable[[Result, Console], None]
) -> Result:
    """Call a public function with a command's flags, and print its result or its expected error.

    Args:
        name: the function's name in `medosjepa`. It is imported here, so `--help` needs no torch.
        flags: the command's `locals()`. Each goes to the parameter of its name, and one that is
            None leaves the function's default. `as_json` and `devices` stay in the command line,
            and `assignments` become `settings`.
        show: prints the result as text. With `as_json`, one JSON object is printed instead.
    """
    arguments = {key: value for key, value in flags.items() if value is not None}
    as_json = arguments.pop("as_json")
    devices = arguments.pop("devices", None)
    # Under torchrun only rank 0 prints the result, but every rank prints its own errors.
    is_main = is_main_process()
    try:
        with closing(Display()) as display:
            if devices is not None:
                relaunch(devices, arguments.get("device"))
            if "assignments" in arguments:
                arguments["settings"] = parse_assignments(arguments.pop("assignments"))
            result = _imported(name)(**arguments, observer=display)
    except UserError as error:
        exit_with_error(str(error), 2, as_json)
    except TrainingError as error:
        if isinstance(error, PeerRankFailed) and not is_main:
            exit_with_status(0)  # torchrun then reports the status of the rank that failed
        exit_with_error(str(error), 1, as_json)
    except PermissionError as error:
        message = f"No permission to use {error.filename}. Check its owner and mode."
        exit_with_error(message, 2, as_json)
    except KeyboardInterrupt as interruption:
        if not is_main:
            exit_with_status(0)  # a failure would make torchrun stop rank 0, which is still saving
        exit_with_error(f"Stopped. {interruption}".strip(), 130, as_json, label="")
    if is_main and as_json:
        print(json.dumps(json_value(result)))
    elif is_main:
        show(result, plain_console(stderr=False))
    return result
