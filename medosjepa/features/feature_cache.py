"""A disk cache of each episode's samples, and of a backbone's features of them."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import IO

import numpy as np
import torch

from medosjepa.compute.runtime import CHUNK_SIZE
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer
from medosjepa.core.storage.disk import check_free_space, readable_size
from medosjepa.core.storage.files import ensure_folder
from medosjepa.datasets.episode import Episode
from medosjepa.datasets.sampling import episode_samples, lone_labels
from medosjepa.features.extraction import (
    Chunk,
    Sample,
    expected_samples,
    extract_features,
    feature_precision,
)
from medosjepa.mcjepa.backbone import weights_hash
from medosjepa.mcjepa.frame_features import FrameFeatures
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.video.fingerprint import fingerprint
from medosjepa.video.frames import Frame, NoVideo
from medosjepa.video.images import ImageSequence
from medosjepa.video.reader import VideoFile
from medosjepa.video.source_reading import unchanged

# This is part of every key. Raise it when the same input would give other features.
_CACHE_VERSION = 4
_INDEX_FILE = "index.json"
_HALF_PRECISION = ("patches", "tokens", "salience")
_FOLDER_MARK, _SOURCE_MARK = "\0folder", "\0source"  # stand for the paths in a stored warning
_MIN_SAMPLES_TO_ANNOUNCE = 2000
_TIMED_SAMPLES = 4
_SMALL_CHUNK_SIZE = 256  # samples that are read at a time, if they have no patch tokens


class Features:
    """One episode's entry in the cache.

    Its large arrays are mapped from the disk anew each time they are asked for. A mapping holds a
    file open, and a dataset may have more videos than a process may have open files.

    Attributes:
        frames: (n,), the frame number of each sample.
        times: (n,), seconds.
        last_frame: The number of the video's last frame, which need not be a sample.
        last_time: That frame's time, in seconds.
    """

    def __init__(self, folder: Path, video_hash: str) -> None:
        index = json.loads((folder / _INDEX_FILE).read_bytes())
        self._layouts = index["arrays"]
        self.folder = folder
        self.video_hash = video_hash
        self.frames = np.array(self.array("frames"))
        self.times = np.array(self.array("times"))
        self.last_frame, self.last_time = index["last"]
        self.warnings: list[str] = index["warnings"]

    def has(self, name: str) -> bool:
        return name in self._layouts

    def array(self, name: str) -> np.ndarray:
        """A field of `FrameFeatures`, or the "pixels", (n, size, size, 3) uint8 RGB."""
        dtype, shape = self._layouts[name]
        return np.memmap(self.folder / name, dtype, "r").reshape(-1, *shape)

    def chunks(self, device: torch.device, rows: slice = slice(None)) -> Iterator[Chunk]:
        """The cached features of these rows in float32, as if the video had no others."""
        names = [each.name for each in fields(FrameFeatures) if self.has(each.name)]
        arrays = {name: self.array(name)[rows] for name in names}
        frames, times = self.frames[rows], self.times[rows]
        size = CHUNK_SIZE if self.has("tokens") else _SMALL_CHUNK_SIZE
        for start in range(0, len(frames), size):
            own = slice(start, start + size)
            tensors = {k: torch.tensor(v[own], device=device).float() for k, v in arrays.items()}
            chunk = Chunk(frames[own], times[own], FrameFeatures(**tensors))
            yield chunk if start else chunk.as_first()

    def samples(self) -> Iterator[Sample]:
        """The cached samples, as `extract_features` takes them. The entry must have pixels."""
        return zip(self.frames.tolist(), self.times.tolist(), self.array("pixels"), strict=True)


class BlankFeatures(Features):
    """Those of an episode without a video. Its `visual` is NaN, which the heads take as absent."""

    def __init__(self, source: NoVideo, rate: float, backbone: MCJEPA, extra: str | None) -> None:
        self.video_hash = fingerprint(source)
        self.times = source.times(rate)
        self.frames = np.arange(len(self.times))
        self.last_frame, self.last_time = len(self.times) - 1, source.seconds
        self.warnings = []
        black = np.zeros((backbone.config.image_size,) * 2 + (3,), np.uint8)
        (chunk,) = extract_features(backbone, [(0, 0.0, black)], rate)
        self._layouts = {k: 0 * each for k, each in _arrays_of(chunk.features, extra).items()}
        self._layouts["visual"] += np.nan

    def array(self, name: str) -> np.ndarray:
        row = self._layouts[name]
        return np.broadcast_to(row, (len(self.times), *row.shape[1:]))


class FeatureCache:
    """A folder with one entry for each backbone, precision, video, sample rate and extra array.

    Args:
        size: The side of the square to which frames are resized, in pixels.
        backbone: If None, the entries hold the samples and no features.
        tested: The names of the episodes that a model will be tested on.
    """

    def __init__(
        self,
        root: Path,
        size: int,
        backbone: MCJEPA | None,
        observer: Observer,
        precision: str = "float32",
        tested: Collection[str] = (),
    ) -> None:
        self._root = root
        self._size = size
        self._backbone = backbone
        self._observer = observer
        self._precision = precision
        self._tested = tested
        self._extractor_key = weights_hash(backbone) if backbone else f"{size} px"

    def of(
        self, episode: Episode, rate: float, extra: str | None, progress: Callable[[float], None]
    ) -> Features:
        """An episode's entry, which is computed first if the cache lacks it.

        Args:
            rate: Samples a second.
            extra: What to keep besides the pooled features: "tokens", "pixels" or None.
            progress: Called with the fraction of the video that has been decoded.
        """
        if isinstance(episode.source, NoVideo):
            if self._backbone is None or extra == "pixels":
                raise UserError(
                    f"{episode.name} has no video to train the backbone on. Use --freeze."
                )
            return BlankFeatures(episode.source, rate, self._backbone, extra)
        folder, video_hash = self._place_of(episode, rate, extra)

        def fill(partial: Path) -> None:
            # Otherwise another video's features could be kept under this one's hash.
            with unchanged(episode.source, video_hash):
                self._write(partial, episode, rate, extra, progress)

        ensure_folder(folder, fill, self._observer.note)
        features = Features(folder, video_hash)
        for warning in features.warnings:
            for mark, path in _paths_in_warnings(episode):
                warning = warning.replace(mark, path)
            self._observer.warn(warning)
        return features

    def announce(self, jobs: Sequence[tuple[Episode, float]], extra: str | None) -> None:
        """Before a long job, state its time and size. Refuse one that the disk cannot hold.

        Args:
            jobs: each episode, with its samples a second.
        """
        jobs = [(each, rate) for each, rate in jobs if not isinstance(each.source, NoVideo)]
        new = [
            (each, rate) for each, rate in jobs if not self._place_of(each, rate, extra)[0].exists()
        ]
        count = sum(expected_samples(each.source, rate) for each, rate in new)
        if count < _MIN_SAMPLES_TO_ANNOUNCE:
            return
        pixels = np.zeros((self._size, self._size, 3), np.uint8)
        sample_bytes = pixels.nbytes if extra == "pixels" else 0
        duration = ""
        if self._backbone is not None:
            trial = [(row, float(row), pixels) for row in range(_TIMED_SAMPLES)]
            for _ in range(2):  # the first pass also warms the device up
                started = time.perf_counter()
                (chunk,) = extract_features(self._backbone, trial, 1, self._precision_of(new[0][0]))
                arrays = _arrays_of(chunk.features, extra)
            minutes = (time.perf_counter() - started) / _TIMED_SAMPLES * count / 60
            duration = f", and about {math.ceil(minutes):,} minute(s) besides decoding"
            sample_bytes += sum(each[0].nbytes for each in arrays.values())
        check_free_space(self._root, count * sample_bytes, "The feature cache")
        self._observer.note(
            f"Caching {count:,} samples of {len(new):,} video(s) takes about "
            f"{readable_size(count * sample_bytes)} in {self._root}{duration}."
        )

    def _precision_of(self, episode: Episode) -> str:
        assert self._backbone is not None
        device = next(self._backbone.parameters()).device
        return feature_precision(device, self._precision, episode.name in self._tested)

    def _place_of(self, episode: Episode, rate: float, extra: str | None) -> tuple[Path, str]:
        """An entry's folder, and its video's hash."""
        video_hash = fingerprint(episode.source)
        precision = f" {self._precision_of(episode)}" if self._backbone else ""
        key = f"{_CACHE_VERSION} {self._extractor_key}{precision} {video_hash} {rate:g} {extra}"
        key += episode.source.picture.key
        # The same pictures give other samples at another --folder-fps.
        if isinstance(episode.source, ImageSequence) and episode.source.fps != 1:
            key += f" {episode.source.fps:g} fps"
        if (lone := lone_labels(episode)).size:  # their frames are among the samples
            key += f" {episode.signals.frame_rate} {lone.tolist()}"
        return self._root / hashlib.sha256(key.encode()).hexdigest()[:24], video_hash

    def _write(
        self,
        folder: Path,
        episode: Episode,
        rate: float,
        extra: str | None,
        progress: Callable[[float], None],
    ) -> None:
        """Decode the video once, and append each array to a raw file that the index describes."""
        source = episode.source
        expected_frames = source.expected_frames()
        index: dict = {"arrays": {}, "warnings": []}
        with ExitStack() as stack:
            files: dict[str, IO[bytes]] = {}

            def append(name: str, rows: np.ndarray) -> None:
                if name not in files:
                    files[name] = stack.enter_context((folder / name).open("wb"))
                index["arrays"][name] = [rows.dtype.str, rows.shape[1:]]
                files[name].write(rows.tobytes())

            def keep_warning(warning: str) -> None:
                for mark, path in _paths_in_warnings(episode):
                    warning = warning.replace(path, mark)
                index["warnings"].append(warning)

            def decoded() -> Iterator[Frame]:
                # Of a video, only the samples are decoded, unless a lone label may replace one.
                is_sparse = isinstance(source, VideoFile) and not lone_labels(episode).size
                fps = source.frame_rate()
                for count, frame in enumerate(
                    source.sampled(rate if is_sparse else None, keep_warning)
                ):
                    unseen = 0  # frames that may follow this one, if it is the last to be decoded
                    if is_sparse:
                        count = frame.number
                        declared = (expected_frames or math.inf) - 1 - frame.number
                        unseen = int(max(min(declared, math.ceil(fps / rate) - 1), 0))
                    index["last"] = [frame.number + unseen, frame.time + unseen / fps]
                    progress(min(count / expected_frames, 1) if expected_frames else 0)
                    yield frame

            def samples() -> Iterator[Sample]:
                for frame in episode_samples(decoded(), episode, rate):
                    # Fine-tuning must see frames resized exactly as a stream will resize them.
                    pixels = frame.model_input(self._size, in_rgb=self._backbone is not None)
                    append("frames", np.array([frame.number], np.int64))
                    append("times", np.array([frame.time], np.float64))
                    if extra == "pixels":
                        append("pixels", pixels[None])
                    yield frame.number, frame.time, pixels

            if self._backbone is None:
                for _ in samples():  # the generator writes each sample as it goes
                    pass
            else:
                precision = self._precision_of(episode)
                for chunk in extract_features(self._backbone, samples(), rate, precision):
                    for name, rows in _arrays_of(chunk.features, extra).items():
                        append(name, rows)
        (folder / _INDEX_FILE).write_text(json.dumps(index), encoding="utf-8")


def _arrays_of(features: FrameFeatures, extra: str | None) -> dict[str, np.ndarray]:
    """The arrays to store. The full patch tokens are large, and are kept only if `extra` asks."""
    return {
        name: (values.half() if name in _HALF_PRECISION else values.float()).cpu().numpy()
        for name, values in vars(features).items()
        if values is not None and (name != "tokens" or extra == "tokens")
    }


def _paths_in_warnings(episode: Episode) -> list[tuple[str, str]]:
    """A placeholder for each path in a warning. A path may name a patient, so none is stored."""
    source = episode.source
    folder = (_FOLDER_MARK, f"{source.files[0].parent}{os.sep}")
    return [folder] if source.name == os.curdir else [(_SOURCE_MARK, source.name), folder]
