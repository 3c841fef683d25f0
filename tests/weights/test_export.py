from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import medosjepa
from medosjepa.weights.backbones import open_backbone

from ..public_models import transformers_folder
from ..samples import save_image, texture


@pytest.mark.parametrize("kind", ["ours", "vit", "dinov2", "dinov2_with_registers"])
@torch.no_grad()
def test_plain_timm_gives_our_features_with_its_own_preprocessing(kind, command, run, tmp_path):
    model = run if kind == "ours" else tmp_path / kind
    if kind != "ours":
        transformers_folder(kind, model)
    size = command.json("export", model, "--format", "timm", "--out", "out")["image_size"]
    theirs = timm.create_model("local-dir:out", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    for shape, tolerance in (((size, size), 1e-4), ((90, 160), 0.2)):  # resizing differs a little
        image = save_image(tmp_path / "a.png", texture(*shape))
        exported = theirs(transform(Image.open(image))[None])
        ours = medosjepa.encode(image, model=model, device="cpu").embedding
        np.testing.assert_allclose(exported, ours, atol=tolerance)
    assert "not empty" in command.refusal("export", model, "--out", "out")


@torch.no_grad()
def test_a_layer_norm_epsilon_that_timm_lacks_is_made_up_for(prepared, micro_preset):
    settings = {"model.norm_eps": 1e-2}
    run = medosjepa.pretrain(prepared, preset=micro_preset, steps=1, settings=settings).out
    theirs = timm.create_model(f"local-dir:{medosjepa.export(run).out}", pretrained=True)
    images = torch.rand(2, 3, 32, 32)
    encoder = medosjepa.load(run).encoder
    patches = encoder.patch_tokens(encoder(images)).flatten(1, 2)
    np.testing.assert_allclose(theirs.forward_features(4 * images - 2)[:, 1:], patches, atol=1e-4)


@pytest.mark.real_gpu("be traced by torch.export")
@torch.no_grad()
def test_onnxruntime_gives_our_features_at_any_batch_size(tmp_path):
    onnxruntime, _ = map(pytest.importorskip, ("onnxruntime", "onnxscript"))
    transformers_folder("dinov2_with_registers", tmp_path / "public")
    out = medosjepa.export("public", format="onnx").out
    session = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"])
    encoder = open_backbone("public", medosjepa.Observer()).network.encoder
    for count in (1, 5):
        images = torch.rand(count, 3, 56, 56)
        cls, patches = session.run(None, {"pictures": images.numpy()})
        ours = encoder(images)
        np.testing.assert_allclose(cls, ours.cls, atol=1e-4)
        np.testing.assert_allclose(patches, encoder.patch_tokens(ours).flatten(1, 2), atol=1e-4)
    assert bytes(Path(medosjepa.__file__).parent) not in out.read_bytes()


def test_bad_requests_are_refused(command, run, monkeypatch):
    assert "Use timm or onnx" in command.refusal("export", run, "--format", "tflite")
    Path("kept").mkdir()
    Path("kept/notes.txt").touch()
    assert "is not empty. Remove it" in command.refusal("export", run, "--out", "kept")
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert "medosjepa[onnx]" in command.refusal("export", run, "--format", "onnx")
