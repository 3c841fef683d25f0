"""A backbone's features of each episode, computed once and kept on disk."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from medosjepa.data.datasets.episode import Episode
from medosjepa.data.frames import at_rate
from medosjepa.data.identity import fingerprint
from medosjepa.files import ensure_folder
from medosjepa.models.mcjepa import MCJEPA
from medosjepa.models.perception import Percept
from medosjepa.observer import Observer
from medosjepa.training.watching import CHUNK, Chunk, Sample, watch

_RECIPE = 1  # part of every key: raise it when the same input would give other features
_INDEX_FILE = "index.json"


class Features:
    """One episode's arrays, mapped from disk. `tokens` and `pixels` exist only if asked for."""

    def __init__(self, folder: Path, video_hash: str) -> None:
        index = json.loads((folder / _INDEX_FILE).read_bytes())
        arrays = {
            name: np.memmap(folder / name, dtype, "r").reshape(-1, *shape)
            for name, (dtype, shape) in index["arrays"].items()
        }
        self.video_hash = video_hash
        self.frames, self.times = np.array(arrays["frames"]), np.array(arrays["times"])
        self.visual, self.tokens = arrays["visual"], arrays.get("tokens")
        self.pixels = arrays.get("pixels")
        self.last_frame, self.last_time = index["last"]

    def chunks(self, device: torch.device) -> Iterator[Chunk]:
        def on_device(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array, device=device).float()

        for start in range(0, len(self.frames), CHUNK):
            rows = slice(start, start + CHUNK)
            tokens = None if self.tokens is None else on_device(self.tokens[rows])
            percept = Percept(on_device(self.visual[rows]), tokens)
            yield Chunk(self.frames[rows], self.times[rows], percept)

    def samples(self) -> Iterator[Sample]:
        assert self.pixels is not None
        return zip(self.frames.tolist(), self.times.tolist(), self.pixels, strict=True)


class FeatureCache:
    def __init__(self, root: Path, backbone: MCJEPA, rate: float, observer: Observer) -> None:
        self._root, self._backbone, self.rate, self._observer = root, backbone, rate, observer
        digest = hashlib.sha256(backbone.config.model_dump_json().encode())
        for tensor in backbone.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        self.backbone_hash = digest.hexdigest()[:24]

    def of(
        self, episode: Episode, extra: str | None, progress: Callable[[float], None]
    ) -> Features:
        """`extra` names what to keep besides the pooled features: "tokens" or "pixels"."""
        video_hash = fingerprint(episode.source)
        key = f"{_RECIPE} {self.backbone_hash} {video_hash} {self.rate:g} {extra}"
        folder = self._root / hashlib.sha256(key.encode()).hexdigest()[:24]
        ensure_folder(folder, lambda partial: self._write(partial, episode, extra, progress))
        return Features(folder, video_hash)

    def _write(
        self, folder: Path, episode: Episode, extra: str | None, progress: Callable[[float], None]
    ) -> None:
        size, expected = self._backbone.config.image_size, episode.source.expected_frames()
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
                    progress(min(count / expected, 1) if expected else 0)
                    yield frame

            def samples() -> Iterator[Sample]:
                for frame in at_rate(every_frame(), self.rate):
                    pixels = frame.pixels((size, size))
                    if extra == "pixels":
                        append("pixels", pixels[None])
                    yield frame.number, frame.time, pixels

            for chunk in watch(self._backbone, samples(), self.rate):
                append("frames", chunk.frames)
                append("times", chunk.times)
                append("visual", chunk.percept.visual.cpu().numpy())
                if extra == "tokens" and chunk.percept.tokens is not None:
                    append("tokens", chunk.percept.tokens.half().cpu().numpy())
        (folder / _INDEX_FILE).write_text(json.dumps(index), encoding="utf-8")
