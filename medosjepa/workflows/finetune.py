"""`finetune`: phase 2. Train MedOS on labelled episodes, and score it on held-out videos."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medosjepa.compute.devices import choose_device, default_preset, device_name
from medosjepa.compute.distributed import init_distributed
from medosjepa.core.config import FinetuneConfig
from medosjepa.core.config_loader import build_config, read_finetune_preset
from medosjepa.core.files import StrPath
from medosjepa.core.observer import Observer, Silent, WarningRecorder
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.datasets.splits import make_folds
from medosjepa.evaluation.leakage import warn_of_leaks
from medosjepa.finetuning.cross_validation import (
    FinetuneResult,
    FoldPlan,
    labelled_videos,
    run_folds,
)
from medosjepa.inference.feature_cache import FeatureCache
from medosjepa.training.run_folder import RunFolder
from medosjepa.weights.backbones import open_backbone
from medosjepa.workflows.arguments import (
    default_folder,
    feature_cache_folder,
    fit_batch_to_world_size,
    split_names,
    training_overrides,
    user_set_keys,
)
from medosjepa.workflows.reading_flags import Columns, reading_from_flags, reading_of_run


def finetune(
    dataset: StrPath,
    *,
    model: StrPath,
    out: StrPath | None = None,
    freeze: bool | None = None,
    split: str | None = None,
    test: str | Sequence[str] = (),
    val: str | Sequence[str] = (),
    label_fraction: float | None = None,
    without: str | Sequence[str] = (),
    preset: StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    steps: int | None = None,
    max_minutes: float | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    labels: StrPath | None = None,
    columns: Columns = None,
    time_unit: str | None = None,
    label_fps: float | None = None,
    folder_fps: float | None = None,
    observer: Observer | None = None,
) -> FinetuneResult:
    """Train MedOS on a labelled dataset, and score it. The same call resumes its run."""
    overrides = training_overrides(
        settings,
        freeze=freeze,
        label_fraction=label_fraction,
        without=sorted(split_names(without)) or None,
        steps=steps,
        max_minutes=max_minutes,
        batch_size=batch_size,
        workers=workers,
        seed=seed,
    )
    out = Path(out or default_folder("finetune", [Path(dataset)]))
    with init_distributed(choose_device(device)) as (dist_ctx, torch_device):
        recorder = WarningRecorder(observer if dist_ctx.is_main else Silent())
        # The ranks' cards may differ, and all must train the same model.
        preset = preset or dist_ctx.broadcast(default_preset(torch_device))
        defaults = read_finetune_preset(preset)
        user_keys = user_set_keys(preset, defaults, overrides)
        fresh_config = build_config(FinetuneConfig, defaults, overrides)
        flags = reading_from_flags(labels, columns, time_unit, label_fps, folder_fps)
        overrides |= reading_of_run(out, fresh_config.reading, flags, recorder.note)
        reading = build_config(FinetuneConfig, defaults, overrides).reading
        with dist_ctx.main_process_first():
            data = read_dataset(Path(dataset), recorder.warn, reading)
            folds = make_folds(data, split, split_names(test), split_names(val), recorder.warn)
            run = RunFolder(out, "cross-validation" if len(folds) > 1 else "finetune")
        stored = dist_ctx.broadcast(run.stored_settings(user_keys))
        # A resumed run keeps its stored settings. Only those that differ are set explicitly,
        # because a fold derives some settings if they are left unset.
        resumed = {
            key: value for key, value in stored.items() if value != getattr(fresh_config, key)
        }
        config = build_config(FinetuneConfig, defaults, resumed, overrides)
        config = fit_batch_to_world_size(
            config, dist_ctx.world_size, {*user_keys, *stored}, recorder.note
        )
        resumed["batch_size"] = config.batch_size
        with dist_ctx.main_process_first():
            run.check_settings(config)
            backbone = open_backbone(run.own_model(model), recorder)
            backbone.network.to(torch_device)
            recorder.note(
                f"Preset {preset} on {device_name(torch_device)}. {data.kind}: "
                f"{len(data.episodes)} videos, {len(folds)} fold(s), the backbone "
                f"{'frozen' if config.freeze else 'trained too'}."
            )
            warn_of_leaks(data, folds, {"The backbone": backbone.card}, recorder)
            size = backbone.network.config.image_size
            cache = FeatureCache(
                feature_cache_folder(), size, backbone.network, recorder, config.precision
            )
            videos = labelled_videos(data, folds, cache, config, recorder)

        def config_of(fold_settings: Mapping[str, Any]) -> FinetuneConfig:
            return build_config(FinetuneConfig, defaults, resumed, fold_settings, overrides)

        plan = FoldPlan(data, folds, videos, backbone, config, config_of, user_keys)
        return run_folds(plan, run, recorder)
