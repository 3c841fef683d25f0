"""Small stand-ins for public surgical weights, saved as their authors publish them."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

import medosjepa
from medosjepa.weights import hub
from medosjepa.weights.store import read_card

from ..samples import save_image, texture

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ENDO700K = (0.3464, 0.2280, 0.2228), (0.2520, 0.2128, 0.2093)
SIZES = {"embed_dim": 128, "depth": 2, "num_heads": 2, "num_classes": 0}


def shaken(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    return model.eval()


def plain_vit(**changes):
    return shaken(VisionTransformer(**{"img_size": 32, "patch_size": 8} | SIZES | changes))


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def save_mae(path, **arguments):
    model = plain_vit()
    decoder = prefixed("decoder_blocks.0.", model.blocks[0].state_dict())
    decoder |= {"mask_token": torch.ones(1, 1, 8), "decoder_pos_embed": torch.ones(1, 17, 8)}
    Path(path).parent.mkdir(exist_ok=True)
    args = argparse.Namespace(**arguments)
    torch.save({"model": model.state_dict() | decoder, "epoch": 3, "args": args}, path)
    return model


@torch.no_grad()
def assert_same_features(name, theirs, normalisation, size):
    picture = texture(size, size)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in normalisation)
    images = torch.from_numpy(picture).permute(2, 0, 1)[None] / 255
    ours = medosjepa.encode(save_image(Path("a.png"), picture), model=name, device="cpu").embedding
    expected = theirs((images - mean) / std)[:, 0]
    torch.testing.assert_close(torch.tensor(ours), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("file", "name", "arguments"),
    [
        ("endovit_SPR.pth", "endovit_SPR.pth", {}),
        ("EndoViT/pytorch_model.bin", "EndoViT", {}),
        ("EndoViT/checkpoint-14.pth", "EndoViT/checkpoint-14.pth", {}),
        ("EndoViT/model_best.pth.tar", "EndoViT/model_best.pth.tar", {}),
        ("endovit.ckpt", "endovit.ckpt", {"best_loss": np.float64(0.2), "mean": np.ones(3)}),
        ("renamed.pth", "renamed.pth", {"data_path": "./datasets/Endo700k"}),
    ],
)
def test_endovit_loads_with_its_own_normalisation(file, name, arguments):
    assert_same_features(name, save_mae(file, **arguments).forward_features, ENDO700K, 32)


def test_another_mae_beside_endovit_keeps_imagenets_normalisation():
    theirs = save_mae("EndoViT/mae_pretrain_vit_base.pth")
    with pytest.warns(match="ImageNet's normalisation"):
        assert_same_features(
            "EndoViT/mae_pretrain_vit_base.pth", theirs.forward_features, IMAGENET, 32
        )


@pytest.mark.parametrize("changes", [{}, {"init_values": 1.0}], ids=["v1", "v2"])
def test_a_whole_dino_checkpoint_gives_its_teacher(changes):
    teacher, student = plain_vit(**changes), plain_vit(**changes)
    checkpoint = {
        "student": prefixed("module.backbone.", student.state_dict()),
        "teacher": prefixed("backbone.", teacher.state_dict()) | {"head.last": torch.ones(2)},
        "args": argparse.Namespace(arch="vit_small"),
    }
    torch.save(checkpoint, "DINO_SurgeNetXL.pth")
    assert_same_features("DINO_SurgeNetXL.pth", teacher.forward_features, IMAGENET, 32)


@pytest.mark.parametrize("family", ["vit_small_patch16_dinov3", "vit_small_patch16_dinov3_qkvb"])
def test_bare_weights_of_timms_dinov3_load(family):
    theirs = shaken(timm.create_model(family, **SIZES))
    torch.save(theirs.state_dict(), name := "DINOv3_ViTs16_size336_SurgeNetXL.pth")
    assert_same_features(name, theirs.forward_features, IMAGENET, 336)


def test_surgenets_dinov3_keeps_its_key_bias(command):
    """Its files have no registers, stored periods, and one bias for queries, keys and values."""
    norm = lambda width, **_: nn.LayerNorm(width, eps=1e-6)  # noqa: E731
    options = {"num_reg_tokens": 0, "norm_layer": norm, **SIZES}
    theirs = shaken(timm.create_model("vit_small_patch16_dinov3_qkvb", **options))
    weights = theirs.state_dict()
    for number, block in enumerate(theirs.blocks):
        prefix = f"blocks.{number}.attn."
        biases = weights.pop(f"{prefix}q_bias"), block.attn.k_bias.normal_()
        weights[f"{prefix}qkv.bias"] = torch.cat([*biases, weights.pop(f"{prefix}v_bias")])
    weights["rope_embed.periods"] = (100 ** (torch.arange(16) / 16)).bfloat16()
    torch.save(weights | {"mask_token": torch.ones(1, 128)}, name := "DINOv3_SurgeNetXL.pth")
    assert_same_features(name, theirs.forward_features, IMAGENET, 336)
    assert "key bias" in command.refusal("export", name)


def other_network(kind):
    vit = plain_vit().state_dict()
    if kind == "temporal attention":
        temporal = {"time_embed": torch.ones(1, 8, 128), "blocks.0.temporal_fc.bias": torch.ones(1)}
        return {"teacher": prefixed("backbone.", vit | temporal), "args": argparse.Namespace()}
    if kind == "span 2 frames":
        video = {name: weight for name, weight in vit.items() if name.startswith("blocks")}
        video["patch_embed.proj.weight"] = torch.ones(128, 3, 2, 8, 8)
        return {"target_encoder": prefixed("module.backbone.", video), "epoch": 1}
    if kind == "ConvNeXt":
        return {"teacher": {"backbone.features.1.0.block.0.weight": torch.ones(8, 1, 7, 7)}}
    return {"stages.0.0.token_mixer.dwconv.weight": torch.ones(8, 1, 7, 7)}


@pytest.mark.parametrize("kind", ["temporal attention", "span 2 frames", "ConvNeXt", "CAFormer"])
def test_another_network_is_refused_as_what_it_is(kind, command):
    torch.save(other_network(kind), "other.pth")
    assert kind in " ".join(command.refusal("export", "other.pth").split())


def test_load_takes_public_weights_by_file_and_by_name(tmp_path, monkeypatch):
    theirs = save_mae("EndoViT/pytorch_model.bin")
    monkeypatch.setattr(hub, "fetch", lambda name, file, *_: tmp_path / "EndoViT" / file)
    for name in ("EndoViT/pytorch_model.bin", "egeozsoy/EndoViT"):
        assert torch.equal(medosjepa.load(name).encoder.vit.cls_token, theirs.cls_token)


@pytest.mark.parametrize("role", ["init", "teacher"])
def test_what_comes_from_known_weights_inherits_their_datasets(role, prepared, micro_preset):
    save_mae("endovit.pth")
    medosjepa.export("endovit.pth", out="exported")
    options = {role: "exported", "preset": micro_preset, "steps": 1, "device": "cpu"}
    if role == "init":
        options["preset"] = "mini"
    run = medosjepa.pretrain(prepared, **options, batch_size=2, workers=0)
    assert "Cholec80" in read_card(run.out).public_sets
