"""The loop of pretraining and of fine-tuning: it steps, logs, validates, saves and resumes."""

import math
from collections.abc import Callable, Generator, Hashable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from medosjepa.compute.devices import uses_bfloat16
from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.errors import TrainingError
from medosjepa.core.interrupts import stop_requests
from medosjepa.core.json_values import json_value
from medosjepa.core.observer import Observer
from medosjepa.core.settings.config import TrainingConfig
from medosjepa.training.clock import TrainingClock
from medosjepa.training.meters import LossMeter
from medosjepa.training.optimiser import Optimiser
from medosjepa.training.run_folder import RunFolder
from medosjepa.training.run_record import TrainState
from medosjepa.training.schedule import LRSchedule, progress_of, rate_factor
from medosjepa.training.steps.agreement import StepCheck
from medosjepa.training.steps.cpu_streams import Branches, TwoStreamStep, has_spare_cores
from medosjepa.training.steps.guarded_step import COMPILED, GuardedStep, fast_ways_for
from medosjepa.training.steps.step import Terms, TrainStep
from medosjepa.training.tensorboard import TensorBoardLog

Batch = TypeVar("Batch")
Result = TypeVar("Result")
_REPORT_EVERY_SECONDS = 300  # the shortest time between two reports of a run in progress


@dataclass(frozen=True)
class Task(Generic[Batch]):
    """All that the loop knows about what it trains."""

    name: str  # the label of the progress bar
    unit: str  # what a batch consists of, in the plural
    model: nn.Module
    # It maps a parameter's name to its learning-rate schedule.
    schedule_of: Callable[[str], LRSchedule]
    # Given the first step, it yields each batch and the seconds that were spent waiting for it.
    batches: Callable[[int], Generator[tuple[Batch, float], None, None]]
    # It maps a batch and the run's progress, from 0 to 1, to the loss terms.
    losses: Callable[[Batch, float], Terms]
    save_weights: Callable[[TrainState], None]  # it is called after each checkpoint
    write_report: Callable[[TrainState], None]  # it is called only while the run is unfinished
    evaluate: Callable[[TrainState], Mapping[str, float]] | None = None
    # It maps the progress to a phase of the schedule, such as before the ViT thaws. Steps of one
    # phase must do the same work, so that they can share compiled code and a CUDA graph. With None,
    # no CUDA graph is used, and compiling needs compile=true.
    phase: Callable[[float], Hashable] | None = None
    has_unused_parameters: bool = True  # whether a trainable parameter may get no gradient
    branches: Branches[Batch] | None = None  # if given, a CPU runs them in two threads
    after_step: Callable[[int], None] = lambda _: None  # it gets the number of steps so far
    # Modules that no gradient trains, such as an average, by their names in a checkpoint.
    companions: Mapping[str, nn.Module] = field(default_factory=dict)


class Trainer(Generic[Batch]):
    """Trains a `Task` in a run folder. Every rank steps; rank 0 also logs, validates and saves."""

    def __init__(
        self, task: Task[Batch], config: TrainingConfig, run: RunFolder, observer: Observer
    ) -> None:
        self._task = task
        self._config = config
        self._run = run
        self._observer = observer
        self._device = next(task.model.parameters()).device
        self._dist_ctx = current_dist_context()
        self._optimiser = Optimiser(task.model, config, task.schedule_of)
        self._meter = LossMeter(self._device, config.samples_per_step)
        self._tensorboard = TensorBoardLog(run.path)
        self._train_state = TrainState()
        self._loss_and_speed = ""  # for the progress bar, from the last row of the log
        self._last_report_seconds = 0.0
        self._guarded_step: GuardedStep[Batch] | None = None

    def train(self) -> TrainState:
        """Start or resume the run, and train until its schedule or its time limit ends."""
        with closing(self._tensorboard):
            self._start()
            try:
                self._take_steps()
            except (TrainingError, KeyboardInterrupt):
                if self._dist_ctx.is_main:
                    self._with_room(self._task.write_report)
                raise
            if self._guarded_step:
                self._guarded_step.release()
        return self._train_state

    def _take_steps(self) -> None:
        config = self._config
        train_state = self._train_state
        # If steps are set too, max_minutes limits only this command, as a cluster's queue does.
        time_limit = 60 * config.max_minutes if config.max_minutes and config.steps else math.inf
        train_step = self._choose_train_step()
        clock = TrainingClock(self._dist_ctx, train_state.seconds)
        done = self._progress() >= 1
        interrupted = False
        with (
            closing(self._task.batches(train_state.step)) as batches,
            stop_requests(self._observer.note) as stop,
        ):
            while not done:
                phase = self._task.phase(self._progress()) if self._task.phase else None
                with clock.step(phase):
                    self._step(train_step, *next(batches))
                # Every rank must take the same decisions, so they agree on the time first.
                train_state.seconds, elapsed, stop_requested = self._dist_ctx.all_reduce_max(
                    clock.training_seconds(), clock.elapsed(), stop.is_set()
                )
                interrupted = bool(stop_requested)
                reached_limit = self._progress() >= 1 or elapsed >= time_limit
                done = reached_limit or interrupted
                self._after_step(reached_limit, done, elapsed)
                detail = f"step {train_state.step}{self._loss_and_speed}"
                self._observer.progress(self._task.name, min(self._progress(), 1), 1, detail)
        if interrupted:
            raise KeyboardInterrupt(f"Saved at step {train_state.step}. The same command resumes.")

    def _after_step(self, reached_limit: bool, done: bool, elapsed: float) -> None:
        """Log, validate, save and report, where each is due.

        Args:
            reached_limit: whether the schedule or the time limit has ended.
            done: whether this was the last step, for that reason or by an interrupt.
            elapsed: seconds since this command began to train.
        """
        step = self._train_state.step
        scores_due = reached_limit or step % self._config.evaluate_every == 0
        save_due = done or step % self._config.checkpoint_every == 0
        if not (scores_due or save_due or step % self._config.log_every == 0):
            return
        guarded = self._guarded_step
        if guarded and guarded.is_fast and self._meter.skips_often():
            # The run has diverged only if the eager step is not finite either.
            guarded.give_up("gave values that are not finite")
            self._meter.forget_streak()
        if self._dist_ctx.is_main:
            self._log_and_validate(scores_due)
            if save_due:
                self._save()
            if not done and elapsed - self._last_report_seconds > _REPORT_EVERY_SECONDS:
                self._with_room(self._task.write_report)
                self._last_report_seconds = elapsed
        # The other ranks wait here, because in the next step's all-reduce they would time out.
        self._dist_ctx.barrier()
        self._meter.restart()

    def _progress(self) -> float:
        return progress_of(self._config, self._train_state.step, self._train_state.seconds)

    def _start(self) -> None:
        if self._dist_ctx.is_main:
            self._start_or_resume()
        # Rank 0 broadcasts the train state, because on NFS the other ranks might not see a new
        # run's files for a minute. At step 0, DDP sends them the weights.
        self._train_state = self._dist_ctx.broadcast(self._train_state)
        if not self._dist_ctx.is_main and self._train_state.step:
            self._restore(self._run.state_at(self._train_state.step))
        self._dist_ctx.barrier()
        self._task.model.train()
        self._meter.restart()

    def _start_or_resume(self) -> None:
        if checkpoint := self._run.load_checkpoint(self._observer):
            state, self._train_state = checkpoint
            self._restore(state)
            self._rewind_logs(self._train_state.step)
            self._observer.note(f"Resuming {self._run.path} from step {self._train_state.step}.")
            # The last command may have been killed between saving the checkpoint and the weights.
            self._save_weights_and_record()
        else:
            self._rewind_logs(-1)
            self._train_state.first_scores = self._validate()
            self._log({"step": 0, "seconds": 0, **self._train_state.scores})
            self._save()

    def _rewind_logs(self, step: int) -> None:
        self._run.rewind_log(step)
        self._tensorboard.resume(step, self._run.log_rows())

    def _log(self, row: dict[str, Any]) -> None:
        self._run.log(row)
        self._tensorboard.add(row)

    def _restore(self, state: dict[str, Any]) -> None:
        self._task.model.load_state_dict(state["model"])
        self._optimiser.load_state_dict(state["optimiser"])
        for name, module in self._task.companions.items():
            module.load_state_dict(state[name])

    def _choose_train_step(self) -> Callable[[Batch, float], Terms]:
        """The fastest kind of step that the task, the device and the settings allow."""
        task = self._task
        train_step = TrainStep(
            task.model,
            task.losses,
            self._dist_ctx,
            bfloat16=uses_bfloat16(self._device, self._config.precision),
            has_unused_parameters=task.has_unused_parameters,
        )
        is_static = task.phase is not None
        if fast_ways := fast_ways_for(self._config, self._device, is_static, self._progress()):
            if COMPILED in fast_ways:
                self._observer.note("Compiling the ViT. This takes minutes; a later start, less.")
            self._guarded_step = GuardedStep(train_step, fast_ways, task.phase, self._warn_of)
            return self._guarded_step
        if task.branches and has_spare_cores(self._device) and self._dist_ctx.world_size == 1:
            return TwoStreamStep(train_step, task.model, task.branches)
        return train_step

    def _warn_of(self, check: StepCheck) -> None:
        if check.problem:
            self._observer.warn(f"The run goes on without a speed-up, since {check.problem}.")

    def _with_room(self, work: Callable[[TrainState], Result]) -> Result:
        """Do work between two steps. If memory runs out, a CUDA graph gives up its own first."""
        if self._guarded_step and self._guarded_step.holds_graph:
            with suppress(torch.OutOfMemoryError):
                return work(self._train_state)
            self._guarded_step.release()
        return work(self._train_state)

    def _step(
        self, train_step: Callable[[Batch, float], Terms], batch: Batch, data_wait_seconds: float
    ) -> None:
        progress = self._progress()
        terms = train_step(batch, progress)
        gradient_norm = self._optimiser.step(terms["loss"], progress)
        self._meter.add(terms, gradient_norm, data_wait_seconds)
        self._train_state.step += 1
        self._task.after_step(self._train_state.step)

    def _log_and_validate(self, with_scores: bool) -> None:
        train_state = self._train_state
        means, skipped = self._meter.read(train_state.step)
        if skipped and not train_state.skipped_steps:
            self._observer.warn(
                f"A step before step {train_state.step} was not finite: it was skipped."
            )
        train_state.skipped_steps += skipped
        rate = self._config.learning_rate * rate_factor(self._progress(), self._config.warmup)
        self._log(
            {
                "step": train_state.step,
                "seconds": round(train_state.seconds, 2),
                "learning_rate": rate,
                **means,
                "skipped_steps": train_state.skipped_steps,
                **(self._validate() if with_scores else {}),
            }
        )
        speed = f"{means['samples_per_second']:.1f} {self._task.unit}/s"
        self._loss_and_speed = f", loss {means['loss']:.3f}, {speed}"

    def _validate(self) -> dict[str, float | None]:
        if self._task.evaluate is not None:
            self._task.model.eval()
            with torch.no_grad():
                scores = self._with_room(self._task.evaluate)
            self._task.model.train()
            self._train_state.scores = json_value(dict(scores))
            self._observer.scores(self._train_state.step, scores)
        return self._train_state.scores

    def _save(self) -> None:
        state = {
            "model": self._task.model.state_dict(),
            "optimiser": self._optimiser.state_dict(),
            **{name: module.state_dict() for name, module in self._task.companions.items()},
        }
        self._run.save_checkpoint(state, self._train_state)
        self._save_weights_and_record()

    def _save_weights_and_record(self) -> None:
        self._task.save_weights(self._train_state)
        self._run.update(standing=self._train_state.model_copy())
