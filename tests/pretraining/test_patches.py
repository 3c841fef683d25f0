import pytest
import torch

from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.adaptation import Adaptation, starting_model
from medosjepa.pretraining.data.loader import random_batch
from medosjepa.pretraining.loss import pretraining_losses
from medosjepa.pretraining.objectives import content
from medosjepa.pretraining.objectives.patches import hidden_patch_loss, place_loss

from ..samples import MICRO

SETTINGS = {"loss.jepa": 1, "loss.dense": 1, "loss.flow": 0, "data.scene_size": 64}
CONFIG = build_config(PretrainConfig, MICRO, SETTINGS, {"data.jitter": 0})


def test_the_vit_learns_nothing_of_a_hidden_patch_but_its_position(device):
    encoder = MCJEPA(CONFIG.model).encoder.to(device)
    images = torch.rand(1, 3, 32, 32, device=device).repeat(2, 1, 1, 1)
    images[1, :, 8:16, :8] = 0
    hidden = torch.zeros(2, 4, 4, device=device)
    assert not torch.allclose(*encoder.embed(images, hidden).tokens)
    hidden[:, 1, 0] = 1
    assert torch.allclose(*encoder.embed(images, hidden).tokens)


def test_two_fifths_of_every_other_frame_are_hidden(device):
    hidden = random_batch(CONFIG, device).frames.hidden
    assert hidden.sum((1, 2)).tolist() == [26, 0] * 4


def test_only_hidden_patches_are_predicted_and_their_patients_mean_is_not():
    targets = torch.randn(4, 3, 3, 8)
    hidden = torch.rand(4, 3, 3).round()
    timelines = torch.tensor([0, 0, 1, 1])
    predicted = torch.randn(4, 3, 3, 8)

    def error(predicted, targets):
        return hidden_patch_loss(predicted, targets, hidden, timelines[:, None] == timelines).item()

    plain = pytest.approx(error(predicted, targets), rel=1e-4)
    assert error(predicted * hidden[..., None], targets) == plain
    assert error(predicted, targets + 5 * torch.randn(2, 1, 1, 8)[timelines]) == plain
    assert error(predicted, targets + 5 * torch.randn(4, 1, 1, 8)) != plain


def test_a_patch_is_rewarded_for_matching_its_own_place():
    frame = torch.eye(16).view(1, 4, 4, 16)
    crop = frame[:, 1:3, 2:4]
    places = torch.tensor([[[[2.0, 3], [2, 3]], [[1, 1], [2, 2]]]])
    assert place_loss(crop, frame, places) < place_loss(crop, frame, places.flip(1)) - 1


def test_a_crops_places_are_where_its_patches_came_from(device, monkeypatch):
    model = starting_model(CONFIG, None).to(device)
    batch = random_batch(CONFIG, device)
    # Red and green give a pixel's x and y, in patches.
    ramp = ((torch.arange(64, device=device) + 0.5) / 8 - 0.5).expand(8, 64, 64)
    coded = torch.stack([ramp, ramp.mT, ramp], 1)
    batch = batch._replace(frames=batch.frames._replace(crop_sources=coded))
    seen = {}
    embed = model.encoder.embed
    adaptation = Adaptation(model, CONFIG)
    monkeypatch.setattr(model.encoder, "embed", lambda *a: seen.update(images=a[0]) or embed(*a))
    monkeypatch.setattr(content, "place_loss", lambda *a: seen.update(places=a[2]) or a[0].sum())
    pretraining_losses(model, batch, CONFIG, 0, adaptation)
    shown = torch.nn.functional.avg_pool2d(seen["images"][:, :2], 8)
    torch.testing.assert_close(seen["places"], shown, atol=0.02, rtol=0)
