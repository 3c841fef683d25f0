"""`pretrain`: MC-JEPA on unlabelled video."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from medosjepa.config import PretrainConfig
from medosjepa.config_files import build_config, read_preset
from medosjepa.data.batches import PretrainBatch
from medosjepa.data.loader import pretraining_batches
from medosjepa.data.prepared import PreparedCopy
from medosjepa.data.sampling import ClipSampler
from medosjepa.devices import choose_device, default_preset, device_name, uses_bfloat16
from medosjepa.files import StrPath
from medosjepa.io.weights import WEIGHTS_FILE, ModelCard, save_weights
from medosjepa.models.mcjepa import MCJEPA
from medosjepa.observer import Observer, WarningRecorder
from medosjepa.training.loop import Task, Trainer
from medosjepa.training.monitor import HELD_OUT_FRAMES, Monitor, troubles
from medosjepa.training.pretraining_objective import pretraining_losses
from medosjepa.training.run_folder import RunFolder, Standing, json_safe
from medosjepa.training.schedule import progress_of
from medosjepa.workflows.arguments import Paths, as_paths, default_folder, training_overrides
from medosjepa.workflows.prepare import prepare

_SLOW_FPS = 4


@dataclass(frozen=True)
class PretrainResult:
    out: Path
    model: Path
    finished: bool  # False if max_minutes ended the sitting before its steps were done
    steps: int
    minutes: float
    videos: int
    metrics: dict[str, float | None]  # on held-out frames
    baselines: dict[str, dict[str, float | None]]
    skipped: dict[str, str]
    warnings: list[str]


def pretrain(
    videos: Paths,
    *,
    out: StrPath | None = None,
    preset: StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    steps: int | None = None,
    max_minutes: float | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    seed: int | None = None,
    folder_fps: float = 1.0,
    device: str | None = None,
    observer: Observer | None = None,
) -> PretrainResult:
    """Train on videos, frame folders or prepared folders. The same call resumes its run."""
    paths, recorder, target = as_paths(videos), WarningRecorder(observer), choose_device(device)
    preset = preset or default_preset(target)
    run = RunFolder(Path(out or default_folder("pretrain", paths)), "pretrain")
    overrides = training_overrides(
        settings,
        steps=steps,
        max_minutes=max_minutes,
        batch_size=batch_size,
        workers=workers,
        seed=seed,
    )
    config = build_config(PretrainConfig, read_preset(preset), run.stored_length(), overrides)
    run.check_settings(config)
    precision = "bfloat16" if uses_bfloat16(target, config.precision) else "float32"
    recorder.note(f"Preset {preset} on {device_name(target)}, in {precision}.")

    prepared = prepare(paths, folder_fps=folder_fps, observer=recorder)
    # Sorted by content, so that a run does not depend on what the videos are called.
    copies = sorted((video.copy for video in prepared.videos), key=lambda copy: copy.folder.name)
    recorder.note(
        f"{len(copies)} video(s), {60 * prepared.hours:.1f} minutes, copied in {prepared.out}."
    )
    _warn_of_slow_footage(copies, recorder)
    sampler = ClipSampler(copies, config)

    with run.claimed(config, [copy.folder.name for copy in copies]):
        standing = run.finished_standing(config)
        if standing is None:
            task = _task(copies, sampler, config, target, run.path, recorder)
            standing = Trainer(task, config, run, recorder).train()
        else:
            recorder.note(f"{run.path} is finished. More --steps or --max-minutes extend it.")
            for trouble in troubles(standing.scores, standing.first_scores, config):
                recorder.warn(trouble)

    scores, untrained = dict(standing.scores), dict(standing.first_scores)
    still = scores.pop("epe_zero_flow")
    del untrained["epe_zero_flow"]
    return PretrainResult(
        out=run.path,
        model=run.path / WEIGHTS_FILE,
        finished=progress_of(config, standing.step, standing.seconds) >= 1,
        steps=standing.step,
        minutes=round(standing.seconds / 60, 2),
        videos=len(copies),
        metrics=scores,
        baselines={"untrained": untrained, "zero_flow": {"epe": still, "epe_patch_grid": still}},
        skipped=prepared.skipped,
        warnings=recorder.warnings,
    )


def _warn_of_slow_footage(copies: list[PreparedCopy], observer: Observer) -> None:
    slow = [copy.summary for copy in copies if copy.summary.fps < _SLOW_FPS]
    share = sum(summary.frames for summary in slow) / sum(copy.summary.frames for copy in copies)
    if share > 0.25:
        gap = 1 / max(summary.fps for summary in slow)
        apart = "a second" if round(gap, 1) == 1 else f"{gap:.2g} seconds"
        observer.warn(
            f"{share:.0%} of the frames are {apart} apart or more, and such frames teach little "
            "flow: motion will be learned mostly from known warps. Add full-rate video if you "
            "have it. If your frame folders are not at 1 fps, give --folder-fps."
        )


def _task(
    copies: list[PreparedCopy],
    sampler: ClipSampler,
    config: PretrainConfig,
    device: torch.device,
    folder: Path,
    observer: Observer,
) -> Task[PretrainBatch]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = MCJEPA(config.model).to(device)
    monitor = Monitor(model, sampler.held_out(HELD_OUT_FRAMES), config, folder / "previews")
    summaries = [copy.summary for copy in copies]

    def evaluate(standing: Standing) -> dict[str, float]:
        scores = monitor(standing)
        if standing.step:
            for trouble in troubles(json_safe(scores), standing.first_scores, config):
                observer.warn(trouble)
        return scores

    def save(standing: Standing) -> None:
        seen = summaries if standing.step else []
        card = ModelCard(
            model=config.model,
            steps=standing.step,
            trained_heads=[h for h in ("flow", "content") if seen and getattr(config.loss, h)],
            video_hashes=[summary.fingerprint for summary in seen],
            public_videos=sorted({summary.public_id for summary in seen if summary.public_id}),
        )
        save_weights(folder / WEIGHTS_FILE, model, card)

    return Task(
        name="Pretraining",
        unit="pairs",
        model=model,
        rate_of=lambda name: (
            config.learning_rate if name.startswith("encoder.") else config.head_learning_rate
        ),
        batches=lambda step: pretraining_batches(sampler, config, device, step),
        losses=lambda batch, progress: pretraining_losses(model, batch, config.loss, progress),
        save_weights=save,
        evaluate=evaluate,
    )
