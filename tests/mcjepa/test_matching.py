import pytest
import torch

from medosjepa.compute.ops import pixel_grid
from medosjepa.mcjepa.flow.chaining import chain, reliable_mask
from medosjepa.mcjepa.flow.losses import matching_loss
from medosjepa.mcjepa.flow.matching import (
    Guide,
    matched_flow,
    read_maps,
    token_similarity,
    without_black_matches,
)

from ..samples import as_tensor, texture


@pytest.fixture
def similarity(device):
    """Two patches of a 4 x 6 grid swap places: (column 0, row 1) and (5, 3)."""
    first = torch.randn(4, 6, 64, device=device)
    second = first.clone()
    second[1, 0], second[3, 5] = first[3, 5], first[1, 0]
    tap = torch.stack([first, second]) + 5 * torch.randn(64, device=device)  # a shared look
    noise = torch.randn_like(tap)
    return token_similarity([noise, tap], [2, 4], torch.tensor([1], device=device))


def swap(device):
    flow = torch.zeros(1, 2, 4, 6)
    flow[0, :, 1, 0] = torch.tensor([5, 2])
    flow[0, :, 3, 5] = torch.tensor([-5, -2])
    return flow.to(device)


def test_a_patch_is_found_across_the_whole_image_by_its_deep_tokens(similarity, device):
    torch.testing.assert_close(matched_flow(similarity), swap(device), atol=0.02, rtol=0)


def test_a_match_between_two_patches_lands_between_them(device):
    similarity = torch.zeros(1, 6, 2, 3, device=device)
    similarity[0, 0, 1, 1:] = 1
    assert matched_flow(similarity)[0, :, 0, 0].tolist() == pytest.approx([1.5, 1], abs=0.01)


def test_a_map_is_read_between_patches_and_never_from_another_patchs_map(device):
    maps = torch.arange(36.0, device=device).view(1, 6, 2, 3)
    flows = torch.tensor([[0.5, 0], [0, 9], [-9, -9]], device=device).view(1, 3, 2, 1, 1)
    values = read_maps(maps, pixel_grid(2, 3, device), flows.expand(-1, -1, -1, 2, 3))
    assert values[0, :, 0, 1].tolist() == pytest.approx([7.5, 10, 6], abs=1e-4)


def test_the_guide_supports_a_pixels_true_flow_on_any_level(similarity, device):
    guide = Guide.of(similarity).on_level((12, 12))
    assert guide.flow[0, :, 4, 1].tolist() == pytest.approx([10, 6], abs=0.1)
    support = guide.support(torch.stack([guide.flow, 0 * guide.flow], 1))
    assert support[0, 0].min() > -0.05 and support[0, 1, 4, 1] < -0.5


def test_the_matching_loss_is_low_only_for_the_true_flow(similarity, device):
    truth = swap(device)
    moved = (truth != 0).any(1, keepdim=True).float()
    assert matching_loss(similarity, truth, moved) < 0.01
    assert matching_loss(similarity, 0 * truth, moved) > 10


def test_a_chain_reads_each_flow_where_the_pixel_has_got_to(device):
    flows = torch.zeros(1, 2, 2, 4, 8, device=device)
    flows[0, 0, 0] = 2
    flows[0, 1, 1, :, 4:] = 1
    masks = torch.ones(1, 2, 1, 4, 8, device=device)
    masks[0, 1, 0, :, 5] = 0
    total, mask = chain(flows, masks)
    assert total[0, :, 0, 1:3].T.tolist() == [[2, 0], [2, 1]]
    assert mask[0, 0, 0, :5].tolist() == [1, 1, 1, 0, 1]


def test_a_link_that_lost_an_instrument_both_ways_is_not_reliable(device):
    first = as_tensor(texture(24, 24), device)
    second = first.clone()
    first[..., 4:8, 4:8] = 0
    still = torch.zeros_like(first[:, :2])
    mask = reliable_mask(first, second, still, still)
    assert not mask[..., 4:8, 4:8].any() and mask[..., 12:, :].all()
    assert not reliable_mask(second, second, still, still + 2).any()


def test_a_black_patch_starts_with_the_cameras_motion_and_an_instrument_with_its_own(device):
    flow = torch.ones(1, 2, 4, 4, device=device)
    flow[..., 0, 0] = flow[..., 2, 2] = 3
    images = torch.full((1, 3, 32, 32), 0.3, device=device)
    images[..., :8, :6] = 0.02
    expected = flow.clone()
    expected[..., 0, 0] = 1
    assert torch.equal(without_black_matches(flow, images), expected)
