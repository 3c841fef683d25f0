import torch

from medosjepa.compute.ops import pixel_grid
from medosjepa.mcjepa.flow.own_motion import own_motion


def zoom_and_pan(device):
    x, y = pixel_grid(32, 48, device).unbind(1)
    return torch.stack([0.1 * x - 0.05 * y + 3, 0.05 * x + 0.1 * y - 2], 1)


def test_the_cameras_motion_is_taken_out_and_an_instruments_is_left(device):
    flow = zoom_and_pan(device)
    flow[:, 0, :12, :20] += 3  # a sixth of the picture, half of which a plain fit would absorb
    flow[:, 1, :12, :20] -= 4
    motion = own_motion(flow, torch.ones_like(flow[:, :1]))[0, 0]
    assert (motion[:12, :20] - 5).abs().max() < 1
    assert motion[12:].max() < 1


def test_a_still_surround_neither_moves_nor_bends_the_fit(device):
    mask = torch.zeros(2, 1, 32, 48, device=device)
    mask[0, :, 8:24, 12:36] = 1  # the second image has no scene at all
    assert own_motion(zoom_and_pan(device) * mask, mask).max() < 0.02
