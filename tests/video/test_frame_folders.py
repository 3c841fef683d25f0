"""Folders of pictures: masks are no footage, and a frame rate is never made up silently."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import medosjepa
from medosjepa.video.discovery import discover

from ..samples import Notes, panning, save_image, save_video

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FRAMES = panning(3)


def masks(colour):
    drawn = [np.zeros_like(frame) for frame in FRAMES]
    for number, mask in enumerate(drawn[1:]):  # the first is empty
        cv2.circle(mask, (50 + 9 * number, 40), 30, colour, -1)
    return drawn


def save_series(pattern, frames=FRAMES, step=1):
    for number, pixels in enumerate(frames):
        save_image(Path("set", pattern.format(step * number, "abc"[number])), pixels)


@pytest.mark.parametrize(
    ("pictures", "masked", "colour"),
    [
        ("images/7_{0}.png", "masks/7_{0}.png", (1, 1, 1)),
        ("a/frame_{0}_endo.png", "a/frame_{0}_endo_color_mask.png", (200, 90, 20)),
        ("left_frames/f{0}.png", "ground_truth/Probe/f{0}.png", (30, 30, 30)),
        ("JPEGImages/{1}.jpg", "SegmentationClass/{1}.png", (128, 0, 0)),
        ("images/{1}.jpg", "GT/{1}.jpg", (255, 255, 255)),
        ("{0}.jpg", "{0}.png", (2, 2, 2)),
        ("photos/{0}.png", "contours/{0}.png", (0, 255, 0)),
    ],
)
def test_masks_are_left_out_in_the_usual_layouts(pictures, masked, colour):
    save_series(pictures)
    expected = sorted(Path("set").rglob("*.*"))
    save_series(masked, masks(colour))
    found = discover([Path("set")])
    assert sorted(f for source in found.footage + found.stills for f in source.files) == expected
    assert "All 3 masks" in str(found.skipped)


def test_a_video_of_masks_is_left_out_and_footage_that_is_grey_or_named_so_is_not():
    grey = [frame[..., :1].repeat(3, 2) for frame in FRAMES]
    save_series("mask_ventilation/{0}.png", grey)
    save_series("labelled/masked_{0}.jpg", [0 * FRAMES[0], FRAMES[1] // 4, 0 * FRAMES[2]])
    save_video(Path("set/videos/face_mask.mp4"), grey)
    save_video(Path("set/videos/case_mask.mp4"), masks((255, 255, 255))[::-1])
    names = [Path(source.name).name for source in discover([Path("set")]).footage]
    assert names == ["labelled", "mask_ventilation", "face_mask.mp4"]


def test_a_segmentation_set_needs_no_flag_and_the_user_hears_of_its_masks(run):
    save_series("images/{0}.png")
    save_series("masks/{0}.png", masks((1, 1, 1)))
    encoded = medosjepa.encode("set", model=run, device="cpu")
    prepared = medosjepa.prepare("set")
    assert encoded.rows == 3 and [video.frames for video in prepared.videos] == [3]
    for result in (encoded, prepared):
        assert any("segmentation mask" in text for text in result.warnings)


@pytest.mark.parametrize("name", ["encode", "flow", "track"])
def test_a_rate_that_nothing_shows_is_asked_for(command, name):
    save_series("{0}.png")
    assert "Give --folder-fps" in " ".join(command.refusal(name, "set").split())


def test_prepare_goes_on_without_a_rate_and_says_so():
    save_series("{0}.png")
    notes = Notes()
    assert medosjepa.prepare("set", observer=notes).videos[0].fps == 1
    assert "taken to be at 1 fps" in notes.text


@pytest.mark.parametrize(
    ("frames", "labels", "text", "rate"),
    [
        ("case/{0}.png", "case.csv", "Frame;Time (s);step\n0;0;a\n50;2,5;b\n", 20),
        ("videos/VID01/{0}.png", "labels/VID01.json", "{}", 1),
        ("frames/video01/{0}.png", "phase_annotations/video01-phase.txt", "Frame Phase\n", 25),
        ("video01_00000/frame_{0}_endo.png", "notes.txt", "", 25),
    ],
)
def test_a_layout_or_a_label_file_shows_the_rate(run, frames, labels, text, rate):
    save_series(frames, step=25)
    Path("set", labels).parent.mkdir(exist_ok=True)
    Path("set", labels).write_text(text)
    times = medosjepa.encode("set", model=run, device="cpu").time
    np.testing.assert_allclose(times, np.array([0, 25, 50]) / rate)
