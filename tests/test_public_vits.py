import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import medosjepa
from medosjepa.io import public_vits
from medosjepa.io.backbones import open_backbone

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]


def published(family, folder):
    """A small random model in the publisher's own implementation, saved as the hub has it."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if family == "vit":
        sizes |= {"image_size": 56, "patch_size": 8, "intermediate_size": 48}
    else:
        sizes |= {"image_size": 98, "patch_size": 14}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    preprocessing = {"image_mean": MEAN, "image_std": STD, "crop_size": {"height": 56}}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return model.eval()


@torch.no_grad()
def largest_difference(ours, theirs, device):
    config = ours.config
    pictures = torch.rand(2, 3, config.image_size, config.image_size, device=device)
    mean, std = (torch.tensor(v, device=device).view(3, 1, 1) for v in (config.mean, config.std))
    expected = theirs.to(device)(pixel_values=(pictures - mean) / std).last_hidden_state
    encoding = ours.to(device).encoder(pictures)
    patches = ours.encoder.vit.norm(encoding.taps[-1]).flatten(1, 2)
    differences = [encoding.cls - expected[:, 0], patches - expected[:, -patches.shape[1] :]]
    return max(difference.abs().max().item() for difference in differences)


@pytest.mark.parametrize("family", ["vit", "dinov2", "dinov2_with_registers"])
def test_a_local_folder_gives_the_publishers_features(family, tmp_path, device):
    theirs, ours = published(family, tmp_path), open_backbone(tmp_path).network
    assert (list(ours.config.mean), list(ours.config.std), ours.config.image_size) == (
        MEAN,
        STD,
        56,
    )
    assert largest_difference(ours, theirs, device) < 1e-4


def test_a_weight_that_does_not_fit_and_a_model_that_is_no_vit_are_named(tmp_path):
    published("vit", tmp_path)
    weights = {name: w.clone() for name, w in load_file(tmp_path / "model.safetensors").items()}
    save_file(weights | {"layernorm.bias": torch.zeros(5)}, tmp_path / "model.safetensors")
    with pytest.raises(medosjepa.UserError, match=r"norm\.bias .* it is \(5,\)"):
        open_backbone(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    with pytest.raises(medosjepa.UserError, match="type 'resnet', not a ViT"):
        open_backbone(tmp_path)


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(public_vits, "download", pytest.fail)
    (tmp_path / "models").mkdir()
    for name in ("runs/typo", "models/typo", "a/b/c", "typo", "gone/model.safetensors"):
        with pytest.raises(medosjepa.UserError, match="does not exist"):
            open_backbone(name)


def test_a_hub_that_cannot_be_reached_is_a_message(monkeypatch):
    def unreachable(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    with pytest.raises(medosjepa.UserError, match="hub cannot be reached"):
        open_backbone("owner/model")
