"""`encode`: one embedding for each video frame or still image."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.choices import choice
from medosjepa.core.settings.model_names import UNFINISHED_PREFIX
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.disk import free_bytes
from medosjepa.core.storage.editable_files import file_hash
from medosjepa.core.storage.files import StrPath, cannot_write, check_outputs, require_suffix
from medosjepa.embeddings.embedding_rows import embed, fused_batches, token_batches
from medosjepa.embeddings.encode_earlier import (
    holds_rows_of,
    in_earlier_order,
    parts_out_of_reach,
    without_kept,
)
from medosjepa.embeddings.encode_inputs import find_inputs, plan_parts
from medosjepa.embeddings.encode_job import EncodeJob
from medosjepa.embeddings.finished_parts import finished_parts, saved_bytes
from medosjepa.embeddings.store import EMBEDDINGS_FILE, Part, Record, mapped_rows
from medosjepa.mcjepa.backbone import Backbone
from medosjepa.mcjepa.frozen import FrozenEncoder
from medosjepa.medos.model import MedOS
from medosjepa.video.frames import Source, UnreadableSource
from medosjepa.video.images import ImageSequence
from medosjepa.video.viewing import Viewing
from medosjepa.weights.backbones import locate
from medosjepa.weights.encoders import open_encoder
from medosjepa.weights.store import (
    STARTER,
    STARTER_FILES,
    load,
    model_path,
    weights_path,
)
from medosjepa.workflows.arguments import Paths, as_paths

_LARGE_BYTES = 500_000_000  # a larger file of dense features is announced before it is written
_ROWS_VERSION = 1  # it is in every part's key. Raise it when the same input would give other rows


@dataclass(frozen=True)
class EncodeResult:
    out: Path
    features: str  # cls, patch-mean, patches, salience or fused
    rows: int
    width: int  # the embedding's dimension; 1 for salience
    grid: list[int] | None  # for patches and salience, the rows and columns of patches: [h, w]
    skipped: dict[str, str]  # the reason, by source name
    warnings: list[str]
    embedding: np.ndarray = field(repr=False)  # (rows, width), (rows, h, w, width) or (rows, h, w)
    source: np.ndarray = field(repr=False)  # (rows,), the name of each row's source
    frame: np.ndarray = field(repr=False)  # (rows,), frame numbers
    time: np.ndarray = field(repr=False)  # (rows,), seconds
    duplicates: dict[str, str]  # for each video that is left out, the one that it repeats
    encoded: int  # the sources that this call encoded
    reused: int  # those whose rows an earlier call had made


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
    if features == "salience":
        _check_salience(backbone, model)
    if backbone and backbone.is_untrained and backbone.card.kind == "mcjepa":
        recorder.warn(f"{model} is untrained, so its embeddings are random projections.")
    if backbone and backbone.is_starter:
        recorder.warn(
            "Using the starter model, whose content features have seen no real surgery. For "
            "useful embeddings give --model: a run of pretrain, or facebook/dinov2-small."
        )

    is_relative = False  # whether appearance is seen relative to the video so far
    in_rgb = False  # whether frames are resized after their conversion, as for `predict`
    if features == "fused":
        fps = _fused_sample_rate(backbone, model, fps, recorder)
        medos = load(model).to(torch_device)
        assert isinstance(medos, MedOS)
        is_relative = medos.config.heads.makes_stills_alike
        in_rgb = bool(medos.config.heads.rgb_resize)
        model_hash = file_hash(weights_path(model))
        to_rows = partial(fused_batches, medos, fps)
    else:
        model_hash = encoder.identity()
        encoder.network.to(torch_device)
        to_rows = partial(token_batches, encoder, features)
    rate = fps and float(fps)  # 1 and 1.0 must give one key
    settings = f"{_ROWS_VERSION} {model_hash} {features} {rate}"
    plan = plan_parts(found, settings, recorder)
    if features in ("patches", "salience"):
        sources = [source for planned in plan for source in planned.sources]
        _check_size(encoder, features, _expected_rows(sources, fps), out, recorder)

    with finished_parts(out, recorder.note) as finished:
        kept = parts_out_of_reach(finished, plan, paths, settings, recorder)
        job = EncodeJob(
            finished,
            to_rows,
            fps,
            lambda frame: frame.model_input(encoder.image_size, in_rgb),
            recorder,
        )
        parts = job.run(without_kept(plan, kept))
        if job.is_plan_outdated:  # only once, since a video that is being recorded keeps changing
            found = find()
            plan = plan_parts(found, settings, recorder)
            kept = parts_out_of_reach(finished, plan, paths, settings, recorder)
            parts = job.run(without_kept(plan, kept))
        skipped = found.skipped | job.skipped
        if not (parts or kept):
            name, reason = next(iter(skipped.items()))
            raise UnreadableSource(name, reason, "Give a video or picture that opens elsewhere.")
        parts = in_earlier_order(parts, kept, finished.earlier_sources)
        record = Record(_lasting_name(model), model_hash, features, folder_fps, str(Path.cwd()))
        finished.join(replace(record, parts=parts, settings=settings, **asdict(viewing)))
    try:
        arrays = mapped_rows(out)
    except OSError as error:
        raise cannot_write(out.parent, error) from error
    if is_relative:
        _warn_of_single_samples(parts, recorder)
    for name, reason in skipped.items():
        recorder.warn(f"Skipped {name}: {reason}.")
    rows, *grid, width = arrays.embedding.shape + ((1,) if features == "salience" else ())
    return EncodeResult(
        out,
        features,
        rows,
        width,
        grid or None,
        skipped,
        recorder.warnings,
        *arrays,
        duplicates=found.duplicates,
        encoded=_count_sources(part for part in parts if part.key in job.encoded),
        reused=_count_sources(part for part in parts if part.key not in job.encoded),
    )


def _count_sources(parts: Iterable[Part]) -> int:
    return sum(len(part.counts) - part.counts.count(0) for part in parts)


def _lasting_name(model: StrPath) -> str:
    """What names the same model from any folder."""
    path, hub_name = locate(model)
    if hub_name or (isinstance(model, str) and model.lower() in STARTER_FILES):
        return str(model)
    prefix = UNFINISHED_PREFIX if str(model).startswith(UNFINISHED_PREFIX) else ""
    return f"{prefix}{path.resolve()}"


def _warn_of_single_samples(parts: list[Part], observer: Observer) -> None:
    if count := sum(part.counts.count(1) for part in parts):
        observer.warn(
            f"{count} input(s) are a single picture, and all such get the same "
            "fused features: this model sees appearance relative to the video so far. Use cls, or "
            "fine-tune again into a new folder."
        )


def _expected_rows(sources: list[Source], fps: float | None) -> int:
    """An estimate of the number of samples, without decoding. A video of unknown length adds 0."""
    rows = 0
    for source in sources:
        if fps and isinstance(source, ImageSequence):  # its frame numbers may have gaps
            rows += len(source.sample_intervals(fps))
            continue
        with suppress(UnreadableSource):  # it is reported when its turn comes
            share = min(fps / source.frame_rate(), 1) if fps else 1
            rows += math.ceil((source.expected_frames() or 0) * share)
    return rows


def _check_salience(backbone: Backbone | None, model: StrPath) -> None:
    if backbone is None or "salience" not in backbone.card.trained_heads:
        raise UserError(
            f"{model} has no trained salience head. pretrain gives a ViT one, from video of "
            "4 fps or more, and finetune --no-freeze outdates it. Give a run of pretrain."
        )


def _check_size(
    encoder: FrozenEncoder, features: str, rows: int, out: Path, observer: Observer
) -> None:
    """State the size of a large file, and refuse one that the disk cannot hold."""
    size = encoder.image_size
    blank = torch.zeros(1, 3, size, size, device=encoder.device)
    tokens = embed(encoder, blank, features)[0]
    total = rows * tokens.nbytes
    shape = " x ".join(map(str, tokens.shape))
    statement = f"About {rows:,} frames of {shape} values will take {total / 1e9:,.1f} GB"
    folder = out.absolute().parent
    free = free_bytes(folder)
    if 2 * total > free + saved_bytes(out):  # the parts are saved, and then joined
        raise UserError(
            f"{statement}, and twice that while they are written, but {folder} has "
            f"{free / 1e9:,.1f} GB free. Lower --fps, or choose another disk with --out."
        )
    if total > _LARGE_BYTES:
        observer.note(f"{statement}, and twice that while they are written. --fps takes fewer.")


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
