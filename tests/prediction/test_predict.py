"""What `predict` writes beside its CSV, and `predict` on a folder."""

import csv
import errno
import os
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import Mock
from xml.etree import ElementTree

import av
import numpy as np
import pytest

import medosjepa
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.prediction import predict_video
from medosjepa.prediction.elan import elan_document
from medosjepa.prediction.overlay import Overlay, overlay_size
from medosjepa.prediction.segments import Segment, step_segments
from medosjepa.prediction.timeline import timeline

from ..samples import Killed, Notes, save_image, save_video, scene_frames, texture

NAME = "=<a> & $\\b$ 剪"


@pytest.fixture(scope="module")
def model(episodes, run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    for name in ("op0", "op1"):
        shutil.copy(episodes / f"{name}.mp4", folder)
        (folder / f"{name}.csv").write_text(f"time,step\n0,{NAME}\n2,late\n", encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEDOSJEPA_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
        options = {"steps": 20, "batch_size": 16, "test": "op1", "device": "cpu"}
        return medosjepa.finetune(folder, model=run, out=folder / "tuned", **options).model


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """Two videos of one name, a folder of frames, and a file that is no video."""
    monkeypatch.setattr(predict_video, "timeline", lambda *_: b"drawing is slow")
    save_video(tmp_path / "archive/=a.mp4", scene_frames(0, 5, (48, 32)), fps=2)
    shutil.copy("archive/=a.mp4", "archive/=a.mov")
    (tmp_path / "archive/bad.mp4").write_text("not a video")
    for number in range(3):
        save_image(tmp_path / f"archive/z/frames/{number}.png", texture(32, 32, number))
    return tmp_path / "archive"


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


def read_elan(content):
    root = ElementTree.fromstring(content)
    times = {
        slot.get("TIME_SLOT_ID"): int(slot.get("TIME_VALUE")) for slot in root.iter("TIME_SLOT")
    }
    return [
        (times[each.get("TIME_SLOT_REF1")], times[each.get("TIME_SLOT_REF2")], each[0].text)
        for each in root.findall("TIER[@TIER_ID='step']/ANNOTATION/ALIGNABLE_ANNOTATION")
    ]


def test_segments_hold_until_the_next_sample_but_not_over_a_gap_or_past_the_end():
    times = np.array([0, 1, 2, 4, 5, 20, 21.0])
    steps = np.array([0, 0, 1, 1, 0, 0, 0])
    confidence = np.array([0.5, 0.7, 1, 0.8, 0.6, 0.9, 0.7])
    assert step_segments(times, steps, confidence, "ab", rate=1, duration=21.4) == [
        Segment(0, 2, "a", 0.6),
        Segment(2, 5, "b", 0.9),
        Segment(5, 6, "a", 0.6),
        Segment(20, 21.4, "a", 0.8),
    ]
    # Frames that lie 4 s apart leave no gaps, and their count says nothing of the video's length.
    sparse = step_segments(4.0 * np.arange(3), steps[:3], confidence[:3], "ab", 1, duration=3)
    assert [(each.start, each.end) for each in sparse] == [(0, 8), (8, 12)]


def test_the_segments_and_the_elan_file_say_what_the_csv_says(model, episodes):
    (video,) = medosjepa.predict(
        episodes / "op2.mp4", model=model, starts_at=0, device="cpu"
    ).videos
    names = [path.name for path in (video.segments, video.timeline, video.elan)]
    assert names == ["segments.csv", "timeline.png", "op2.eaf"]
    assert video.timeline.read_bytes().startswith(b"\x89PNG")
    segments = read_rows(video.segments)
    assert list(segments[0]) == ["start", "end", "step", "confidence"]
    spans = [(float(each["start"]), float(each["end"]), each["step"]) for each in segments]
    by_second = [step for start, end, step in spans for _ in range(int(start), int(end))]
    assert by_second == [row["step"] for row in read_rows(video.predictions)]
    assert set(by_second) == {f"'{NAME}", "late"}
    assert read_elan(video.elan.read_bytes()) == [
        (1000 * start, 1000 * end, step.removeprefix("'")) for start, end, step in spans
    ]
    for corrected in (video.elan, video.segments):
        medosjepa.labels(episodes / "op2.mp4", labels=corrected, out="read.csv")
        assert [row["step"] for row in read_rows(Path("read.csv"))] == by_second
    assert video.minutes["late"] == pytest.approx(by_second.count("late") / 60, abs=1e-4)
    media = ElementTree.parse(video.elan).find("HEADER/MEDIA_DESCRIPTOR")
    assert (video.elan.parent / media.get("RELATIVE_MEDIA_URL")).samefile(episodes / "op2.mp4")


def test_characters_that_xml_and_fonts_lack_break_no_file(tmp_path):
    segments = [Segment(0, 1.5, "a\x1b\nb", 1)]
    document = elan_document(segments, ["a\x1b\nb"], tmp_path / "\udcff 5%#.mp4", tmp_path)
    assert read_elan(document) == [(0, 1500, "a\ufffd b")]
    assert '"./\ufffd 5%25%23.mp4"' in document.decode()
    assert timeline("\udcff $\\x$", segments, ["a\x1b\nb"]).startswith(b"\x89PNG")


def test_a_folder_skips_a_bad_video_resumes_and_sums_up(model, archive, command, monkeypatch):
    arguments = ["predict", archive, "-m", model, "--folder-fps", 1]
    arguments += ["--out", archive / "out", "--overlay", "o.mp4"]
    draw = predict_video.write_drawn_video

    def killed_at_the_second(path, *rest):
        if path.parent.name == "=a.mp4":
            raise Killed
        draw(path, *rest)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(predict_video, "write_drawn_video", killed_at_the_second)
        command(*arguments)
    result = command.json(*arguments)
    done = {video["name"]: video["cached"] for video in result["videos"]}
    assert done == {"=a.mov": True, "=a.mp4": False, "z/frames": False}
    assert list(result["skipped"]) == [str(archive / "bad.mp4")]
    assert len(result["warnings"]) == 1 and "bad.mp4: it is not a video" in result["warnings"][0]
    summary = read_rows(archive / "out/summary.csv")
    assert [row["video"] for row in summary] == ["'=a.mov", "'=a.mp4", "z/frames"]
    for row, seconds in zip(summary, (2.5, 2.5, 3), strict=True):
        parts = float(row[f"minutes:{NAME}"]) + float(row["minutes:late"])
        assert [parts, float(row["minutes"])] == pytest.approx([seconds / 60] * 2, abs=2e-4)
    assert len(medosjepa.open_video(archive / "out/z/frames/o.mp4")) == 3

    (archive / "out/=a.mov/segments.csv").unlink()
    save_image(archive / "z/frames/3.png", texture(32, 32))
    again = command.json(*arguments[:-2])
    assert [video["cached"] for video in again["videos"]] == [False, True, False]
    assert "must be a folder" in command.refusal(*arguments[:6], "--out", "one.csv")
    assert "a folder of their own" in command.refusal(*arguments[:6], "--out", archive)
    assert "a bare name" in command.refusal(*arguments[:6], "--overlay", "x/o.mp4")


def test_each_video_of_a_folder_takes_its_own_episode(model, archive, command):
    Path("signals/z").mkdir(parents=True)
    Path("signals/z/frames.csv").write_text("no header")
    result = command.json(
        "predict", archive, "-m", model, "--episode", "signals", "--folder-fps", 1
    )
    assert result["warnings"][0] == "signals has no CSV for =a.mov, =a.mp4, bad."
    assert "frames.csv" in result["skipped"][str(archive / "z/frames")]
    assert [video["name"] for video in result["videos"]] == ["=a.mov", "=a.mp4"]


def test_corrected_files_are_never_replaced(model, archive, command):
    arguments = ["predict", archive / "z/frames", "-m", model, "--out", "p.csv"]
    command.json(*arguments, "--folder-fps", 1)
    corrected = {name: Path(name).read_bytes() + b"\n" for name in ("p.eaf", "p-segments.csv")}
    assert not command.json(*arguments, "--folder-fps", 0.5)["warnings"]
    assert read_elan(Path("p.eaf").read_bytes())[-1][1] == 6000
    for name, content in corrected.items():
        Path(name).write_bytes(content)
    warnings = command.json(*arguments, "--folder-fps", 2)["warnings"]
    assert len(warnings) == 2 and "p.eaf was edited" in warnings[1]
    assert {name: Path(name).read_bytes() for name in corrected} == corrected
    Path("p.csv").write_bytes(Path("p.csv").read_bytes() + b"\n")
    assert "p.csv was edited" in command.refusal(*arguments, "--folder-fps", 1)


@pytest.mark.parametrize("size", [(1920, 1080), (256, 256), (90, 400)])
def test_the_overlay_keeps_the_scene_clear_and_its_timeline_follows_the_time(size):
    size = width, height = overlay_size(size)
    vocabulary = Vocabulary(steps=("long " * 50, "b"))
    segments = [Segment(0, 5, vocabulary.steps[0], 1), Segment(5, 20, "b", 1)]
    overlay = Overlay(size, vocabulary, segments, ["#ff0000", "#0000ff"], (0, 20))
    sample = {"time": [0], "step": np.eye(2), "action": np.eye(2), "risk": [0.9]}
    frame = np.full((height, width, 3), 90, np.uint8)
    overlay.show(sample, 0)
    picture = overlay.on(frame, 10)
    assert (picture[:height] == frame).all() and len(picture) < 1.25 * height
    # In the bar's top row, the first quarter is red, and the second is blue up to the present.
    red, blue = ((picture == colour).all(2).sum(1).max() for colour in ((255, 0, 0), (0, 0, 255)))
    assert [red / width, blue / width] == pytest.approx([0.24, 0.24], abs=0.03)
    heat = np.pad(np.ones((1, 4, 4), np.float32), [(0, 0), (2, 2), (2, 2)])
    overlay.show(sample | {"heatmap": heat, "peak": np.array([[0.4, 0.4]])}, 0)
    changed = (overlay.on(frame, 10)[:height] != frame).any(2)
    assert 0 < changed.mean() < 0.2 and not changed[height // 2, width // 2]
    assert changed[height // 2, : width // 2].any()  # the outline of the square


@pytest.mark.skipif(os.name != "posix", reason="needs Unix's process IDs")
def test_what_a_killed_command_left_is_removed_but_not_a_running_ones(model, archive, command):
    dead = ".partial-999999999-"
    left = [f"out/z/frames/{dead}{name}" for name in ("predictions.csv", "frames.eaf")]
    left.append(f"out/{dead}summary.csv")
    kept = [f"out/z/frames/.partial-{os.getppid()}-predictions.csv", f"out/z/frames/{dead}x.csv"]
    for _ in ("predicted", "found done"):
        for path in map(Path, left + kept):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        command.json("predict", archive, "--model", model, "--out", "out", "--folder-fps", 1)
        assert {path.as_posix() for path in Path("out").rglob(".partial-*")} == set(kept)


@pytest.mark.parametrize("is_listed", [True, False])
def test_videos_whose_long_names_begin_alike_keep_their_own_results(model, archive, is_listed):
    predict = partial(medosjepa.predict, model=model, device="cpu")
    names = [f"laparoscopic_cholecystectomy_2024-03-12_case{count}.mp4" for count in (2, 4)]
    first = predict(save_video(Path(names[0]), scene_frames(0, 2, (48, 32)), fps=1)).out
    if not is_listed:
        Path("runs/.medosjepa-inputs.json").unlink(missing_ok=True)
    second = predict(save_video(Path(names[1]), scene_frames(0, 4, (48, 32)), fps=1)).out
    assert [len(read_rows(path)) for path in (first, second)] == [2, 4]
    assert predict(names[0]).out == first


def test_a_video_that_fails_for_its_own_reasons_is_skipped(model, archive, monkeypatch):
    shutil.rmtree(archive / "z")
    too_long = archive / f"{'n' * 250}.mp4"  # for the name of its ELAN file
    shutil.copy(archive / "=a.mp4", too_long)
    with av.open(archive / "0-ycgco.mkv", "w") as container:
        stream = container.add_stream("libx264", rate=2, width=48, height=32)
        stream.codec_context.colorspace = 8
        for pixels in scene_frames(0, 3, (48, 32)):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(format="yuv420p")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    result = medosjepa.predict(archive, model=model, observer=Notes())
    assert {"=a.mov", "=a.mp4"} <= {video.name for video in result.videos}
    assert "too long" in result.skipped[str(too_long)]
    assert len(result.videos) + len(result.skipped) == 5


@pytest.mark.parametrize(
    "error, raised",
    [(OSError(errno.ENOSPC, "No space left"), medosjepa.UserError), (KeyError(), KeyError)],
)
def test_a_full_disk_or_a_bug_is_not_blamed_on_a_video(model, archive, monkeypatch, error, raised):
    shutil.rmtree(archive / "z")
    monkeypatch.setattr(
        predict_video, "extract_features", lambda *_: map(Mock(side_effect=error), "x")
    )
    notes = Notes()
    with pytest.raises(raised):
        medosjepa.predict(archive, model=model, observer=notes)
    assert "Skipped" not in notes.text


def test_the_tables_open_rightly_in_excel_and_may_be_written_again(model, archive):
    shutil.rmtree(archive / "z")
    for starts_at in (0, 60):
        result = medosjepa.predict(archive, model=model, starts_at=starts_at, observer=Notes())
        assert [video.cached for video in result.videos] == [False, False]
    for path in (result.summary, result.videos[0].predictions, result.videos[0].segments):
        assert path.read_text("utf-8").rfind("\ufeff") == 0
