"""Reading only some stretches of a source."""

from pathlib import Path

import pytest

from medosjepa.archive.edits import Edits, Exclusion
from medosjepa.archive.recording import Recording
from medosjepa.video.decoding.sequential import Decoding
from medosjepa.video.reader import VideoFile

from ..samples import number_of, save_numbered_video

SPANS = ((0, 0.2), (4.3, 4.6), (8.0, 8.2), (60, 70))
FROM_KEYFRAMES = [*range(5), *range(100, 108), *range(200, 205)]


def read(path, edits):
    frames = Recording(VideoFile(path), edits, 256).frames(pytest.fail, 1)
    return [(frame.number, frame.time, number_of(frame.pixels(None))) for frame in frames]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".avi"])
def test_excerpts_have_the_right_frames_and_skip_the_rest(suffix, monkeypatch):
    options = {"g": "20", "bf": "2", "sc_threshold": "0"}
    path = save_numbered_video(Path(f"a{suffix}"), 250, options=options)
    packets = []
    decode = Decoding._decode
    monkeypatch.setattr(Decoding, "_decode", lambda *both: packets.append(1) or decode(*both))
    frames = read(path, Edits(spans=SPANS[:3]))
    assert len(packets) < (80 if suffix in (".mp4", ".mkv") else 170)
    assert [shown for _, _, shown in frames] == pytest.approx(
        [number for number, _, _ in frames], abs=2 * (suffix == ".avi")
    )
    assert all(time == number / 25 for number, time, _ in frames) and len(frames) in (17, 18)
    if suffix in (".mp4", ".mkv"):
        assert [number for number, _, _ in frames] == FROM_KEYFRAMES
    # Where something is excluded, no frame's time may be an estimate.
    frames = read(path, Edits(spans=SPANS, exclusions=(Exclusion(1, 2),)))
    assert all(number == shown == round(25 * time) for number, time, shown in frames)
    assert len(frames) >= 17


def test_spans_that_share_a_keyframe_neither_repeat_a_frame_nor_lose_their_own():
    path = save_numbered_video(Path("a.mp4"), 250, options={"g": "250", "sc_threshold": "0"})
    frames = read(path, Edits(spans=((0, 0.2), (0.2, 0.4), (1, 1.2), (8, 8.2))))
    expected = [*range(10), *range(25, 30), *range(200, 205)]
    assert frames == [(number, number / 25, number) for number in expected]
