import errno
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import medosjepa
from medosjepa.weights import hub
from medosjepa.weights.backbones import open_backbone

from ..public_models import MEAN, STD, timm_folder, transformers_folder


def opened(model):
    return open_backbone(model, medosjepa.Observer()).network


@torch.no_grad()
def largest_difference(ours, theirs, device):
    """As a share of the largest feature, since float32's rounding grows with it."""
    config = ours.config
    images = torch.rand(2, 3, config.image_size, config.image_size, device=device)
    mean, std = (torch.tensor(v, device=device).view(3, 1, 1) for v in (config.mean, config.std))
    expected = theirs.to(device)(pixel_values=(images - mean) / std).last_hidden_state
    encoding = ours.to(device).encoder(images)
    patches = ours.encoder.vit.norm(encoding.taps[-1]).flatten(1, 2)
    differences = [encoding.cls - expected[:, 0], patches - expected[:, -patches.shape[1] :]]
    return max((each.abs().max() / expected.abs().max()).item() for each in differences)


@pytest.mark.parametrize("family", ["vit", "dinov2", "dinov2_with_registers"])
def test_a_local_folder_gives_the_publishers_features(family, tmp_path, device):
    theirs = transformers_folder(family, tmp_path)
    ours = opened(tmp_path)
    config = ours.config
    assert (list(config.mean), list(config.std), config.image_size) == (MEAN, STD, 56)
    assert largest_difference(ours, theirs, device) < 2e-5


def test_a_weight_that_does_not_fit_and_a_model_that_is_no_vit_are_named(tmp_path):
    transformers_folder("vit", tmp_path)
    weights = {name: w.clone() for name, w in load_file(tmp_path / "model.safetensors").items()}
    save_file(weights | {"layernorm.bias": torch.zeros(5)}, tmp_path / "model.safetensors")
    with pytest.raises(medosjepa.UserError, match=r"norm\.bias .* it is \(5,\)"):
        opened(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    with pytest.raises(medosjepa.UserError, match="type 'resnet', not a ViT"):
        opened(tmp_path)


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "fetch", pytest.fail)
    (tmp_path / "models").mkdir()
    for name in ("runs/typo", "models/typo", "a/b/c", "typo", "gone/model.safetensors"):
        with pytest.raises(medosjepa.UserError, match="does not exist"):
            opened(name)


def test_a_hub_that_cannot_be_reached_is_a_message(monkeypatch):
    def unreachable(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", unreachable)
    with pytest.raises(medosjepa.UserError, match="hub cannot be reached"):
        opened("owner/model")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(medosjepa.UserError, match="HF_HUB_OFFLINE is set"):
        opened("owner/model")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "No space left.*HF_HOME"),
        (PermissionError(errno.EACCES, "Permission denied", "/cache"), "denied.*HF_HOME"),
        (NotADirectoryError(errno.ENOTDIR, "Not a directory", "/cache"), "a directory.*HF_HOME"),
        (RuntimeError(f"IO Error: Disk quota (os error {errno.EDQUOT})"), "quota.*HF_HOME"),
        (PermissionError(errno.EACCES, "Blocked by a firewall"), "hub cannot be reached"),
        (FileNotFoundError("Not in the local cache"), "hub cannot be reached"),
    ],
)
def test_a_fault_of_the_hubs_cache_is_told_from_one_of_the_network(monkeypatch, error, cause):
    def failing(*_):
        raise error

    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda _: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", failing)
    with pytest.raises(medosjepa.UserError, match=cause):
        opened("owner/model")


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
def test_a_hub_model_gives_the_publishers_features_also_when_exported(name, real_data, device):
    """`real_data` marks a machine on which downloads are welcome."""
    transformers = pytest.importorskip("transformers")
    try:
        ours = opened(name)
    except medosjepa.UserError as error:
        if "cannot be fetched" not in str(error):
            raise
        pytest.skip("the hub cannot be reached")
    theirs = transformers.AutoModel.from_pretrained(name).eval()
    assert largest_difference(ours, theirs, device) < 2e-5
    assert medosjepa.export(name).largest_difference < 1e-4


@pytest.mark.parametrize(
    "architecture",
    [
        "vit_tiny_patch16_224",
        "deit3_small_patch16_224",
        "vit_small_patch14_dinov2",
        "vit_small_patch14_reg4_dinov2",
    ],
)
@torch.no_grad()
def test_a_timm_folder_gives_timms_features(architecture, tmp_path):
    theirs = timm_folder(architecture, tmp_path)
    ours = opened(f"local-dir:{tmp_path}")
    images = torch.rand(2, 3, 56, 56)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    expected = theirs.forward_features((images - mean) / std)[:, 0]
    torch.testing.assert_close(ours.encode(images), expected, atol=1e-4, rtol=0)


def test_a_timm_name_is_fetched_from_its_repository_on_the_hub(tmp_path, monkeypatch):
    theirs = timm_folder("vit_tiny_patch16_224", tmp_path / "hub")
    asked = set()
    monkeypatch.setattr(hub, "fetch", lambda n, f: asked.add(n) or tmp_path / "hub" / f)
    assert torch.equal(opened("vit_tiny_patch16_224").encoder.vit.cls_token, theirs.cls_token)
    assert asked == {"timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"}
    for name, cause in [
        ("resnet18", "not a plain ViT"),
        ("vit_tiny_patch16_22", "Did you mean vit_tiny_patch16_224"),
        ("vit_tiny_patch16_224.no_such_tag", "no published weights"),
    ]:
        with pytest.raises(medosjepa.UserError, match=cause):
            opened(name)


def test_a_variant_whose_weights_fit_but_mean_something_else_is_refused(tmp_path):
    timm_folder("vit_tiny_patch16_224", tmp_path, act_layer="relu")
    with pytest.raises(medosjepa.UserError, match="does not reproduce"):
        opened(tmp_path)


def test_bare_weights_load_with_a_warning_and_a_stray_weight_is_named(tmp_path):
    weights = timm_folder("vit_tiny_patch16_224", tmp_path / "folder").state_dict()
    torch.save({"state_dict": weights}, "bare.pth")
    Path("config.json").write_text('{"lr": 0.001}')
    with pytest.warns(match=r"1 attention head\(s\) and ImageNet's normalisation"):
        assert torch.equal(opened("bare.pth").encoder.vit.pos_embed, weights["pos_embed"])
    torch.save(weights | {"blocks.1.attn.q_norm.weight": torch.ones(3)}, "stray.pth")
    with pytest.raises(medosjepa.UserError, match=r"blocks\.1\.attn\.q_norm\.weight"):
        opened("stray.pth")


def test_pickled_code_is_never_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"cls_token": Marker()}, "model.pt")
    with pytest.raises(medosjepa.UserError, match="pickled code"):
        opened("model.pt")
    assert not (tmp_path / "ran").exists()
