"""`finetune`: phase 2. Train MedOS or a segmenter on labels, and score it on held-out patients."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from medosjepa.compute.devices import choose_device, default_preset, device_name, without_tf32
from medosjepa.compute.distributed import init_distributed
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, Silent, WarningRecorder
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.loading import flatten
from medosjepa.core.settings.presets import read_recipe
from medosjepa.core.storage.default_paths import (
    default_folder,
    feature_cache_folder,
    folder_name,
    safe_name,
)
from medosjepa.core.storage.files import StrPath
from medosjepa.datasets.masks.reading import holds_masks, read_masks
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.datasets.segmentation import MaskDataset
from medosjepa.datasets.splits import ALL, make_folds
from medosjepa.evaluation.leakage import warn_of_leaks
from medosjepa.features.feature_cache import FeatureCache
from medosjepa.finetuning.cross_validation import (
    FoldPlan,
    TaskOf,
    config_builder,
    folds_by_seed,
    labelled_videos,
    run_kind,
    run_plan,
)
from medosjepa.finetuning.mask_task import MaskInputs, MaskTask
from medosjepa.finetuning.results import FinetuneResult
from medosjepa.finetuning.rivals import RIVALS
from medosjepa.finetuning.task import FinetuneTask
from medosjepa.formats.runs import record_to_resume
from medosjepa.formats.settings import open_preset
from medosjepa.training.run_folder import RunFolder
from medosjepa.video.frames import NoVideo
from medosjepa.weights.backbones import backbone_name, no_backbone, open_backbone
from medosjepa.weights.store import load, load_segmenter
from medosjepa.workflows.arguments import split_names, training_overrides
from medosjepa.workflows.reading_flags import Columns, reading_from_flags, reading_of_run

_MAX_SEEDS = 100


@without_tf32()
def finetune(
    dataset: StrPath,
    *,
    model: StrPath | None = None,
    signals: str | Sequence[str] = (),
    out: StrPath | None = None,
    freeze: bool | None = None,
    split: str | None = None,
    test: str | Sequence[str] = (),
    val: str | Sequence[str] = (),
    train_videos: int | None = None,
    label_fraction: float | None = None,
    without: str | Sequence[str] = (),
    baselines: str | Sequence[str] = (),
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
    """Train MedOS on labelled videos, or a segmenter on masks. The same call resumes its run.

    `signals` names columns of the tables that are inputs. Without any video, no `model` is needed.
    """
    if not 1 <= seeds <= _MAX_SEEDS:
        raise UserError(f"--seeds is {seeds}. Give a number of runs from 1 to {_MAX_SEEDS}.")
    rivals = [*dict.fromkeys(name.lower() for name in split_names(baselines))]
    if unknown := [name for name in rivals if name not in RIVALS]:
        raise UserError(f"--baselines names {unknown[0]}. Use any of {', '.join(RIVALS)}.")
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
        # The heads' sizes follow the device by default, and a run keeps them on another.
        by_device = () if preset else flatten(open_preset("base", FinetuneConfig).size)
        # The ranks' cards may differ, and all must train the same model.
        preset = preset or dist_ctx.broadcast(default_preset(torch_device))
        defaults = open_preset(preset, FinetuneConfig)
        has_masks = not (labels or signals) and holds_masks(Path(dataset))
        if has_masks and rivals:
            raise UserError("--baselines are models over time, and masks have none. Leave it out.")
        if has_masks:
            defaults = replace(defaults, recipe=read_recipe("masks"))
        user_keys = defaults.user_keys(overrides)
        asked = defaults.resolve(FinetuneConfig, overrides)
        out = Path(out or _default_out(Path(dataset), model, asked.train_videos, seeds))
        flags = reading_from_flags(
            labels, columns, time_unit, label_fps, folder_fps, layout, tone, signals
        )
        overrides |= reading_of_run(out, asked.reading, flags, recorder.note)
        reading = defaults.resolve(FinetuneConfig, overrides).reading
        with dist_ctx.main_process_first():
            masks = read_masks(Path(dataset), recorder) if has_masks else None
            if masks:
                _check_masks(masks, asked, is_split=(split or "").lower() != ALL or bool(val))
                data = masks.as_videos()
            else:
                data = read_dataset(Path(dataset), recorder.warn, reading)
                data.note_assumptions(recorder.note)
            folds = make_folds(data, split, split_names(test), split_names(val), recorder.warn)
            run = RunFolder(out, run_kind(len(folds), seeds), record_to_resume)
        if not masks and all(isinstance(each.source, NoVideo) for each in data.episodes):
            if model:
                recorder.note(f"No episode has a video, so {model} is not used.")
            model, overrides["without"] = None, sorted({*asked.without, "picture"})
        elif not model:
            raise UserError("Give --model: a pretrained run, or a public ViT's name.")
        drawn = folds_by_seed(data, folds, asked, seeds)
        all_folds = [fold for of_seed in drawn.values() for fold in of_seed]
        stored = dist_ctx.broadcast(run.stored_settings(user_keys, by_device))
        config_of = config_builder(defaults, overrides, stored, recorder.note)
        config = config_of({})
        with dist_ctx.main_process_first():
            run.check_settings(config)
            backbone = open_backbone(model, recorder) if model else no_backbone()
            if "salience" not in backbone.card.trained_heads:
                backbone.network.drop_salience()
            backbone.network.to(torch_device)
            state = "frozen" if config.freeze else "trained too"
            recorder.note(
                f"Preset {preset} on {device_name(torch_device)}. {data.kind}: "
                f"{len(data.episodes)} {'patients' if masks else 'videos'}, {len(folds)} fold(s), "
                + (f"the backbone {backbone.name} {state}." if model else "signals alone.")
            )
            warn_of_leaks(data, all_folds, {"The backbone": backbone.card}, recorder)
            task_of: TaskOf
            if masks:
                start = load_segmenter(model) if model and backbone.card.masks else None
                task_of = partial(MaskTask, MaskInputs(masks, backbone, start, load_segmenter))
            else:
                size = backbone.network.config.image_size
                tested = {name for fold in all_folds for name in fold.test}
                cache = FeatureCache(
                    feature_cache_folder(),
                    size,
                    backbone.network,
                    recorder,
                    config.precision,
                    tested,
                )
                videos = labelled_videos(data, all_folds, cache, config, recorder)
                task_of = partial(FinetuneTask, data, videos, backbone, load, rivals)
        plan = FoldPlan(data, drawn, task_of, backbone, config, config_of, user_keys)
        return run_plan(plan, run, recorder)


def _check_masks(masks: MaskDataset, config: FinetuneConfig, is_split: bool) -> None:
    if is_split:
        masks.require_patients()
    if config.without:
        raise UserError("--without hides an input of MedOS, and a segmenter has only the picture.")
    if len(masks.classes) < 2:
        raise UserError(f"The masks have only the class {masks.classes[0]}. Check their export.")


def _default_out(
    dataset: Path, model: StrPath | None, train_videos: int | None, seeds: int
) -> Path:
    """The default run folder. Runs that are made to be compared get one each."""
    parts = [folder_name("finetune", [dataset])]
    inputs = [dataset]
    if model and (train_videos or seeds > 1):
        parts.append(safe_name(backbone_name(model)))
        inputs.append(Path(model))
    if train_videos:
        parts.append(f"{train_videos}-videos")
    if seeds > 1:
        parts.append("seeds")
    return default_folder("finetune", inputs, name="-".join(parts))
