import pytest
import torch
import torch.nn.functional as F

from medosjepa.compute import ops


def plain_cost_volume(first, second, radius):
    height, width = first.shape[-2:]
    padded = F.pad(second, [radius] * 4)
    span = range(2 * radius + 1)
    shifts = [padded[..., y : y + height, x : x + width] for y in span for x in span]
    return torch.stack([(first * shift).mean(1) for shift in shifts], 1)


@pytest.mark.parametrize("queries", [1, 20])
def test_attention_in_pieces_equals_the_fused_one_with_gradients(queries, monkeypatch):
    monkeypatch.setattr(ops, "_CACHED_SCORES", 4 * queries * 20)  # pieces of 4 heads and of 2
    inputs = [torch.randn(2, 3, tokens, 8, requires_grad=True) for tokens in (queries, 20, 20)]
    ours, fused = ops.attention(*inputs), F.scaled_dot_product_attention(*inputs)
    torch.testing.assert_close(ours, fused)
    gradients = [torch.autograd.grad(each.square().sum(), inputs) for each in (ours, fused)]
    torch.testing.assert_close(*gradients)


def test_attention_in_bfloat16_is_as_exact_when_the_keys_share_a_large_part(monkeypatch):
    monkeypatch.setattr(ops, "_PREFERS_ONEDNN", True)
    queries, keys, values = torch.randn(3, 2, 3, 20, 16).bfloat16()
    inputs = queries, keys + 100, values
    exact = F.scaled_dot_product_attention(*(each.double() for each in inputs))
    assert (ops.attention(*inputs) - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("size", [(8, 8), (14, 14), (5, 19), (1, 1)])
def test_tiled_cost_volume_equals_the_plain_one_with_gradients(device, size):
    first, second = (torch.randn(2, 6, *size, device=device, requires_grad=True) for _ in range(2))
    weights = torch.randn(2, 81, *size, device=device)
    results = []
    for volume in (ops.cost_volume(first, second, 4), plain_cost_volume(first, second, 4)):
        results.append([volume, *torch.autograd.grad((volume * weights).sum(), [first, second])])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_warp_undoes_a_shift_to_the_right_and_up(device):
    first = torch.rand(1, 3, 20, 30, device=device)
    second = first.roll((-2, 3), (2, 3))
    flow = torch.tensor([3.0, -2.0], device=device).view(1, 2, 1, 1).expand(1, 2, 20, 30)
    inside = ops.in_bounds_mask(flow)
    assert inside.sum() == 18 * 27
    torch.testing.assert_close(ops.warp(second, flow) * inside, first * inside, atol=1e-5, rtol=0)


def test_warp_keeps_its_positions_exact_under_bfloat16(device):
    """Beyond 256, bfloat16 cannot tell neighbouring pixels apart."""
    features = torch.rand(1, 1, 2, 600, device=device).bfloat16()
    still = torch.zeros(1, 2, 2, 600, device=device, dtype=torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        warped = ops.warp(features, still)
    torch.testing.assert_close(warped, features, atol=0.01, rtol=0)


def test_a_flow_that_is_not_finite_does_not_crash_the_backward_pass(device):
    image = torch.rand(1, 3, 16, 16, device=device, requires_grad=True)
    ops.warp(image, torch.full((1, 2, 16, 16), torch.nan, device=device)).sum().backward()
    assert image.grad.isfinite().all()


def test_resizing_a_flow_scales_each_axis_by_itself(device):
    resized = ops.resize_flow(torch.ones(1, 2, 4, 8, device=device), (12, 4))
    assert resized.shape == (1, 2, 12, 4)
    assert resized.mean((0, 2, 3)).tolist() == pytest.approx([0.5, 3])


def test_box_blur_equals_average_pooling(device):
    values = torch.rand(2, 3, 9, 11, device=device)
    pooled = F.avg_pool2d(F.pad(values, [2] * 4, mode="replicate"), 5, 1)
    torch.testing.assert_close(ops.box_blur(values, 5), pooled)


def test_windows_hold_each_pixels_neighbours_row_by_row(device):
    values = torch.rand(2, 3, 4, 5, device=device)
    offsets = [(dx, dy) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]
    expected = torch.stack(ops.shifted(values, offsets), 2)
    assert torch.equal(ops.windows(values).flatten(2, 3), expected)
