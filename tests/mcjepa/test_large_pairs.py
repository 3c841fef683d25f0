"""A large pair's flow is worked on in strips, which save memory and change no answer."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import medosjepa
from medosjepa.motion.files import read_flow
from medosjepa.video.images import read_image
from medosjepa.video.tensors import to_array, to_tensor

from ..samples import panning, save_image


def flow_of_pair(model, height, width, **options):
    frames = zip("ab", panning(2, height, width), strict=True)
    pair = [save_image(Path(f"{name}.bmp"), pixels) for name, pixels in frames]
    return medosjepa.flow(*pair, model=model, quality="fast", device="cpu", **options)


class LargestTensor(TorchDispatchMode):
    size = 0  # bytes

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


def test_a_4k_pair_takes_a_few_bytes_a_pixel(run):
    flow_of_pair(run, 32, 32)  # what is imported on the way does not count
    tracemalloc.start()  # it sees NumPy's arrays, but not torch's tensors
    try:
        with LargestTensor() as largest:
            medosjepa.flow(*large_pair(), model=run, quality="fast", out="f.bmp", save="f.flo")
        assert tracemalloc.get_traced_memory()[1] < 25 * 3840 * 2160
    finally:
        tracemalloc.stop()
    assert largest.size <= 8 * 3840 * 2160  # the flow itself


def large_pair():
    frames = (np.kron(pixels, np.ones((8, 8, 1), np.uint8)) for pixels in panning(2, 270, 480))
    return [save_image(Path(f"{name}.bmp"), next(frames)) for name in "cd"]


@pytest.mark.parametrize("model, suffix", [("starter", "flo"), ("starter-1", "png")])
def test_strips_give_the_answers_of_whole_pictures(monkeypatch, model, suffix):
    truth = np.random.default_rng(0).normal(size=(150, 200, 2)).astype(np.float32)
    truth[:40] = np.nan
    np.save("truth.npy", truth)
    results = {}
    for name, pixels in {"strips": 200 * 17, "whole": 10**9}.items():
        monkeypatch.setattr("medosjepa.core.indices._STRIP_PIXELS", pixels)
        files = {"out": f"{name}/f.png", "save": f"{name}.{suffix}", "views": name}
        results[name] = flow_of_pair(model, 150, 200, truth="truth.npy", **files)
    assert results["strips"].metrics == pytest.approx(results["whole"].metrics, rel=1e-4)
    for path in Path("whole").iterdir():
        assert (read_image(path) != read_image(Path("strips", path.name))).mean() < 1e-3
    saved = read_flow(Path(f"strips.{suffix}"))
    np.testing.assert_allclose(saved, results["whole"].flow, atol=1 / 64)  # KITTI's step
    with torch.no_grad():
        images = to_tensor(panning(2, 150, 200), torch.device("cpu"))
        plain = to_array(medosjepa.load(model).flow(*images.split(1), "fast"))[0]
    np.testing.assert_allclose(results["strips"].flow, plain, atol=1e-3)
