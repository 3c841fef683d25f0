import torch
import torch.nn.functional as F

from medosjepa.core.settings.config import ModelConfig
from medosjepa.mcjepa.mimetic import mimetic_init
from medosjepa.mcjepa.vit import ViT


@torch.no_grad()
def test_the_first_blocks_take_away_what_sets_a_token_apart_and_the_last_adds_the_mean():
    vit = ViT(ModelConfig())
    mimetic_init(vit)
    tokens = F.layer_norm(torch.randn(1, 64, 192) + torch.randn(192), [192])
    *first, last = (block.attn(tokens) for block in vit.blocks)
    for output in first:
        own_part = F.cosine_similarity(output - output.mean(1), tokens - tokens.mean(1), dim=2)
        assert own_part.mean() < -0.3
    assert F.cosine_similarity(last, tokens.mean(1, keepdim=True), dim=2).min() > 0.95
