from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import medosjepa
from medosjepa.synthetic.scenes import Scene

from ..samples import save_image

SIZE = (128, 72)
TRAINING = {"batch_size": 4, "settings": {"precision": "float32"}, "device": "cpu"}


def scene_with_mask(seed, time):
    """A frame, and 1 on its instruments."""
    scene = Scene(seed, SIZE)
    # The test model is tiny, so they are thick and blue.
    instruments = [
        replace(each, radius=0.15, colour=(0.3, 0.5, 0.8)) for each in scene.instruments(time)
    ]
    alphas = [each.alpha(scene.points, 1 / SIZE[1]) for each in instruments]
    on_instrument = np.maximum(*alphas).reshape(SIZE[::-1]) > 0.5
    picture = scene.render(scene.tissue(time), instruments)
    return picture, (on_instrument & (abs(scene.points) < 0.62)).astype(np.uint8)


def iou(one, other):
    one, other = np.asarray(one) > 0, np.asarray(other) > 0
    return (one & other).sum() / (one | other).sum()


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Three pictures of each of four patients, in whose masks 6 is a tool."""
    root = tmp_path_factory.mktemp("dataset")
    (root / "masks").mkdir()
    (root / "class_names.txt").write_text("0 background\n6 tool\n")
    for patient in range(4):
        for second in range(3):
            picture, mask = scene_with_mask(patient, second)
            save_image(root / "images" / f"p{patient}_{second}.png", picture)
            Image.fromarray(6 * mask).save(root / "masks" / f"p{patient}_{second}.png")
    return root


@pytest.fixture(scope="session")
def tuned(dataset, run, tmp_path_factory):
    """A segmenter that has learned the tools. Tests must not change it."""
    out = tmp_path_factory.mktemp("tuned")
    return medosjepa.finetune(dataset, model=run, out=out, test="p3", steps=60, **TRAINING)


@pytest.fixture(scope="session")
def self_taught(prepared, run, tmp_path_factory):
    out = tmp_path_factory.mktemp("self-taught")
    options = {"preset": run / "config.yaml", "steps": 0, "settings": {"segmenter_steps": 12}}
    return medosjepa.pretrain(prepared, out=out, init=run, device="cpu", **options)
