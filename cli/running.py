"""Ending a command: expected errors without a traceback, and exit statuses under torchrun."""

import json
import os
from typing import NoReturn

import typer

from .display import plain_console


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
    exit_with_status(status)


def exit_with_status(status: int) -> NoReturn:
    if _is_distributed():  # an orderly exit would wait for ranks that wait for this one
        from medosjepa.compute.distributed import exit_at_once

        exit_at_once(status)
    raise typer.Exit(status)
