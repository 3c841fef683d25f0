import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import medosjepa
from medosjepa.motion.colour_wheel import flow_colours
from medosjepa.motion.files import read_flow, write_flow
from medosjepa.motion.views import draw_views
from medosjepa.video.images import read_image

from ..samples import panning, save_image, texture


@pytest.fixture
def pair(tmp_path):
    """Two images of an odd size, whose content moves 2 px to the left."""
    first, second = panning(2, height=75, width=101)
    return save_image(tmp_path / "ä.png", first), save_image(tmp_path / "b.png", second)


@pytest.mark.parametrize("name", ["f.flo", "f.png", "f.NPY"])
def test_flow_files_keep_values_and_unknowns(tmp_path, name):
    flow = np.random.default_rng(0).uniform(-300, 300, (5, 7, 2)).astype(np.float32)
    flow[1, 2] = np.nan
    write_flow(tmp_path / name, flow)
    np.testing.assert_allclose(read_flow(tmp_path / name), flow, atol=1 / 127)


def test_flow_files_have_the_published_layouts(tmp_path):
    flow = np.array([[[1.5, -2], [600, 0]]], np.float32)
    write_flow(tmp_path / "f.flo", flow)
    np.testing.assert_array_equal(cv2.readOpticalFlow("f.flo"), flow)
    write_flow(tmp_path / "f.png", flow)
    stored = cv2.imread("f.png", cv2.IMREAD_UNCHANGED)[0, :, ::-1]
    assert stored[0].tolist() == [32768 + 96, 32768 - 128, 1]
    assert stored[1, 2] == 0  # out of KITTI's range


def test_the_colour_wheel_is_middleburys():
    flow = np.array([[[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1], [2, 0], [np.nan, 0]]], np.float32)
    expected = [[255] * 3, [255, 0, 0], [255, 229, 0], [0, 209, 255], [88, 0, 255], [191, 0, 0]]
    np.testing.assert_allclose(flow_colours(flow, 1)[0], [*expected, [0] * 3], atol=1)
    assert flow_colours(flow, 0.99)[0, 1, 0] > 250  # just past the scale is hardly darker


def test_flow_draws_saves_and_scores_a_pair(command, run, pair, tmp_path, device):
    truth = np.full((75, 101, 2), (-2, 0), np.float32)
    truth[:, :4] = 1e10
    cv2.writeOpticalFlow("truth.flo", truth)
    options = ["--truth", "truth.flo", "--save", "f.flo", "--device", device]
    result = command.json("flow", *pair, "--model", run, *options)
    error = np.linalg.norm(read_flow(tmp_path / "f.flo") - truth, axis=-1)[:, 4:].mean()
    assert result["metrics"]["epe"] == pytest.approx(error, rel=1e-3)
    assert result["metrics"]["epe"] < 0.5 < result["metrics"]["epe_patch_grid"]
    assert result["baselines"]["zero_flow"]["epe"] == pytest.approx(2)
    image = read_image(tmp_path / result["out"])
    red, _, blue = np.median(image, (0, 1))
    assert image.shape == (75, 101, 3) and red < 200 < blue


def test_the_views_of_a_moving_square_show_where_it_went_and_what_it_hid():
    first = texture(96, 96)
    second = texture(96, 96)
    square = texture(30, 30, seed=1)
    first[30:60, 30:60] = second[30:60, 38:68] = square
    forward, backward = torch.zeros(2, 1, 2, 96, 96)
    forward[0, 0, 30:60, 30:60] = 8
    backward[0, 0, 30:60, 38:68] = -8
    views = draw_views(first, second, forward, backward)
    hidden = np.zeros((96, 96), bool)
    hidden[30:60, 60:68] = True
    np.testing.assert_array_equal(views.occlusion[..., 0], 255 * hidden)
    np.testing.assert_array_equal(views.warped[~hidden], first[~hidden])
    drawn = (views.arrows != first).any(-1)
    assert drawn[42, 42:51].all() and not drawn[18, 21:27].any()
    right_of_the_wheel = views.colours[60, 96 + 108]
    on_the_square = views.colours[45, 45]
    np.testing.assert_allclose(right_of_the_wheel, on_the_square, atol=12)


def test_views_are_written_on_request(command, run, pair, tmp_path, device):
    result = command.json("flow", *pair, "--model", run, "--views", "v", "--device", device)
    views = {path.stem: read_image(path) for path in (tmp_path / result["views"]).iterdir()}
    assert set(views) == {"colours", "arrows", "warped", "occlusion"}
    assert np.abs(views["warped"].astype(int) - read_image(pair[0]))[:, 4:].mean() < 4
    assert views["occlusion"][:, 0].mean() > 200 and views["occlusion"][:, 4:].mean() < 25


def test_a_16_bit_photograph_is_not_read_as_kitti_flow(tmp_path):
    photograph = save_image(tmp_path / "a.png", texture(20, 30).astype(np.uint16) * 257)
    with pytest.raises(medosjepa.UserError, match="not KITTI flow"):
        read_flow(photograph)


def test_every_kind_of_image_reads_as_upright_rgb(tmp_path):
    pixels = texture(20, 30)
    image = Image.fromarray(pixels)
    exif = Image.Exif()
    exif[0x0112] = 6
    image.convert("RGBA").save("alpha.png")
    image.quantize().save("palette.png")
    image.rotate(90, expand=True).save("turned.jpg", exif=exif, quality=98, subsampling=0)
    save_image(tmp_path / "deep.png", pixels.astype(np.uint16) * 257)
    for name in ("alpha.png", "palette.png", "turned.jpg", "deep.png"):
        assert np.abs(read_image(tmp_path / name).astype(int) - pixels).mean() < 6, name
    image.convert("L").save("grey.png")
    assert read_image(tmp_path / "grey.png").shape == (20, 30, 3)


def test_bad_images_and_flow_files_are_refused_with_the_cause(command, run, pair, tmp_path):
    first, second = pair
    save_image(tmp_path / "small.png", texture(20, 30))
    Image.new("1", (9000, 9000)).save("huge.png")
    (tmp_path / "text.png").write_text("text")
    whole = save_image(tmp_path / "cut.jpg", texture(75, 101)).read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    write_flow(tmp_path / "small.flo", np.zeros((2, 3, 2), np.float32))
    (tmp_path / "cut.flo").write_bytes((tmp_path / "small.flo").read_bytes()[:-4])
    before = second.read_bytes()
    for arguments, cause in [
        (["missing.png"], "missing.png does not exist"),
        (["text.png"], "text.png: it is not a picture"),
        (["cut.jpg"], "cut.jpg: the picture is damaged"),
        (["huge.png"], "9000x9000 is over the limit"),
        (["small.png"], "small.png is 30x20"),
        ([], "Give two pictures"),
        ([second, "--truth", "small.flo"], "small.flo is 3x2"),
        ([second, "--truth", "cut.flo"], "not a whole Middlebury"),
        ([second, "--truth", "small.png"], "not KITTI flow"),
        ([second, "--out", second], "one of the inputs"),
        ([second, "--out", "f.png", "--save", "f.png"], "would both be f.png"),
        ([second, "--out", "v/warped.png", "--views", "v"], "would both be"),
        ([second, "--out", "f.png", "--views", "small.flo"], "a file is in the way"),
        ([second, "--out", "flow.txt"], "not the name of a picture"),
    ]:
        assert cause in command.refusal("flow", first, *arguments, "--model", run)
    assert second.read_bytes() == before and not (tmp_path / "f.png").exists()


def test_real_kitti_truth_is_sparse_and_in_pixels(real_data):
    flow = read_flow(real_data / "flow/kitti/flow_gt.png")
    assert 0.05 < np.isfinite(flow).mean() < 0.6 and 1 < np.nanmean(np.abs(flow)) < 100


@pytest.mark.parametrize(
    ("name", "pixels", "cause"),
    [
        ("ten.png", np.full((8, 8, 3), 1023, np.uint16), "12 or fewer of its 16 bits"),
        ("float.tif", np.ones((8, 8), np.float32), "with 8 or 16 bits"),
        ("signed.tif", np.ones((8, 8), np.int16), "values are int16"),
    ],
)
def test_an_image_without_a_known_white_level_is_refused(command, run, name, pixels, cause):
    cv2.imwrite(name, pixels)
    assert cause in command.refusal("flow", name, name, "--model", run)
