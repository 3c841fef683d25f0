"""Times are those that a player shows, in every way of reading and in `--exclude`."""

import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import medosjepa
from medosjepa.archive.edits import Edits
from medosjepa.archive.recording import Recording
from medosjepa.video.decoding.seeking import frame_at
from medosjepa.video.reader import VideoFile

from ..preparing.test_exclusions import shown_numbers, table
from ..samples import number_of, numbered_frame, save_numbered_video
from .test_video import B_FRAMES, all_frames

av = pytest.importorskip("av")
pytestmark = pytest.mark.filterwarnings("error:.*(is damaged|cut off)", "ignore:.*picture in the")


def with_sound(name, stamps, codec="libx264"):
    """Numbered frames at these stamps, in 25ths of a second, with sound from 0 to their end."""
    with av.open(name, "w") as container:
        options = B_FRAMES if codec == "libx264" else {"b": "2M"}
        picture = container.add_stream(codec, 25, options, width=128, height=64)
        sound = container.add_stream("mp2", 32000, layout="mono")
        numbers = {stamp: number for number, stamp in enumerate(stamps)}
        for stamp in range(stamps[-1] + 1):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 1280), np.int16), layout="mono")
            silence.sample_rate = 32000
            silence.pts = 1280 * stamp
            container.mux(sound.encode(silence))
            if stamp in numbers:
                frame = av.VideoFrame.from_ndarray(numbered_frame(numbers[stamp]), format="rgb24")
                frame.pts = stamp
                frame.time_base = Fraction(1, 25)
                container.mux(picture.encode(frame))
        container.mux(picture.encode(None) + sound.encode(None))
    return Path(name)


def kept(path, start, end):
    exclude = table(f"video,start,end\n{path},{start},{end}")
    return shown_numbers(medosjepa.prepare(path, exclude=exclude).videos[0])


def jumping(kind, seconds):
    """Four seconds of frames, whose clock jumps forward after the second."""
    stamps = [*range(50), *range(50 + 25 * seconds, 100 + 25 * seconds)]
    if kind == "program":
        return save_numbered_video(Path("a.mpg"), 100, "mpeg2video", {"b": "2M"}, stamps)
    options = {"g": "25", "bf": "2", "sc_threshold": "0"}
    path = save_numbered_video(Path("a.ts"), 100, options=options, stamps=stamps)
    if kind == "joined":  # the packets' counters break off too, as they do at a loss
        with av.open(str(path)) as container:
            cut = [each.pos for each in container.demux(video=0) if each.is_keyframe][2]
        other = save_numbered_video(Path("b.ts"), 50, options=B_FRAMES).read_bytes()
        path.write_bytes(other + path.read_bytes()[cut:])
    return path


@pytest.mark.parametrize(
    ("kind", "seconds"), [("one", 15), ("one", 3600), ("joined", 100), ("program", 100)]
)
def test_time_goes_on_across_a_jump_of_the_clock(kind, seconds):
    path = jumping(kind, seconds)
    assert all_frames(path) == [(n, pytest.approx(n / 25), n) for n in range(100)]
    assert number_of(frame_at(VideoFile(path), 3, lasts=3.96).pixels(None)) == 75
    assert kept(path, 2.4, 3) == [*range(60), *range(76, 100)]


def test_a_pause_of_the_picture_is_no_jump():
    short = save_numbered_video(Path("a.ts"), 20, stamps=[*range(10), *range(85, 95)])
    indexed = save_numbered_video(Path("a.mkv"), 20, stamps=[*range(10), *range(385, 395)])
    heard = with_sound("b.ts", [*range(50), *range(425, 435)])
    ends = [all_frames(path)[-1][1] for path in (short, indexed, heard)]
    assert ends == pytest.approx([3.76, 15.76, 17.36])


@pytest.mark.parametrize(
    ("name", "delay"), [("a.mp4", 3), ("a.mkv", 3), ("a.ts", 3), ("a.mkv", 12), ("a.mpg", 3)]
)
def test_a_picture_that_starts_after_the_sound_has_the_players_times(name, delay):
    stamps = range(25 * delay, 25 * delay + 75)
    path = with_sound(name, stamps, "mpeg2video" if name == "a.mpg" else "libx264")
    frames = all_frames(path)
    # The sound's encoder adds 15 ms before it.
    assert frames == [(n, pytest.approx(delay + n / 25, abs=0.02), n) for n in range(75)]
    video = VideoFile(path)
    sampled = [(each.number, each.time) for each in video.sampled(1, pytest.fail)]
    assert sampled == [frame[:2] for frame in frames[::25]]
    assert number_of(frame_at(video, delay + 2, lasts=frames[-1][1]).pixels(None)) == 50
    spans = Edits(spans=((delay + 2, delay + 2.03),))
    assert [each.number for each in Recording(video, spans, 256).frames(pytest.fail, 1)] == [50]
    assert kept(path, delay + 2, delay + 2.5) == [*range(50), *range(63, 75)]


def test_an_avi_with_b_frames_keeps_time_through_the_frames_that_it_lacks():
    excluded = set(range(75)) - set(kept(with_sound("a.avi", range(75, 150)), 5, 5.5))
    # An AVI has no display times, so they are known only up to the frames that are reordered.
    assert sorted(excluded) == pytest.approx(range(50, 63), abs=2)


def test_an_encoders_own_delay_shifts_no_time():
    assert all_frames(with_sound("a.ts", range(10)))[0][1] == 0


@pytest.mark.parametrize(
    ("row", "cause"),
    [("a.ts,101,103", "last is frame 99, at 3.96 s"), ("b.mp4,0,2", "next is frame 0, at 3.0")],
)
def test_a_stretch_that_holds_no_frame_is_refused_and_not_remembered(command, row, cause):
    videos = [jumping("one", 100), with_sound("b.mp4", range(75, 85))]
    exclude = table(f"video,start,end\na.ts,0,1\n{row}")
    refusal = command.refusal("prepare", *videos, "--exclude", exclude, "--out", "out")
    assert cause in " ".join(refusal.split()) and not Path("out").exists()
    assert [video.frames for video in medosjepa.prepare(videos).videos] == [100, 10]


def test_a_copy_that_was_timed_from_its_first_frame_is_made_again():
    path = with_sound("a.mp4", range(75, 85))
    (video,) = medosjepa.prepare(path, out="out").videos
    rows = np.array(video.copy.table())
    rows["time"] -= rows["time"][0]
    np.save(video.copy.folder / "frames.npy", rows)
    shutil.rmtree("out/.seen")
    assert medosjepa.prepare("out").videos[0].frames == 10  # it still opens
    assert medosjepa.prepare(path, out="out").videos[0].copy.table()["time"][0] >= 3
    assert medosjepa.prepare(path, out="out").videos[0].cached
