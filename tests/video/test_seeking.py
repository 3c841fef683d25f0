from pathlib import Path

import pytest

from medosjepa import UserError
from medosjepa.video.decoding.seeking import frame_at
from medosjepa.video.reader import VideoFile

from ..samples import number_of, save_numbered_video
from .test_video import B_FRAMES, OPEN_GOP


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("b_frames.mp4", "libx264", B_FRAMES),
        ("open_gop.mp4", "libx264", OPEN_GOP),
        ("b_frames.mkv", "libx264", B_FRAMES),
        ("stream.ts", "libx264", B_FRAMES),
        ("b_frames.avi", "libx264", B_FRAMES),
        ("plain.avi", "mpeg4", {"b": "2M"}),
        ("program.mpg", "mpeg2video", {"bf": "2", "b": "2M"}),
    ],
)
def test_a_seek_gives_the_frame_of_that_time(name, codec, options, monkeypatch):
    video = VideoFile(save_numbered_video(Path(name), 150, codec, options))
    assert number_of(frame_at(video, 1.62).pixels(None)) == 41
    with pytest.raises(UserError, match=r"ends at 6\.0 s"):
        frame_at(video, 60)
    monkeypatch.setattr(VideoFile, "frames", None)  # it must not fall back on decoding all
    for number in (79, 80, 81, 118, 149):
        frame = frame_at(video, number / 25, lasts=5.96)
        assert (number_of(frame.pixels(None)), frame.time) == (number, pytest.approx(number / 25))


def test_a_variable_rate_is_followed():
    stamps = [*range(25), *range(25, 250, 5)]
    video = VideoFile(save_numbered_video(Path("a.mp4"), 70, options=B_FRAMES, stamps=stamps))
    assert [number_of(frame_at(video, time).pixels(None)) for time in (0, 0.4, 6)] == [0, 10, 50]


def test_joined_recordings_are_not_sought_by_their_own_clocks():
    first = save_numbered_video(Path("a.ts"), 100, options=B_FRAMES).read_bytes()
    second = save_numbered_video(Path("b.ts"), 200, options=B_FRAMES).read_bytes()
    Path("joined.ts").write_bytes(first + second)
    assert number_of(frame_at(VideoFile(Path("joined.ts")), 6, lasts=11.96).pixels(None)) == 50
