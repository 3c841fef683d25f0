import gc
import itertools
from pathlib import Path

import numpy as np
import pytest

import medosjepa
from medosjepa.tracking.marks import grid_marks
from medosjepa.tracking.tracker import TrackingModel, follow_marks
from medosjepa.video.frames import Frame

from ..samples import Notes, panning, rows_of, save_image, save_video, texture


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
    assert list(rows[0]) == ["frame", "time", "point", "x", "y", "visible", "confidence"]
    assert all((float(row["confidence"]) >= 0.5) == (row["visible"] == "1") for row in rows)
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


def test_a_frame_folder_is_tracked_in_its_own_pixels_and_numbers(tmp_path):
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


def test_the_frames_that_are_kept_do_not_grow_with_the_video(run):
    frames = (Frame(n, n / 1000, (16, 9), lambda size: texture(*size[::-1])) for n in range(200))
    model = TrackingModel(medosjepa.load(run).encoder, "fast")
    tracks = follow_marks(model, frames, grid_marks(0, (16, 9)), (16, 9))
    assert len(list(itertools.islice(tracks, 80))) == 80  # the tracker is still alive after this
    assert sum(type(each) is Frame for each in gc.get_objects()) < 80


def test_a_steady_motion_gives_a_path_without_a_saw_tooth():
    result = medosjepa.track(panning(16), fps=25, points=[[0, 90, 40], [3, 70, 60]], quality="fast")
    assert result.out is None and np.isnan(result.places[:3, 1]).all()
    np.testing.assert_allclose(np.diff(result.places[3:], axis=0) - (-2, 0), 0, atol=0.15)
    assert (result.confidences[3:] > 0.5).all()


def test_after_a_cut_hardly_a_point_is_called_visible():
    frames = [*panning(3), *panning(3, seed=1)]
    confidences = medosjepa.track(frames, fps=5, quality="fast").confidences
    assert (confidences[2] >= 0.5).mean() > 0.85
    assert (confidences[3:] >= 0.5).mean() < 0.05


def test_a_lower_rate_keeps_the_frames_in_which_points_start(command, run, tmp_path):
    save_video(tmp_path / "clip.mp4", panning(9), fps=8)
    (tmp_path / "marks.csv").write_text("frame,point,x,y\n1,a,50,50\n3,a,46,50")
    options = ["--fps", 2, "--truth", "marks.csv", "--model", run, "--quality", "fast"]
    result = command.json("track", "clip.mp4", *options)
    assert [row["frame"] for row in rows_of(result["out"])] == ["1", "4", "8"]
    assert not result["metrics"] and "nothing is scored" in result["warnings"][0]


@pytest.mark.parametrize(("name", "file"), [("track", "tracks.csv"), ("flow", "flow-motion.csv")])
def test_a_folder_of_videos_is_done_once_and_a_bad_one_is_skipped(name, file, run, tmp_path):
    def call(**options):
        notes = Notes()
        options = {"model": run, "quality": "fast", "out": "out", "observer": notes} | options
        result = getattr(medosjepa, name)("videos", **options)
        return result, notes.text.count("done before")

    for seed, path in enumerate(["videos/a.mp4", "videos/ward/b.mp4"]):
        save_video(tmp_path / path, panning(2, 32, 48, seed))
    (tmp_path / "videos/broken.mp4").write_bytes(b"no video")
    result, done_before = call()
    assert (list(result.videos), done_before) == (["a", "ward/b"], 0)
    assert list(result.skipped) == ["videos/broken.mp4"]
    assert rows_of(Path("out/ward/b", file))
    Path("out/a", file).unlink()
    again, done_before = call()
    assert done_before == 1 and Path("out/a", file).exists()
    assert again.videos["ward/b"] == result.videos["ward/b"]
    assert call(fps=30)[1] == 0
    with pytest.raises(medosjepa.UserError, match="must be a folder"):
        call(out="all.csv")


def test_each_video_of_a_folder_takes_its_own_marks(command, run, tmp_path):
    (tmp_path / "marks").mkdir()
    for seed, name in enumerate("abc"):
        save_video(tmp_path / f"videos/{name}.mp4", panning(2, 32, 48, seed))
    for name, x in (("a", 20), ("b", 40)):  # the second is far off
        (tmp_path / f"marks/{name}.csv").write_text(f"frame,point,x,y\n0,p,20,9\n1,p,{x},9")
    options = ["--model", run, "--quality", "fast", "--overlay", "trails.mp4"]
    result = command.json("track", "videos", "--truth", "marks", *options)
    assert result["baselines"]["hold_still"]["position_accuracy"] == 50
    assert "marks/c.csv does not exist" in result["skipped"]["videos/c.mp4"]
    assert Path(result["out"], "b/trails.mp4").is_file()
    assert "folder of NAME.csv" in command.refusal("track", "videos", "--points", "marks/a.csv")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "Give their fps"),
        ({"fps": 5, "points": [1, 2]}, "rows of x, y"),
        ({"fps": 5, "points": [[1, 2], [500, 2]]}, "Point 1 lies outside"),
        ({"fps": 5, "points": [[2, 1, 1]]}, "outside the 2 frames"),
    ],
)
def test_points_that_do_not_fit_an_array_are_refused(options, cause):
    with pytest.raises(medosjepa.UserError, match=cause):
        medosjepa.track(panning(2), **options)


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
