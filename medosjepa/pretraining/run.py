"""One `pretrain` command: resolving its settings, preparing its footage, and training."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import torch

from medosjepa.compute.devices import device_name, uses_bfloat16
from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.errors import UserError
from medosjepa.core.model_card import WEIGHTS_FILE
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.settings.presets import Layer, Preset
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.core.storage.files import StrPath
from medosjepa.mcjepa.backbone import Backbone, weights_hash
from medosjepa.preparing.footage import Footage
from medosjepa.pretraining.batch_size import fit_to_gpu
from medosjepa.pretraining.data.footage_record import FootageRecord, stored_footage
from medosjepa.pretraining.data.loader import explain_worker_errors
from medosjepa.pretraining.data.run_footage import RunFootage, appetite_of, prepare_for_run
from medosjepa.pretraining.keeping import kept_step_and_scores
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.pretraining.scaling import follow_batch, follow_footage, with_scaled_rates
from medosjepa.pretraining.task import PretrainInputs, PretrainTask, scores_and_baselines
from medosjepa.pretraining.validation import diagnose
from medosjepa.reporting.page import REPORT_FILE
from medosjepa.training.batch_size import fit_batch_to_world_size
from medosjepa.training.out_of_memory import explain_out_of_memory
from medosjepa.training.run_folder import RunFolder
from medosjepa.training.run_record import MODEL_INPUT, TEACHER_INPUT, TrainState
from medosjepa.training.saving import mark_finished, read_header
from medosjepa.training.schedule import progress_of


@dataclass(frozen=True)
class PretrainResult:
    out: Path
    model: Path
    report: Path
    finished: bool  # False if max_minutes paused the run before its last step
    steps: int
    minutes: float  # of training, summed over restarts
    videos: int
    metrics: dict[str, float | None]  # on held-out frames
    baselines: dict[str, dict[str, float | None]]
    skipped: dict[str, str]  # the reason, by source name
    warnings: list[str]
    started_from: str | None = None  # the first weights; None is random ones
    kept_step: int | None = None  # whose weights are the model. Held-out scores may choose it
    has_segmenter: bool = False  # whether `segment` takes the model


@dataclass(frozen=True)
class Choices:
    """The names of a run's preset and models, as the user gave them or by default."""

    preset: StrPath
    init: StrPath | None  # None is random weights
    teacher: StrPath | None
    # What was chosen by default. The run keeps it, so that the same command resumes it on
    # another card, and whether or not the hub can be reached by then.
    defaults: dict[str, str] = field(default_factory=dict)
    missed: str | None = None  # the public model that the run would have adapted, but lacks


@dataclass
class PretrainRun:
    """The stages of a run. Every rank calls `configure`, `prepare` and `train`, in that order."""

    folder: RunFolder
    choices: Choices
    start: Backbone | None
    teacher: Backbone | None
    device: torch.device
    recorder: WarningRecorder

    def configure(self, preset: Preset, overrides: Layer, has_videos: bool) -> None:
        """Resolve the settings, check them against the stored run, and fit them to the devices."""
        dist_ctx = current_dist_context()
        note = self.recorder.note
        teacher = self.teacher.network if self.teacher else None
        user_keys = preset.user_keys(overrides)
        stored = dist_ctx.broadcast(self.folder.stored_settings(user_keys))
        fixed_keys = {*user_keys, *stored}
        config = recipe_config(
            preset,
            stored,
            overrides,
            start=self.start.network.config if self.start else None,
            teacher=teacher.config if teacher else None,
            guard_start=self._adapts,
        )
        _check_source(config, has_videos)
        config = fit_batch_to_world_size(config, dist_ctx.world_size, fixed_keys, note)
        self.folder.check_settings(with_scaled_rates(config, preset, fixed_keys))
        self._announce(config)
        is_done = config.steps == 0 or dist_ctx.broadcast(self.folder.finished_state(config))
        # Memory is checked before the videos are prepared, which can take hours.
        if self.device.type == "cuda" and not is_done:
            self.folder.check_unlocked()  # a running copy of this command would leave no memory
            config = fit_to_gpu(config, self.device, user_keys, "steps" in stored, note, teacher)
        self._config = follow_batch(config, preset, fixed_keys, self.recorder)
        self._has_length = bool({"steps", "max_minutes"} & {*fixed_keys, *preset.size})

    def prepare(self, footage: Footage | None, no_pictures: bool) -> RunFootage:
        """Make the training copies. A run without a length gets one that suits them.

        Args:
            footage: None for generated scenes, and on all ranks but the first.
        """
        used = RunFootage(FootageRecord(no_pictures=no_pictures))
        if footage:
            appetite = appetite_of(self._config, self.device) if self._has_length else None
            used = prepare_for_run(footage, self.folder, appetite, no_pictures, self.recorder)
        used = current_dist_context().broadcast(used)
        if used.timelines and not self._has_length:
            teacher = self.teacher.network if self.teacher else None
            self._config = follow_footage(
                self._config, used.timelines, self.device, teacher, self.recorder
            )
        return used

    def train(self, inputs: PretrainInputs) -> PretrainResult:
        """Start or resume the run, or report it if it is finished."""
        config = self._config
        dist_ctx = current_dist_context()
        state = dist_ctx.broadcast(self._final_state(inputs, config))
        header = read_header(self.folder.path / WEIGHTS_FILE) if dist_ctx.is_main else {}
        if missed := self.choices.missed:  # the first warning has long scrolled away
            self.recorder.warn(f"This model began as random weights. {_cost_without(missed)}")
        scores, baselines = scores_and_baselines(state, self.start is not None)
        return PretrainResult(
            out=self.folder.path,
            model=self.folder.path / WEIGHTS_FILE,
            report=self.folder.path / REPORT_FILE,
            finished=progress_of(config, state.step, state.seconds) >= 1,
            steps=state.step,
            minutes=round(state.seconds / 60, 2),
            videos=len(inputs.footage.copies),
            metrics=scores,
            baselines=baselines,
            skipped=inputs.footage.skipped,
            warnings=self.recorder.warnings,
            started_from=self.start.name if self.start else None,
            kept_step=kept_step_and_scores(state)[0],
            has_segmenter=dist_ctx.broadcast(bool(header.get("masks"))),
        )

    @property
    def learns_timelines(self) -> bool:
        return self._config.learns_timelines

    @property
    def _adapts(self) -> bool:
        """Whether the starting model has knowledge to keep. A starter knows no surgery."""
        return self.start is not None and not self.start.is_starter

    def _announce(self, config: PretrainConfig) -> None:
        choices = self.choices
        recorder = self.recorder
        precision = "bfloat16" if uses_bfloat16(self.device, config.precision) else "float32"
        origin = f", adapting {choices.init}" if choices.init else ""
        origin += f", taught by {choices.teacher}" if choices.teacher else ""
        recorder.note(
            f"Preset {choices.preset} on {device_name(self.device)}, in {precision}{origin}."
        )
        if choices.missed:
            recorder.warn(f"This run starts from random weights. {_cost_without(choices.missed)}")
        if self._adapts and not config.uses_whole_frames and config.adapt.trained_blocks != 0:
            recorder.warn(
                "With data.views=random or generated scenes there is no teacher, so nothing holds "
                "the ViT near its start, and it may forget what it knows. To keep it as it is, add "
                "--set adapt.trained_blocks=0."
            )

    def _final_state(self, inputs: PretrainInputs, config: PretrainConfig) -> TrainState:
        """Train under the folder's lock. If the run is finished, repeat its warnings instead."""
        folder = self.folder
        input_ids = [copy.folder.name for copy in inputs.footage.copies]
        if self.start:
            input_ids.append(MODEL_INPUT + weights_hash(self.start.network))
        if self.teacher:
            input_ids.append(TEACHER_INPUT + weights_hash(self.teacher.network))
        with folder.locked(config, input_ids), explain_worker_errors():
            finished = current_dist_context().broadcast(_ended_state(folder, config))
            if folder.record is not None and folder.record.standing is None:
                _begin_folder(folder.path, inputs.footage.record)
                folder.update(defaults=self.choices.defaults)
            state = finished or explain_out_of_memory(
                lambda: PretrainTask(inputs, config, self.device, folder, self.recorder).train(),
                config,
                self.device,
            )
            if folder.record is not None:
                mark_finished(folder.path / WEIGHTS_FILE)
        if finished:
            self.recorder.note(
                f"{folder.path} is finished. More --steps or --max-minutes extend it."
            )
            for problem in diagnose(kept_step_and_scores(state)[1], state.first_scores, config):
                self.recorder.warn(problem)
        return state


def _ended_state(folder: RunFolder, config: PretrainConfig) -> TrainState | None:
    """A finished run's state, unless it was stopped after its last step, before its segmenter."""
    state = folder.finished_state(config)
    if state and folder.record and not folder.record.closed:
        return None if read_header(folder.path / WEIGHTS_FILE).get("unfinished") else state
    return state


def keeps_no_pictures(folder: RunFolder, asked: bool) -> bool:
    """Whether the run is without pictures. One that has begun stays as it began."""
    stored = stored_footage(folder)
    if stored and asked and not stored.no_pictures:
        raise UserError(
            f"{folder.path} holds a run that began without --no-pictures, so it has frames and "
            "file names. Choose another folder with --out. Its model.safetensors holds neither."
        )
    return stored.no_pictures if stored else asked


def _begin_folder(folder: Path, footage: FootageRecord) -> None:
    """Record a new run's footage, and clear away the pictures of a start that died early."""
    for name in ("previews", "tensorboard"):
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / REPORT_FILE).unlink(missing_ok=True)
    footage.save(folder)


def _check_source(config: PretrainConfig, has_videos: bool) -> None:
    if has_videos and config.data.generated:
        raise UserError(
            "These settings train on generated scenes, and would not use the videos. To go on "
            "from the starter model, give --init starter in place of --preset starter."
        )
    if not has_videos and not config.data.generated:
        raise UserError("No video was given. Name at least one file or folder.")


def _cost_without(missed: str) -> str:
    """What a user loses without the public model `missed`, and how to get it."""
    folder = missed.partition("/")[2]
    return (
        f"Without many hours of footage and a GPU, its encoder is weaker than {missed} as it "
        "comes, and far weaker than that model adapted. To bring the weights in, run "
        f"`hf download {missed} --local-dir {folder}` on a machine with a network, copy that "
        f"folder here, and add --init {folder}. --init random silences this."
    )
