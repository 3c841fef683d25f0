"""`pretrain`: phase 1. Train MC-JEPA on unlabelled video."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from medosjepa.archive.edits import MaskArgument, parse_edits
from medosjepa.compute.devices import choose_device, default_preset, without_tf32
from medosjepa.compute.distributed import init_distributed
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, Silent, WarningRecorder
from medosjepa.core.settings.loading import flatten
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.core.storage.default_paths import default_folder, folder_name
from medosjepa.core.storage.files import StrPath
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.formats.runs import record_to_resume
from medosjepa.formats.settings import open_preset
from medosjepa.mcjepa.backbone import Backbone
from medosjepa.preparing.footage import find_footage
from medosjepa.pretraining.run import Choices, PretrainResult, PretrainRun, keeps_no_pictures
from medosjepa.pretraining.task import PretrainInputs
from medosjepa.probing.tracked_probe import tracked_probe
from medosjepa.training.run_folder import RunFolder
from medosjepa.weights.backbones import open_backbone
from medosjepa.weights.default_start import default_start_name, fetch_default_start
from medosjepa.weights.starter import take_starters_refiner
from medosjepa.workflows.arguments import Paths, as_paths, training_overrides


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
            out = out or _default_folder(paths, init, teacher, no_pictures)
            folder = RunFolder(Path(out), "pretrain", record_to_resume)
            no_pictures = keeps_no_pictures(folder, no_pictures)
            footage = None
            if paths and dist_ctx.is_main:  # a mistyped path need not wait for a download
                footage = find_footage(paths, folder_fps, edits, exclude, recorder)
        # The ranks' cards and caches may differ, and all must train the same model.
        choices = Choices("", None, None)
        if dist_ctx.is_main:
            may_adapt = bool(paths) and not _names_a_model(overrides)
            choices = _choose_start(
                folder, preset, init, teacher, may_adapt, torch_device, recorder
            )
        choices = dist_ctx.broadcast(choices)
        with dist_ctx.main_process_first():
            start = open_backbone(choices.init, recorder) if choices.init else None
            taught_by = _open_teacher(teacher, recorder) if teacher else None
        run = PretrainRun(folder, choices, start, taught_by, torch_device, recorder)
        run.configure(open_preset(choices.preset, PretrainConfig), overrides, bool(paths))
        labelled = read_dataset(Path(probe), recorder.warn) if probe and dist_ctx.is_main else None
        used = run.prepare(footage, no_pictures)
        score = None
        if labelled:
            origins = [start, taught_by]
            score = tracked_probe(labelled, used.copies, origins, run.learns_timelines, recorder)
        inputs = PretrainInputs(used, start, taught_by, score, take_starters_refiner)
        return run.train(inputs)


def _choose_start(
    run: RunFolder,
    preset: StrPath | None,
    init: StrPath | None,
    teacher: StrPath | None,
    may_adapt: bool,
    device: torch.device,
    observer: Observer,
) -> Choices:
    """Fill in the preset and the first weights, where the user named none. Only rank 0 asks.

    Args:
        may_adapt: whether the videos and settings allow a public model as the start.
    """
    named_model = None if _is_random(init) else init
    if preset:
        return Choices(preset, named_model, teacher)
    earlier = run.earlier_defaults()
    preset = (earlier or {}).get("preset") or default_preset(device)
    if init or teacher or not may_adapt:
        return Choices(preset, named_model, teacher, {"preset": preset})
    public = fetch_default_start(preset, observer) if earlier is None else earlier.get("init")
    if public is None:
        return Choices(preset, None, teacher, {"preset": preset}, missed=default_start_name(preset))
    return Choices(preset, public, teacher, {"preset": preset, "init": public})


def _is_random(init: StrPath | None) -> bool:
    """Whether `init` is the word for random weights. A folder of that name is `./random`."""
    return isinstance(init, str) and init.lower() == "random"


def _names_a_model(settings: Mapping[str, Any]) -> bool:
    """Whether settings give a shape, or generated scenes, on which there is nothing to adapt."""
    return any(key.startswith("model.") or key == "data.generated" for key in flatten(settings))


def _open_teacher(teacher: StrPath, observer: Observer) -> Backbone:
    backbone = open_backbone(teacher, observer)
    if backbone.is_untrained or backbone.is_starter:
        raise UserError(
            f"{teacher} is untrained or a starter, so it has nothing to teach. Give --teacher a "
            "public model such as facebook/dinov2-small, or a run that adapted one."
        )
    return backbone


def _default_folder(
    paths: list[Path], init: StrPath | None, teacher: StrPath | None, no_pictures: bool
) -> Path:
    paths = paths or [Path("generated")]
    named = {"from": None if _is_random(init) else init, "taught-by": teacher}
    models = {word: Path(model) for word, model in named.items() if model}
    names = [folder_name("pretrain", paths), *(folder_name(w, [m]) for w, m in models.items())]
    # Without pictures, the folder's own name must not be a video's.
    name = "pretrain-no-pictures" if no_pictures else "-".join(names)
    return default_folder("pretrain", [*paths, *models.values()], name=name)
