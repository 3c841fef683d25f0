"""Generated video whose true motion is known, and a segmenter that is right about it."""

import numpy as np
import pytest
import torch.nn.functional as F

from medosjepa.core.model_card import INSTRUMENTS
from medosjepa.core.settings.config import ModelConfig
from medosjepa.mcjepa.encoder import SharedEncoder
from medosjepa.segmenter.model import STRIDE, Segmenter
from medosjepa.synthetic.scenes import Instrument, Scene

from ..samples import MICRO


class BlueSegmenter(Segmenter):
    def __init__(self):
        config = ModelConfig(**MICRO["model"])
        super().__init__(config, SharedEncoder(config), INSTRUMENTS)
        self.size = (144, 256)
        self.looked_at = 0

    def chances(self, images):
        self.looked_at += len(images)
        blue = F.avg_pool2d((images[:, 2:] > images[:, :1] + 0.02).float(), STRIDE)
        return F.pad(blue, (0, 0, 0, 0, 1, 0)) + F.pad(1 - blue, (0, 0, 0, 0, 0, 1))


@pytest.fixture
def model(monkeypatch):
    """`instruments` gets this segmenter, whatever `model` it is given."""
    segmenter = BlueSegmenter()
    monkeypatch.setattr("medosjepa.workflows.instruments.load_segmenter", lambda _: segmenter)
    return segmenter


def tool(tip, angle):
    """Its tip is in heights from the picture's middle, and `angle` points to its handle."""
    return Instrument(tip, angle, 0.05, (0.15, 0.3, 0.8))


def film(tools_at, seconds, fps=10, size=(160, 120)):
    """A still camera's frames of `tools_at(time)`."""
    scene = Scene(0, size)
    tissue = scene.tissue(0)
    return np.stack([scene.render(tissue, tools_at(n / fps)) for n in range(round(seconds * fps))])


def reach(time, start, seconds=1.0):
    """The share of a minimum-jerk movement that is done."""
    share = np.clip((time - start) / seconds, 0, 1)
    return 10 * share**3 - 15 * share**4 + 6 * share**5


def two_reaches(time):
    """The right hand goes 0.3 heights up, and then 0.2 left. The left goes 0.3 up with it."""
    up = -0.3j * reach(time, 0.5)
    return [tool(0.3 + 0.15j + up - 0.2 * reach(time, 2.5), 0.3), tool(-0.2 + 0.15j + up, 2.9)]
