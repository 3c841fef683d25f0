import shutil
from pathlib import Path

import pytest
import torch

from medosjepa import MCJEPA, ModelConfig, load
from medosjepa.mcjepa.backbone import weights_hash

from ..public_models import timm_folder, transformers_folder

SHAPE = {"image_size": 32, "width": 8, "depth": 1, "heads": 2, "flow_width": 0}
SHAPE |= {"salience": False, "global_matching": False}
STORED_HASH = "c36b3d3f032d5cf4a89f0433"  # as format 1's runs hold it


class LaterConfig(ModelConfig):
    rotary_positions: bool = False


def hash_of(network):
    for tensor in network.state_dict().values():
        tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape))
    return weights_hash(network)


@pytest.mark.parametrize("config", [ModelConfig(**SHAPE), LaterConfig(**SHAPE)])
def test_a_model_keeps_its_hash_when_the_config_gains_a_field(config):
    assert hash_of(MCJEPA(config)) == STORED_HASH


@pytest.mark.parametrize(
    "change", [{"rotary_positions": True}, {"norm_eps": 1e-5}, {"global_matching": True}]
)
def test_a_changed_setting_changes_the_hash(change):
    assert hash_of(MCJEPA(LaterConfig(**SHAPE | change))) != STORED_HASH


@pytest.mark.parametrize(
    ("version", "pretrained", "tuned"),
    [
        (1, "b2c0d1741491e525f98ac27e", "d7eec86aa98cfdadf6c7f41c"),
        (2, "b1a9369f9004a6e0eebea3b9", "ff95fc595c34963de19c8a36"),
    ],
)
def test_stored_models_keep_the_hashes_that_their_embeddings_hold(version, pretrained, tuned):
    shutil.unpack_archive(Path(__file__).parents[1] / f"format-{version}.zip")
    assert weights_hash(load("pretrained")) == pretrained
    assert weights_hash(load("tuned").backbone) == tuned


def test_the_starters_keep_their_hashes():
    assert weights_hash(load("starter")) == "5a2950e1a5021fd83b3e47ff"
    assert weights_hash(load("starter-1")) == "da284a352ab848f53fffeca0"


def test_a_vit_from_timm_keeps_its_hash(tmp_path):
    timm_folder("vit_small_patch14_dinov2", tmp_path)
    assert hash_of(load(tmp_path)) == "c2cdb77a915153cebbd68aff"


def test_a_vit_from_transformers_keeps_its_hash(tmp_path):
    transformers_folder("dinov2", tmp_path)
    assert hash_of(load(tmp_path)) == "d68b6a94be8035d24c3bc50b"
