"""`probe`: compare encoders by linear and k-NN probes on their frozen features."""

import os
from collections.abc import Sequence
from pathlib import Path

from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.model_card import START_FILE, WEIGHTS_FILE, ModelCard
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.config import ModelConfig
from medosjepa.core.storage.files import StrPath
from medosjepa.datasets.masks.reading import holds_masks, read_masks
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.probing.candidates import Candidate, with_controls
from medosjepa.probing.comparison import compare_encoders
from medosjepa.probing.frozen_probe import MAX_FRAMES, probe_folds
from medosjepa.probing.probe_report import ProbeResult
from medosjepa.weights.backbones import locate, open_backbone
from medosjepa.weights.encoders import open_encoder
from medosjepa.weights.importing import surgical
from medosjepa.weights.store import model_path
from medosjepa.workflows.arguments import split_names
from medosjepa.workflows.reading_flags import Columns, reading_from_flags


@without_tf32()
def probe(
    dataset: StrPath,
    *,
    model: StrPath | Sequence[StrPath],
    split: str | None = None,
    test: str | Sequence[str] = (),
    max_frames: int = MAX_FRAMES,
    out: StrPath | None = None,
    device: str | None = None,
    labels: StrPath | None = None,
    columns: Columns = None,
    time_unit: str | None = None,
    label_fps: float | None = None,
    folder_fps: float | None = None,
    layout: str | None = None,
    tone: str | None = None,
    observer: Observer | None = None,
) -> ProbeResult:
    """Score the frozen features of one or more models, and save the scores in `out` if given.

    Labelled videos score each frame's embedding, and a folder of masks the patch tokens.
    """
    recorder = WarningRecorder(observer)
    torch_device = choose_device(device, recorder.warn)
    models = [model] if isinstance(model, str | os.PathLike) else list(model)
    if not models:
        raise UserError("No model was given. Name at least one with --model.")
    if max_frames < 1:
        raise UserError(f"--max-frames is {max_frames}. Give 1 or more.")
    root = Path(dataset)
    reading = reading_from_flags(labels, columns, time_unit, label_fps, folder_fps, layout, tone)
    masks = read_masks(root, recorder, max_frames) if not labels and holds_masks(root) else None
    data = masks.as_videos() if masks else read_dataset(root, recorder.warn, reading)
    if masks:
        masks.require_patients()
    else:
        data.note_assumptions(recorder.note)
    folds = probe_folds(data, recorder, split, split_names(test))
    candidates = _candidates(models, recorder)
    folder = None if out is None else Path(out)
    title = f"Probe of {root.resolve().name}"
    return compare_encoders(
        candidates, data, masks, folds, max_frames, torch_device, folder, title, recorder
    )


def _candidates(models: Sequence[StrPath], observer: Observer) -> list[Candidate]:
    """Opens the user's models and those that their runs started from, and adds the control."""
    given = []
    starts = {}
    for name, model in {str(model): model for model in models}.items():
        encoder, backbone = open_encoder(model, observer)
        if backbone:
            card = backbone.card
            path = model_path(Path(name))
            start_file = (path.parent if path.name == WEIGHTS_FILE else path) / START_FILE
            if card.started_from and os.path.isfile(start_file):
                starts[name] = open_backbone(start_file, observer)
        else:  # only its name tells which public sets a timm baseline has seen
            seen = surgical.recognise(locate(name)[0]).sets
            card = ModelCard(model=ModelConfig(), public_sets=list(seen))
        given.append(Candidate(name, "given", encoder, card))
    return with_controls(given, starts)
