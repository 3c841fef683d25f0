import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import medosjepa
from medosjepa.segmenting.drawn_mask import frame_in_name, read_drawn

from ..samples import Notes, panning, rows_of, save_image, save_video, texture


def disc(x, y=48, radius=16, value=1):
    return cv2.circle(np.zeros((96, 128), np.uint8), (x, y), radius, value, -1)


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


def test_a_mask_is_carried_both_ways_across_parts_and_chunks(command, tmp_path, monkeypatch):
    monkeypatch.setattr("medosjepa.segmenting.job.PART_FRAMES", 5)
    monkeypatch.setattr("medosjepa.segmenting.both_ways._CHUNK", 3)
    save_video(tmp_path / "case7.mp4", panning(12))
    cv2.imwrite("case7_0007.png", disc(60, value=255))
    result = command.json("segment", "case7.mp4", "--from", "case7_0007.png", "--overlay")

    assert result["classes"] == {"background": 0, "255": 255}
    assert not result["lost"] and not result["warnings"]
    folder = Path(result["inputs"][0]["masks"])
    masks = {}
    for path in folder.glob("*.zip"):
        with zipfile.ZipFile(path) as part:
            for name in part.namelist()[:-1]:
                masks[int(name[:6])] = np.asarray(Image.open(part.open(name)))
    assert sorted(masks) == list(range(12))
    np.testing.assert_array_equal(masks[7], disc(60, value=255))
    for number, mask in masks.items():
        assert iou(mask == 255, disc(60 - 2 * (number - 7)) > 0) > 0.9
    assert rows_of(folder / "lost.csv") == []
    assert len(medosjepa.open_video(result["inputs"][0]["overlay"])) == 12


def test_what_jumps_is_found_again_and_what_leaves_is_reported():
    def frame(x):
        pixels = texture(96, 128)
        if x:
            pixels[disc(x) > 0] = (30, 40, 200)
        return pixels

    places = [30, 95, None, None, 60]
    frames = [frame(x) for x in places]
    result = medosjepa.segment(frames, from_mask=disc(95) > 0, frame=1, fps=2, observer=Notes())
    for x, mask in zip(places, result.masks, strict=True):
        assert iou(mask > 0, disc(x) > 0) > 0.8 if x else not mask.any()
    (lost,) = result.lost
    assert (lost.first_frame, lost.last_frame, lost.start, lost.end) == (2, 3, 1, 1.5)
    assert "lost in frames 2-3" in result.warnings[0]


def test_a_frame_folder_keeps_its_numbers_and_can_be_written_for_cvat(command, tmp_path):
    for number, pixels in zip((10, 12, 14), panning(3), strict=True):
        save_image(tmp_path / "frames" / f"{number}.png", pixels)
    save_image(tmp_path / "drawn.png", disc(60)[..., None] * np.uint8([255, 0, 0]))
    options = ["--frame", 12, "--folder-fps", 25, "--format", "cvat"]
    result = command.json("segment", "frames", "--from", "drawn.png", *options)
    assert result["classes"] == {"background": 0, "#ff0000": 1}
    written = Path(result["annotations"]).read_text()
    assert all(f"frames_0000{number}.jpg" in written for number in (10, 12, 14))


@pytest.mark.parametrize(
    ("name", "number"),
    [("000120.png", 120), ("Case07_120.png", 120), ("case07.png", None), ("case07-mask.png", None)],
)
def test_a_videos_own_number_is_no_frame(name, number):
    assert frame_in_name(Path(name), "case07") == number


def test_a_mask_without_a_background_gains_one():
    drawn = read_drawn(disc(60) + 3, (128, 96))
    assert drawn.classes.values == (0, 3, 4)
    np.testing.assert_array_equal(drawn.indices, disc(60) + 1)


def test_a_mask_that_cannot_be_carried_is_refused(command, tmp_path):
    save_video(tmp_path / "clip.mp4", panning(2))
    masks = {
        "good.png": disc(60),
        "empty.png": 0 * disc(60),
        "small.png": disc(60)[::2, ::2],
        "soft.png": cv2.GaussianBlur(disc(60, value=255), (3, 3), 0),
        "lossy.jpg": disc(60, value=255),
    }
    for name, mask in masks.items():
        cv2.imwrite(name, mask)
    for arguments, cause in [
        (["--from", "empty.png"], "Nothing is marked"),
        (["--from", "small.png"], "is 64x48"),
        (["--from", "soft.png"], "soft edges"),
        (["--from", "lossy.jpg"], "lossy"),
        (["--from", "good.png", "--frame", 2], "has no frame 2"),
        (["--from", "good.png", "--pick", 2], "neither --pick"),
        (["--frame", 1], "Give that with --from"),
        ([], "Give --model"),
    ]:
        assert cause in command.refusal("segment", "clip.mp4", *arguments)
