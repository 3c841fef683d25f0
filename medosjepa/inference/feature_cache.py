"""A disk cache of each episode's samples, and of a backbone's features of them."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from medosjepa.core.files import ensure_folder
from medosjepa.core.observer import Observer
from medosjepa.datasets.episode import Episode
from medosjepa.inference.extraction import (
    CHUNK_SIZE,
    Chunk,
    Sample,
    extract_features,
    feature_precision,
)
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.medos.features import FrameFeatures
from medosjepa.video.fingerprint import fingerprint
from medosjepa.video.frames import subsample
from medosjepa.video.images import ImageSequence
from medosjepa.weights.backbones import weights_hash

# This is part of every key. Raise it when the same input would give other features.
_CACHE_VERSION = 2
_INDEX_FILE = "index.json"


class Features:
    """One episode's entry in the cache. Its large arrays are memory-mapped.

    Attributes:
        frames: (n,), the frame number of each sample.
        times: (n,), seconds.
        visual: (n, features), as in `FrameFeatures`. It has no columns if there was no backbone.
        tokens: (n, h, w, width) float16, the patch tokens. None unless they were asked for.
        pixels: (n, size, size, 3) uint8 RGB. None unless they were asked for.
        last_frame: The number of the video's last frame, which need not be a sample.
        last_time: That frame's time, in seconds.
    """

    def __init__(self, folder: Path, video_hash: str) -> None:
        index = json.loads((folder / _INDEX_FILE).read_bytes())
        arrays = {
            name: np.memmap(folder / name, dtype, "r").reshape(-1, *shape)
            for name, (dtype, shape) in index["arrays"].items()
        }
        self.folder = folder
        self.video_hash = video_hash
        self.frames = np.array(arrays["frames"])
        self.times = np.array(arrays["times"])
        self.visual = arrays.get("visual", np.zeros((len(self.frames), 0), np.float32))
        self.tokens = arrays.get("tokens")
        self.pixels = arrays.get("pixels")
        self.last_frame, self.last_time = index["last"]

    def chunks(self, device: torch.device) -> Iterator[Chunk]:
        """The cached features in float32, in chunks like those of `extract_features`."""

        def on_device(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array, device=device).float()

        for start in range(0, len(self.frames), CHUNK_SIZE):
            rows = slice(start, start + CHUNK_SIZE)
            tokens = None if self.tokens is None else on_device(self.tokens[rows])
            features = FrameFeatures(on_device(self.visual[rows]), tokens)
            yield Chunk(self.frames[rows], self.times[rows], features)

    def samples(self) -> Iterator[Sample]:
        """The cached samples, as `extract_features` takes them. The entry must have `pixels`."""
        assert self.pixels is not None
        return zip(self.frames.tolist(), self.times.tolist(), self.pixels, strict=True)


class FeatureCache:
    """A folder with one entry for each backbone, precision, video, sample rate and extra array.

    Args:
        size: The side of the square to which frames are resized, in pixels.
        backbone: If None, the entries hold the samples and no features.
    """

    def __init__(
        self,
        root: Path,
        size: int,
        backbone: MCJEPA | None,
        observer: Observer,
        precision: str = "float32",
    ) -> None:
        self._root = root
        self._size = size
        self._backbone = backbone
        self._observer = observer
        self._precision = precision
        if backbone is None:
            self._extractor_key = f"{size} px"
        else:
            self._extractor_key = (
                f"{weights_hash(backbone)} {feature_precision(backbone, precision)}"
            )

    def of(
        self, episode: Episode, rate: float, extra: str | None, progress: Callable[[float], None]
    ) -> Features:
        """An episode's entry, which is computed first if the cache lacks it.

        Args:
            rate: Samples a second.
            extra: What to keep besides the pooled features: "tokens", "pixels" or None.
            progress: Called with the fraction of the video that has been decoded.
        """
        video_hash = fingerprint(episode.source)
        key = f"{_CACHE_VERSION} {self._extractor_key} {video_hash} {rate:g} {extra}"
        # The same pictures give other samples at another --folder-fps.
        if isinstance(episode.source, ImageSequence) and episode.source.fps != 1:
            key += f" {episode.source.fps:g} fps"
        folder = self._root / hashlib.sha256(key.encode()).hexdigest()[:24]
        ensure_folder(
            folder,
            lambda partial: self._write(partial, episode, rate, extra, progress),
            self._observer.note,
        )
        return Features(folder, video_hash)

    def _write(
        self,
        folder: Path,
        episode: Episode,
        rate: float,
        extra: str | None,
        progress: Callable[[float], None],
    ) -> None:
        """Decode the video once, and append each array to a raw file that the index describes."""
        expected_frames = episode.source.expected_frames()
        index: dict = {"arrays": {}}
        with ExitStack() as stack:
            names = filter(None, ["frames", "times", "visual", extra])
            files = {name: stack.enter_context((folder / name).open("wb")) for name in names}

            def append(name: str, rows: np.ndarray) -> None:
                index["arrays"][name] = [rows.dtype.str, rows.shape[1:]]
                files[name].write(rows.tobytes())

            def every_frame() -> Iterator:
                for count, frame in enumerate(episode.source.frames(self._observer.warn)):
                    index["last"] = [frame.number, frame.time]
                    progress(min(count / expected_frames, 1) if expected_frames else 0)
                    yield frame

            def samples() -> Iterator[Sample]:
                for frame in subsample(every_frame(), rate):
                    pixels = frame.pixels((self._size, self._size))
                    append("frames", np.array([frame.number], np.int64))
                    append("times", np.array([frame.time], np.float64))
                    if extra == "pixels":
                        append("pixels", pixels[None])
                    yield frame.number, frame.time, pixels

            if self._backbone is None:
                for _ in samples():  # the generator writes each sample as it goes
                    pass
            else:
                for chunk in extract_features(self._backbone, samples(), rate, self._precision):
                    append("visual", chunk.features.visual.cpu().numpy())
                    if extra == "tokens" and chunk.features.tokens is not None:
                        append("tokens", chunk.features.tokens.half().cpu().numpy())
        (folder / _INDEX_FILE).write_text(json.dumps(index), encoding="utf-8")
