"""Clips with exact point tracks, made of real pictures: fast, turning instruments over tissue.

The tissue is a frame of Endoscapes that has no instrument, which deforms under a moving camera.
The instruments are cut from the colorectal frames by their masks. They cross, roll and leave the
view, with motion blur, a lamp that stays with the camera, and noise.
"""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from medosjepa.synthetic.scenes import SmoothPath

SIZE = (640, 360)
FPS = 25
FRAMES = 125
_EXPOSURES = (-0.25, 0, 0.25)  # of a frame's interval
_PIXELS = np.stack(np.meshgrid(*map(np.arange, SIZE)), -1).astype(np.float32)


class _Tissue:
    def __init__(self, rng: np.random.Generator, data: Path) -> None:
        masks = sorted(data.glob("endoscapes/masks/*.png"))
        pictures = (
            cv2.imread(str(next(data.glob(f"endoscapes/images/{mask.stem}.*"))))
            for mask in rng.permutation(masks)
            if (cv2.imread(str(mask), 0) == 6).mean() < 0.01
        )
        picture = next(each for each in pictures if each[..., 2].mean() > 90)
        self.picture = cv2.resize(picture[..., ::-1], SIZE, interpolation=cv2.INTER_CUBIC)
        self._camera = SmoothPath(rng, [50, 30, 0.12, 0.15], hertz=0.15)
        self._waves = rng.normal(0, 0.012, (4, 2)).astype(np.float32)
        self._amplitudes = SmoothPath(rng, [9] * 8, hertz=0.4)
        self.points = rng.uniform(0.25, 0.75, (6, 2)) * SIZE

    def source(self, places: np.ndarray, time: float) -> np.ndarray:
        """Where in the picture these places of the frame lie."""
        x, y, log_zoom, roll = self._camera(time)
        middle = np.divide(SIZE, 2).tolist()
        turn = cv2.getRotationMatrix2D(middle, np.degrees(roll), 0.85 * np.exp(log_zoom))
        places = places @ turn[:, :2].T + turn[:, 2] + (x, y)
        return places + np.sin(places @ self._waves.T) @ self._amplitudes(time).reshape(4, 2)

    def places(self, time: float) -> np.ndarray:
        places = self.points.copy()
        for _ in range(40):
            places += 0.7 * (self.points - self.source(places, time))
        return places


class _Instrument:
    def __init__(self, rng: np.random.Generator, data: Path, side: int) -> None:
        for path in rng.permutation(sorted(data.glob("colorectal/masks/*.png"))):
            mask = (cv2.imread(str(path), 0) == 1).astype(np.uint8)
            _, pieces, stats, _ = cv2.connectedComponentsWithStats(mask)
            if not mask.any():
                continue
            mask = (pieces == 1 + stats[1:, cv2.CC_STAT_AREA].argmax()).astype(np.uint8)
            inside = np.argwhere(mask)[:, ::-1].astype(float)
            spreads, axes = np.linalg.eigh(np.cov(inside.T))
            if spreads[1] > 8 * spreads[0] and 0.02 < mask.mean() < 0.15:
                break
        picture = cv2.imread(str(next(data.glob(f"colorectal/images/{path.stem}.*"))))[..., ::-1]
        self.sprite = np.dstack([picture, 255 * cv2.GaussianBlur(mask.astype(float), (3, 3), 0)])
        self.sprite = self.sprite.astype(np.float32)
        ends = inside[[(inside @ axes[:, 1]).argmin(), (inside @ axes[:, 1]).argmax()]]
        self._tip, handle = sorted(
            ends, key=lambda end: np.linalg.norm(end - np.divide(mask.shape[::-1], 2))
        )
        length = np.linalg.norm(handle - self._tip)
        along = (handle - self._tip) / length
        self._upright = np.array([along, [-along[1], along[0]]]) * 380 / length
        self._side = side
        # x, y, the shaft's angle, its nearness, and its roll, which narrows it
        self._path = SmoothPath(rng, [150, 90, 0.5, 0.15, 0.25], hertz=rng.uniform(0.25, 0.6))
        near = inside[np.linalg.norm(inside - self._tip, axis=1) < 0.4 * length]
        outline = near[cv2.erode(mask, None)[tuple(near.astype(int).T[::-1])] == 0]
        self.points = np.array(
            [self._tip + 2 * along, *rng.choice(outline, 2), *rng.choice(near, 3)]
        )

    def pose(self, time: float) -> np.ndarray:
        """The affine map, (2, 3), from the sprite to the frame."""
        x, y, angle, log_zoom, roll = self._path(time)
        turn = cv2.getRotationMatrix2D((0, 0), np.degrees(angle) + 90 - 90 * self._side, 1)[:, :2]
        linear = np.exp(log_zoom) * turn @ np.diag([1, np.exp(roll)]) @ self._upright
        tip = np.divide(SIZE, 2) + np.array([x + 70 * self._side, y])
        return np.column_stack([linear, tip - linear @ self._tip])


def generated_clip(seed: int, data: Path) -> Iterator[tuple[np.ndarray, ...]]:
    """Each frame, RGB uint8, with the places of 18 points, (18, 2), and with its mask.

    A hidden point's place is NaN. In the mask, 1 is an oval of tissue, and 2 and 3 are instruments.
    """
    rng = np.random.default_rng(seed)
    tissue = _Tissue(rng, data)
    instruments = [_Instrument(rng, data, side) for side in (-1, 1)]
    lamp = 1.2 / (1 + ((_PIXELS - rng.uniform(0.3, 0.7, 2) * SIZE) ** 2).sum(-1) / 450**2)
    gain = SmoothPath(rng, [0.15], hertz=0.3)
    for time in np.arange(FRAMES) / FPS:
        source = cv2.resize(tissue.source(cv2.resize(_PIXELS, (160, 90)), time), SIZE)
        source = source.astype(np.float32)
        frame = cv2.remap(
            tissue.picture, source, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT
        )
        frame = frame.astype(np.float32)
        places = tissue.places(time)
        mask = (np.linalg.norm((source - tissue.points[0]) / (90, 60), axis=2) < 1).astype(np.uint8)
        for value, instrument in enumerate(instruments, 2):
            poses = [instrument.pose(time + offset / FPS) for offset in _EXPOSURES]
            layer = sum(cv2.warpAffine(instrument.sprite, pose, SIZE) for pose in poses) / len(
                poses
            )
            opacity = layer[..., 3:] / 255
            frame += opacity * (layer[..., :3] - frame)
            mask[opacity[..., 0] > 0.5] = value
            x, y = np.nan_to_num(places).round().clip(0, np.subtract(SIZE, 1)).astype(int).T
            places[opacity[y, x, 0] > 0.5] = np.nan
            pose = instrument.pose(time)
            places = np.concatenate([places, instrument.points @ pose[:, :2].T + pose[:, 2]])
        places[~((places >= 0) & (places <= np.subtract(SIZE, 1))).all(1)] = np.nan
        frame *= (lamp * np.exp(gain(time)))[..., None].astype(np.float32)
        frame += 2 * rng.standard_normal(frame.shape, np.float32)
        yield frame.clip(0, 255).astype(np.uint8), places, mask
