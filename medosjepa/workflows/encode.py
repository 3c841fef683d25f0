"""`encode`: one embedding for each video frame or still image."""

import math
from dataclasses import asdict
from functools import partial
from pathlib import Path

from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.choices import choice
from medosjepa.core.settings.model_names import UNFINISHED_PREFIX
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.files import StrPath, file_hash, require_suffix
from medosjepa.core.storage.outputs import check_outputs
from medosjepa.embeddings.embedding_rows import fused_batches, token_batches
from medosjepa.embeddings.encode_earlier import holds_rows_of
from medosjepa.embeddings.encode_inputs import find_inputs
from medosjepa.embeddings.encode_job import EncodeJob, EncodeResult
from medosjepa.embeddings.store import EMBEDDINGS_FILE, Record
from medosjepa.mcjepa.backbone import Backbone
from medosjepa.medos.model import MedOS
from medosjepa.video.viewing import Viewing
from medosjepa.weights.backbones import locate
from medosjepa.weights.encoders import open_encoder
from medosjepa.weights.store import STARTER, STARTER_FILES, load, model_path, weights_path
from medosjepa.workflows.arguments import Paths, as_paths


@without_tf32()
def encode(
    inputs: Paths,
    *,
    model: StrPath = STARTER,
    out: StrPath | None = None,
    fps: float | None = None,
    features: str = "cls",
    folder_fps: float | None = None,
    layout: str | None = "auto",
    tone: str | None = "auto",
    device: str | None = None,
    observer: Observer | None = None,
) -> EncodeResult:
    """Write an embedding of every frame, or of `fps` frames a second, to an .npz file.

    The same call resumes after a kill, and later encodes only the videos that `out` lacks.
    """
    paths = as_paths(inputs)
    recorder = WarningRecorder(observer)
    torch_device = choose_device(device, recorder.warn)
    if fps is not None and not 0 < fps < math.inf:
        raise UserError(f"--fps is {fps}. Give a rate above 0, or leave it out for every frame.")
    features = choice("--features", features)
    viewing = Viewing.of(layout, tone)
    needs_rates = fps is not None or features == "fused"
    find = partial(find_inputs, paths, folder_fps, viewing, needs_rates, recorder)
    found = find()
    is_own = partial(holds_rows_of, paths, found.sources)
    out = Path(out or default_folder("encode", paths, is_own=is_own) / EMBEDDINGS_FILE)
    require_suffix(out, ".npz")
    check_outputs([out], [*paths, model_path(model)], recorder.note)
    encoder, backbone = open_encoder(model, recorder)
    if features == "salience" and not (backbone and "salience" in backbone.card.trained_heads):
        raise UserError(
            f"{model} has no trained salience head. pretrain gives a ViT one, from video of "
            "4 fps or more, and finetune --no-freeze outdates it. Give a run of pretrain."
        )
    if backbone and backbone.is_untrained and backbone.card.kind == "mcjepa":
        recorder.warn(f"{model} is untrained, so its embeddings are random projections.")
    if backbone and backbone.is_starter:
        recorder.warn(
            "Using the starter model, whose content features have seen no real surgery. For "
            "useful embeddings give --model: a run of pretrain, or facebook/dinov2-small."
        )

    size = encoder.image_size
    if features == "fused":
        fps = _fused_sample_rate(backbone, model, fps, recorder)
        medos = load(model).to(torch_device)
        assert isinstance(medos, MedOS)
        model_hash = file_hash(weights_path(model))
        job = EncodeJob(partial(fused_batches, medos, fps), size, fps, out, recorder)
        job.in_rgb = medos.config.heads.rgb_resize
        job.tells_stills_apart = medos.tells_stills_apart
    else:
        model_hash = encoder.identity()
        encoder.network.to(torch_device)
        job = EncodeJob(partial(token_batches, encoder, features), size, fps, out, recorder)
    record = Record(
        _lasting_name(model), model_hash, features, folder_fps, str(Path.cwd()), **asdict(viewing)
    )
    return job.run(record, paths, found, find)


def _lasting_name(model: StrPath) -> str:
    """A name for the model that is valid from any working folder."""
    path, hub_name = locate(model)
    if hub_name or (isinstance(model, str) and model.lower() in STARTER_FILES):
        return str(model)
    prefix = UNFINISHED_PREFIX if str(model).startswith(UNFINISHED_PREFIX) else ""
    return f"{prefix}{path.resolve()}"


def _fused_sample_rate(
    backbone: Backbone | None, model: StrPath, fps: float | None, observer: Observer
) -> float:
    """The rate in Hz at which to sample fused features. A model that has none is refused."""
    if backbone is None:
        raise UserError(
            f"--features fused needs a fine-tuned model, and {model} is a timm baseline, which "
            "cannot be fine-tuned. Use cls, patch-mean or patches."
        )
    vocabulary = backbone.card.vocabulary
    if vocabulary is None or not backbone.card.steps:
        raise UserError(
            f"--features fused needs a fine-tuned model, and {model} is not one. Run finetune "
            "on it, or use cls or patch-mean."
        )
    if "picture" in vocabulary.without:
        raise UserError(
            f"{model} was fine-tuned without the picture, so its fused features are the same for "
            "every frame. Use cls or patch-mean."
        )
    rate = vocabulary.sample_rate
    if fps not in (None, rate):
        observer.warn(
            f"{model} learned to fuse the motion between frames at {rate:g} fps, and --fps "
            f"{fps:g} shows it other motion. Leave --fps out."
        )
    return fps or rate
