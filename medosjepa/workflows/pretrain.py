"""`pretrain`: phase 1. Train MC-JEPA on unlabelled video."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from medosjepa.archive.edits import MaskArgument, parse_edits
from medosjepa.compute.devices import choose_device, device_name, uses_bfloat16, without_tf32
from medosjepa.compute.distributed import current_dist_context, init_distributed
from medosjepa.core.errors import UserError
from medosjepa.core.model_card import WEIGHTS_FILE
from medosjepa.core.observer import Observer, Silent, WarningRecorder
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.core.storage.default_paths import default_folder, folder_name
from medosjepa.core.storage.files import StrPath
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.formats.runs import record_to_resume
from medosjepa.formats.settings import open_preset
from medosjepa.mcjepa.backbone import Backbone, weights_hash
from medosjepa.preparing.footage import find_footage
from medosjepa.pretraining.batch_size import fit_to_gpu
from medosjepa.pretraining.compression import compression_obstacle
from medosjepa.pretraining.data.footage_record import FootageRecord, stored_footage
from medosjepa.pretraining.data.loader import explain_worker_errors
from medosjepa.pretraining.data.run_footage import RunFootage, appetite_of, prepare_for_run
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.pretraining.scaling import follow_batch, follow_footage, with_scaled_rates
from medosjepa.pretraining.task import (
    PretrainInputs,
    PretrainTask,
    scores_and_baselines,
)
from medosjepa.pretraining.validation import diagnose
from medosjepa.probing.tracked_probe import tracked_probe
from medosjepa.reporting.page import REPORT_FILE
from medosjepa.training.batch_size import fit_batch_to_world_size
from medosjepa.training.out_of_memory import explain_out_of_memory
from medosjepa.training.run_folder import MODEL_INPUT, TEACHER_INPUT, RunFolder, TrainState
from medosjepa.training.schedule import progress_of
from medosjepa.weights.backbones import open_backbone
from medosjepa.weights.starter import take_starters_refiner
from medosjepa.weights.store import mark_finished
from medosjepa.workflows.arguments import Paths, as_paths, training_overrides
from medosjepa.workflows.pretrain_start import (
    Start,
    choose_start,
    cost_of_random_weights,
    is_random,
    names_a_model,
)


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


@without_tf32()
def pretrain(
    videos: Paths = (),
    *,
    out: StrPath | None = None,
    init: StrPath | None = None,
    teacher: StrPath | None = None,
    probe: StrPath | None = None,
    preset: StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    steps: int | None = None,
    max_minutes: float | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    seed: int | None = None,
    exclude: StrPath | None = None,
    mask: MaskArgument | Sequence[MaskArgument] = (),
    layout: str | None = "auto",
    tone: str | None = "auto",
    no_pictures: bool = False,
    folder_fps: float | None = None,
    device: str | None = None,
    observer: Observer | None = None,
) -> PretrainResult:
    """Train on videos, frame folders or prepared folders. The same call resumes its run.

    With no `init`, `preset`, `teacher` or `model.` setting, it downloads DINOv2 and adapts that.
    """
    paths = as_paths(videos) if videos else []
    edits = parse_edits(mask, layout, tone)
    overrides = training_overrides(
        settings,
        steps=steps,
        max_minutes=max_minutes,
        batch_size=batch_size,
        workers=workers,
        seed=seed,
    )
    with init_distributed(choose_device(device)) as (dist_ctx, torch_device):
        recorder = WarningRecorder(observer if dist_ctx.is_main else Silent())
        with dist_ctx.main_process_first():
            folder = out or _default_folder(paths, init, teacher, no_pictures)
            run = RunFolder(Path(folder), "pretrain", record_to_resume)
            no_pictures = _keeps_no_pictures(run, no_pictures)
            footage = None
            if paths and dist_ctx.is_main:  # a mistyped path need not wait for a download
                footage = find_footage(paths, folder_fps, edits, exclude, recorder)
        # A student starts from its teacher.
        may_adapt = bool(paths) and not teacher and not names_a_model(overrides)
        # The ranks' cards and caches may differ, and all must train the same model.
        chosen = Start("", None)
        if dist_ctx.is_main:
            chosen = choose_start(run, preset, init, may_adapt, torch_device, recorder)
        chosen = dist_ctx.broadcast(chosen)
        preset, init = open_preset(chosen.preset, PretrainConfig), chosen.init
        with dist_ctx.main_process_first():
            start = open_backbone(init, recorder) if init else None
            taught_by = _open_teacher(teacher, recorder) if teacher else None
        teacher_network = taught_by.network if taught_by else None
        user_keys = preset.user_keys(overrides)
        stored = dist_ctx.broadcast(run.stored_settings(user_keys))
        fixed_keys = {*user_keys, *stored}
        config = recipe_config(
            preset,
            stored,
            overrides,
            start=start.network.config if start else None,
            teacher=teacher_network.config if teacher_network else None,
            # A starter has no knowledge of surgery to forget.
            guard_start=start is not None and not start.is_starter,
        )
        _check_source(paths, config)
        config = fit_batch_to_world_size(config, dist_ctx.world_size, fixed_keys, recorder.note)
        run.check_settings(with_scaled_rates(config, preset, fixed_keys))
        precision = "bfloat16" if uses_bfloat16(torch_device, config.precision) else "float32"
        origin = f", adapting {init}" if init else ""
        origin += f", taught by {teacher}" if teacher else ""
        recorder.note(
            f"Preset {chosen.preset} on {device_name(torch_device)}, in {precision}{origin}."
        )
        if chosen.missed:
            recorder.warn(
                f"This run starts from random weights. {cost_of_random_weights(chosen.missed)}"
            )
        obstacle = teacher_network and compression_obstacle(config.model, teacher_network.config)
        if obstacle and config.compress_teacher and not start:
            recorder.note(f"The student starts from random weights, since {obstacle}.")
        has_steps_left = config.steps != 0 and not dist_ctx.broadcast(run.finished_state(config))
        # Memory is checked before the videos are prepared, which can take hours.
        if torch_device.type == "cuda" and has_steps_left:
            run.check_unlocked()  # a running copy of this command would leave no memory
            config = fit_to_gpu(
                config, torch_device, user_keys, "steps" in stored, recorder.note, teacher_network
            )
        config = follow_batch(config, preset, fixed_keys, recorder)
        labelled = read_dataset(Path(probe), recorder.warn) if probe and dist_ctx.is_main else None

        has_length = {"steps", "max_minutes"} & {*fixed_keys, *preset.size}
        used = RunFootage(FootageRecord(no_pictures=no_pictures))
        if footage:
            appetite = appetite_of(config, torch_device) if has_length else None
            used = prepare_for_run(footage, run, appetite, no_pictures, recorder)
        used = dist_ctx.broadcast(used)
        copies = used.copies
        if copies and not has_length:
            config = follow_footage(config, list(copies), torch_device, teacher_network, recorder)
        score = tracked_probe(labelled, copies, [start, taught_by], recorder) if labelled else None
        inputs = PretrainInputs(copies, start, taught_by, score, used.record, take_starters_refiner)
        train_state = _train(inputs, config, chosen, torch_device, run, recorder)
        train_state = dist_ctx.broadcast(train_state)

    if chosen.missed:  # the first warning has long scrolled away
        recorder.warn(
            f"This model began as random weights. {cost_of_random_weights(chosen.missed)}"
        )
    scores, baselines = scores_and_baselines(train_state, inputs.starts_trained(config))
    return PretrainResult(
        out=run.path,
        model=run.path / WEIGHTS_FILE,
        report=run.path / REPORT_FILE,
        finished=progress_of(config, train_state.step, train_state.seconds) >= 1,
        steps=train_state.step,
        minutes=round(train_state.seconds / 60, 2),
        videos=len(copies),
        metrics=scores,
        baselines=baselines,
        skipped=used.skipped,
        warnings=recorder.warnings,
        started_from=start.name if start else None,
    )


def _open_teacher(teacher: StrPath, observer: Observer) -> Backbone:
    backbone = open_backbone(teacher, observer)
    if backbone.is_untrained or backbone.is_starter:
        raise UserError(
            f"{teacher} is untrained or a starter, so it has nothing to teach. Give --teacher a "
            "public model such as facebook/dinov2-small, or a run that adapted one."
        )
    return backbone


def _train(
    pretrain_inputs: PretrainInputs,
    config: PretrainConfig,
    chosen: Start,
    device: torch.device,
    run: RunFolder,
    recorder: WarningRecorder,
) -> TrainState:
    """Start or resume the run. If it is finished already, repeat its warnings instead."""
    input_ids = [copy.folder.name for copy in pretrain_inputs.videos]
    if pretrain_inputs.start:
        input_ids.append(MODEL_INPUT + weights_hash(pretrain_inputs.start.network))
    if pretrain_inputs.teacher:
        input_ids.append(TEACHER_INPUT + weights_hash(pretrain_inputs.teacher.network))
    with run.locked(config, input_ids), explain_worker_errors():
        train_state = current_dist_context().broadcast(run.finished_state(config))
        if run.record is not None and run.record.standing is None:
            _begin_folder(run.path, pretrain_inputs.footage)
            run.update(defaults=chosen.defaults)
        was_finished = train_state is not None
        if train_state is None:
            train_state = explain_out_of_memory(
                lambda: PretrainTask(pretrain_inputs, config, device, run, recorder).train(),
                config,
                device,
            )
        if run.record is not None:
            mark_finished(run.path / WEIGHTS_FILE)
    if not was_finished:
        return train_state
    recorder.note(f"{run.path} is finished. More --steps or --max-minutes extend it.")
    for problem in diagnose(train_state.scores, train_state.first_scores, config):
        recorder.warn(problem)
    return train_state


def _keeps_no_pictures(run: RunFolder, asked: bool) -> bool:
    """Whether the run is without pictures. One that has begun stays as it began."""
    stored = stored_footage(run)
    if stored and asked and not stored.no_pictures:
        raise UserError(
            f"{run.path} holds a run that began without --no-pictures, so it has frames and file "
            "names. Choose another folder with --out. Its model.safetensors holds neither."
        )
    return stored.no_pictures if stored else asked


def _begin_folder(folder: Path, footage: FootageRecord) -> None:
    """Record a new run's footage, and clear away the pictures of a start that died early."""
    for name in ("previews", "tensorboard"):
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / REPORT_FILE).unlink(missing_ok=True)
    footage.save(folder)


def _check_source(paths: list[Path], config: PretrainConfig) -> None:
    if paths and config.data.generated:
        raise UserError(
            "These settings train on generated scenes, and would not use the videos. To go on "
            "from the starter model, give --init starter in place of --preset starter."
        )
    if not paths and not config.data.generated:
        raise UserError("No video was given. Name at least one file or folder.")


def _default_folder(
    paths: list[Path], init: StrPath | None, teacher: StrPath | None, no_pictures: bool
) -> Path:
    paths = paths or [Path("generated")]
    named = {"from": None if is_random(init) else init, "taught-by": teacher}
    models = {word: Path(model) for word, model in named.items() if model}
    names = [folder_name("pretrain", paths), *(folder_name(w, [m]) for w, m in models.items())]
    # Without pictures, the folder's own name must not be a video's.
    name = "pretrain-no-pictures" if no_pictures else "-".join(names)
    return default_folder("pretrain", [*paths, *models.values()], name=name)
