import csv
import gc
import itertools
from pathlib import Path

import numpy as np
import pytest

import medosjepa
from medosjepa.motion.video_flow import FlowFrame
from medosjepa.tracking.marks import grid_marks
from medosjepa.tracking.tracker import follow_marks
from medosjepa.video.frames import Frame

from ..samples import panning, save_image, save_video, texture


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_point_is_hidden_by_a_passing_instrument_and_found_again(command, tmp_path, device):
    frames = panning(9, 84, 112)
    shaft = texture(84, 36, seed=5)[..., :1] // 3
    for number, left in ((2, 0), (3, 24), (4, 44), (5, 76)):
        frames[number][:, left : left + 36] = shaft
    save_video(tmp_path / "clip.mp4", frames, fps=4)
    truth = [f"{n},=vessel,{70 - 2 * n},40" for n in range(9) if n != 4]
    truth += [f"{n},late,{30 - 2 * n},20" for n in (6, 7, 8)]
    (tmp_path / "truth.csv").write_text("\n".join(["frame,point,x,y", *truth]))
    options = ["--overlay", "trails.mp4", "--quality", "fast", "--device", device]
    result = command.json("track", "clip.mp4", "--truth", "truth.csv", *options)

    rows = rows_of(result["out"])
    assert list(rows[0]) == ["frame", "time", "point", "x", "y", "visible"]
    assert [row["frame"] for row in rows if row["point"] == "late"] == ["6", "7", "8"]
    vessel = [row for row in rows if row["point"] == "'=vessel"]
    assert "".join(vessel[n]["visible"] for n in (0, 1, 4, 6, 7, 8)) == "110111"
    assert [float(vessel[8][key]) for key in ("time", "x", "y")] == pytest.approx(
        [2, 54, 40], abs=0.5
    )
    assert result["metrics"]["position_accuracy"] > 80
    assert result["baselines"]["hold_still"]["position_accuracy"] < 40
    red, green, _ = medosjepa.open_video("trails.mp4")[8][40, 54].astype(int)
    assert green - red > 100


def test_a_large_frame_folder_is_tracked_in_its_own_pixels_and_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr("medosjepa.tracking.tracker._MAX_PIXELS", 64 * 48)
    for number, pixels in zip((5, 6, 9), panning(3), strict=True):
        save_image(tmp_path / "frames" / f"{number}.png", pixels)
    result = medosjepa.track("frames", folder_fps=10, quality="fast")
    rows = rows_of(result.out)
    assert (result.frames, len(rows)) == (3, 3 * result.points)
    first, last = (
        np.array([[row["x"], row["y"]] for row in rows if row["frame"] == frame], float)
        for frame in "59"
    )
    np.testing.assert_allclose(first, grid_marks(5, (128, 96)).places, atol=0.01)
    assert np.median(last - first, 0) == pytest.approx([-4, 0], abs=0.3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_frames_of_another_size_and_too_high_a_rate_are_warned_of(run, tmp_path):
    for number, width in enumerate((32, 40, 48)):
        save_image(tmp_path / "frames" / f"{number}.png", texture(32, width))
    options = {"model": run, "quality": "fast", "folder_fps": 1}
    tracked = medosjepa.track("frames", **options).warnings
    flowed = medosjepa.flow("frames", fps=5, **options).warnings
    for warnings in (tracked, flowed):
        assert sum("Frame 1 is 40x32, and the first is 32x32" in each for each in warnings) == 1
    assert any("has only 1 frame" in each for each in flowed)


def test_the_frames_that_are_kept_do_not_grow_with_the_video(run, monkeypatch):
    monkeypatch.setattr("medosjepa.tracking.tracker._MAX_KEYFRAMES", 6)
    # Every frame is another scene, so points are lost all the time.
    frames = (Frame(n, n, (16, 16), lambda _, n=n: texture(16, 16, n)) for n in range(12))
    tracks = follow_marks(medosjepa.load(run), "fast", frames, grid_marks(0, (16, 16)), (16, 16))
    assert len(list(itertools.islice(tracks, 12))) == 12  # the tracker is still alive after this
    kept = sum(type(each) is FlowFrame for each in gc.get_objects())
    assert 4 <= kept <= 6


def test_what_cannot_be_tracked_is_refused_and_nothing_is_lost(command, run, tmp_path):
    save_video(tmp_path / "clip.mp4", panning(3))
    (tmp_path / "late.csv").write_text("frame,point,x,y\n3,a,5,5")
    (tmp_path / "start.csv").write_text("frame,point,x,y\n0,a,5,5")
    for arguments, cause in [
        (["--points", "late.csv"], "names frame 3, which clip.mp4 lacks"),
        (["--points", "absent.csv"], "absent.csv does not exist"),
        (["--points", "start.csv", "--out", "start.csv"], "one of the inputs"),
        (["--out", "start.csv"], "holds no tracks"),
        (["--overlay", "clip.mp4"], "one of the inputs"),
        (["--overlay", "trails.gif"], "must end in .mp4"),
        (["--truth", "start.csv"], "nothing can be scored"),
    ]:
        assert cause in command.refusal("track", "clip.mp4", *arguments, "--model", run)
    assert (tmp_path / "start.csv").read_text().endswith("0,a,5,5")
