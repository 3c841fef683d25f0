"""Running a command: printing its result, and turning expected errors into exit statuses."""

import json
import os
from collections.abc import Callable
from contextlib import closing
from typing import NoReturn, TypeVar

import typer
from rich.console import Console

from medosjepa.core.errors import PeerRankFailed, TrainingError, UserError
from medosjepa.core.json_values import json_value

from .display import Display, plain_console

Result = TypeVar("Result")


def _is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


def is_main_process() -> bool:
    """Whether this is rank 0 or the only process. It reads the environment, and needs no torch."""
    return not _is_distributed() or os.environ["RANK"] == "0"


def exit_with_error(message: str, status: int, as_json: bool, label: str = "Error: ") -> NoReturn:
    """Print an expected error without a traceback, and exit."""
    plain_console(stderr=True).print(f"{label}{message}", style="red")
    if as_json and is_main_process():
        print(json.dumps({"error": message}))
    _stop(status)


def _stop(status: int) -> NoReturn:
    if _is_distributed():  # an orderly exit would wait for ranks that wait for this one
        from medosjepa.compute.distributed import exit_at_once

        exit_at_once(status)
    raise typer.Exit(status)


def run(
    work: Callable[[Display], Result], show: Callable[[Result, Console], None], as_json: bool
) -> Result:
    """Run a workflow and print its result. An expected error exits without a traceback.

    Args:
        work: Calls the workflow with the observer that it is given.
        show: Prints the result as text.
        as_json: Print the result or the error as one JSON object instead.
    """
    display = Display()
    # Under torchrun only rank 0 prints the result, but every rank prints its own errors.
    is_main = is_main_process()

    try:
        with closing(display):
            result = work(display)
    except UserError as error:
        exit_with_error(str(error), 2, as_json)
    except TrainingError as error:
        if isinstance(error, PeerRankFailed) and not is_main:
            _stop(0)  # torchrun then reports the status of the rank that failed
        exit_with_error(str(error), 1, as_json)
    except PermissionError as error:
        message = f"No permission to use {error.filename}. Check its owner and mode."
        exit_with_error(message, 2, as_json)
    except KeyboardInterrupt as interruption:
        if not is_main:
            _stop(0)  # a failure would make torchrun stop rank 0, which is still saving
        exit_with_error(f"Stopped. {interruption}".strip(), 130, as_json, label="")
    if is_main and as_json:
        print(json.dumps(json_value(result)))
    elif is_main:
        show(result, plain_console(stderr=False))
    return result
