"""DINOv3 and SwiGLU models, with random weights, against the libraries that publish them."""

import functools
import json

import pytest
import timm
import torch
import yaml
from safetensors.torch import load_file, save_file

import medosjepa
from medosjepa import MCJEPA, ModelConfig, UserError
from medosjepa.compute.compilation import compile_enabled
from medosjepa.weights import hub
from medosjepa.weights.backbones import open_backbone

from ..public_models import MEAN, STD, timm_folder
from ..samples import MICRO, AtStep, Killed, kill, same_weights

GATED = {"use_gated_mlp": True, "hidden_act": "silu"}
GIANT = {"embed_dim": 48, "dynamic_img_size": True}
# A timm architecture or a transformers family, and settings for it.
MODELS = {
    "timm-v3": ("vit_small_patch16_dinov3", {}),
    "timm-v3-biases": ("vit_small_patch16_dinov3_qkvb", {"rope_temperature": 30}),
    "timm-v3-plus": ("vit_small_plus_patch16_dinov3_qkvb", {}),
    "timm-v3-huge": ("vit_huge_plus_patch16_dinov3", {}),
    "timm-v2-giant": ("vit_giant_patch14_dinov2", GIANT),
    "timm-v2-giant-registers": ("vit_giant_patch14_reg4_dinov2", GIANT),
    "v3": ("dinov3_vit", {"num_register_tokens": 4, "intermediate_size": 64}),
    "v3-plus": ("dinov3_vit", {"num_register_tokens": 4, "intermediate_size": 64, **GATED}),
    "v3-key-bias": ("dinov3_vit", {"intermediate_size": 64, "key_bias": True}),
    # 56 * (115 / 56) is a little under 115.
    "v3-unusual": (
        "dinov3_vit",
        {"intermediate_size": 115, "rope_theta": 30.0, "layer_norm_eps": 1e-3, "query_bias": False}
        | GATED,
    ),
    "v2-giant": ("dinov2", {"use_swiglu_ffn": True}),
    "v2-giant-registers": ("dinov2_with_registers", {"use_swiglu_ffn": True}),
}


def publish(kind, folder, **changes):
    """Save a random model, and return its library's function from normalised images to tokens."""
    family, settings = MODELS[kind]
    if kind.startswith("timm"):
        return timm_folder(family, folder, **settings | changes).forward_features
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"image_size": 98, "patch_size": 14}
    config = transformers.AutoConfig.for_model(family, **sizes | settings | changes)
    model = transformers.AutoModel.from_config(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    size = {"size" if family == "dinov3_vit" else "crop_size": {"height": 56, "width": 56}}
    preprocessing = {"image_mean": MEAN, "image_std": STD, "crop_size": None} | size
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return lambda images: model(pixel_values=images).last_hidden_state


def opened(model):
    return open_backbone(model, medosjepa.Observer()).network


@torch.no_grad()
def assert_same_tokens(ours, theirs, height=56, width=56, device="cpu"):
    images = torch.rand(2, 3, height, width)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    expected = theirs((images - mean) / std)
    encoder, images = ours.to(device).encoder, images.to(device)
    encoding = encoder(images)
    patches = encoder.patch_tokens(encoding).flatten(1, 2).cpu()
    torch.testing.assert_close(patches, expected[:, -patches.shape[1] :], atol=1e-4, rtol=0)
    for cls in (encoding.cls, encoder.cls(images)):
        torch.testing.assert_close(cls.cpu(), expected[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_gives_its_librarys_tokens_at_any_shape(kind, tmp_path, device):
    theirs, ours = publish(kind, tmp_path), opened(tmp_path)
    assert ours.config.image_size == 56
    for shape in ((56, 56), (42, 98), (84, 28)):
        assert_same_tokens(ours, theirs, *shape, device)


@pytest.mark.parametrize("kind", ["timm-v3", "v3-plus", "v3-unusual", "timm-v2-giant", "v2-giant"])
def test_the_export_is_a_timm_model_with_the_same_tokens_and_loads_again(kind, tmp_path):
    theirs = publish(kind, tmp_path / "public")
    assert medosjepa.export("public", out="out").largest_difference < 1e-4
    exported = timm.create_model("local-dir:out", pretrained=True).eval()
    assert_same_tokens(opened("public"), exported.forward_features)
    assert_same_tokens(opened("out"), theirs)


@pytest.mark.real_gpu("be traced by torch.export")
def test_onnx_gives_the_same_tokens(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    publish("timm-v3-plus", tmp_path / "public", depth=1)
    assert medosjepa.export("public", format="onnx", out="a.onnx").largest_difference < 1e-4
    images, encoder = torch.rand(1, 3, 56, 56), opened("public").encoder
    _, patches = onnxruntime.InferenceSession("a.onnx").run(None, {"pictures": images.numpy()})
    expected = encoder.patch_tokens(encoder(images)).flatten(1, 2)
    torch.testing.assert_close(torch.from_numpy(patches), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("v3", {"mlp_bias": False}, "mlp_bias set to False"),
        ("v3", {"use_gated_mlp": True}, "hidden_act 'gelu'"),
        ("v3", {"hidden_act": "silu"}, "hidden_act 'silu'"),
        ("timm-v3", {"rope_rotate_half": False}, "whose rotary positions"),
        ("timm-v3", {"rope_grid_indexing": "xy"}, "whose rotary positions"),
        ("timm-v3", {"use_abs_pos_emb": True}, "whose positions"),
        ("timm-v3", {"use_post_norm": True}, "whose normalisation"),
        ("timm-v3", {"qkv_fused": False}, "whose attention"),
        ("timm-v3", {"scale_mlp": True}, r"blocks\.0\.mlp\.norm"),
        ("timm-v2-giant", {"act_layer": "gelu"}, "does not reproduce"),
    ],
)
def test_a_variant_that_we_cannot_match_is_refused(kind, changes, cause, tmp_path):
    publish(kind, tmp_path, **changes)
    with pytest.raises(UserError, match=cause):
        opened(tmp_path)


def test_dinov3_is_fetched_by_name_and_its_relatives_are_not(tmp_path, monkeypatch):
    theirs, asked = publish("timm-v3", tmp_path / "hub"), set()
    monkeypatch.setattr(hub, "fetch", lambda name, file: asked.add(name) or tmp_path / "hub" / file)
    assert_same_tokens(opened("vit_small_patch16_dinov3"), theirs)
    with pytest.raises(UserError, match="eva02_tiny_patch14_224, whose positions"):
        opened("eva02_tiny_patch14_224")
    assert asked == {"timm/vit_small_patch16_dinov3.lvd1689m"}


def test_a_dinov3_that_lacks_one_bias_is_refused(tmp_path):
    publish("v3", tmp_path / "public")
    weights = {name: w.clone() for name, w in load_file("public/model.safetensors").items()}
    del weights[next(name for name in weights if name.endswith("1.attention.q_proj.bias"))]
    save_file(weights, "public/model.safetensors")
    with pytest.raises(UserError, match=r"blocks\.1\.attn\.q_bias"):
        opened("public")


def test_heads_too_narrow_to_rotate_are_refused():
    with pytest.raises(ValueError, match="multiple of 4 times heads"):
        ModelConfig(width=12, heads=2, rotary_base=100)


def test_an_adapted_dinov3_learns_resumes_exactly_and_exports(prepared, tmp_path):
    publish("timm-v3-huge", tmp_path / "public")
    preset = MICRO | {"recompute": True, "checkpoint_every": 1}
    preset["model"] = {"flow_width": 16, "refiner_width": 8, "projector_width": 32}
    preset["data"] = MICRO["data"] | {"crop_size": 42, "view_size": 42}
    (tmp_path / "cheap.yaml").write_text(yaml.safe_dump(preset))
    adapt = functools.partial(
        medosjepa.pretrain, prepared, init="public", preset="cheap.yaml", steps=3, device="cpu"
    )
    unbroken = adapt(out="unbroken")
    with pytest.raises(Killed):
        adapt(out="run", observer=AtStep(2, kill))
    assert same_weights(adapt(out="run").model, unbroken.model)
    before, after = (opened(model).encoder.state_dict() for model in ("public", "run"))
    assert [name for name in before if torch.equal(before[name], after[name])] == []
    assert medosjepa.export("run", out="out").largest_difference < 1e-4


def test_rotary_blocks_trace_whole_and_recomputed_give_the_same_gradients(monkeypatch):
    tracing = functools.partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=False)
    monkeypatch.setattr("medosjepa.compute.compilation._compiled", functools.cache(tracing))
    config = ModelConfig(**MICRO["model"], rotary_base=100, swiglu=True, registers=2)
    encoder, images = MCJEPA(config).encoder, torch.rand(2, 3, 32, 48)
    gradients = []
    for fast in (False, True):
        encoder.recompute = fast
        with compile_enabled(fast):
            loss = encoder(images).cls.sin().sum()
        gradients.append(torch.autograd.grad(loss, list(encoder.parameters())))
    torch.testing.assert_close(*gradients)
