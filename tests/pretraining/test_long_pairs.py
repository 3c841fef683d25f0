import pytest
import torch

from medosjepa.compute.ops import magnitude
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.data.loader import random_batch
from medosjepa.pretraining.data.shuffle_buffer import Clips, ShuffleBuffer
from medosjepa.pretraining.loss import pretraining_losses
from medosjepa.pretraining.objectives.long_pairs import chained_truth
from medosjepa.weights.starter import load_starter

from ..samples import MICRO, as_tensor, panning


def test_short_flows_chain_into_a_long_one_both_ways(device):
    frames = torch.cat([as_tensor(pixels, device) for pixels in panning(6, 40, 40)])
    flows, masks = chained_truth(load_starter().to(device), frames[None])
    truth = torch.tensor([[-10.0, 0], [10, 0]], device=device).view(2, 2, 1, 1)
    assert magnitude(flows - truth)[masks > 0].mean() < 0.4
    assert masks[0, ..., 12:].mean() > 0.9 and not masks[0, ..., :9].any()
    assert masks[1, ..., :28].mean() > 0.9 and not masks[1, ..., 31:].any()


@pytest.mark.parametrize(("full_rate", "lengths"), [(True, {5, 6, 7, 8}), (False, {1})])
def test_long_pairs_span_half_a_clip_or_more_of_fast_footage_alone(device, full_rate, lengths):
    numbers = torch.arange(13, device=device).clamp(max=8).view(1, 13, 1, 1, 1)
    clips = Clips(
        frames=numbers.expand(64, 13, 3, 2, 2).to(torch.uint8),
        masks=torch.ones(64, 1, 2, 2, dtype=torch.uint8, device=device),
        pairs=torch.full((64,), 8, device=device),
        full_rate=torch.full((64,), full_rate, device=device),
        moments=torch.zeros(64, 3, device=device),
    )
    buffer = ShuffleBuffer(clips, 1, 2)
    buffer.put(0, clips)
    spans = buffer.spans(BatchRNG(device, 0), 64, long_share=1, links=5)
    drawn = (255 * spans.frames[:, :, 0, 0, 0]).round()
    assert set((drawn[:, -1] - drawn[:, 0]).tolist()) == lengths
    assert drawn.diff().min() >= 0 and drawn.diff().max() <= 2
    assert (spans.is_long == full_rate).all()


@pytest.mark.parametrize("weight", ["photometric", "feature_prediction", "matching"])
def test_each_term_on_the_patch_grid_reaches_the_vit_alone(weight, device):
    others = "photometric smoothness backward matching known_motion chained_motion"
    others += " feature_prediction feature_spread content salience"
    off = {f"loss.{name}": 0 for name in others.split()}
    config = build_config(PretrainConfig, MICRO, off, {f"loss.{weight}": 1})
    model = MCJEPA(config.model).to(device)
    terms = pretraining_losses(model, random_batch(config, device), config, 0)
    patches = model.encoder.vit.patch_embed.proj.weight
    assert torch.autograd.grad(terms["loss"], patches)[0].abs().sum() > 0
