import ctypes
import platform
import struct
from fractions import Fraction

import numpy as np
import pytest

import medosjepa
from medosjepa.video.frames import subsample
from medosjepa.video.reader import VideoFile

from ..samples import number_of, numbered_frame, save_numbered_video, save_video, scene_frames

B_FRAMES = {"x264-params": "keyint=20:scenecut=0:bframes=3:b-adapt=0"}
OPEN_GOP = {"x264-params": B_FRAMES["x264-params"] + ":open-gop=1"}


def all_frames(path, warn=pytest.fail):
    return [(f.number, f.time, number_of(f.pixels(None))) for f in VideoFile(path).frames(warn)]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("b_frames.mp4", "libx264", B_FRAMES),
        ("open_gop.mp4", "libx264", OPEN_GOP),
        ("vidéo: 手術.mkv", "libx264", B_FRAMES),
        ("stream.ts", "libx264", B_FRAMES),
        ("b_frames.avi", "libx264", B_FRAMES),
        ("program.mpg", "mpeg2video", {"bf": "2", "b": "2M"}),
    ],
)
def test_every_frame_is_the_one_asked_for(tmp_path, name, codec, options):
    path = save_numbered_video(tmp_path / name, 90, codec, options)
    asked = [89, 0, 41, 39, 40, 19, 20, 18, 77, 77, 3]
    with medosjepa.open_video(path) as video:
        assert len(video) == 90
        assert [number_of(video[index]) for index in asked] == asked
        assert number_of(video[-1]) == 89
        assert video[0].dtype == np.uint8 and video[0].shape == (64, 128, 3)
        with pytest.raises(IndexError):
            video[90]
    assert all_frames(path) == [(n, pytest.approx(n / 25), n) for n in range(90)]

    copy = medosjepa.prepare(path).videos[0].copy
    assert [number_of(frame) for frame in copy.read(0, asked)] == asked
    assert copy.table()["number"].tolist() == list(range(90))


def test_a_variable_frame_rate_keeps_its_times(tmp_path):
    stamps = [*range(25), *range(25, 100, 5)]
    path = save_numbered_video(tmp_path / "variable.mp4", len(stamps), stamps=stamps)
    assert [time for _, time, _ in all_frames(path)] == pytest.approx([s / 25 for s in stamps])
    assert [f.number for f in subsample(VideoFile(path).frames(pytest.fail), 1)] == [0, 25, 30, 35]


def test_pixels_are_made_square(tmp_path):
    path = save_numbered_video(tmp_path / "wide.mp4", 6, aspect=Fraction(3, 2))
    frame = medosjepa.open_video(path)[5]
    assert frame.shape == (64, 192, 3) and number_of(frame) == 5


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda frame: np.rot90(frame, -1)),
        ((-1, 0, 0, -1), lambda frame: frame[::-1, ::-1]),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda frame: frame.transpose(1, 0, 2)),
        ((0, -1, -1, 0), lambda frame: frame[::-1, ::-1].transpose(1, 0, 2)),
    ],
)
def test_a_rotated_or_mirrored_recording_is_shown_as_a_player_shows_it(tmp_path, matrix, shown):
    path = save_numbered_video(tmp_path / "turned.mp4", 6)
    content = path.read_bytes()
    one = 1 << 16
    identity = struct.pack(">9i", one, 0, 0, 0, one, 0, 0, 0, 1 << 30)
    a, b, c, d = (one * entry for entry in matrix)
    turned = struct.pack(">9i", a, b, 0, c, d, 0, 0, 0, 1 << 30)
    start = content.index(identity, content.index(b"tkhd"))
    path.write_bytes(content[:start] + turned + content[start + 36 :])
    difference = medosjepa.open_video(path)[5].astype(int) - shown(numbered_frame(5))
    assert np.abs(difference).mean() < 4


def test_a_cut_off_file_gives_the_frames_it_has_with_a_warning(tmp_path):
    path = save_numbered_video(tmp_path / "cut.mkv", 200, options={"bf": "0", "g": "10"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    warnings = []
    frames = all_frames(path, warnings.append)
    assert 20 < len(frames) < 150 and all(number == shown for number, _, shown in frames)
    assert len(medosjepa.open_video(path)) == len(frames)
    assert "cut off" in warnings[0]
    for _ in ("copied", "cached"):
        with pytest.warns(UserWarning, match="cut off"):
            assert medosjepa.prepare(path, out="copies").warnings == warnings
    assert "cut.mkv" not in next(tmp_path.glob("copies/*/summary.json")).read_text()


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"text" * 99, "not a video")])
def test_what_is_not_a_video_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(medosjepa.UserError, match=rf"bad\.mp4.*{cause}"):
        medosjepa.open_video(tmp_path / "bad.mp4")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's mallopt")
def test_a_written_video_does_not_depend_on_what_the_memory_held(tmp_path):
    frames = scene_frames(1, 80, (320, 256))
    written = set()
    mallopt = ctypes.CDLL(None).mallopt
    fill_new_memory = -6  # M_PERTURB
    for byte in (1, 77, 200, 254, 0):  # 0 ends the filling
        mallopt(fill_new_memory, byte)
        written.add(save_video(tmp_path / "case.mp4", frames).read_bytes())
    assert len(written) == 1


def test_a_recorders_tag_that_is_not_utf8_does_not_matter(tmp_path):
    path = save_numbered_video(tmp_path / "tagged.mp4", 10)
    clean = all_frames(path)
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", "VidéoHandler".encode("cp1252")))
    assert all_frames(path) == clean
