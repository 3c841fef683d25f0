"""What a user has hidden stays hidden until they ask for it back."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import medosjepa
from medosjepa.archive.store import copy_names
from medosjepa.pretraining.task import PretrainTask
from medosjepa.video.images import read_image

from ..samples import Killed, Notes, panning, save_image, save_video
from .test_exclusions import table

pytestmark = pytest.mark.filterwarnings("ignore:.*(earlier copies|picture in the)")
MASK = "0.4,0.4,0.2,0.2"
HIDDEN = [(True, [*range(4), *range(9, 20)])]  # b is left out
PLAIN = [(False, list(range(20)))] * 2


def shown(copies):
    """For each copy, whether `MASK` is black in it, and its frames' numbers."""
    return [
        (copy.read(0, [0])[0, 40:56, 52:76].max() < 16, copy.table()["number"].tolist())
        for copy in copies
    ]


def prepared(*arguments, **flags):
    return shown(video.copy for video in medosjepa.prepare(*arguments, **flags).videos)


@pytest.fixture
def flags():
    """Writes two videos in `in`. These flags mask both, cut one, and leave out the other."""
    for seed, name in enumerate(["Doe", "b"]):
        save_video(Path(f"in/{name}.mp4"), panning(20, seed=seed))
    return {"mask": MASK, "exclude": table("video,start,end\nDoe,0.2,0.4\nb,,")}


@pytest.fixture
def trained_on(micro_preset, monkeypatch):
    """Starts `pretrain`, and tells what its copies show."""

    def stop(_, inputs, *__):
        raise Killed(shown(inputs.footage.copies))

    def start(videos, **flags):
        with monkeypatch.context() as patch, pytest.raises(Killed) as stopped:
            patch.setattr(PretrainTask, "__init__", stop)
            medosjepa.pretrain(videos, preset=micro_preset, steps=1, **flags)
        return stopped.value.args[0]

    return start


@pytest.fixture
def forget(monkeypatch, tmp_path_factory):
    """Becomes another user, who has no records."""
    return lambda: monkeypatch.setenv("MEDOSJEPA_STATE", str(tmp_path_factory.mktemp("other")))


def test_pretrain_hides_what_prepare_hid_wherever_the_videos_go(
    flags, trained_on, tmp_path_factory, monkeypatch
):
    assert prepared("in", out="p", **flags) == HIDDEN
    elsewhere = tmp_path_factory.mktemp("elsewhere") / "work"
    shutil.copytree("in", elsewhere / "moved")
    monkeypatch.chdir(elsewhere)
    Path("moved/Doe.mp4").rename("moved/renamed.MP4")
    notes = Notes()
    assert trained_on("moved", observer=notes) == HIDDEN
    assert "1 video(s) masked (moved/renamed.MP4)" in notes.text
    assert "1 video(s) left out whole (moved/b.mp4)" in notes.text


def test_prepare_keeps_what_pretrain_hid_until_it_is_asked_back(flags, trained_on, command):
    assert trained_on("in", **flags) == HIDDEN
    assert prepared("in", out="p") == HIDDEN
    assert medosjepa.prepare("in", out="p").videos[0].cached
    command.json("prepare", "in", "--out", "q", "--unhide")
    # The masked copies beside it do not bring the masks back.
    assert trained_on("in") == prepared("in", out="p") == PLAIN
    assert prepared("in", out="p", **flags) == HIDDEN


def test_copies_named_one_by_one_do_not_escape_a_later_mask(flags, trained_on):
    medosjepa.prepare("in", out="p")
    medosjepa.prepare("in", out="q", **flags)
    with pytest.raises(medosjepa.UserError, match="Give the whole prepared folder"):
        trained_on(list(Path("p").glob("[!.]*")))  # a shell's p/*


def test_new_flags_add_to_the_earlier_ones(flags):
    medosjepa.prepare("in", **flags)
    shorter = table("video,start_frame,end_frame\nDoe,18,")
    result = medosjepa.prepare("in", exclude=shorter, mask="0.7,0.4,0.1,0.2")
    (copy,) = (video.copy for video in result.videos)
    assert shown([copy]) == [(True, [*range(4), *range(9, 18)])]
    assert copy.read(0, [0])[0, 40:56, 91:101].max() < 16
    assert "Masked: 0.4,0.4,0.2,0.2 and 0.7,0.4,0.1,0.2" in result.review.read_text()
    listed = (
        result.review.with_name(name).read_text() for name in ("exclude.csv", "exclude-2.csv")
    )
    assert "Doe.mp4,0:00:00.2,0:00:00.4" in next(listed) and "Doe.mp4,18," in next(listed)
    assert prepared("in", exclude=shorter, unhide=True) == [(False, list(range(18))), PLAIN[1]]


def test_a_frame_folder_keeps_its_excluded_frames_at_another_rate():
    for number, frame in enumerate(panning(6)):
        save_image(Path(f"frames/{number}.png"), frame)
    exclude = table("video,start,end\nframes,0.04,0.12")
    assert prepared("frames", exclude=exclude, folder_fps=25) == [(False, [0, 4, 5])]
    assert prepared("frames") == prepared("frames", folder_fps=30) == [(False, [0, 4, 5])]


def test_earlier_copies_and_runs_do_not_bring_it_back(flags, trained_on, micro_preset):
    medosjepa.prepare("in", out="old")
    medosjepa.pretrain("in", out="run", preset=micro_preset, steps=0)
    medosjepa.prepare("in", out="p", exclude=table("video\nb", "whole.csv"))
    assert trained_on("old") == PLAIN[:1]
    medosjepa.prepare("in", out="p", **flags)
    with pytest.raises(medosjepa.UserError, match="1 copies show what has been masked"):
        medosjepa.pretrain("old", preset=micro_preset, steps=1)
    with pytest.raises(medosjepa.UserError, match="1 have other --exclude, --mask"):
        medosjepa.pretrain("in", out="run", preset=micro_preset, steps=1)
    assert trained_on("in") == trained_on("p") == HIDDEN


def test_a_prepared_folder_tells_another_user_what_it_hides(flags, forget):
    medosjepa.prepare("in", out="p", **flags)
    forget()
    assert prepared("in", out="p") == HIDDEN


@pytest.mark.parametrize("out", ["p", "in/p", None])
def test_masked_copies_from_before_there_were_records_count(flags, forget, command, out):
    folder = medosjepa.prepare("in", out=out, mask=MASK).out
    (folder / ".hidden.json").unlink(missing_ok=True)
    forget()
    before = copy_names(folder)
    for other in ([], ["--out", folder], ["--mask", "0,0,0.1,0.1", "--out", "q"]):
        assert "Give those flags once more" in command.refusal("prepare", "in", *other)
        forget()
    assert copy_names(folder) == before and prepared(folder)[0][0]
    assert all(video.cached for video in medosjepa.prepare("in", out=out, mask=MASK).videos)
    assert prepared("in", out="q")[0][0]


def test_a_video_that_was_left_out_before_there_were_records_stays_out(flags, forget):
    medosjepa.prepare("in", out="p", exclude=table("video\nb", "whole.csv"))
    Path("p/.hidden.json").unlink(missing_ok=True)
    forget()
    assert medosjepa.prepare("in").excluded == ["in/b.mp4"]
    assert prepared("in", unhide=True) == prepared("in") == PLAIN


def test_the_records_hold_no_name_and_the_archive_is_not_written_in(flags):
    medosjepa.prepare("in", out="p", **flags)
    records = Path(os.environ["MEDOSJEPA_STATE"], "hidden.json").read_text()
    assert "Doe" not in records + Path("p/.hidden.json").read_text() and "0.4" in records
    assert sorted(path.name for path in Path("in").iterdir()) == ["Doe.mp4", "b.mp4"]


def test_records_that_cannot_be_kept_or_read_stop_the_command(flags, command, monkeypatch):
    Path(os.environ["MEDOSJEPA_STATE"], "hidden.json").write_text("{")
    assert "lists what you have masked" in command.refusal("prepare", "in")
    for place in (Path("in/b.mp4/state").absolute(), "relative"):
        monkeypatch.setenv("MEDOSJEPA_STATE", str(place))
        assert "Cannot remember" in command.refusal("prepare", "in", "--mask", MASK, "--out", "p")
        assert not Path("p").exists() and prepared("in") == PLAIN


def test_commands_at_once_lose_none_of_each_others_masks():
    videos = [save_video(Path(f"{n}/{n}/a.mp4"), panning(2, seed=n)) for n in range(6)]

    def hide(video):
        with pytest.raises(medosjepa.UserError, match="it is excluded"):
            exclude = table("video\na", video.with_suffix(".csv"))
            medosjepa.prepare(video, out=video.with_name("p"), exclude=exclude)

    with ThreadPoolExecutor(len(videos)) as executor:
        list(executor.map(hide, videos))
    other = save_video(Path("other.mp4"), panning(3, seed=9))
    assert len(medosjepa.prepare([*videos, other]).excluded) == len(videos)


@pytest.mark.parametrize("verb", ["track", "flow"])
def test_a_drawn_video_is_black_where_its_source_is_hidden(flags, run, verb):
    medosjepa.prepare("in", **flags)
    out = {"overlay" if verb == "track" else "out": "drawn.mp4"}
    if verb == "track":
        out["points"] = table("frame,x,y\n0,10,10", "points.csv")
    getattr(medosjepa, verb)("in/Doe.mp4", model=run, quality="fast", **out)
    with medosjepa.open_video("drawn.mp4") as drawn:
        left = [drawn[number][:, : len(drawn[0]) * 4 // 3] for number in (0, 6)]
    height, width = left[0].shape[:2]
    assert left[0][height // 2, width // 2].max() < 16 < left[0].mean()
    assert np.median(left[1]) < 16


def test_a_contact_sheet_is_black_where_its_source_is_hidden(flags, run):
    def black_share():
        medosjepa.search("in/b.mp4@0", "b.npz", out="sheet.png")
        return (read_image(Path("sheet.png")).max(2) == 0).mean()

    medosjepa.encode("in", model=run, out="b.npz")
    before = black_share()
    medosjepa.prepare("in", **flags)
    assert black_share() > before + 0.1


def test_an_excluded_video_that_takes_anothers_name_is_not_copied(flags):
    class Swapper(Notes):
        def note(self, message):
            if message.startswith("Preparing"):
                Path("in/b.mp4").replace("in/Doe.mp4")

    with pytest.raises(medosjepa.UserError, match="changed while the command ran"):
        medosjepa.prepare("in", out="p", observer=Swapper(), **flags)
    assert not copy_names(Path("p"))


@pytest.mark.parametrize("again", [{"mask": MASK}, {"unhide": True}])
def test_a_frame_folder_that_loses_a_frame_does_not_lose_its_mask(again):
    for number, frame in enumerate(panning(12)):
        save_image(Path(f"frames/{number}.png"), frame)
    assert prepared("frames", mask=MASK) == [(True, list(range(12)))]
    Path("frames/11.png").unlink()
    with pytest.raises(medosjepa.UserError, match="changed since you masked"):
        medosjepa.prepare("frames")
    expected = [("mask" in again, list(range(11)))]
    assert prepared("frames", out="new", **again) == prepared("frames", out="new") == expected


def test_another_video_of_an_excluded_ones_name_is_not_left_out(flags):
    medosjepa.prepare("in", out="p", **flags)
    save_video(Path("other/a.mp4"), panning(20, seed=5))
    medosjepa.prepare("other", out="q")
    save_video(Path("other/b.mp4"), panning(20, seed=6))
    assert prepared("other", out="q") == PLAIN
