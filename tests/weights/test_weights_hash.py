import pytest
import torch

from medosjepa import MCJEPA, ModelConfig
from medosjepa.mcjepa.backbone import weights_hash

SHAPE = {"image_size": 32, "width": 8, "depth": 1, "heads": 2, "flow_width": 0}
STORED_HASH = "c36b3d3f032d5cf4a89f0433"  # as format 1's runs hold it


class LaterConfig(ModelConfig):
    rotary_positions: bool = False


def hash_of(config):
    network = MCJEPA(config)
    for tensor in network.state_dict().values():
        tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape))
    return weights_hash(network)


@pytest.mark.parametrize("config", [ModelConfig(**SHAPE), LaterConfig(**SHAPE)])
def test_a_model_keeps_its_hash_when_the_config_gains_a_field(config):
    assert hash_of(config) == STORED_HASH


@pytest.mark.parametrize("change", [{"rotary_positions": True}, {"norm_eps": 1e-5}])
def test_a_changed_setting_changes_the_hash(change):
    assert hash_of(LaterConfig(**SHAPE, **change)) != STORED_HASH
