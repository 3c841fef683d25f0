"""`prepare` on a large archive: its estimate, its cache, and several commands at once."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import medosjepa
from medosjepa.archive import transcode
from medosjepa.archive.store import copy_names

from ..archive.test_archive import contents
from ..samples import Notes, panning, save_video

# Reports the first part that it has written, and then waits for a line before it goes on.
PAUSED = """
import sys
from medosjepa.archive import parts
from medosjepa.cli.app import main

encode = parts.encode_part

def encode_and_pause(*arguments):
    encode(*arguments)
    parts.encode_part = encode
    print("paused", file=sys.stderr, flush=True)
    input()

parts.encode_part = encode_and_pause
main()
"""


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_commands_share_the_videos_and_take_over_from_one_that_is_killed(tmp_path):
    for seed in range(6):
        save_video(tmp_path / f"in/{seed}.mp4", panning(8, seed=seed))
    arguments = ["prepare", "in", "--out", "out", "--workers", "1", "--json"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"SLURM_ARRAY_TASK_COUNT": "3"}
    tasks = [
        subprocess.Popen([sys.executable, "-c", PAUSED, *arguments], env=environment, **pipes)
        for _ in range(3)
    ]
    try:
        for task in tasks:
            assert b"on 3 core(s)" in task.stderr.readline()
            assert b"paused\n" in iter(task.stderr.readline, b"")
        assert len(list(tmp_path.glob("out/.partial-*"))) == 3
        tasks[0].kill()
        for task in tasks[1:]:
            os.write(task.stdin.fileno(), b"\n")
        results = [json.loads(task.communicate(timeout=120)[0]) for task in tasks[1:]]
    finally:
        for task in tasks:
            task.kill()
    made = np.array([[not video["cached"] for video in result["videos"]] for result in results])
    assert made.sum(0).tolist() == [1] * 6 and made.any(1).all()
    assert contents(Path("out")) == contents(medosjepa.prepare("in", out="alone").out)
    assert not list(tmp_path.glob("out/.partial*")) and Path(results[0]["review"]).is_file()


def test_under_torchrun_the_ranks_divide_the_cores_and_the_first_speaks(videos, monkeypatch):
    monkeypatch.setattr("medosjepa.workflows.prepare.core_count", lambda: 8)
    monkeypatch.setenv("WORLD_SIZE", "12")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        notes = Notes()
        result = medosjepa.prepare(videos / "case0.mp4", out=f"out{rank}", observer=notes)
        assert ("on 24 core(s)" in notes.text) == bool(result.review) == (rank == 0)


def test_the_work_is_announced_and_refused_if_the_disk_is_too_small(command, monkeypatch):
    save_video(Path("a.mp4"), panning(8), fps=1 / 900)
    usage = shutil.disk_usage(".")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
        refusal = command.refusal("prepare", "a.mp4", "--out", "out")
    assert "Preparing 2.0 hours of footage from 1 video(s)" in refusal
    assert "would take about 6 kB, and out has 1 kB free" in refusal and not Path("out").exists()
    medosjepa.prepare("a.mp4", out="out")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    assert "Preparing" not in command("prepare", "a.mp4", "--out", "out").stderr


def test_a_renamed_archive_is_not_prepared_again(monkeypatch):
    save_video(Path("before/a.mp4"), panning(8))
    first = medosjepa.prepare("before")
    Path("before").rename("after")
    monkeypatch.setattr(transcode, "Recording", pytest.fail)
    second = medosjepa.prepare("after")
    assert second.videos[0].cached and contents(second.out) == contents(first.out)
    shutil.rmtree(first.out)
    assert medosjepa.prepare(second.out).videos[0].copy.read(0, [7]).shape == (1, 96, 128, 3)


def test_a_failed_prepare_leaves_no_marker(command):
    Path("in").mkdir()
    Path("in/broken.mp4").write_bytes(b"junk")
    Path("empty").mkdir()
    for out in ("new", "empty"):
        assert "No video in in can be used" in command.refusal("prepare", "in", "--out", out)
    assert not Path("new").exists() and not list(Path("empty").glob("[!.]*"))


def test_a_link_is_the_duplicate_of_its_target():
    target = save_video(Path("in/z.mp4"), panning(8))
    Path("in/a.mp4").symlink_to(target.absolute())
    assert medosjepa.prepare("in").duplicates == {"in/a.mp4": "in/z.mp4"}


def test_wholly_blank_videos_count_in_the_blank_share():
    save_video(Path("in/a.mp4"), panning(10))
    save_video(Path("in/blank.mp4"), [np.zeros((64, 64, 3), np.uint8)] * 30)
    for _ in ("read", "remembered"):
        with pytest.warns(match="all its frames are blank"):
            result = medosjepa.prepare("in")
        assert result.blank_share == 0.75 and len(copy_names(result.out)) == 1
