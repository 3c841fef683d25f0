"""Small inputs that the tests make for themselves."""

import csv
import json
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors.torch import load_file

import medosjepa
from medosjepa.synthetic.scenes import Scene
from medosjepa.video.writer import write_video

# A model that takes a step in about a tenth of a second.
MICRO = {
    "batch_size": 4,
    "workers": 0,
    "precision": "float32",
    "log_every": 2,
    "model": {
        "image_size": 32,
        "patch_size": 8,
        "width": 32,
        "depth": 2,
        "heads": 2,
        "flow_width": 16,
        "refiner_width": 8,
        "projector_width": 32,
    },
    "data": {"view_size": 32, "content_frames_per_pair": 2, "reads_per_pair": 1, "clip_frames": 4},
    "refiner": {"finest_stride": 4},
}


def in_timm(encoder):
    """timm's own ViT, with the weights of a `MICRO` encoder of any depth."""
    import timm

    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "num_heads": 2, "num_classes": 0}
    vit = timm.models.VisionTransformer(
        depth=len(encoder.vit.blocks), dynamic_img_size=True, **sizes
    )
    assert list(vit.state_dict()) == list(encoder.vit.state_dict())  # stored hashes need this order
    vit.load_state_dict(encoder.vit.state_dict())
    return vit.to(encoder.mean.device)


def scene_frames(seed, count, size=(96, 72), fps=20):
    scene = Scene(seed, size)
    return [scene.image(number / fps) for number in range(count)]


def save_video(path, frames, fps=20):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(path, frames, fps)
    return path


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    path.write_bytes(cv2.imencode(path.suffix.lower(), bgr)[1].tobytes())
    return path


def texture(height, width, seed=0):
    """Patches of colour with finer grey detail, as uint8."""
    rng = np.random.default_rng(seed)
    grey = rng.random((height // 4 + 2, width // 4 + 2, 1)).repeat(3, 2)
    layers = [grey, rng.random((height // 16 + 2, width // 16 + 2, 3))]
    smooth = sum(cv2.resize(x, (width, height), interpolation=cv2.INTER_CUBIC) for x in layers)
    return (40 + 95 * smooth).clip(0, 255).astype(np.uint8)


def panning(count, height=96, width=128, seed=0):
    scene = texture(height, width + 2 * count, seed)
    return [scene[:, 2 * number : 2 * number + width].copy() for number in range(count)]


def save_operation(path, seed, shares=(0, 1), frames=48, outside=()):
    """Part of an operation, with a frame every 20 s. A dark band grows with time.

    The frames whose numbers are in `outside` show a blue drape.
    """
    images = []
    for number, share in enumerate(np.linspace(*shares, frames)):
        grain = 130 + texture(48, 48, 1000 * seed + number) // 3
        image = (grain * ((0.3, 0.5, 1) if number in outside else (1, 0.6, 0.5))).astype(np.uint8)
        image[: round(4 + 24 * share)] //= 2
        images.append(image)
    return save_video(path, images, fps=Fraction(1, 20))


def as_tensor(pixels, device):
    return torch.from_numpy(pixels.copy()).to(device).permute(2, 0, 1)[None] / 255


def numbered_frame(number, height=64, width=128):
    """The top half shows the number in binary; the bottom half is red, so a turn shows."""
    frame = np.full((height, width, 3), (200, 40, 40), np.uint8)
    bits = np.array([number >> bit & 1 for bit in range(8)]).repeat(width // 8)
    frame[: height // 2] = (40 + 180 * bits)[:, None]
    return frame


def number_of(frame):
    height, width = frame.shape[:2]
    assert np.abs(frame[height * 3 // 4, width // 2].astype(int) - (200, 40, 40)).max() < 12
    return sum(int(frame[height // 4, (2 * b + 1) * width // 16, 1] > 128) << b for b in range(8))


def save_numbered_video(path, count, codec="libx264", options=None, stamps=None, aspect=None):
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=25, options=options or {})
        stream.codec_context.width = 128
        stream.codec_context.height = 64
        stream.codec_context.pix_fmt = "yuv420p"
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number), format="rgb24")
            frame.pts = stamps[number] if stamps else number
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def log_rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


class Killed(Exception):
    pass


class AtStep(medosjepa.Observer):
    def __init__(self, step, action):
        self._text = f"step {step}"
        self._action = action

    def progress(self, task, done, total, detail=""):
        if detail.split(",")[0] == self._text:
            self._action()


class Notes(medosjepa.Observer):
    """Keeps a command's notes and warnings as one text."""

    text = ""

    def note(self, message):
        self.text += f"{message}\n"

    warn = note


def kill():
    raise Killed


def same_weights(one, other):
    one = load_file(one)
    other = load_file(other)
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
