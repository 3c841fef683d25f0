"""`finetune`: phase 2. Train MedOS on labelled episodes, and score it on held-out videos."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medosjepa.compute.devices import choose_device, default_preset, device_name, without_tf32
from medosjepa.compute.distributed import init_distributed
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, Silent, WarningRecorder
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.loading import build_config, flatten, read_finetune_preset
from medosjepa.core.storage.default_paths import (
    default_folder,
    feature_cache_folder,
    folder_name,
    safe_name,
)
from medosjepa.core.storage.files import StrPath
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.datasets.splits import draw_training_videos, make_folds
from medosjepa.evaluation.leakage import warn_of_leaks
from medosjepa.features.feature_cache import FeatureCache
from medosjepa.finetuning.cross_validation import FoldPlan, labelled_videos, run_folder, run_plan
from medosjepa.finetuning.results import FinetuneResult
from medosjepa.training.batch_size import fit_batch_to_world_size
from medosjepa.weights.backbones import backbone_name, open_backbone
from medosjepa.workflows.arguments import split_names, training_overrides, user_set_keys
from medosjepa.workflows.reading_flags import Columns, reading_from_flags, reading_of_run

_MAX_SEEDS = 100


@without_tf32()
def finetune(
    dataset: StrPath,
    *,
    model: StrPath,
    out: StrPath | None = None,
    freeze: bool | None = None,
    split: str | None = None,
    test: str | Sequence[str] = (),
    val: str | Sequence[str] = (),
    train_videos: int | None = None,
    label_fraction: float | None = None,
    without: str | Sequence[str] = (),
    preset: StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    steps: int | None = None,
    max_minutes: float | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    seed: int | None = None,
    seeds: int = 1,
    device: str | None = None,
    labels: StrPath | None = None,
    columns: Columns = None,
    time_unit: str | None = None,
    label_fps: float | None = None,
    folder_fps: float | None = None,
    layout: str | None = None,
    tone: str | None = None,
    observer: Observer | None = None,
) -> FinetuneResult:
    """Train MedOS on a labelled dataset, and score it. The same call resumes its run."""
    if not 1 <= seeds <= _MAX_SEEDS:
        raise UserError(f"--seeds is {seeds}. Give a number of runs from 1 to {_MAX_SEEDS}.")
    overrides = training_overrides(
        settings,
        freeze=freeze,
        train_videos=train_videos,
        label_fraction=label_fraction,
        without=sorted(split_names(without)) or None,
        steps=steps,
        max_minutes=max_minutes,
        batch_size=batch_size,
        workers=workers,
        seed=seed,
    )
    with init_distributed(choose_device(device)) as (dist_ctx, torch_device):
        recorder = WarningRecorder(observer if dist_ctx.is_main else Silent())
        by_device = () if preset else flatten(read_finetune_preset("base"))  # the heads' sizes
        # The ranks' cards may differ, and all must train the same model.
        preset = preset or dist_ctx.broadcast(default_preset(torch_device))
        defaults = read_finetune_preset(preset)
        user_keys = user_set_keys(preset, defaults, overrides)
        fresh_config = build_config(FinetuneConfig, defaults, overrides)
        count = fresh_config.train_videos
        out = Path(out or _default_out(Path(dataset), model, count, seeds))
        flags = reading_from_flags(labels, columns, time_unit, label_fps, folder_fps, layout, tone)
        overrides |= reading_of_run(out, fresh_config.reading, flags, recorder.note)
        reading = build_config(FinetuneConfig, defaults, overrides).reading
        with dist_ctx.main_process_first():
            data = read_dataset(Path(dataset), recorder.warn, reading)
            data.note_assumptions(recorder.note)
            folds = make_folds(data, split, split_names(test), split_names(val), recorder.warn)
            run = run_folder(out, len(folds), seeds)
        folds_by_seed = {
            each: [draw_training_videos(data, fold, count, each) for fold in folds]
            for each in _seeds_from(fresh_config.seed, seeds)
        }
        all_folds = [fold for drawn in folds_by_seed.values() for fold in drawn]
        stored = dist_ctx.broadcast(run.stored_settings(user_keys, by_device))
        # A resumed run keeps its stored settings. Only those that differ are set explicitly,
        # because a fold derives some settings if they are left unset.
        fresh_settings = flatten(dict(fresh_config))
        resumed = {key: value for key, value in stored.items() if value != fresh_settings[key]}
        config = build_config(FinetuneConfig, defaults, resumed, overrides)
        config = fit_batch_to_world_size(
            config, dist_ctx.world_size, {*user_keys, *stored}, recorder.note
        )
        resumed["batch_size"] = config.batch_size
        with dist_ctx.main_process_first():
            run.check_settings(config)
            backbone = open_backbone(run.own_model(model), recorder)
            if config.heads.design > 1 and "salience" not in backbone.card.trained_heads:
                backbone.network.drop_salience()
            backbone.network.to(torch_device)
            recorder.note(
                f"Preset {preset} on {device_name(torch_device)}. {data.kind}: "
                f"{len(data.episodes)} videos, {len(folds)} fold(s), the backbone {backbone.name} "
                f"{'frozen' if config.freeze else 'trained too'}."
            )
            warn_of_leaks(data, all_folds, {"The backbone": backbone.card}, recorder)
            size = backbone.network.config.image_size
            cache = FeatureCache(
                feature_cache_folder(), size, backbone.network, recorder, config.precision
            )
            videos = labelled_videos(data, all_folds, cache, config, recorder)

        def config_of(fold_settings: Mapping[str, Any]) -> FinetuneConfig:
            return build_config(FinetuneConfig, defaults, resumed, fold_settings, overrides)

        plan = FoldPlan(data, folds_by_seed, videos, backbone, config, config_of, user_keys)
        return run_plan(plan, run, recorder)


def _seeds_from(first: int, count: int) -> list[int]:
    return [(first + number) % 2**32 for number in range(count)]  # NumPy's seeds have 32 bits


def _default_out(dataset: Path, model: StrPath, train_videos: int | None, seeds: int) -> Path:
    """The default run folder. Runs that are made to be compared get one each."""
    parts = [folder_name("finetune", [dataset])]
    inputs = [dataset]
    if train_videos or seeds > 1:
        parts.append(safe_name(backbone_name(model)))
        inputs.append(Path(model))
    if train_videos:
        parts.append(f"{train_videos}-videos")
    if seeds > 1:
        parts.append("seeds")
    return default_folder("finetune", inputs, name="-".join(parts))
