import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import medosjepa
from medosjepa.datasets.masks.reading import read_masks
from medosjepa.segmenter import masks as steadying
from medosjepa.segmenting import job

from ..samples import Killed, Notes, kill, save_image, save_video
from .conftest import iou, scene_with_mask


@pytest.fixture
def segment(tuned):
    return lambda inputs, **options: medosjepa.segment(inputs, model=tuned.out, **options)


@pytest.fixture(scope="module")
def clip():
    """Frames at 20 fps, and their true masks."""
    return tuple(map(np.stack, zip(*(scene_with_mask(7, n / 20) for n in range(12)), strict=True)))


def stored(folder):
    """A video's masks, by their frames' numbers."""
    masks = {}
    for path in sorted(Path(folder).glob("*.zip")):
        with zipfile.ZipFile(path) as part:
            names = [name for name in part.namelist() if name.endswith(".png")]
            masks |= {int(n[:-4]): np.array(Image.open(io.BytesIO(part.read(n)))) for n in names}
    return masks


def test_a_picture_gets_a_png_of_its_name_and_size(segment):
    picture, truth = scene_with_mask(9, 0)
    save_image(Path("in/a.jpg"), picture)
    save_image(Path("in/a.png"), picture[:, ::-1])
    save_image(Path("in/deep/f_1.png"), picture[:51, :77])
    Path("in/deep/f_2.png").write_text("no picture")
    with pytest.warns(UserWarning, match="Skipped in/deep/f_2.png"):
        result = segment("in", out="in/out", overlay=True)
    masks = {each.source: np.array(Image.open(each.masks)) for each in result.inputs}
    assert masks["in/deep/f_1.png"].shape == (51, 77) and Path("in/out/deep/f_1.png").exists()
    assert iou(masks["in/a.jpg"], truth) > 0.6 and iou(masks["in/a.png"], truth[:, ::-1]) > 0.6
    overlay = np.array(Image.open(result.inputs[0].overlay)).astype(int)
    assert (overlay[..., 1] - overlay[..., 0])[masks[result.inputs[0].source] > 0].mean() > 50
    again = segment("in", out="in/out", observer=Notes())
    assert [each.cached for each in again.inputs] == [True] * 3


def test_a_corrected_mask_is_kept_and_another_model_replaces_the_rest(segment, dataset, tuned):
    segment(dataset / "images", out="out")
    shutil.copy("out/p0_1.png", "out/p0_0.png")
    other = medosjepa.finetune(dataset, model=tuned.out, split="all", steps=1).out
    result = medosjepa.segment(dataset / "images", model=other, out="out", observer=Notes())
    assert [Path(name).name for name in result.skipped] == ["p0_0.png"]
    assert len(result.inputs) == 11 and not any(each.cached for each in result.inputs)


def test_a_folder_of_inputs_labels_or_other_classes_is_refused(
    command, segment, dataset, self_taught
):
    shutil.copytree(dataset, "data")
    segment("data/images", out="out")
    before = sorted(Path("data").rglob("*"))
    for out, cause in (("data/images", "their own"), ("data/masks", "edited"), ("out", "classes")):
        assert cause in command.refusal(
            "segment", "data/images", "-m", self_taught.out, "--out", out
        )
    assert sorted(Path("data").rglob("*")) == before


def test_another_input_of_the_same_name_replaces_nothing(segment, clip):
    one, other = (save_video(Path(f"p{n}/case.mp4"), clip[0][n::6]) for n in range(2))
    segment(one, out="out")
    with pytest.raises(medosjepa.UserError), pytest.warns(UserWarning, match="another input"):
        segment(other, out="out")
    segment(one, out="batch", format="cvat")
    frame = Path("batch/images/case_000000.jpg").read_bytes()
    with pytest.raises(medosjepa.UserError):
        segment(other, out="batch", format="cvat", observer=Notes())
    with pytest.raises(medosjepa.UserError, match="an --out of its own"):
        segment(one, out="batch", pick=1)
    assert Path("batch/images/case_000000.jpg").read_bytes() == frame
    assert segment(shutil.move(one, "p1/case.mp4"), out="out").inputs[0].cached


def test_videos_resume_by_parts_and_a_bad_one_is_skipped(segment, clip, monkeypatch):
    monkeypatch.setattr(job, "PART_FRAMES", 4)
    save_video(Path("in/case.mp4"), clip[0])
    Path("in/bad.mp4").write_text("no video")
    whole = segment("in", out="whole", overlay=True, observer=Notes())
    assert list(whole.skipped) == ["in/bad.mp4"] and whole.frames == 12
    assert len(medosjepa.open_video(whole.inputs[0].overlay)) == 12
    masks = stored("whole/case")
    assert list(masks) == list(range(12)) and iou(list(masks.values()), clip[1]) > 0.6

    class KillsAtFrame9(Notes):
        def progress(self, task, done, total, detail=""):
            if detail == "frame 9":
                kill()

    with pytest.raises(Killed):
        segment("in", out="parts", observer=KillsAtFrame9())
    written = Path("parts/case/masks-00001.zip").stat().st_mtime_ns
    segment("in", out="parts", observer=Notes())
    np.testing.assert_equal(stored("parts/case"), masks)
    assert Path("parts/case/masks-00001.zip").stat().st_mtime_ns == written
    segment("in/case.mp4", out="parts", fps=5)
    assert list(stored("parts/case")) == [0, 4, 8]


def test_a_video_is_steadier_than_its_frames_and_no_worse(segment, clip):
    tints = np.random.default_rng(0).uniform(0.9, 1.1, (12, 1, 1, 3))
    still = (clip[0][0] * tints).clip(0, 255).astype(np.uint8)
    alone, steady = (segment(still, fps=fps).masks for fps in (None, 20))
    assert (steady[1:] != steady[:-1]).sum() < 0.8 * (alone[1:] != alone[:-1]).sum()
    alone, steady = (segment(clip[0], fps=fps).masks for fps in (None, 20))
    assert iou(steady, clip[1]) > iou(alone, clip[1]) - 0.03


def test_the_vit_sees_key_frames_and_every_cut(tuned, clip):
    size = medosjepa.load_segmenter(tuned.out).size
    frames = [clip[0][0]] * 5 + [scene_with_mask(1, 0)[0][::-1].copy()] * 2
    stills = (steadying.Still(each, (1, 1), n / 25) for n, each in enumerate(frames))
    keys = [each.is_key for each in steadying.planned(stills, size)]
    assert np.flatnonzero(keys).tolist() == [0, 4, 5]


@pytest.mark.parametrize("format", ["coco", "cvat"])
def test_a_tools_file_holds_exactly_the_masks(format, segment, dataset, clip):
    inputs = [dataset / "images/p0_0.png", save_video(Path("case.mp4"), clip[0][:5])]
    segment(inputs, out="plain", fps=5)
    result = segment(inputs, out="tool", fps=5, format=format)
    data = read_masks(Path("tool"), Notes())
    assert data.format.lower() == format and data.classes == ["background", "tool"]
    expected = {f"case_{n:06d}.jpg": mask for n, mask in stored("plain/case").items()}
    expected["p0_0.png"] = np.array(Image.open("plain/p0_0.png"))
    np.testing.assert_equal({p.name: 6 * data.mask(n) for n, p in enumerate(data.images)}, expected)
    if format == "coco":
        assert COCO(result.annotations).loadAnns(1)[0]["area"] > 0
        assert json.loads(result.annotations.read_text())["categories"][0]["name"] == "tool"
    scored = segment(inputs[0], out="plain", truth=result.annotations, observer=Notes())
    assert scored.metrics["miou"] == 100
    result.annotations.write_text("corrected")
    with pytest.raises(medosjepa.UserError, match="was edited"):
        segment(inputs, out="tool", fps=5, format=format)


def test_what_the_user_has_hidden_stays_out_of_frames_and_overlays(segment, clip):
    video = save_video(Path("case.mp4"), clip[0])
    medosjepa.prepare(video, mask="0,0,1,0.5", observer=Notes())
    result = segment(video, out="out", fps=2, format="coco", overlay=True, observer=Notes())
    overlay = medosjepa.open_video(result.inputs[0].overlay)[0]
    for pixels in (np.array(Image.open("out/images/case_000000.jpg")), overlay):
        assert pixels[:30].max() < 20 < pixels[40:].max()


def test_pick_takes_one_of_each_scene_and_writes_a_dataset(segment):
    for seed, count in enumerate((9, 2, 1)):
        save_video(Path(f"in/case{seed}.mp4"), [scene_with_mask(seed, 0)[0]] * count)
    result = segment("in", out="out", pick=3)
    data = read_masks(Path("out"), Notes())
    assert list(data.patients) == ["case0", "case1", "case2"] and result.frames == 3
    assert data.classes == ["background", "tool"] and data.pixel_counts[:, 1].all()


def test_truth_tells_instruments_by_name_or_asks(dataset, self_taught):
    shutil.copytree(dataset / "masks", "truth")
    three = np.array(Image.open("truth/p0_0.png"))
    three[:5] = 2
    Image.fromarray(three).save("truth/p0_0.png")
    options = {"model": self_taught.out, "truth": "truth", "out": "out", "observer": Notes()}
    result = medosjepa.segment(dataset / "images", instruments=6, **options)
    names = [path.name for path in Path("truth").iterdir()]
    true = [np.array(Image.open(Path("truth", name))) == 6 for name in names]
    predicted = [np.array(Image.open(Path("out", name))) for name in names]
    assert result.metrics["iou_instrument"] == pytest.approx(100 * iou(true, predicted))
    assert result.baselines["majority"]["iou_background"] == pytest.approx(
        100 - 100 * np.mean(true)
    )
    with pytest.raises(medosjepa.UserError, match="Use 0, 2, 6"):
        medosjepa.segment(dataset / "images", instruments="5", **options)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (np.zeros((8, 8, 3)), {}, "RGB uint8"),
        (np.zeros((8, 8), np.uint8), {}, "RGB uint8"),
        ([np.zeros((8, 8, 3), np.uint8), np.zeros((9, 8, 3), np.uint8)], {}, "differ in size"),
        (np.zeros((8, 8, 3), np.uint8), {"out": "out"}, "Nothing is written"),
        (".", {"out": "out"}, "No picture or video"),
        (Image.new("RGB", (8, 8)), {}, "asarray converts"),
        (".", {"fps": 0}, "--fps is 0"),
        (".", {"pick": 0}, "--pick is 0"),
        (".", {"format": "onnx"}, "Use png, coco or cvat"),
    ],
)
def test_bad_arguments_are_refused(segment, inputs, options, message):
    with pytest.raises(medosjepa.UserError, match=message):
        segment(inputs, **options)
