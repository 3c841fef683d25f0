"""`prepare` on an untidy archive, and when it is stopped."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import medosjepa
from medosjepa.archive import transcode
from medosjepa.preparing import plan

from ..samples import panning, save_image, save_video


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes()
        for path in folder.glob("[!.]*/*")
        if path.is_file()
    }


def test_an_untidy_read_only_archive_and_its_closing_table(tmp_path, command):
    archive = tmp_path / "in"
    still = panning(6, seed=3)
    first = save_video(archive / "2024/Müller 手術/OP.MP4", panning(10))
    save_video(archive / "2025/OP.MP4", panning(10, seed=1))
    (archive / "linked").symlink_to(save_video(tmp_path / "far/c.mp4", panning(12, seed=2)).parent)
    (archive / "2025/loop").symlink_to(archive)
    (archive / "self.mp4").symlink_to(archive / "self.mp4")
    shutil.copy(first, archive / "again.mov")
    for junk in (".DS_Store", "2025/._OP.MP4", "Thumbs.db", "broken.avi"):
        (archive / junk).write_bytes(b"junk")
    shutil.copy(first, archive / "REC0001")
    for number in range(2):
        save_image(archive / f"2025/{number}.png", still[number])
    images = [*still, still[-1], np.zeros_like(still[0])]
    for number, image in zip([1, 2, 3, 9, 10, 11, 12, 13], images, strict=True):
        save_image(archive / f"frames/{number}.PNG", image)
    folders = [Path(folder) for folder, _, _ in os.walk(archive)]
    for folder in folders:
        folder.chmod(0o555)
    before = [folder.stat().st_mtime_ns for folder in folders]  # root ignores the read-only mode
    shown = " ".join(command("prepare", "in", "--out", "out").stdout.split())
    assert [folder.stat().st_mtime_ns for folder in folders] == before
    for folder in folders:
        folder.chmod(0o755)

    assert "Used 0.1 minutes of footage, from 4 video(s) Blank 2.5% of" in shown
    assert "Frozen 2.5% of the frames, left out Damaged 0 file(s)" in shown
    assert "Skipped 2 file(s) in/self.mp4: it is a broken link" in shown
    assert "in/broken.avi: it is not a video" in shown
    assert "Duplicates 1 file(s) in/2024/Müller 手術/OP.MP4: the same as in/again.mov" in shown
    assert "Passed over 4 file(s) 2 .png, 1 without a suffix, 1 .db" in shown
    table = medosjepa.prepare("in/frames").videos[0].copy.table()
    assert table[["number", "shot"]].tolist() == [(1, 0), (2, 0), (3, 0), (9, 1), (10, 1), (11, 1)]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8(tmp_path, command):
    path = tmp_path / os.fsdecode(b"M\xfcller.mp4")
    save_video(tmp_path / "a.mp4", panning(10)).rename(path)
    assert command.json("prepare", ".")["videos"][0]["frames"] == 10
    assert "ller.mp4" in command("prepare", ".").stdout


def test_a_copy_has_none_of_its_sources_metadata(tmp_path):
    import av

    with av.open(str(path := tmp_path / "Doe.mp4"), "w") as container:
        container.metadata.update(title="Jane Doe", creation_time="2019-03-04T05:06:07Z")
        stream = container.add_stream("libx264", rate=25, width=128, height=96)
        stream.metadata["handler_name"] = "Jane Doe"
        for pixels in panning(10):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    assert path.read_bytes().count(b"Jane Doe") == 2
    out = medosjepa.prepare(path, out="out").out
    assert not any(
        b"Jane" in p.read_bytes() or "Doe" in p.name for p in out.rglob("*") if p.is_file()
    )
    with av.open(str(next(out.rglob("*.mp4")))) as copy:
        assert "creation_time" not in copy.metadata | copy.streams[0].metadata


def test_a_second_start_reads_no_source_unless_it_was_replaced(tmp_path, monkeypatch):
    source = save_video(tmp_path / "in/a.mp4", panning(10))
    save_video(tmp_path / "in/blank.mp4", [np.zeros((64, 64, 3), np.uint8)] * 5)
    with pytest.warns(match="blank"):
        old = medosjepa.prepare("in", out="out").videos[0].copy.folder
    with monkeypatch.context() as patch, pytest.warns(match="blank"):
        patch.setattr(plan, "fingerprint", pytest.fail)
        patch.setattr(transcode, "Recording", pytest.fail)
        assert medosjepa.prepare("in", out="out").videos[0].cached

    stat = source.stat()
    source.write_bytes(save_video(tmp_path / "b.mp4", panning(12)).read_bytes())
    os.utime(source, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.warns(match=f"changed since: {old.name}"):
        assert medosjepa.prepare(source, out="out").videos[0].frames == 12


def test_the_copy_does_not_depend_on_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(transcode, "PART_FRAMES", 12)
    source = save_video(tmp_path / "long.mp4", panning(70))
    one, four = (contents(medosjepa.prepare(source, out=f"{n}", workers=n).out) for n in (1, 4))
    assert one == four and len(one) == 6 + 6


# Signals itself while it writes its second video's second part, and waits there to be stopped.
STOPPED = """
import os, sys, time
from medosjepa.cli.app import main
from medosjepa.archive import parts as part_writer, transcode

transcode.PART_FRAMES = 12
write = part_writer.encode_part
parts = []
signal_number = int(sys.argv.pop(1))

def write_and_signal(*arguments):
    write(*arguments)
    parts.append(arguments)
    if len(parts) == 5:
        os.kill(os.getpid(), signal_number)
        time.sleep(0.5)

part_writer.encode_part = write_and_signal
main()
"""


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_the_same_command_resumes_after_a_signal(tmp_path, monkeypatch, name):
    for seed in range(2):
        save_video(tmp_path / f"in/{seed}.mp4", panning(36, seed=seed))
    number = getattr(signal, name).value
    arguments = [str(number), "prepare", "in", "--out", "out", "--workers", "1"]
    stopped = subprocess.run([sys.executable, "-c", STOPPED, *arguments], capture_output=True)
    if name == "SIGTERM":
        assert stopped.returncode == 130 and b"Run the same command" in stopped.stderr
    assert len(list(tmp_path.glob("out/.partial*"))) == (name == "SIGKILL")

    monkeypatch.setattr(transcode, "PART_FRAMES", 12)
    resumed = medosjepa.prepare("in", out="out")
    assert sorted(video.cached for video in resumed.videos) == [False, True]
    assert contents(resumed.out) == contents(medosjepa.prepare("in", out="unbroken").out)
    assert not list(tmp_path.glob("out/.partial*"))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_a_wait_for_another_commands_copy_is_announced_and_can_be_stopped(tmp_path):
    save_video(tmp_path / "a.mp4", panning(12))
    folder = medosjepa.prepare("a.mp4", out="out").videos[0].copy.folder
    shutil.rmtree(folder)
    other = FileLock(folder.with_name(f".{folder.name}.lock"), thread_local=False)

    def prepare(when_waiting):
        observer = medosjepa.Observer()
        observer.note = lambda message: message.startswith("Waiting") and when_waiting()
        return medosjepa.prepare("a.mp4", out="out", observer=observer)

    other.acquire()
    rescue = threading.Timer(60, other.release)  # so that a fault fails the test, and does not hang
    rescue.start()
    try:
        with pytest.raises(KeyboardInterrupt, match="Run the same command"):
            prepare(lambda: os.kill(os.getpid(), signal.SIGTERM))
        assert other.is_locked
        assert prepare(other.release).videos[0].frames == 12
    finally:
        rescue.cancel()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_a_clear_error_and_leaves_no_half_copy(tmp_path, command, monkeypatch):
    save_video(tmp_path / "a.mp4", panning(12))
    with monkeypatch.context() as patch:
        patch.setattr("medosjepa.archive.store.part_path", lambda *_: Path("/dev/full"))
        assert "No space left" in command.refusal("prepare", "a.mp4", "--out", "out")
    assert not contents(tmp_path / "out") and not list(tmp_path.glob("out/.partial*"))
    assert command.json("prepare", "a.mp4", "--out", "out")["videos"][0]["frames"] == 12


@pytest.mark.parametrize("width", [48, 72])
def test_a_copy_of_a_width_that_decord_misreads_can_be_read(width, tmp_path):
    video = save_video(tmp_path / "a.mp4", panning(4, 48, width))
    copy = medosjepa.prepare(video, out="prepared").videos[0].copy
    assert copy.read(0, [0, 1]).shape == (2, 48, width - 2, 3)
