import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import medosjepa
from medosjepa.core.observer import Silent
from medosjepa.medos.system1 import System1
from medosjepa.weights.store import STARTER_FILE

from ..samples import as_tensor, in_timm, save_image, texture

pytestmark = pytest.mark.usefixtures("shared_features")


@pytest.fixture(scope="module")
def finetune(run, episodes, tmp_path_factory):
    """Gives a run of one step on two episodes. Each set of options is trained once."""
    folder = tmp_path_factory.mktemp("two")
    for path in episodes.glob("op[01].*"):
        shutil.copy(path, folder)

    @cache
    def tuned(relative, without=()):
        settings = {"heads.fast_width": 24, "heads.relative_appearance": relative}
        options = {"steps": 1, "batch_size": 2, "test": "op1", "without": without, "device": "cpu"}
        out = tmp_path_factory.mktemp("tuned")
        options |= {"observer": Silent()}
        return medosjepa.finetune(folder, model=run, out=out, settings=settings, **options).out

    return tuned


def test_each_row_has_its_source_frame_and_time(command, run, videos, tmp_path, device):
    for number in (10, 2):
        save_image(tmp_path / f"frames/{number}.png", texture(40, 50, number))
    inputs = [videos / "case1.mp4", "frames", save_image(tmp_path / "one.jpg", texture(33, 77))]
    rates = ["--fps", 1, "--folder-fps", 1]
    result = command.json("encode", *inputs, "--model", run, *rates, "--device", device)
    stored = np.load(result["out"])
    assert stored["embedding"].shape == (6, 32) and stored["embedding"].dtype == np.float32
    assert stored["source"].tolist() == [str(inputs[index]) for index in (0, 0, 0, 1, 1, 2)]
    assert stored["frame"].tolist() == [0, 20, 40, 2, 10, 0]
    assert stored["time"].tolist() == [0, 1, 2, 2, 10, 0]


def test_the_command_gives_the_loaded_models_cls_token(run, tmp_path, device):
    pixels = texture(32, 32)
    image = save_image(tmp_path / "a.png", pixels)
    embedding = medosjepa.encode(image, model=run, device=str(device)).embedding
    model = medosjepa.load(run / "model.safetensors").to(device)
    expected = model.encode(as_tensor(pixels, device)).detach().cpu()
    np.testing.assert_allclose(embedding, expected, atol=1e-4)


def test_patch_mean_is_the_mean_of_the_vits_own_patch_tokens(run, tmp_path):
    image = save_image(tmp_path / "a.png", pixels := texture(32, 32))
    encoded = medosjepa.encode(image, model=run, features="patch-mean", device="cpu").embedding
    tokens = in_timm(medosjepa.load(run).encoder).forward_features(as_tensor(pixels, "cpu") * 4 - 2)
    np.testing.assert_allclose(encoded, tokens[:, 1:].mean(1).detach(), atol=1e-4)


def test_fused_needs_a_fine_tune_and_no_motion_crosses_sources(command, run, episodes, finetune):
    videos = [episodes / "op0.mp4", episodes / "op1.mp4"]
    assert "fine-tuned" in command.refusal("encode", *videos, "-m", run, "--features", "fused")
    tuned = finetune(True)
    both = medosjepa.encode(videos, model=tuned, features="fused")
    assert both.embedding.shape == (96, 24)  # at the model's own 3 fps
    alone = medosjepa.encode(videos[1], model=tuned, features="fused")
    np.testing.assert_allclose(both.embedding[48:], alone.embedding, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*goes without")
@pytest.mark.parametrize("relative", [True, False])
def test_fused_is_what_system_1_is_given_in_predict(finetune, episodes, monkeypatch, relative):
    tuned = finetune(relative)
    fused_inputs = []
    forward = System1.forward

    def recording(system, fused, *others):
        fused_inputs.append(fused)
        return forward(system, fused, *others)

    monkeypatch.setattr(System1, "forward", recording)
    medosjepa.predict(episodes / "op0.mp4", model=tuned, device="cpu")
    encoded = medosjepa.encode(episodes / "op0.mp4", model=tuned, features="fused", device="cpu")
    assert len(fused_inputs) > 1  # the mean so far has to carry over from chunk to chunk
    np.testing.assert_allclose(encoded.embedding, torch.cat(fused_inputs), atol=1e-4)


def test_fused_features_that_ignore_the_image_give_a_warning_or_an_error(finetune, tmp_path):
    image = save_image(tmp_path / "a.png", texture(32, 32))
    # Only the models of format 1 take a single picture's whole mean off.
    shutil.unpack_archive(Path(__file__).parents[1] / "format-1.zip", tmp_path)
    with pytest.warns(match="single picture"):
        medosjepa.encode(image, model="tuned", features="fused")
    blind = finetune(True, without="picture")
    with pytest.raises(medosjepa.UserError, match="without the picture"):
        medosjepa.encode(image, model=blind, features="fused")


@pytest.mark.parametrize(
    "model", ["starter", "Starter", "STARTER", str(STARTER_FILE)], ids=range(4)
)
def test_the_starter_is_announced_however_it_is_named(command, tmp_path, model):
    image = save_image(tmp_path / "a.png", texture(32, 32))
    assert "Using the starter" in command("encode", image, "-m", model).stderr
    assert (
        "Using the starter" in command("flow", image, image, "-m", model, "--quality=fast").stderr
    )


def test_a_broken_input_is_skipped_unless_it_is_the_only_one(command, run, videos, tmp_path):
    (tmp_path / "broken.mp4").write_text("text")
    result = command.json("encode", "broken.mp4", videos / "case0.mp4", "--model", run)
    assert result["rows"] == 60 and list(result["skipped"]) == ["broken.mp4"]
    assert "broken.mp4" in command.refusal("encode", "broken.mp4", "--model", run)


def test_what_is_not_our_model_is_refused_with_the_cause(run, tmp_path):
    tensors = load_file(run / "model.safetensors")
    with safe_open(run / "model.safetensors", "pt") as file:
        header = file.metadata()
    torch.save(tensors, "pickled.pt")
    save_file(tensors, "foreign.safetensors")
    save_file(tensors, "newer.safetensors", {"medosjepa": json.dumps({"format_version": 99})})
    del tensors["encoder.vit.cls_token"]
    save_file(tensors, "partial.safetensors", header)
    (tmp_path / "cut.safetensors").write_bytes((run / "model.safetensors").read_bytes()[:-10])
    for name, cause in [
        ("missing", "does not exist"),
        (".", "has no model.safetensors"),
        ("pickled.pt", "not a medosjepa model"),
        ("foreign.safetensors", "not a medosjepa model"),
        ("cut.safetensors", "damaged"),
        ("newer.safetensors", "Upgrade medosjepa"),
        ("partial.safetensors", "encoder.vit.cls_token"),
    ]:
        with pytest.raises(medosjepa.UserError, match=cause):
            medosjepa.load(name)
