import torch
from torch import nn

from medosjepa.compute.precision import working_copy
from medosjepa.core.settings.config import ModelConfig
from medosjepa.mcjepa.encoder import SharedEncoder


def test_a_working_copy_gives_gradients_only_to_the_trained_weights_that_it_used(device):
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)).to(device)
    used, frozen, unused = layers
    frozen.requires_grad_(False)
    values = torch.ones(2, 4, device=device)
    assert working_copy(layers, values) is layers
    with torch.autocast(device.type, torch.bfloat16):
        twin = working_copy(layers, values)
        (twin[0](values) + twin[1](values)).sum().backward()
    assert twin[0].weight.dtype == torch.bfloat16 and not twin[1].weight.requires_grad
    assert used.weight.dtype == torch.float32
    assert torch.equal(used.weight.grad, torch.full_like(used.weight, 2))
    assert frozen.weight.grad is None and unused.weight.grad is None


def test_the_vit_in_bfloat16_has_nearly_the_tokens_and_gradients_of_float32(device):
    config = ModelConfig(image_size=32, patch_size=8, width=32, heads=2, layer_scale=True)
    encoder = SharedEncoder(config).to(device)
    for block in encoder.vit.blocks:
        nn.init.uniform_(block.ls1.gamma, 1, 9)
        nn.init.normal_(block.attn.proj.bias, std=0.1)
    images, direction = torch.rand(2, 3, 32, 32, device=device), torch.randn(32, device=device)
    weights = list(encoder.vit.blocks.parameters())
    results = []
    for bfloat16 in (False, True):
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            tokens = encoder.patch_tokens(encoder(images))
        gradients = torch.autograd.grad((tokens @ direction).sum(), weights)
        results.append([tokens, torch.cat([each.flatten() for each in gradients])])
    for exact, rounded in zip(*results, strict=True):
        assert 0 < (rounded - exact).norm() < 0.03 * exact.norm()
    with torch.no_grad():  # inference applies LayerScale to the tokens, and training to the weights
        torch.testing.assert_close(encoder.patch_tokens(encoder(images)), results[0][0])
