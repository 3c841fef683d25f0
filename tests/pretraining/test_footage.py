"""A run's footage: excerpts for a short run, resuming on the same, and keeping it private."""

import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import medosjepa
from medosjepa.archive.store import open_prepared_folder
from medosjepa.preparing import copying, thinning
from medosjepa.pretraining.task import PretrainTask
from medosjepa.training import tensorboard

from ..samples import AtStep, Killed, Notes, kill, panning, same_weights, save_video


@pytest.fixture
def pretrain(micro_preset):
    return partial(medosjepa.pretrain, preset=micro_preset, device="cpu")


def test_a_short_run_prepares_excerpts_and_resumes_on_the_same(pretrain, monkeypatch):
    monkeypatch.setattr(thinning, "MIN_SECONDS", 3)
    monkeypatch.setattr(thinning, "_MIN_CLIPS", 2)
    for seed in range(3):
        save_video(Path(f"in/{seed}.mp4"), panning(100, 48, 64, seed))
    notes = Notes()
    settings = {"checkpoint_every": 1}
    whole = pretrain("in", out="unbroken", steps=2, settings=settings, observer=notes)
    assert "only excerpts are prepared, spread over 3 of the 3 video(s)" in notes.text
    assert "excerpts of 3 video(s)" in whole.report.read_text()
    tables = [copy.table() for copy in open_prepared_folder(Path("runs/prepare-in"))]
    assert sum(map(len, tables)) == pytest.approx(3 * 20, abs=8)
    assert len(tables) == 3 and np.ptp(np.concatenate([table["time"] for table in tables])) > 3

    with pytest.raises(Killed):
        pretrain("in", out="broken", steps=2, settings=settings, observer=AtStep(2, kill))
    # Neither a lost cache, nor a new name, nor the whole copies change what it resumes on.
    shutil.rmtree("runs")
    Path("in").rename("moved")
    assert sum(video.frames for video in medosjepa.prepare("moved").videos) == 300
    assert same_weights(pretrain("moved", out="broken").model, whole.model)
    with pytest.warns(match="keeps the excerpts"):
        pretrain("moved", out="broken", steps=5)
    notes = Notes()
    pretrain("moved", out="new", steps=0, observer=notes)
    assert "excerpts" not in notes.text


def test_other_videos_are_refused_by_name_before_any_is_prepared(pretrain, videos, monkeypatch):
    shutil.copytree(videos, "in")
    pretrain("in", out="run", steps=0)
    Path("in/broken.mp4").write_bytes(b"junk")
    with pytest.warns(match="broken"):
        assert pretrain("in", out="run", steps=0).videos == 4
    monkeypatch.setattr(copying, "write_copy", pytest.fail)
    save_video(Path("in/case9.mp4"), panning(8))
    Path("in/case0.mp4").unlink()
    Path("exclude.csv").write_text("video,start,end\ncase1,0,1")
    with pytest.raises(medosjepa.UserError) as refusal:
        pretrain("in", out="run", steps=0, exclude="exclude.csv")
    assert (
        "1 are new or changed (in/case9.mp4); 1 are gone (case0.mp4); "
        "1 have other --exclude, --mask, --layout or --tone (in/case1.mp4)"
    ) in str(refusal.value)


def test_excluded_and_masked_footage_reaches_no_batch_or_preview(pretrain, monkeypatch):
    frames = [frame // (1, 2, 2) for frame in panning(40)]
    for number, frame in enumerate(frames):
        frame[40:56, 50:78] = (0, 255, 0)
        frame[...] = (0, 255, 0) if number >= 34 else frame
        frame[:8, :8, 0] = 6 * number  # so that the green frames are neither blank nor frozen
        frame[20:40, 20:100, 2] = 3 * number
    save_video(Path("a.mp4"), [frame.astype(np.uint8) for frame in frames])
    Path("exclude.csv").write_text("video,start,end\na,1.7,")
    greenest = []

    def look(task):
        clips = (task._held_out, *(task._sampler[read] for read in range(8)))
        pixels = [each.frames.movedim(2, 0).flatten(1).int() for each in clips]
        greenest.append(max(int((green - red).max()) for red, green, _ in pixels))
        raise Killed

    monkeypatch.setattr(PretrainTask, "train", look)
    for flags in ({}, {"exclude": "exclude.csv", "mask": "0.38,0.4,0.24,0.2"}):
        with pytest.raises(Killed):
            pretrain("a.mp4", steps=1, observer=Notes(), **flags)
    assert greenest[0] > 200 and greenest[1] < 80


# The files' names, the ID that one of them gives, and the starts of a PNG and of an embedded JPEG.
PRIVATE = {
    "name": rb"Jane_Doe",
    "public id": rb"cholec:6",
    "frame": rb"\x89PNG\r\n|data:image/jpeg|Flow previews",
}


def leaks(folder):
    paths = [folder, *folder.rglob("*")]
    content = b"".join(p.name.encode() + (p.read_bytes() if p.is_file() else b"") for p in paths)
    return {kind for kind, pattern in PRIVATE.items() if re.search(pattern, content)}


@pytest.mark.filterwarnings("ignore:Skipped")
def test_no_pictures_leaves_no_frame_and_no_name_in_the_run_folder(pretrain, monkeypatch):
    monkeypatch.setattr(tensorboard, "INSTALLED", bool(tensorboard.find_spec("tensorboard")))
    archive = "Jane_Doe_1961"
    save_video(Path(archive, "video06_Jane_Doe.mp4"), panning(30))
    Path(archive, "Jane_Doe_broken.mp4").write_bytes(b"junk")
    usual = pretrain(archive, steps=1).out
    assert leaks(usual) == set(PRIVATE)
    with pytest.raises(medosjepa.UserError, match="began without --no-pictures"):
        pretrain(archive, out=usual, no_pictures=True)

    private = pretrain(archive, init=usual, steps=1, no_pictures=True)
    assert not leaks(private.out)
    assert "more warning(s) were printed" in private.report.read_text()
    # The run stays so, if the flag is forgotten.
    assert not leaks(pretrain(archive, init=usual, out=private.out, steps=2).out)
