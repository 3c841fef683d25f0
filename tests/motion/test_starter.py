import cv2
import numpy as np
import pytest
import torch
import yaml

import medosjepa
from medosjepa.motion.files import write_flow
from medosjepa.synthetic.scenes import Scene
from medosjepa.video.images import read_image
from medosjepa.weights.store import STARTER_FILE, read_card

from ..public_models import timm_folder
from ..samples import as_tensor, panning, save_image, texture


def test_the_starter_is_small_and_has_seen_no_video():
    card = read_card("starter")
    assert STARTER_FILE.stat().st_size <= 25e6
    assert (card.model.patch_size, card.model.image_size) == (16, 224)  # as programs expect
    assert card.steps > 0 and card.video_hashes == [] and "flow" in card.trained_heads


def test_flow_needs_no_model_and_beats_opencvs_best(command, tmp_path, device):
    scene = Scene(7, (256, 192))  # not the kind of scene that it learned from
    times = (1, 1.25)
    images = [scene.image(time) for time in times]
    truth = scene.flow(*times)
    pair = [save_image(tmp_path / f"{n}.png", p) for n, p in enumerate(images)]
    write_flow(tmp_path / "truth.flo", truth)
    options = ["--truth", "truth.flo", "--device", device]
    ours, fast = (
        command.json("flow", *pair, *options, *more)["metrics"]["epe"]
        for more in ([], ["--quality", "FAST"])
    )
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    dis.setFinestScale(0)
    theirs = dis.calc(*(cv2.cvtColor(p, cv2.COLOR_RGB2GRAY) for p in images), None)
    assert ours < np.nanmean(np.linalg.norm(theirs - truth, axis=-1))
    assert ours < fast < 0.5
    assert "Using the starter model" in command("flow", *pair).stderr
    assert "Use fast, standard or best" in command.refusal("flow", *pair, "--quality", "good")


def test_an_instrument_that_jumps_across_the_picture_is_followed(device):
    tissue = texture(168, 224) * np.array([1, 0.5, 0.4])
    pair = []
    for tip in ((50, 60), (160, 100)):
        pixels = np.ascontiguousarray(tissue, np.uint8)
        cv2.line(pixels, tip, (tip[0], tip[1] + 200), (150, 150, 160), 30)
        cv2.circle(pixels, (tip[0], tip[1] + 8), 7, (30, 30, 30), -1)
        pair.append(as_tensor(pixels, device))
    with torch.no_grad():
        flow = medosjepa.load("starter").to(device).flow(*pair)[0]
    assert flow[:, 68, 50].tolist() == pytest.approx([110, 40], abs=1)
    assert flow[:, :30].abs().mean() < 0.2


def test_a_real_views_black_corner_is_not_matched_with_another(real_data, device):
    folder = real_data / "flow/far/06"
    options = {"truth": folder / "truth.flo", "device": str(device)}
    assert medosjepa.flow(folder / "a.png", folder / "b.png", **options).metrics["epe"] < 0.5


def test_a_vit_with_no_flow_head_gets_the_starters_refiner(command, tmp_path, device):
    timm_folder("vit_small_patch14_reg4_dinov2", tmp_path / "public")
    pair = [save_image(tmp_path / f"{n}.png", pixels) for n, pixels in enumerate(panning(2))]
    result = command("flow", *pair, "--model", "public", "--save", "f.npy", "--device", device)
    assert "the starter's refiner" in result.stderr
    assert np.median(np.load("f.npy"), (0, 1)) == pytest.approx([-2, 0], abs=0.1)


def test_an_image_and_itself_give_exactly_no_flow_and_a_white_drawing(tmp_path, device):
    path = save_image(tmp_path / "a.png", texture(75, 101))
    result = medosjepa.flow(path, path, quality="fast", device=str(device))
    assert not result.flow.any()
    assert read_image(result.out).min() == 255


@pytest.mark.parametrize("quality", ["fast", "standard"])
def test_a_still_scene_under_faint_noise_gives_next_to_no_flow(tmp_path, quality, device):
    still = Scene(1, (101, 75)).image(0)
    noise = np.random.default_rng(0).integers(-1, 2, still.shape)
    first = save_image(tmp_path / "a.png", still)
    second = save_image(tmp_path / "b.png", (still + noise).clip(0, 255).astype(np.uint8))
    flow = medosjepa.flow(first, second, quality=quality, device=str(device)).flow
    assert 0 < np.linalg.norm(flow, axis=-1).mean() < 0.15


@pytest.mark.parametrize("size", [(1, 1), (3, 700)])
def test_any_shape_of_image_gives_finite_flow(tmp_path, size, device):
    noise = np.random.default_rng(0).integers(256, size=(2, *size, 3), dtype=np.uint8)
    pair = [save_image(tmp_path / f"{n}.png", pixels) for n, pixels in enumerate(noise)]
    flow = medosjepa.flow(*pair, device=str(device)).flow
    assert flow.shape == (*size, 2) and np.isfinite(flow).all()


def test_encode_uses_the_starter_and_says_what_it_has_not_seen(command, videos, tmp_path):
    (tmp_path / "starter").mkdir()  # a folder of that name changes nothing
    result = command.json("encode", videos / "case0.mp4", "--fps", 1)
    assert result["rows"] == 3 and "seen no real surgery" in result["warnings"][0]


def test_pretraining_from_the_starter_takes_all_its_weights_and_no_teacher(prepared, device):
    settings = {"data.crop_size": 32, "data.view_size": 32, "data.content_frames_per_pair": 1}
    options = {"preset": "tiny", "steps": 0, "workers": 0, "device": str(device)}
    run = medosjepa.pretrain(prepared, init="starter", settings=settings, **options).out
    weights = medosjepa.load(run).state_dict()
    assert all(
        torch.equal(weights[k], v) for k, v in medosjepa.load("starter").state_dict().items()
    )
    assert read_card(run).started_from == "the starter model"
    assert yaml.safe_load((run / "config.yaml").read_text())["loss"]["distil"] == 0


def test_any_run_may_take_the_starters_refiner(prepared, micro_preset):
    starter = medosjepa.load("starter")
    settings = {"refiner.start": "starter"}
    options = {"preset": micro_preset, "steps": 0, "device": "cpu"}
    with pytest.raises(medosjepa.UserError, match=r"model\.refiner_width of"):
        medosjepa.pretrain(prepared, settings=settings, **options)
    settings["model.refiner_width"] = starter.config.refiner_width
    model = medosjepa.load(medosjepa.pretrain(prepared, settings=settings, **options).out)
    torch.testing.assert_close(model.refiner.state_dict(), starter.refiner.state_dict())
