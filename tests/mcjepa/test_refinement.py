"""Flow post-processing. Each stage is given a flow with the one error that it should correct."""

import shutil

import pytest
import torch

import medosjepa
from medosjepa.compute.ops import box_blur, magnitude
from medosjepa.mcjepa.flow.quality import UNGUIDED_PRESETS
from medosjepa.mcjepa.flow.variational import variational_refine
from medosjepa.mcjepa.flow.weighted_median import weighted_median_filter
from medosjepa.synthetic.scenes import Scene
from medosjepa.weights.store import STARTER_FILE

from ..samples import as_tensor, texture

SHAFT = (..., slice(8, 56), slice(24, 40))


@pytest.fixture
def scene(device):
    """A pale shaft moves 4 px to the right over still, dark tissue."""
    first = 0.6 * as_tensor(texture(64, 72), device)
    second = first.clone()
    truth = torch.zeros_like(first[:, :2])
    first[SHAFT] = second[..., 8:56, 28:44] = 0.3 + 0.7 * as_tensor(texture(48, 16, 1), device)
    truth[:, 0][SHAFT] = 4
    return first, second, truth


def error(flow, truth):
    return magnitude(flow - truth).mean().item()


def test_the_weighted_median_sharpens_a_blurred_motion_boundary(scene, monkeypatch):
    # So thin a shaft is mostly outline.
    monkeypatch.setattr("medosjepa.mcjepa.flow.weighted_median._MIN_MOVING_CONFIDENCE", 0)
    first, second, truth = scene
    blurred = box_blur(truth, 5)
    filtered = weighted_median_filter(first, second, blurred)
    assert error(filtered, truth) < 0.4 * error(blurred, truth)


def test_the_weighted_median_spares_an_instrument_that_has_changed_its_look(scene):
    first, second, truth = scene
    second[..., 8:56, 28:44] *= 0.6
    assert torch.equal(weighted_median_filter(first, second, truth), truth)


def test_variational_refinement_lowers_a_small_error(scene):
    first, second, truth = scene
    rough = truth + 0.15
    assert error(variational_refine(first, second, rough), truth) < 0.7 * error(rough, truth)


def test_each_pair_of_a_batch_is_refined_as_if_alone(scene):
    first, second, truth = scene
    batch = torch.cat([first, second]), torch.cat([second, first]), torch.cat([truth + 0.2, -truth])
    for step in (variational_refine, weighted_median_filter):
        torch.testing.assert_close(
            step(*batch)[:1], step(*(t[:1] for t in batch)), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    ("quality", "rounds"), [("fast", [0, 0, 0]), ("standard", [2, 1, 1]), ("best", [3, 3, 3])]
)
def test_format_1_keeps_its_rounds_at_every_size(quality, rounds):
    sizes = (350_000, 350_001, 8_000_000)
    assert [UNGUIDED_PRESETS[quality].rounds(pixels) for pixels in sizes] == rounds


@torch.no_grad()
def test_format_1_gives_its_own_releases_flow_on_a_large_pair():
    scene = Scene(7, (704, 512))
    first, second = (as_tensor(scene.image(seconds), "cpu") for seconds in (1.0, 1.2))
    flow = medosjepa.load("starter-1").flow(first, second)
    # The release of format 1 gave this roughness. A second round would smooth it to 0.0405.
    assert flow.diff(dim=3).abs().mean().item() == pytest.approx(0.04159, rel=0.01)


@torch.no_grad()
def test_format_2_gives_its_own_releases_flow():
    shutil.copy(STARTER_FILE, "stored.safetensors")
    scene = Scene(7, (192, 128))
    first, second = (as_tensor(scene.image(seconds), "cpu") for seconds in (1.0, 1.2))
    flow = medosjepa.load("stored.safetensors").flow(first, second)
    assert flow.diff(dim=3).abs().mean().item() == pytest.approx(0.036877, rel=0.002)
