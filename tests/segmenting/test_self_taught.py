import numpy as np
import pytest
import torch
import torch.nn.functional as F

import medosjepa
from medosjepa.compute.ops import resize
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.backbone import weights_hash
from medosjepa.pretraining.instruments import segmenter_steps
from medosjepa.segmenter.edges import guided_filter
from medosjepa.segmenter.self_taught import instrument_margins, two_means_cut
from medosjepa.synthetic.drawn_instruments import draw_instrument
from medosjepa.weights.store import read_card

from ..samples import Killed, Notes, kill, same_weights
from .conftest import iou


@pytest.mark.parametrize("share", [0.03, 0.3])
def test_the_cut_lies_midway_between_two_groups_of_any_size(share):
    values = 0.3 * torch.randn(4000) + 4 * (torch.rand(4000) < share) + 7
    assert two_means_cut(values) == pytest.approx(9, abs=0.1)


def test_an_instrument_that_holds_still_joins_those_that_moved():
    is_instrument = torch.rand(12, 6, 8) < 0.12
    tokens = torch.randn(12, 6, 8, 16) + 3 * is_instrument[..., None] * torch.randn(16).sign()
    tokens = (tokens - tokens.mean((0, 1, 2))) / tokens.std((0, 1, 2))
    moved = is_instrument.float()
    moved[6:] = 0
    guess = moved + 0.3 * torch.randn(moved.shape)
    assert iou(guess > two_means_cut(guess.flatten()), is_instrument) < 0.5
    assert iou(instrument_margins(tokens.split(4), guess) > 0, is_instrument) > 0.97


def test_the_guided_filter_moves_an_outline_onto_the_edge(device):
    image = torch.tensor([0.7, 0.3, 0.3], device=device).view(1, 3, 1, 1).repeat(1, 1, 32, 64)
    image[..., 32:] = 0.3
    too_wide = torch.zeros(1, 1, 16, 32, device=device)
    too_wide[..., 15:] = 1
    filtered = guided_filter(image, torch.cat([1 - too_wide, too_wide], 1), 4)
    assert (resize(too_wide, (32, 64)) > 0.5).sum() == 32 * 34
    assert (filtered[0, 1, :, :32] < 0.5).all() and (filtered[0, 1, :, 32:] > 0.5).all()
    torch.testing.assert_close(filtered.sum(1), torch.ones_like(image[:, 0]), atol=1e-3, rtol=0)


def test_a_drawn_instrument_reaches_the_edge_and_stays_off_the_surround():
    images = F.pad(torch.full((16, 3, 72, 100), 0.5), [28, 0])
    colours, opacity = draw_instrument(BatchRNG(torch.device("cpu"), 0), images)
    assert not opacity[..., :25].any() and 0 <= colours.min() <= colours.max() <= 1
    assert 0.01 < opacity.mean() < 0.2
    inner = F.pad(torch.ones(66, 94), [31, 3, 3, 3])
    assert ((opacity * (1 - inner)).amax((1, 2, 3)) > 0.5).sum() >= 14


def test_the_segmenter_follows_the_length_of_its_run():
    config = build_config(PretrainConfig, {"data.content_frames_per_pair": 3})
    assert [segmenter_steps(config, steps) for steps in (0, 99, 100, 10**5)] == [0, 0, 150, 2000]
    assert segmenter_steps(config.model_copy(update={"batch_size": 2}), 800) == 300


def test_a_model_gains_a_segmenter_and_stays_the_same_model(self_taught, run):
    assert self_taught.has_segmenter
    assert weights_hash(medosjepa.load(self_taught.out)) == weights_hash(medosjepa.load(run))
    assert read_card(self_taught.out).video_hashes == read_card(run).video_hashes
    assert "Instrument masks" in self_taught.report.read_text()
    result = medosjepa.segment(np.zeros((9, 11, 3), np.uint8), model=self_taught.out)
    assert result.classes == {"background": 0, "instrument": 1} and result.masks.shape == (9, 11)


def test_a_run_that_is_killed_in_its_segmenter_gets_the_same_one(self_taught, prepared, run):
    class KillsTheSegmenter(Notes):
        def progress(self, task, done, total, detail=""):
            if "instrument masks" in task:
                kill()

    options = {"preset": run / "config.yaml", "steps": 0, "settings": {"segmenter_steps": 12}}
    options |= {"out": "again", "init": run, "device": "cpu"}
    with pytest.raises(Killed):
        medosjepa.pretrain(prepared, observer=KillsTheSegmenter(), **options)
    assert same_weights(medosjepa.pretrain(prepared, **options).model, self_taught.model)


def test_a_model_without_a_segmenter_says_how_to_get_one(command, run, dataset):
    for model in (run, "starter", "facebook/dinov2-small"):
        message = " ".join(command.refusal("segment", dataset, "--model", model).split())
        assert "has no segmenter" in message and "medosjepa pretrain videos/ --init" in message
