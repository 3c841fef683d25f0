"""Cross-validation: fine-tuning on each fold of a split, once for each seed."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Protocol, cast
from urllib.parse import quote

from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.model_card import WEIGHTS_FILE
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.loading import flatten
from medosjepa.core.settings.presets import Layer, Preset
from medosjepa.datasets.episode import Dataset, Episode
from medosjepa.datasets.inputs import warn_of_late_inputs
from medosjepa.datasets.labels import sample_rate_of
from medosjepa.datasets.splits import Fold, draw_training_videos
from medosjepa.evaluation.scoring import ScoredVideo
from medosjepa.features.feature_cache import FeatureCache
from medosjepa.features.labelled_video import LabelledVideo
from medosjepa.finetuning.results import FinetuneResult, ScoredFold, summarise
from medosjepa.mcjepa.backbone import Backbone, weights_hash
from medosjepa.training.batch_size import fit_batch_to_world_size
from medosjepa.training.run_folder import RunFolder
from medosjepa.training.run_record import MODEL_INPUT, TrainState
from medosjepa.training.schedule import progress_of
from medosjepa.video.fingerprint import fingerprint
from medosjepa.video.stereo import boxes_in_eye


class FoldTask(Protocol):
    """One run on one fold, of MedOS or of a segmenter."""

    config: FinetuneConfig  # with its length

    def run(self, folder: RunFolder, model_input: str) -> tuple[TrainState, list[ScoredVideo]]: ...


TaskOf = Callable[[Fold, FinetuneConfig, WarningRecorder], FoldTask]


@dataclass(frozen=True)
class FoldPlan:
    """What the folds and seeds of one command share."""

    dataset: Dataset
    folds: dict[int, list[Fold]]  # by seed; only the training videos differ
    task_of: TaskOf
    backbone: Backbone
    config: FinetuneConfig
    # It builds a fold's config from the settings that are stored in that fold's run folder.
    config_of: Callable[[Layer], FinetuneConfig]
    user_keys: Collection[str]  # the settings that this command gives


def run_kind(folds: int, seeds: int = 1) -> str:
    """The command that the record of a run with so many folds and seeds names."""
    if seeds > 1:
        return "multi-seed"
    return "cross-validation" if folds > 1 else "finetune"


def config_builder(
    preset: Preset, overrides: Layer, stored: Layer, note: Callable[[str], None]
) -> Callable[[Layer], FinetuneConfig]:
    """`FoldPlan.config_of` for a run that has `stored` these settings, or none if it is new."""
    # Only stored values that differ are set, because a fold derives some that are left unset.
    fresh = flatten(dict(preset.resolve(FinetuneConfig, overrides)))
    resumed = {key: value for key, value in stored.items() if value != fresh[key]}
    resumed["batch_size"] = fit_batch_to_world_size(
        preset.resolve(FinetuneConfig, resumed, overrides),
        current_dist_context().world_size,
        {*preset.user_keys(overrides), *stored},
        note,
    ).batch_size
    return lambda of_fold: preset.resolve(FinetuneConfig, resumed, of_fold, overrides)


def folds_by_seed(
    data: Dataset, folds: list[Fold], config: FinetuneConfig, seeds: int
) -> dict[int, list[Fold]]:
    """The folds, with training videos drawn for each of `seeds` seeds from `config.seed` up."""
    numbers = [(config.seed + offset) % 2**32 for offset in range(seeds)]  # NumPy's have 32 bits
    return {
        seed: [draw_training_videos(data, fold, config.train_videos, seed) for fold in folds]
        for seed in numbers
    }


def run_plan(plan: FoldPlan, top: RunFolder, recorder: WarningRecorder) -> FinetuneResult:
    """Train or resume each fold of each seed, and score it. Every rank returns the same result.

    Args:
        top: the output folder. A single seed runs in it, and several run under its `seeds/`.
    """
    dist_ctx = current_dist_context()
    first_folds = plan.folds[plan.config.seed]
    sources = {episode.name: episode.source for episode in plan.dataset.episodes}
    # The number of seeds is not among the inputs, so that a later command can add more.
    inputs = [
        MODEL_INPUT + weights_hash(plan.backbone.network),
        f"folds:{len(first_folds)}",
        *(f"fold:{fingerprint(sources[name])}" for fold in first_folds for name in fold.test),
    ]

    def summary(run: RunFolder, scored: list[ScoredFold]) -> FinetuneResult:
        if not dist_ctx.is_main:
            return dist_ctx.broadcast(cast(FinetuneResult, None))  # this receives rank 0's result
        return dist_ctx.broadcast(
            summarise(run.path, plan.dataset.kind, plan.backbone, scored, recorder.warnings)
        )

    if len(plan.folds) == 1:
        return summary(top, _run_folds(plan, plan.config.seed, top, inputs, recorder))
    scored = []
    with top.locked(plan.config, inputs):
        for number, seed in enumerate(plan.folds, 1):
            recorder.note(f"Seed {seed}, {number} of {len(plan.folds)}.")
            run = top.subfolder(f"seeds/{seed}", run_kind(len(first_folds)))
            of_seed = _run_folds(plan, seed, run, inputs, recorder)
            summary(run, of_seed)
            scored += of_seed
            _mark_as_begun(top)
    return summary(top, scored)


def _run_folds(
    plan: FoldPlan, seed: int, top: RunFolder, inputs: list[str], recorder: WarningRecorder
) -> list[ScoredFold]:
    """The folds of one seed. A single fold runs in `top`, and several run under its `folds/`."""
    seeded = {"seed": seed}
    folds = plan.folds[seed]

    def run_fold(fold: Fold, run: RunFolder) -> ScoredFold:
        stored = current_dist_context().broadcast(run.stored_settings(plan.user_keys))
        config = plan.config_of(stored).model_copy(update=seeded)
        if config.train_videos:
            recorder.note(f"Drawn for {fold.name}: {', '.join(fold.train)}.")
        task = plan.task_of(fold, config, recorder)
        state, tested = task.run(run, model_input=inputs[0])
        finished = progress_of(task.config, state.step, state.seconds) >= 1
        return ScoredFold(fold, seed, run.path / WEIGHTS_FILE, state.step, finished, tested)

    if len(folds) == 1:
        return [run_fold(folds[0], top)]
    scored = []
    with top.locked(plan.config.model_copy(update=seeded), inputs):
        for fold in folds:
            run = top.subfolder(f"folds/{quote(fold.name, '')}", run_kind(1))
            scored.append(run_fold(fold, run))
            _mark_as_begun(top)
    return scored


def _mark_as_begun(run: RunFolder) -> None:
    """Give a folder of runs a train state. From then on, it refuses other settings and inputs."""
    if current_dist_context().is_main:
        run.update(standing=TrainState())


def labelled_videos(
    data: Dataset,
    folds: list[Fold],
    cache: FeatureCache,
    config: FinetuneConfig,
    observer: Observer,
) -> dict[str, LabelledVideo]:
    """The features and labels of every video in `folds`, by name. Features are cached."""
    used = {name for fold in folds for name in (*fold.train, *fold.val, *fold.test)}
    episodes = [episode for episode in data.episodes if episode.name in used]
    # All patch tokens are large, so they are cached only for boxes, or to place a robot's tool.
    needs_tokens = any(_has_boxes(episode) or episode.signals.robot for episode in episodes)
    frozen_extra = "tokens" if needs_tokens else None
    extra = frozen_extra if config.freeze else "pixels"
    sample_rate = sample_rate_of(data, config)
    if not config.sample_rate and sample_rate != data.sample_rate:
        observer.note(
            f"The frames are {1 / sample_rate:g} s apart, so the model samples that often."
        )
    cache.announce([(episode, sample_rate) for episode in episodes], extra)
    videos = {}
    for index, episode in enumerate(episodes):

        def progress(fraction: float, done: int = index) -> None:
            detail = f"video {done + 1} of {len(episodes)}"
            observer.progress("Computing features", done + fraction, len(episodes), detail)

        features = cache.of(episode, sample_rate, extra, progress)
        video = LabelledVideo.of(_as_seen(episode), features, data, sample_rate)
        videos[episode.name] = video
        warn_of_late_inputs(episode.signals, episode.name, video.clock[-1], observer.warn)
    return videos


def _as_seen(episode: Episode) -> Episode:
    """The episode with its boxes as shares of what the model sees: of stereo, that is one eye."""
    if episode.boxes is None:
        return episode
    boxes = boxes_in_eye(episode.boxes.values, episode.source.picture.layout)
    return replace(episode, boxes=replace(episode.boxes, values=boxes))


def _has_boxes(episode: Episode) -> bool:
    return episode.boxes is not None and bool((episode.boxes.values >= 0).any())
