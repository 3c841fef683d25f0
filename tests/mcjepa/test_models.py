import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from medosjepa import MCJEPA, ModelConfig
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.encoder import SharedEncoder, tap_depths
from medosjepa.pretraining.data.loader import random_batch
from medosjepa.pretraining.loss import pretraining_losses
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.training.optimiser import Optimiser
from medosjepa.training.schedule import LRSchedule

from ..samples import MICRO, as_tensor, in_timm, texture


def micro_model(device, **changes):
    return MCJEPA(ModelConfig(**MICRO["model"] | {"salience": True} | changes)).to(device)


@pytest.mark.parametrize(
    ("depth", "taps"),
    [(12, [3, 6, 9, 12]), (4, [1, 2, 3, 4]), (6, [2, 3, 5, 6]), (3, [1, 2, 3, 3]), (1, [1] * 4)],
)
def test_taps_scale_with_depth_and_end_at_the_last_block(device, depth, taps):
    assert tap_depths(depth) == taps
    encoder = micro_model(device, depth=depth).encoder
    images = torch.rand(2, 3, 32, 48, device=device)
    encoding = encoder(images)
    assert [tap.shape for tap in encoding.taps] == [(2, 4, 6, 32)] * 4
    after_block = in_timm(encoder).forward_intermediates(images * 4 - 2, intermediates_only=True)
    expected = [after_block[blocks - 1].permute(0, 2, 3, 1) for blocks in taps]
    torch.testing.assert_close(encoding.taps, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [(32, 32), (16, 56)])
def test_the_encoder_equals_timm_at_any_size(device, size):
    encoder = SharedEncoder(ModelConfig(**MICRO["model"])).to(device)
    images = torch.rand(2, 3, *size, device=device)
    expected = in_timm(encoder)(images * 4 - 2)
    torch.testing.assert_close(encoder(images).cls, expected, atol=1e-5, rtol=1e-4)


def test_an_image_that_does_not_divide_into_patches_is_named(device):
    with pytest.raises(ValueError, match=r"33x32.*8 px"):
        micro_model(device).encode(torch.rand(1, 3, 32, 33, device=device))


@pytest.mark.parametrize(("patch", "size"), [(8, (1, 1)), (14, (37, 45)), (16, (3, 300))])
@torch.no_grad()
def test_flow_has_the_images_own_size(device, patch, size):
    model = micro_model(device, patch_size=patch, image_size=4 * patch)
    flow = model.flow(*torch.rand(2, 2, 3, *size, device=device))
    assert flow.shape == (2, 2, *size) and flow.isfinite().all()


@torch.no_grad()
def test_the_refiner_finds_a_shift_from_a_wrong_start(device):
    scene = as_tensor(texture(80, 80), device)
    images = torch.cat([scene[..., 8:72, 8:72], scene[..., 10:74, 5:69]])
    start = torch.full((1, 2, 4, 4), 1.5, device=device)
    target_index = torch.tensor([1], device=device)
    flow = micro_model(device).refiner(images, target_index, start, 1, lambda _: 2)[-1]
    assert flow.flatten(2).median(2).values[0].tolist() == pytest.approx([3, -2], abs=0.1)


@torch.no_grad()
def test_black_images_give_finite_flow(device):
    assert micro_model(device).flow(*torch.zeros(2, 1, 3, 40, 40, device=device)).isfinite().all()


@pytest.mark.parametrize("disabled", ["flow", "content"])
def test_each_objective_alone_trains_the_shared_encoder(device, disabled):
    config = build_config(PretrainConfig, MICRO, {f"loss.{disabled}": 0})
    model = micro_model(device)
    pretraining_losses(model, random_batch(config, device), config, 0)["loss"].backward()
    assert model.encoder.vit.blocks[-1].mlp.fc2.weight.grad.abs().sum() > 0
    idle = model.flow_head if disabled == "flow" else model.content_head
    assert all(parameter.grad is None for parameter in idle.parameters())


def test_bfloat16_gives_the_losses_of_float32(device):
    config = build_config(PretrainConfig, MICRO)
    model = micro_model(device)
    batch = random_batch(config, device)
    exact = pretraining_losses(model, batch, config, 0)["loss"]
    with torch.autocast(device.type, torch.bfloat16):
        fast = pretraining_losses(model, batch, config, 0)["loss"]
    assert fast.item() == pytest.approx(exact.item(), rel=0.03)


class OperationLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def test_a_step_never_asks_the_device_for_a_value(device):
    config = build_config(PretrainConfig, MICRO)
    model = micro_model(device)
    optimiser = Optimiser(model, config, lambda name: LRSchedule(1e-3))
    with OperationLog() as log:
        terms = pretraining_losses(model, random_batch(config, device), config, 1)
        terms["loss"].backward()
        optimiser.step(terms["loss"], 1)
    assert "_fused_adamw_" in log.names
    assert not log.names & {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"}


def test_a_non_finite_step_changes_nothing(device):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2)).to(device)
    optimiser = Optimiser(model, PretrainConfig(), lambda name: LRSchedule(0.1))
    before = model[0].weight.clone()

    def step(loss):
        model.zero_grad()
        loss.backward()
        return optimiser.step(loss, PretrainConfig().warmup)  # at the peak rate

    assert not step(model[0].weight.sum() * torch.nan).isfinite()
    assert torch.equal(model[0].weight, before)
    step(model[0].weight.sum())
    torch.testing.assert_close(model[0].weight, before - 0.1, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("preset", "millions"), [("mini", 1.83), ("tiny", 1.94), ("small", 21.67), ("base", 85.80)]
)
def test_presets_have_the_vits_that_they_name(preset, millions):
    with torch.device("meta"):
        encoder = SharedEncoder(recipe_config(preset).model)
    assert sum(p.numel() for p in encoder.parameters()) / 1e6 == pytest.approx(millions, abs=0.01)
