"""`encode`: one embedding for each frame or picture."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from medosjepa.data.discovery import Found, discover, natural_order
from medosjepa.data.frames import Pixels, Source, UnreadableSource, at_rate
from medosjepa.data.tensors import to_tensor
from medosjepa.devices import choose_device
from medosjepa.errors import UserError
from medosjepa.files import StrPath, atomic_path, refuse_to_overwrite
from medosjepa.io.backbones import open_backbone
from medosjepa.observer import Observer, WarningRecorder
from medosjepa.workflows.arguments import Paths, as_paths, default_folder

_BATCH = 32


@dataclass(frozen=True)
class EncodeResult:
    out: Path
    rows: int
    width: int
    skipped: dict[str, str]
    warnings: list[str]
    embedding: np.ndarray = field(repr=False)  # (rows, width)
    source: np.ndarray = field(repr=False)
    frame: np.ndarray = field(repr=False)
    time: np.ndarray = field(repr=False)


def encode(
    inputs: Paths,
    *,
    model: StrPath,
    out: StrPath | None = None,
    fps: float | None = None,
    folder_fps: float = 1.0,
    device: str | None = None,
    observer: Observer | None = None,
) -> EncodeResult:
    """Write the CLS token of every frame, or of `fps` frames a second, to an .npz file."""
    paths, recorder, target = as_paths(inputs), WarningRecorder(observer), choose_device(device)
    out = Path(out or default_folder("encode", paths) / "embeddings.npz")
    if out.suffix.lower() != ".npz":
        raise UserError(f"{out} is not the name of a NumPy archive. End it in .npz.")
    if fps is not None and not 0 < fps < math.inf:
        raise UserError(f"--fps is {fps}. Give a rate above 0, or leave it out for every frame.")
    refuse_to_overwrite([out], [*paths, Path(model)])
    found = _find_inputs(paths, folder_fps)
    backbone = open_backbone(model)
    network = backbone.network.to(target)
    if backbone.card and backbone.card.kind == "mcjepa" and not backbone.card.steps:
        recorder.warn(f"{model} is untrained, so its embeddings are random projections.")

    embeddings: list[np.ndarray] = []
    rows: list[tuple[str, int, float]] = []
    frames = _frames(found, fps, network.config.image_size, recorder)
    while batch := list(itertools.islice(frames, _BATCH)):
        with torch.inference_mode():
            pictures = to_tensor([pixels for _, pixels in batch], target)
            # A copy, because the token is a view that would keep a whole batch's tokens alive.
            embeddings.append(network.encode(pictures).cpu().numpy().copy())
        rows += [row for row, _ in batch]
    if not rows:
        name, reason = next(iter(found.skipped.items()))
        raise UnreadableSource(name, reason, "Give a video or picture that opens elsewhere.")
    for name, reason in found.skipped.items():
        recorder.warn(f"Skipped {name}: {reason}.")

    embedding = np.concatenate(embeddings)
    source, frame, time = map(np.array, zip(*rows, strict=True))
    with atomic_path(out) as partial, partial.open("wb") as file:
        np.savez(file, embedding=embedding, source=source, frame=frame, time=time)
    count, width = embedding.shape
    return EncodeResult(
        out, count, width, found.skipped, recorder.warnings, embedding, source, frame, time
    )


def _find_inputs(paths: list[Path], folder_fps: float) -> Found:
    """The sources in the order that the paths were given, with pictures among the footage."""
    inputs = Found()
    for path in paths:
        found = discover([path], folder_fps)
        if found.prepared:
            raise UserError(f"{path} holds cropped training copies. Encode the source videos.")
        if not (found.footage or found.stills or found.skipped):
            raise UserError(f"No video or picture was found in {path}. Check the path.")
        sources: list[Source] = found.footage + found.stills
        inputs.footage += sorted(sources, key=lambda source: natural_order(source.name))
        inputs.skipped |= found.skipped
    return inputs


def _frames(
    found: Found, fps: float | None, size: int, observer: Observer
) -> Iterator[tuple[tuple[str, int, float], Pixels]]:
    """Each frame squeezed whole to the model's size. Sources that fail go to `found.skipped`."""
    count = 0
    for index, source in enumerate(found.footage):
        try:
            expected = source.expected_frames() or math.inf
            for frame in at_rate(source.frames(observer.warn), fps):
                yield (source.name, frame.number, frame.time), frame.pixels((size, size))
                count += 1
                done = index + min(frame.number / expected, 0.99)
                observer.progress("Encoding", done, len(found.footage), f"{count} frames")
        except UnreadableSource as error:
            found.skipped[source.name] = error.reason
    observer.progress("Encoding", 1, 1, f"{count} frames")
