"""A run's folder on disk: its lock, its settings, its checkpoints and its log."""

import json
import pickle
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import AcquireReturnProxy, FileLock, Timeout

from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.constants import RUN_MARKER
from medosjepa.core.errors import UserError
from medosjepa.core.json_values import json_value
from medosjepa.core.model_card import WEIGHTS_FILE
from medosjepa.core.observer import Observer
from medosjepa.core.settings.config import TrainingConfig
from medosjepa.core.settings.loading import build_config, flatten
from medosjepa.core.storage.files import (
    PARTIAL_PREFIX,
    atomic_path,
    cannot_write,
    check_format_version,
    is_occupied,
    make_folder,
    write_atomically,
)
from medosjepa.core.text import counted
from medosjepa.training.run_record import (
    FORMAT_VERSION,
    MODEL_INPUT,
    TEACHER_INPUT,
    RunRecord,
    TrainState,
)
from medosjepa.training.saving import is_our_file
from medosjepa.training.schedule import progress_of

_KEPT_CHECKPOINTS = 2  # the older one serves if the newest is damaged
# A resumed run keeps these unless the user gives others. The batch size is among them because it
# may have been fitted to a GPU. The other speed settings follow the present machine.
_KEPT_ON_RESUME = ("batch_size", "precision", "checkpoint_every", "evaluate_every", "log_every")
_OTHER_FOLDER = "Choose another folder with --out."
_TRAINING_COMMANDS = ("pretrain", "finetune")  # the other kinds of run hold runs of these

# Takes a run's folder and the content of its record, and returns that in today's format.
Upgrade = Callable[[Path, dict[str, Any]], dict[str, Any]]


def _has_input(inputs: Collection[str], prefix: str) -> bool:
    return any(entry.startswith(prefix) for entry in inputs)


class RunFolder:
    """The files of one run. Only rank 0 writes them, and only rank 0 has a `record`."""

    def __init__(self, path: Path, command: str, upgrade: Upgrade) -> None:
        """Read `path` without changing it. It must be new, empty or a run of `command`."""
        self.path = path
        self._command = command
        self._upgrade = upgrade
        self._checkpoint_folder = path / "checkpoints"
        self._log_path = path / "metrics.jsonl"
        # Another rank could find the folder half written, so rank 0 reads it for all of them.
        self.record = self._read_record() if current_dist_context().is_main else None

    def subfolder(self, relative_path: str, command: str) -> "RunFolder":
        """The run of one fold or seed, inside this one."""
        run = RunFolder(self.path / relative_path, command, self._upgrade)
        if self.record and self.record.closed and not (run.record and run.record.standing):
            raise UserError(self.record.closed)
        return run

    @contextmanager
    def locked(self, config: TrainingConfig, inputs: list[str]) -> Iterator[None]:
        """Lock the folder for a new run, or for resuming the one that is here.

        Raises:
            UserError: if another command holds the lock, or the run here has other settings or
                other `inputs`.
        """
        if not current_dist_context().is_main:
            yield
            return
        make_folder(self.path)
        with self._acquire_lock():
            self.record = self._read_record()
            self.check_settings(config)
            self._check_inputs(inputs)
            if self.finished_state(config) is None and not (self.record and self.record.closed):
                self._begin(config, inputs)
            # A killed command may have left half-written files.
            for leftover in self.path.rglob(f"{PARTIAL_PREFIX}[0-9]*-*.*"):
                leftover.unlink()
            yield

    def check_unlocked(self) -> None:
        """Raise a UserError if another command is writing to the run here."""
        if self.record is not None:
            with self._acquire_lock():
                pass

    def _acquire_lock(self) -> AcquireReturnProxy:
        try:
            return FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"Another command is writing to {self.path}. Wait for it. {_OTHER_FOLDER}"
            ) from None
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def stored_settings(
        self, user_keys: Collection[str] = (), by_device: Collection[str] = ()
    ) -> dict[str, Any]:
        """The stored settings that a resumed run keeps, or none if there is nothing to resume.

        Args:
            user_keys: the settings that this command gives, by a flag or in the user's own preset
                file. Those are left out, but for the length, which only a flag replaces.
            by_device: settings that this command would take from its device, which may be another.
        """
        if self.record is None:
            return {}
        # A run of several folds or seeds has no train state until the first of them has ended.
        if self.record.standing is None and not any(self.path.glob("*/*/**/checkpoints/*")):
            return {}
        settings = flatten(self.record.settings)
        if settings["steps"] == 0:  # it has only saved its start, so it keeps no length or batch
            return {key: settings[key] for key in by_device if key not in user_keys}
        kept = [key for key in (*by_device, *_KEPT_ON_RESUME) if key not in user_keys]
        return {key: settings[key] for key in ("steps", "max_minutes", *kept)}

    def earlier_defaults(self) -> dict[str, str] | None:
        """What the run here chose by default when it began, or None if it has not begun."""
        return self.record.defaults if self.record and self.record.standing else None

    def finished_state(self, config: TrainingConfig) -> TrainState | None:
        """The run's final state, or None if it has steps left or its weights file is lost."""
        train_state = self.record.standing if self.record else None
        if train_state is None or not is_our_file(self.path / WEIGHTS_FILE):
            return None
        finished = progress_of(config, train_state.step, train_state.seconds) >= 1
        return train_state if finished else None

    def check_settings(self, config: TrainingConfig) -> None:
        """Raise a `UserError` if the run here cannot be resumed with `config`."""
        if self.record is None or self.record.standing is None:
            return
        if self.record.closed and self._command in _TRAINING_COMMANDS:
            has_length = config.steps is not None or config.max_minutes is not None
            if not (has_length and self.finished_state(config)):
                raise UserError(self.record.closed)
        stored = build_config(type(config), self.record.settings)
        before = flatten(dict(stored))
        differences = [
            f"{key} is {before[key]} there and {value} here"
            for key, value in flatten(dict(config)).items()
            if value != before[key] and key not in config.FREE_ON_RESUME
        ]
        # The length may change, but not to less than the run has already trained.
        train_state = self.record.standing
        if config.steps is not None and config.steps < train_state.step:
            differences.append(
                f"it has done {counted(train_state.step, 'step')}, not {config.steps}"
            )
        elif config.steps is None and config.max_minutes is not None:
            same_length = stored.steps is None and stored.max_minutes == config.max_minutes
            if not same_length and 60 * config.max_minutes < train_state.seconds:
                minutes = f"{train_state.seconds / 60:.2f} minutes, not {config.max_minutes:g}"
                differences.append(f"it has trained for {minutes}")
        if differences and self.record.closed and self._command == "pretrain":
            raise UserError(self.record.closed)  # its recipe has changed since
        if differences:
            inputs = self.record.inputs
            flags = "--preset"
            if _has_input(inputs, TEACHER_INPUT):
                flags = f"--teacher, {flags}"
            if _has_input(inputs, MODEL_INPUT) and self._command == "pretrain":
                flags = f"--init, {flags}"
            raise UserError(
                f"{self.path} holds a run with other settings: {'; '.join(differences)}. "
                f"Repeat its {flags} and other flags to go on, or choose another folder with --out."
            )

    def _check_inputs(self, inputs: list[str]) -> None:
        if self.record and self.record.standing and self.record.inputs != inputs:
            before = set(self.record.inputs)
            now = set(inputs)
            if _has_input(before ^ now, MODEL_INPUT):
                raise UserError(
                    f"{self.path} holds a run that started from another model. {_OTHER_FOLDER}"
                )
            if _has_input(before ^ now, TEACHER_INPUT):
                raise UserError(f"{self.path} holds a run with another --teacher. {_OTHER_FOLDER}")
            raise UserError(
                f"{self.path} holds a run on other inputs: {len(now - before)} are new or "
                f"changed, and {len(before - now)} are gone. Give the same ones to go on, or "
                "choose another folder with --out."
            )

    def _begin(self, config: TrainingConfig, inputs: list[str]) -> None:
        settings = config.model_dump(mode="json")
        self.record = self.record or RunRecord(command=self._command, settings={}, inputs=[])
        self.update(format_version=FORMAT_VERSION, settings=settings, inputs=inputs)
        if self.record.standing is None:
            # Any checkpoint here is from a start that died early, perhaps with another model.
            for path in self._checkpoint_paths():
                path.unlink()
        text = yaml.safe_dump(settings, sort_keys=False)
        write_atomically(self.path / "config.yaml", text.encode())

    def update(self, **changes: Any) -> None:
        """Change fields of the record, and write it to the disk. A closed run stays as it is."""
        assert self.record is not None
        if self.record.closed:
            return
        self.record = self.record.model_copy(update=changes, deep=True)
        write_atomically(self.path / RUN_MARKER, self.record.model_dump_json(indent=1).encode())

    def save_checkpoint(self, state: dict[str, Any], train_state: TrainState) -> None:
        """Write a checkpoint atomically, then delete all others but the one before it."""
        newest = self._checkpoint_path(train_state.step)
        with atomic_path(newest) as partial, partial.open("wb") as file:
            try:
                torch.save({**state, "standing": train_state.model_dump()}, file)
            except RuntimeError as error:
                # On a full disk, closing the archive fails too, and that error hides the cause.
                raise error.__context__ or error from None
        earlier = [path for path in self._checkpoint_paths() if path < newest]
        for path in set(self._checkpoint_paths()) - {newest, *earlier[: _KEPT_CHECKPOINTS - 1]}:
            path.unlink()

    def load_checkpoint(self, observer: Observer) -> tuple[dict[str, Any], TrainState] | None:
        """The newest undamaged checkpoint and its train state, or None for a new run."""
        for path in self._checkpoint_paths():
            try:
                # torch.load does not look at the checksums that torch.save wrote.
                with zipfile.ZipFile(path) as archive:
                    if archive.testzip() is not None:
                        raise zipfile.BadZipFile
                state = torch.load(path, map_location="cpu", weights_only=True)
                return state, TrainState(**state.pop("standing"))
            except (zipfile.BadZipFile, RuntimeError, pickle.UnpicklingError, OSError, KeyError):
                observer.warn(f"The checkpoint {path} is damaged. Trying the one before it.")
        if self.record and self.record.standing and self.record.standing.step:
            weights = "still usable" if is_our_file(self.path / WEIGHTS_FILE) else "lost too"
            raise UserError(
                f"{self.path} has no whole checkpoint, so its run cannot go on. Its weights are "
                f"{weights}. {_OTHER_FOLDER}"
            )
        return None

    def state_at(self, step: int) -> dict[str, Any]:
        """The checkpoint of `step`, unchecked. Other ranks load it once rank 0 has checked it."""
        try:
            return torch.load(self._checkpoint_path(step), map_location="cpu", weights_only=True)
        except OSError as error:
            raise UserError(
                f"Not every machine can read {self.path}. Put it on a shared disk."
            ) from error

    def log(self, row: dict[str, float | None]) -> None:
        """Append a row to the log, with null for a value that is not finite."""
        try:
            with self._log_path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(json_value(row)) + "\n")
        except OSError as error:
            raise cannot_write(self._log_path, error) from error

    def log_rows(self) -> list[dict[str, Any]]:
        """The log's rows, without the unfinished last one that a killed command may leave."""
        if not self._log_path.exists():
            return []
        lines = self._log_path.read_bytes().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith(b"}\n")]

    def rewind_log(self, step: int) -> None:
        """Drop the rows after `step`, which are about to be written again."""
        kept = (json.dumps(row) + "\n" for row in self.log_rows() if row["step"] <= step)
        write_atomically(self._log_path, "".join(kept).encode())

    def _checkpoint_path(self, step: int) -> Path:
        return self._checkpoint_folder / f"step-{step:09d}.pt"

    def _checkpoint_paths(self) -> list[Path]:
        """The saved checkpoints, newest first."""
        return sorted(self._checkpoint_folder.glob("step-*.pt"), reverse=True)

    def _read_record(self) -> RunRecord | None:
        marker = self.path / RUN_MARKER
        if not marker.is_file():
            if is_occupied(self.path):
                raise UserError(f"{self.path} exists and is not a run folder. {_OTHER_FOLDER}")
            return None
        try:
            stored = json.loads(marker.read_bytes())
            check_format_version(self.path, stored["format_version"], FORMAT_VERSION)
            record = RunRecord.model_validate(stored)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{marker} is damaged. {_OTHER_FOLDER}") from error
        if record.command != self._command:
            raise UserError(f"{self.path} holds a {record.command} run. {_OTHER_FOLDER}")
        trains = record.command in _TRAINING_COMMANDS and record.settings["steps"] != 0
        if trains and record.standing and not record.standing.step:
            # The run stopped before it saved a step, so it may start again with any settings.
            record.standing = None
        return RunRecord.model_validate(self._upgrade(self.path, record.model_dump()))
