"""`encode` over an archive: after a kill, with duplicates, and when the archive has changed."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import medosjepa
from medosjepa.video.frames import UnreadableSource
from medosjepa.video.reader import VideoFile

from ..samples import Killed, panning, save_image, save_numbered_video, save_video, texture


@pytest.fixture
def encode(run, videos):
    shutil.copytree(videos, "archive")
    return partial(medosjepa.encode, "archive", model=run, fps=2, out="all.npz", device="cpu")


@pytest.fixture
def decoded(monkeypatch):
    """The names of the videos that have been decoded."""
    names = []
    sampled = VideoFile.sampled
    monkeypatch.setattr(VideoFile, "sampled", lambda *a: names.append(a[0].name) or sampled(*a))
    return names


class AtFrame(medosjepa.Observer):
    def __init__(self, count, action):
        self._text = f"{count} frames"
        self._action = action

    def progress(self, task, done, total, detail=""):
        if detail == self._text and done < total:
            self._action()


def kill():
    raise Killed


def equals_an_unbroken_run(encode):
    encode(out="unbroken/all.npz")
    return Path("all.npz").read_bytes() == Path("unbroken/all.npz").read_bytes()


def test_a_killed_run_keeps_its_finished_videos(encode, decoded):
    with pytest.raises(Killed):
        encode(observer=AtFrame(15, kill))  # in the third video
    assert not Path("all.npz").exists()
    decoded.clear()
    result = encode()
    assert decoded == ["archive/case2.mp4", "archive/case3.mp4"]
    assert (result.reused, result.encoded) == (2, 2)
    assert sorted(path.name for path in Path().iterdir()) == ["all.npz", "archive"]
    assert equals_an_unbroken_run(encode)


def test_a_rerun_encodes_what_is_new_or_changed_and_drops_what_is_gone(encode, decoded):
    for name in "ab":
        save_image(Path(f"archive/{name}.png"), texture(32, 32, ord(name)))
    encode()
    Path("archive/case0.mp4").rename("archive/renamed.mp4")
    Path("archive/case1.mp4").unlink()
    save_video(Path("archive/case2.mp4"), panning(12, seed=1))
    save_video(Path("archive/case2b.mp4"), panning(12, seed=2))
    decoded.clear()
    result = encode(fps=2.0)
    assert decoded == ["archive/case2.mp4", "archive/case2b.mp4"] and result.reused == 4
    assert result.source[-1] == "archive/renamed.mp4"
    assert equals_an_unbroken_run(encode)


@pytest.mark.filterwarnings("ignore:Using the starter")
@pytest.mark.parametrize("other", [{"fps": 1}, {"features": "patch-mean"}, {"model": "starter-1"}])
def test_rows_of_other_settings_are_not_reused(encode, other):
    for number in (1, 2, 3):
        Path(f"archive/case{number}.mp4").unlink()
    encode()
    assert encode(**other).reused == 0


def test_rows_that_were_edited_or_damaged_are_not_reused(encode):
    rows = encode().embedding
    np.savez("all.npz", **{**np.load("all.npz"), "embedding": rows[::-1]})
    assert encode().reused == 0
    content = bytearray(Path("all.npz").read_bytes())
    content[1000] ^= 1
    Path("all.npz").write_bytes(content)
    assert encode().reused == 0
    np.savez_compressed("all.npz", **np.load("all.npz"))
    assert encode().reused == 4
    # The first result's arrays have outlived its file.
    np.testing.assert_array_equal(np.load("all.npz")["embedding"], rows)


def test_a_duplicate_video_is_left_out_but_every_still_has_its_row(encode):
    shutil.copy("archive/case1.mp4", "archive/copy.mp4")
    Path("archive/a-link.mp4").symlink_to("case3.mp4")
    for name in ("x", "y"):
        save_image(Path(f"archive/{name}.png"), texture(32, 32))
    result = encode()
    assert result.duplicates == {
        "archive/a-link.mp4": "archive/case3.mp4",
        "archive/copy.mp4": "archive/case1.mp4",
    }
    assert result.rows == 4 * 6 + 2


def test_what_failed_leaves_no_rows_and_is_tried_again(encode, monkeypatch):
    def lose_the_disk():
        raise UnreadableSource("it", "input/output error", "")

    save_image(Path("archive/x.png"), texture(32, 32))
    Path("archive/w.png").write_text("no picture")
    with pytest.warns(match="Skipped"):
        result = encode(observer=AtFrame(9, lose_the_disk))
    assert list(result.skipped) == ["archive/case1.mp4", "archive/w.png"]
    assert result.rows == 3 * 6 + 1 and result.source[-1] == "archive/x.png"
    with pytest.warns(match="Skipped archive/w.png"):
        assert encode().rows == 4 * 6 + 1
        assert equals_an_unbroken_run(encode)


def test_a_damaged_videos_warning_comes_again_under_its_new_name(command, run):
    whole = save_numbered_video(Path("whole.mkv"), 200).read_bytes()
    Path("cut.mkv").write_bytes(whole[: len(whole) // 2])
    (warning,) = command.json("encode", "cut.mkv", "-m", run, "--out", "a.npz")["warnings"]
    Path("cut.mkv").rename("moved.mkv")
    again = command.json("encode", "moved.mkv", "-m", run, "--out", "a.npz")
    assert again["reused"] == 1 and again["warnings"] == [warning.replace("cut.mkv", "moved.mkv")]


def test_a_second_command_on_one_output_is_refused(encode):
    def second():
        with pytest.raises(medosjepa.UserError, match="Another encode is writing"):
            encode()

    assert encode(observer=AtFrame(8, second)).rows == 24


def test_dropped_rows_are_announced(command, encode, run):
    encode()
    shown = command("encode", "archive/case0.mp4", "-m", run, "--fps", 2, "--out", "all.npz").stderr
    assert "3 earlier input(s), such as archive/case1.mp4, are dropped" in shown
