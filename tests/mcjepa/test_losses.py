import pytest
import torch

from medosjepa.compute.ops import in_bounds_mask, warp
from medosjepa.evaluation.embedding_metrics import effective_rank, embedding_spread
from medosjepa.mcjepa.flow.losses import (
    census_loss,
    charbonnier_loss,
    consistency_loss,
    end_point_loss,
    feature_prediction_loss,
    non_occluded_mask,
    smoothness_loss,
)
from medosjepa.mcjepa.vicreg import variance_covariance_losses, vicreg_losses
from medosjepa.motion.metrics import end_point_error

from ..samples import as_tensor, texture


def constant_flow(dx, dy, device, size=32):
    return torch.tensor([float(dx), dy], device=device).view(1, 2, 1, 1).repeat(1, 1, size, size)


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_gram_covariance_equals_the_full_matrix_with_gradients(device, shape):
    embeddings = torch.randn(shape, device=device, requires_grad=True)
    matrix = embeddings.T.cov()
    plain = (matrix - matrix.diag().diag()).square().sum() / shape[1]
    fast = variance_covariance_losses(embeddings)[1]
    torch.testing.assert_close(fast, plain, atol=1e-5, rtol=1e-4)
    gradients = [torch.autograd.grad(value, embeddings)[0] for value in (fast, plain)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_vicreg_of_a_case_worked_by_hand(device):
    first = torch.tensor([[1.0, 1], [-1, -1]], device=device)
    terms = vicreg_losses(first, torch.zeros_like(first))
    # The first view has variances and covariance 2; the second has a deviation of 0.01.
    expected = {"invariance": 1, "variance": 0.495, "covariance": 4, "vicreg": 41.375}
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("loss", [census_loss, charbonnier_loss])
def test_photometric_losses_are_lowest_at_the_true_flow(device, loss):
    first = as_tensor(texture(32, 32), device)
    second = first.roll(2, 3)
    mask = in_bounds_mask(constant_flow(6, 0, device))
    values = [loss(first, warp(second, constant_flow(dx, 0, device)), mask) for dx in range(-1, 4)]
    assert torch.stack(values).argmin() == 3


def test_census_ignores_a_change_of_light(device):
    image = as_tensor(texture(32, 32), device)
    mask = torch.ones_like(image[:, :1])
    dimmed = census_loss(image, 0.7 * image, mask)
    assert dimmed < 0.25 * census_loss(image, image.roll(2, 3), mask)


def test_masked_pixels_count_for_nothing(device):
    truth = constant_flow(3, 4, device)
    mask = torch.ones_like(truth[:, :1])
    truth[..., :16] = 1000
    mask[..., :16] = 0
    assert end_point_loss(0 * truth, truth, mask).item() == pytest.approx(5, abs=1e-3)
    assert end_point_loss(0 * truth, truth, 0 * mask) == 0


def test_smoothness_forgives_a_flow_edge_on_an_image_edge(device):
    flow = constant_flow(0, 0, device)
    flat = torch.zeros(1, 3, 32, 32, device=device)
    edged = flat.clone()
    mask = torch.ones_like(flat[:, :1])
    flow[..., 16:] = 5
    edged[..., 16:] = 1
    assert smoothness_loss(edged, flow, mask) < smoothness_loss(flat, flow, mask) / 5
    assert smoothness_loss(edged.mT, flow.mT, mask) < smoothness_loss(flat, flow.mT, mask) / 5


def test_opposite_flows_are_consistent_and_equal_ones_are_not(device):
    flow = constant_flow(3, 0, device)
    mask = torch.ones_like(flow[:, :1])
    assert consistency_loss(flow, -flow, mask).item() == pytest.approx(0.1)
    assert consistency_loss(flow, flow, mask).item() == pytest.approx(6, abs=0.01)
    assert non_occluded_mask(flow, -flow).all() and not non_occluded_mask(flow, flow).any()

    # The backward flow is read where each pixel lands, not where it starts.
    backward = -flow
    backward[..., :3] = 9
    assert consistency_loss(flow, backward, mask).item() == pytest.approx(0.1)
    assert non_occluded_mask(flow, backward).all()


def test_features_that_move_with_the_flow_are_predicted(device):
    features = torch.randn(1, 8, 32, 32, device=device)
    flow = constant_flow(2, 0, device)
    mask = in_bounds_mask(flow)
    assert feature_prediction_loss(features, features.roll(2, 3), flow, mask) < 1e-6
    assert feature_prediction_loss(features, features, flow, mask) > 1


def test_end_point_error_is_a_mean_of_pair_means_over_known_pixels(device):
    truth = torch.cat([constant_flow(3, 4, device), constant_flow(1, 0, device)])
    truth[0, :, 1:] = torch.nan
    known = truth.isfinite().all(1, keepdim=True)
    assert end_point_error(torch.zeros_like(truth), truth, known) == pytest.approx(3)


def test_embedding_scores_tell_collapse_from_health(device):
    healthy, other = torch.randn(2, 200, 16, device=device)
    line = 5 + 1e-3 * healthy[:, :1] * other[0]
    assert effective_rank(healthy) > 15 and effective_rank(line) < 1.1
    assert embedding_spread(healthy) > 0.9 and embedding_spread(line) < 0.001


def test_a_relative_error_lets_a_failed_pair_count_for_less(device):
    flow = torch.zeros(2, 2, 4, 4, device=device)
    flow[0, 0] = 0.9
    flow[1, 0] = 9.9
    arguments = flow, torch.zeros_like(flow), torch.ones_like(flow[:, :1])
    assert end_point_loss(*arguments).item() == pytest.approx(5.4, abs=0.01)
    assert end_point_loss(*arguments, True).item() == pytest.approx(1.89 / 1.1, abs=0.01)
