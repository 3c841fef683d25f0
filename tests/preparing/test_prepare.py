import json
import shutil

import cv2
import numpy as np
import pytest

import medosjepa
from medosjepa.archive.field_of_view import black_corners, find_field_of_view
from medosjepa.core.constants import PREPARED_MARKER
from medosjepa.video.discovery import discover
from medosjepa.video.fingerprint import public_id

from ..samples import panning, save_image, save_video, scene_frames, texture


def test_a_black_border_is_cropped(tmp_path):
    frames = [
        np.pad(frame, [(16, 8), (40, 24), (0, 0)], constant_values=12) for frame in panning(20)
    ]
    video = medosjepa.prepare(save_video(tmp_path / "boxed.mp4", frames)).videos[0]
    assert video.crop == [40, 16, 128, 96]
    assert np.abs(video.copy.read(0, [7])[0].astype(int) - panning(20)[7]).mean() < 5


def test_the_scopes_surround_is_masked():
    frames = scene_frames(0, 40, size=(160, 120), fps=5)
    mask = find_field_of_view(frames).mask
    assert not mask[:10, :10].any() and not mask[-10:, -10:].any()
    assert mask[20:100, 35:115].mean() > 0.95
    corners = black_corners(frames[0])
    assert corners[:10, :10].all() and not corners[20:100, 40:120].any()


@pytest.mark.parametrize("opacity", [1, 0.6])
def test_a_burnt_in_overlay_is_masked(opacity):
    caption = np.zeros((96, 128, 1), np.uint8)
    cv2.putText(caption, "REC 12", (6, 88), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255,), 2)
    cover = opacity * caption / 255
    frames = [(frame * (1 - cover) + 255 * cover).astype(np.uint8) for frame in panning(40)]
    mask = find_field_of_view(frames).mask
    assert mask[caption[..., 0] > 128].mean() < 0.02
    assert mask[:60].all()


def test_a_still_scene_is_not_taken_for_an_overlay():
    assert find_field_of_view([texture(96, 128)] * 10).mask[25:70, 30:100].all()


def test_cuts_and_blank_frames_end_a_shot_and_repeats_are_left_out(tmp_path):
    one = panning(20)
    two = panning(10, seed=1)
    black = np.zeros_like(one[0])
    blue = np.full_like(one[0], (0, 0, 200))
    frames = [*one[:10], black, blue, *one[10:], *two[:5], two[4], two[4], *two[5:]]
    for number, frame in enumerate(frames):
        save_image(tmp_path / "frames" / f"{number}.png", frame)
    video = medosjepa.prepare(tmp_path / "frames", folder_fps=25).videos[0]
    table = video.copy.table()
    assert (video.blank_frames, video.repeated_frames) == (2, 2)
    assert table["number"].tolist() == [*range(10), *range(12, 27), *range(29, 34)]
    assert table["shot"].tolist() == [0] * 10 + [1] * 10 + [2] * 10
    assert table["time"].tolist() == pytest.approx(table["number"] / 25)


def test_a_long_video_is_split_into_parts_that_lose_no_frame(tmp_path, monkeypatch):
    monkeypatch.setattr("medosjepa.archive.transcode.PART_FRAMES", 12)
    copy = medosjepa.prepare(save_video(tmp_path / "long.mp4", panning(30))).videos[0].copy
    assert copy.table()[29][["number", "shot", "part", "offset"]].tolist() == (29, 2, 2, 5)
    assert np.abs(copy.read(2, [5])[0].astype(int) - panning(30)[29]).mean() < 5


def test_a_cholect50_root_gives_one_source_a_video_and_holes_end_shots(tmp_path):
    for name, seed in (("VID01", 0), ("VID02", 1)):
        for number, frame in zip([3, 4, 5, 9, 10], panning(5, seed=seed), strict=True):
            save_image(tmp_path / "root/videos" / name / f"{number:06d}.png", frame)
    (tmp_path / "root/label_mapping.txt").write_text("# IVT")
    videos = medosjepa.prepare(tmp_path / "root").videos
    assert [(video.source[-5:], video.fps) for video in videos] == [("VID01", 1), ("VID02", 1)]
    assert videos[0].copy.table()["shot"].tolist() == [0, 0, 0, 1, 1]


def test_discovery_copes_with_an_untidy_archive(tmp_path):
    names = ["a/op.MP4", "b/op.mp4", "b/._op.mp4", "b/shot1.jpg", "b/shot2.jpg", "Thumbs.db"]
    names += [f"frames/{eye}_{n}.png" for eye in ("left", "right") for n in (10, 2, 1)]
    for name in [*names, "twice/1.png", "twice/01.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    discovered = discover([tmp_path])
    relative = [source.name.removeprefix(f"{tmp_path}/") for source in discovered.footage]
    assert relative == ["a/op.MP4", "b/op.mp4", "frames/left_*", "frames/right_*"]
    assert discovered.footage[2].numbers == [1, 2, 10]
    assert "both frame 1" in discovered.skipped[str(tmp_path / "twice")]


def test_copies_are_cached_by_content_and_sources_stay_as_they_were(tmp_path):
    source = save_video(tmp_path / "in/patient-name.mp4", panning(12))
    content = source.read_bytes()
    assert not medosjepa.prepare(source.parent, out="out").videos[0].cached
    assert list(source.parent.iterdir()) == [source] and source.read_bytes() == content
    for path in (tmp_path / "out").rglob("*"):
        assert "patient" not in path.name and not (
            path.is_file() and b"patient" in path.read_bytes()
        )

    shutil.copy(source, tmp_path / "in/same.mp4")
    again = medosjepa.prepare(source.parent, out="out")
    assert [video.cached for video in again.videos] == [True]
    assert again.duplicates == {str(tmp_path / "in/same.mp4"): str(source)}
    save_video(source, panning(14))
    with pytest.warns(match="changed since"):
        replaced = medosjepa.prepare(source, out="out").videos[0]
    assert (replaced.cached, replaced.frames) == (False, 14)


def test_one_broken_video_among_good_ones_is_skipped_by_name(tmp_path, command):
    save_video(tmp_path / "in/good.mp4", panning(12))
    (tmp_path / "in/[bold]broken.mp4").write_bytes(b"not a video")
    result = command("prepare", "in", "--json")
    listed = json.loads(result.stdout)
    assert [video["source"] for video in listed["videos"]] == ["in/good.mp4"]
    assert list(listed["skipped"]) == ["in/[bold]broken.mp4"]
    assert "[bold]broken.mp4" in result.stderr


def test_a_prepared_folder_stands_alone_and_a_newer_one_asks_to_upgrade(prepared, tmp_path):
    moved = shutil.copytree(prepared, tmp_path / "moved")
    assert [video.frames for video in medosjepa.prepare(moved).videos] == [60] * 4
    (moved / PREPARED_MARKER).write_text('{"format_version": 99}')
    with pytest.raises(medosjepa.UserError, match="Upgrade"):
        medosjepa.prepare(moved)


def test_public_recordings_are_known_by_any_of_their_names():
    assert public_id("Cholec80/video06.mp4") == public_id("videos/VID06") == "cholec:6"
    assert public_id("Knot_Tying_H003_capture2.avi") == "jigsaws:knot_tying_h003"
    assert public_id("video20240131.mp4") is None


def test_real_border_and_overlay(real_data):
    names = ["endovis17_short.mp4", "surgtoolloc_1fps.mp4"]
    boxed, overlaid = medosjepa.prepare([real_data / "videos" / name for name in names]).videos
    assert boxed.crop == pytest.approx([328, 37, 1264, 1010], abs=6)
    assert overlaid.frames == len(medosjepa.open_video(overlaid.source)) == 60
    mask = overlaid.copy.mask(0)
    assert mask[-5:].mean() < 0.1 and mask[30:66, 30:66].mean() > 0.9
