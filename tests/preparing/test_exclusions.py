"""`--exclude` and `--mask`: what they name never reaches a copy."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import medosjepa
from medosjepa.archive.edits import Box, parse_edits
from medosjepa.archive.store import copy_names
from medosjepa.video.writer import write_video

from ..archive.test_archive import contents
from ..samples import number_of, panning, save_image, save_numbered_video, save_video


def table(text, name="exclude.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def shown_numbers(video):
    return [number_of(frame) for frame in video.copy.read(0, range(video.frames))]


@pytest.fixture
def archive(tmp_path):
    (tmp_path / "in/2024").mkdir(parents=True)
    save_numbered_video(tmp_path / "in/2024/Müller.mp4", 30)
    save_video(tmp_path / "in/other.mp4", panning(6))
    return "in"


@pytest.mark.parametrize(
    "text",
    [
        "video,start,end\nMüller.mp4,0.2,0.4\nMüller.mp4,1,",
        "Faces, by video\n\nFile name;From;To;Why\nMÜLLER;0,2;0,4;face\n;;;\n2024\\müller;1;;",
        "video\tend\tstart\nin/2024/Mu\u0308ller.MP4\t0:00.4\t0:00:00.2\nMüller\t\t0:01",
        "video,start (ms),duration (ms)\nMüller,200,200\nMüller,1000,9000",
        "video,start_frame,end_frame\nMüller,5,10\nMüller,25,29",
    ],
)
def test_excluded_frames_are_in_no_copy_however_the_table_is_written(archive, text):
    other, video = medosjepa.prepare(archive, exclude=table(text)).videos
    assert shown_numbers(video) == [*range(5), *range(11, 25)]
    assert (video.excluded_frames, other.excluded_frames) == (11, 0)
    assert len(set(video.copy.table()["shot"][4:6])) == 2  # no pair spans the gap


def test_a_workbook_is_read_with_all_its_sheets(archive):
    import datetime

    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["Video", "Start", "End"])
    book.active.append(["Müller", datetime.time(0, 0, 1), None])
    whole = book.create_sheet("whole")
    whole.append(["video"])
    whole.append(["other"])
    book.save("exclude.xlsx")
    result = medosjepa.prepare(archive, exclude="exclude.xlsx")
    assert [video.frames for video in result.videos] == [25]
    assert result.excluded == ["in/other.mp4"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("video,start,end\nMueller,0,1", "row 2: no video is called Mueller"),
        ("video,start,end\n2025/Müller,0,1", "no video is called 2025/Müller"),
        ("video,start,end\nother,0,1\n,0,1", "row 3: it names no video"),
        ("video,start,end\nother,0.2,0.1", "ends before it starts"),
        ("video,start,end\nMüller,1:00:00,1:10:00", "starts at 3600 s, and Müller lasts 1.2 s"),
        ("video,start,end\nother,soon,1", "start is 'soon'"),
        ("video,von,bis\nother,0,1", "needs one start and one end"),
        ("video,start\nother,0", "needs one start and one end"),
        ("video,start_frame,end (s)\nother,0,1", "both in frames"),
        ("other,0,1", "no header row"),
        ("video\nother\nMüller", "it is excluded"),
    ],
)
def test_a_doubtful_table_is_refused_and_leaves_nothing(archive, command, text, cause):
    assert cause in command.refusal("prepare", archive, "--exclude", table(text), "--out", "out")
    assert not Path("out").exists()


def test_a_name_that_two_videos_have_needs_its_folder(archive):
    save_video(Path("in/2025/Müller.mp4"), panning(6, seed=1))
    with pytest.raises(medosjepa.UserError, match=r"could be in/2024/Müller\.mp4 or in/2025"):
        medosjepa.prepare(archive, exclude=table("video\nMüller.mp4"))
    result = medosjepa.prepare(archive, exclude=table("video\n2025/Müller"))
    assert result.excluded == ["in/2025/Müller.mp4"]


def test_an_exclusion_holds_for_a_videos_duplicates(archive):
    shutil.copy("in/2024/Müller.mp4", "in/backup.mp4")
    result = medosjepa.prepare(archive, exclude=table("video,start,end\nMüller,0.2,"))
    assert (result.videos[0].source, result.videos[0].frames) == ("in/backup.mp4", 5)
    result = medosjepa.prepare(archive, exclude=table("video\nMüller"))
    assert [video.source for video in result.videos] == ["in/other.mp4"]


def test_a_frame_folder_is_excluded_by_time_and_masked(tmp_path):
    for number, frame in enumerate(panning(6)):
        save_image(tmp_path / f"in/VID01/{number + 10}.png", frame)
    exclude = table("video,start,end\nVID01,11,0:13")
    mask = (0.4, 0.4, 0.2, 0.2)
    (video,) = medosjepa.prepare("in", exclude=exclude, mask=mask, folder_fps=1).videos
    assert video.copy.table()["number"].tolist() == [10, 14, 15]
    assert video.copy.read(0, [0])[0, 39:57, 52:76].max() < 16


@pytest.mark.parametrize("size", [(96, 128), (300, 400)])
def test_nothing_of_a_masked_pixel_reaches_the_prepared_folder(size):
    """Two videos that differ only under the masks give the same bytes."""
    height, width = size
    folders = []
    for name, level in (("dark", 0), ("bright", 255)):
        frames = panning(5, height, width)
        for frame in frames:
            frame[: height // 4, : width // 2] = (level, 0, level)
            frame[height // 2 : height * 3 // 4, width * 3 // 4 :] = level
        write_video(Path(f"{name}.mp4"), frames, 25, {"qp": "0"})
        masks = ["0,0,0.5,0.25", "0.75,0.5,0.25,0.25"]
        (video,) = medosjepa.prepare(f"{name}.mp4", out=name, mask=masks).videos
        files = {path.name: content for path, content in contents(Path(name)).items()}
        files["summary.json"] = json.loads(files["summary.json"]) | {"fingerprint": ""}
        folders.append(files)
    assert folders[0] == folders[1] and len(folders[0]) == 7
    scene = video.copy.mask(0)
    assert not scene[:24, :48].any() and not scene[48:72, 72:].any()
    assert scene[40:80, 10:60].mean() > 0.8


@pytest.mark.filterwarnings("ignore:.*picture in the picture")
def test_other_flags_replace_the_copies_that_they_change(archive):
    def prepare(**flags):
        return medosjepa.prepare(archive, out="out", **flags)

    def made(**flags):
        result = prepare(**flags)
        assert copy_names(Path("out")) == sorted(v.copy.folder.name for v in result.videos)
        return [Path(video.source).stem for video in result.videos if not video.cached]

    assert made() == ["other", "Müller"]
    assert made(exclude=table("video,start,end\nMüller,0,0.2")) == ["Müller"]
    assert made(exclude=table("video;start;end\nmüller.mp4;0:00;0,2")) == []
    assert made(exclude=table("video,start,end\nMüller,0,0.4")) == ["Müller"]
    assert made(mask="0,0,0.1,0.05") == made(mask="0,0,0.2,0.05") == ["other", "Müller"]
    assert made(mask="0,0,0.2,0.05", exclude=table("video\nMüller")) == []
    assert made() == []
    assert made(unhide=True) == ["other", "Müller"]


def test_a_refusal_for_space_deletes_no_copy(archive, monkeypatch):
    before = contents(medosjepa.prepare(archive, out="out").out)
    assert medosjepa.prepare(archive, out="out", exclude=table("video,start,end")).videos[0].cached
    save_video(Path("in/long.mp4"), panning(200))
    usage = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(medosjepa.UserError, match="would take"):
        medosjepa.prepare(archive, out="out", mask="0,0,0.1,0.1")
    assert contents(Path("out")) == before


def test_a_shared_cache_keeps_other_versions_but_never_mixes_them_up(archive, monkeypatch):
    monkeypatch.setenv("MEDOSJEPA_CACHE", "cache")
    medosjepa.prepare(archive)
    with pytest.warns(match="2 earlier copies may show what is now masked"):
        out = medosjepa.prepare(archive, mask="0,0,0.1,0.1").out
    assert len(copy_names(out)) == 4
    with pytest.raises(medosjepa.UserError, match="made with other --exclude, --mask"):
        medosjepa.prepare(out)


def test_a_prepared_folder_cannot_be_masked_afterwards(prepared, command):
    assert "is prepared already" in command.refusal("prepare", prepared, "--mask", "0,0,.1,.1")


@pytest.mark.parametrize(
    "mask",
    ["0,.5, 0.25,0.1", "0 0.5 0.25 0.1", "0;0,5;0,25;0,1", "0%,50%,25%,10%", [0, 0.5, 0.25, 0.1]],
)
def test_a_mask_as_people_type_it(mask):
    assert parse_edits(mask, "auto", "auto").masks == (Box(0, 0.5, 0.25, 0.1),)


@pytest.mark.parametrize(
    "mask",
    ["0,0,300,40", "0.8,0,1,0.1", "0,0,0,0.1", "-0.1,0,0.2,0.1", "0,0,0,3,0,1", "nan,0,1,1", ""],
)
def test_a_mask_that_is_no_box_in_the_picture_is_refused(mask):
    with pytest.raises(medosjepa.UserError, match="shares of the picture"):
        parse_edits([mask], "auto", "auto")


def test_a_suggested_mask_covers_its_box():
    box = Box(0.123, 0.5, 0.877, 0.004)
    assert str(box) == "0.12,0.5,0.88,0.01"
    assert np.allclose(parse_edits(str(box), "auto", "auto").masks[0], (0.12, 0.5, 0.88, 0.01))
