"""Without --out, different inputs get different folders, and the same ones find their own."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import medosjepa
from medosjepa.core.storage.default_paths import default_folder

from ..samples import panning, save_image, save_video

LONG = "laparoscopic_cholecystectomy_2024-03-12_case"


def forget_whose_they_are():
    """Leave the folders as a release that kept no list of them did."""
    Path("runs/.medosjepa-inputs.json").unlink(missing_ok=True)


def filled(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    folder = default_folder("job", list(map(Path, names)))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "result").touch()
    return folder


@pytest.mark.parametrize(
    "one, other",
    [
        ([f"{LONG}1.mp4"], [f"{LONG}2.mp4"]),
        (["case 1.mp4"], ["case#1.mp4"]),
        (["case.mp4"], ["case.avi"]),
        (["2023/case.mp4"], ["2024/case.mp4"]),
        (["a-b.mp4"], ["a.mp4", "b.mp4"]),
        (["a.mp4", "b.mp4", "c.mp4"], ["a.mp4", "b.mp4", "d.mp4"]),
    ],
)
def test_different_inputs_get_different_folders(one, other):
    first, second = filled(*one), filled(*other)
    assert first != second
    assert [filled(*other), filled(*one)] == [second, first]
    shutil.rmtree(first)
    assert filled(*other) == second


def test_a_folder_is_kept_for_a_command_that_is_starting_but_not_for_a_mistyped_path():
    default_folder("job", [Path("typo/case.mp4")])
    for name in "ab":
        Path(name).mkdir()
        Path(name, "case.mp4").touch()
    folders = [default_folder("job", [Path(name, "case.mp4")]) for name in "ab"]
    assert folders == [Path("runs/job-case"), Path("runs/job-case-2")]


def test_every_spelling_of_a_path_finds_its_folder_when_the_project_has_moved(monkeypatch):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    filled("a/case.mp4")
    folder = filled("b/case.mp4")
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("new")))
    assert filled(Path.cwd() / "a/../b/case.mp4") == folder == Path("runs/job-case-2")


@pytest.mark.parametrize("is_listed", [True, False])
def test_encode_extends_its_own_rows_and_keeps_those_of_another_archive(run, is_listed):
    encode = partial(medosjepa.encode, model=run, device="cpu")
    for seed, name in enumerate(["2023/videos/a.mp4", "2024/videos/a.mp4"]):
        save_video(Path(name), panning(3, seed=seed))
    first = encode("2023/videos").out
    if not is_listed:
        forget_whose_they_are()
    encode("2024/videos")
    assert first == Path("runs/encode-videos/embeddings.npz")
    assert set(np.load(first)["source"]) == {"2023/videos/a.mp4"}
    save_video(Path("2023/videos/b.mp4"), panning(3, seed=2))
    again = encode("2023/videos")
    assert (again.out, again.reused, again.encoded) == (first, 1, 1)
    Path("2023").rename("moved")
    moved = encode("moved/videos")
    assert (moved.out, moved.reused) == (first, 2)


def test_flow_keeps_the_drawing_of_other_pictures_of_the_same_names(run):
    drawings = []
    for seed, folder in enumerate("xy"):
        frames = zip("ab", panning(2, seed=seed), strict=True)
        pair = [save_image(Path(folder, f"{name}.png"), pixels) for name, pixels in frames]
        drawings.append(medosjepa.flow(*pair, model=run, quality="fast").out)
        forget_whose_they_are()
    assert drawings[0].read_bytes() != drawings[1].read_bytes()


@pytest.mark.parametrize("is_listed", [True, False])
def test_prepare_keeps_the_copies_and_the_review_page_of_another_archive(is_listed):
    for seed, year in enumerate(["2023", "2024"]):
        save_video(Path(year, "videos/a.mp4"), panning(8, seed=seed))
    first = medosjepa.prepare("2023/videos", no_pictures=True)
    if not is_listed:
        forget_whose_they_are()
    second = medosjepa.prepare("2024/videos", no_pictures=True)
    assert first.out != second.out and first.review != second.review
    again = medosjepa.prepare("2023/videos", no_pictures=True)
    assert (again.out, again.review) == (first.out, first.review)


def test_runs_without_pictures_get_a_folder_each_that_names_no_video(videos, micro_preset):
    pretrain = partial(medosjepa.pretrain, preset=micro_preset, steps=0, no_pictures=True)
    folders = [pretrain(videos / f"case{number}.mp4").out for number in (0, 1)]
    assert [folder.name for folder in folders] == ["pretrain-no-pictures", "pretrain-no-pictures-2"]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert not any(b"case0" in path.read_bytes() or b"case1" in path.read_bytes() for path in files)
    forget_whose_they_are()
    assert pretrain(videos / "case0.mp4").out == folders[0]
