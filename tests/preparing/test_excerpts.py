"""Reading only some stretches of a source."""

from pathlib import Path

import pytest

from medosjepa.archive.edits import Edits, Exclusion
from medosjepa.archive.recording import Recording
from medosjepa.video.decoding.sequential import Decoding
from medosjepa.video.reader import VideoFile

from ..samples import number_of, save_numbered_video

SPANS = ((0, 0.2), (4.3, 4.6), (8.0, 8.2), (60, 70))
EXPECTED = [*range(5), *range(108, 115), *range(200, 205)]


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
    assert [shown for _, _, shown in frames] == pytest.approx(EXPECTED, abs=2 * (suffix == ".avi"))
    assert [(number, time) for number, time, _ in frames] == [(n, n / 25) for n in EXPECTED]
    # Where something is excluded, no frame's time may be an estimate.
    frames = read(path, Edits(spans=SPANS, exclusions=(Exclusion(1, 2),)))
    assert frames == [(number, number / 25, number) for number in EXPECTED]
