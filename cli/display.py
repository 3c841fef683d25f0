"""Progress, notes and warnings, on stderr."""

import io
import sys
import time
from collections.abc import Mapping
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from medosjepa.core.observer import Observer
from medosjepa.core.scores import format_score

_LOG_LINE_SECONDS = 30  # between progress lines, when stderr is not a terminal


def plain_console(stderr: bool) -> Console:
    """A console without markup or emoji codes, because file names may hold brackets and colons."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names need not be valid UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Display(Observer):
    """The command line's observer: a progress bar on a terminal, or periodic lines in a log."""

    def __init__(self) -> None:
        self.console = plain_console(stderr=True)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task: tuple[str, TaskID] | None = None  # the current task's name, and its bar's id
        self._start_time = 0.0
        self._done_at_start = 0.0  # a resumed task does not start from zero
        self._last_line_time = 0.0

    def note(self, message: str) -> None:
        self.console.print(message)

    def warn(self, message: str) -> None:
        self.console.print(f"Warning: {message}", style="yellow")

    def scores(self, step: int, values: Mapping[str, float]) -> None:
        listed = ", ".join(f"{key} {format_score(key, value)}" for key, value in values.items())
        self.console.print(f"Step {step}, held out: {listed}")

    def progress(self, task: str, done: float, total: float | None, detail: str = "") -> None:
        now = time.monotonic()
        if self._task is None or self._task[0] != task:
            self.close()
            self._task = task, self._bar.add_task(task, detail="")
            self._start_time = now
            self._done_at_start = done
            self._last_line_time = now
            if self.console.is_terminal:
                self._bar.start()
        if total and self._done_at_start < done < total:
            seconds_left = (now - self._start_time) * (total - done) / (done - self._done_at_start)
            detail = f"{detail}, {timedelta(seconds=round(seconds_left))} left".removeprefix(", ")
        self._bar.update(self._task[1], completed=done, total=total, detail=detail)
        if not self.console.is_terminal and now - self._last_line_time >= _LOG_LINE_SECONDS:
            self._last_line_time = now
            percent = f" {done / total:.0%}" if total else ""
            self.console.print(f"{task}{percent}: {detail}")

    def close(self) -> None:
        if self._task is not None:
            self._bar.remove_task(self._task[1])
            self._task = None
            if self.console.is_terminal:
                self._bar.stop()
