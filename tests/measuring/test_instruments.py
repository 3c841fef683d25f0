from pathlib import Path

import numpy as np
import pytest

import medosjepa
from medosjepa.core.model_card import MaskClasses
from medosjepa.measuring.inputs import instrument_classes

from ..samples import Killed, Notes, rows_of, save_image, save_video
from .conftest import film, reach, tool, two_reaches

ANY = ("--model", ".", "--device", "cpu")


@pytest.fixture(scope="module")
def reaches():
    return film(two_reaches, 4)


@pytest.fixture
def clip(reaches, tmp_path, model):
    return save_video(tmp_path / "videos" / "=one.mp4", reaches, 10)


@pytest.fixture(autouse=True)
def _no_figures_unless_marked(request, monkeypatch):
    if not request.node.get_closest_marker("whole_run"):
        monkeypatch.setattr("medosjepa.measuring.study.video_figure", lambda *_: b"")


def follow(inputs, **options):
    return medosjepa.instruments(
        inputs, **{"model": "", "device": "cpu", "observer": Notes()} | options
    )


def test_identities_hold_through_a_crossing_and_a_short_exit_but_not_a_long_one(model):
    def tools(time):
        across = 0.45 * (reach(time, 0.3) - reach(time, 1.6))
        away = 0.8 * (
            reach(time, 2.6, 0.6) - reach(time, 4, 0.6) + reach(time, 5, 0.6) - reach(time, 14, 0.6)
        )
        return [tool(0.3 - 0.1j - across + away, 0.45), tool(-0.3 - 0.1j + across, 2.7)]

    tracks = follow(film(tools, 15, fps=6), fps=6).tracks
    left = tracks["entry_side"] == "left"
    assert len(set(tracks["instrument"][left])) == 1 and left.sum() == 90
    right, times = tracks["instrument"][~left], tracks["time"][~left]
    assert not ((times > 3.3) & (times < 4)).any()
    assert len(set(right[times < 6])) == 1
    assert set(right[times > 14]) == {3}
    crossed = tracks["frame"] == 9
    assert tracks["tip_x"][crossed & left] == pytest.approx(80 + 0.15 * 120, abs=6)
    assert tracks["tip_x"][crossed & ~left] == pytest.approx(80 - 0.15 * 120, abs=6)


@pytest.mark.whole_run
def test_several_videos_give_one_table_and_a_bad_one_is_skipped(command, clip, reaches):
    save_video(clip.with_name("empty.mp4"), film(lambda _: [], 1), 10)
    clip.with_name("broken.mp4").write_bytes(b"no video")
    clip.with_suffix(".csv").write_text("start,end,phase\n0,2,<b>lift\n2,4,pull\n")
    result = command.json(
        "instruments", "videos", "--labels", clip.with_suffix(".csv").parent, "--out", "out", *ANY
    )

    assert list(result["skipped"]) == ["videos/broken.mp4"]
    assert "No instrument was found in empty." in result["warnings"]
    assert (
        Path("out/empty/tracks.csv")
        .read_text("utf-8-sig")
        .startswith("frame,time,instrument,tip_x,tip_y,")
    )
    assert not rows_of("out/empty/tracks.csv") and not Path("out/empty/mot.txt").read_text()
    right = {row["phase"]: row for row in rows_of("out/metrics.csv") if row["hand"] == "right"}
    paths = {phase: float(row["path_length_heights"]) for phase, row in right.items()}
    assert paths == pytest.approx({"all": 0.5, "<b>lift": 0.3, "pull": 0.2}, abs=0.04)
    assert right["all"]["video"] == "'=one"
    assert len(rows_of("out/hands.csv")) == 6
    assert "&lt;b&gt;lift" in Path("out/report.html").read_text()

    last = next(row for row in rows_of("out/=one/tracks.csv")[::-1] if row["entry_side"] == "right")
    x, y = float(last["tip_x"]), float(last["tip_y"])
    assert (last["frame"], last["time"]) == ("39", "3.9")
    assert (x, y) == pytest.approx((80 + 12, 60 - 18), abs=4)
    left, top = (int(last[name]) + 1 for name in ("box_x", "box_y"))
    line = f"40,{last['instrument']},{left},{top},{last['box_w']},"
    assert line in Path("out/=one/mot.txt").read_text()
    drawn = medosjepa.open_video("out/=one/overlay.mp4")[39][round(y), round(x)].astype(int)
    assert drawn[1] - drawn[0] > 150


def test_phases_come_from_the_folder_that_predict_wrote(clip):
    Path("predicted/=one").mkdir(parents=True)
    rows = (f"{10 * n},{n},{'a' if n < 2 else 'b'},0.5,0.5\n" for n in range(4))
    Path("predicted/=one/predictions.csv").write_text(
        "frame,time,step,step:a,step:b,until:a\n" + "".join(f"{row.strip()},0\n" for row in rows)
    )
    for labels in ("predicted", "predicted/=one", "predicted/=one/predictions.csv"):
        result = follow(clip, labels=labels, overlay=False)
        seconds = {row["phase"]: row["time_in_view_s"] for row in result.hands}
        assert seconds == pytest.approx({"all": 4, "a": 2, "b": 2}, abs=0.1)
        assert not result.warnings
    Path("sheet.csv").write_text("video,start,end,step\n=one,0,4,a\nother,0,4,b\n")
    assert not follow(clip, labels="sheet.csv", overlay=False).warnings


def test_sparse_frames_and_pictures_get_tips_and_no_links(clip, reaches, tmp_path):
    sparse = follow(clip, fps=1, out="sparse")
    assert [row["instrument"] for row in rows_of("sparse/tracks.csv")] == list("12345678")
    assert not sparse.instruments and not rows_of("sparse/metrics.csv")
    assert "no links" in sparse.warnings[0]

    for name, frame in (("f7", 0), ("f8", 1), ("other", 39)):
        save_image(tmp_path / "stills" / f"{name}.png", reaches[frame])
    follow("stills", out="loose")
    numbered, loose = (rows_of(f"loose/{name}/tracks.csv") for name in ("stills", "pictures"))
    assert [(row["frame"], row["time"], row["instrument"]) for row in numbered][1:3] == [
        ("7", "", "2"),
        ("8", "", "3"),
    ]
    assert [row["picture"] for row in loose] == ["other.png"] * 2
    follow("stills", out="timed", folder_fps=10)
    assert {row["instrument"] for row in rows_of("timed/stills/tracks.csv")} == {"1", "2"}
    assert len(follow(reaches[0]).tracks["tip_x"]) == 2


def test_a_killed_command_resumes_and_an_edited_file_is_kept(clip, model, monkeypatch):
    monkeypatch.setattr("medosjepa.measuring.job.PART_FRAMES", 10)

    class Kills(medosjepa.Observer):
        def progress(self, task, done, total, detail=""):
            if done == 25:
                raise Killed

    follow(clip, out="whole", overlay=False)
    whole, model.looked_at = model.looked_at, 0
    with pytest.raises(Killed):
        follow(clip, out="out", observer=Kills())
    model.looked_at = 0
    follow(clip, out="out", overlay=False)
    assert 0 < model.looked_at < 0.7 * whole
    assert Path("out/tracks.csv").read_bytes() == Path("whole/tracks.csv").read_bytes()
    assert {row["instrument"] for row in rows_of("out/tracks.csv")} == {"1", "2"}
    model.looked_at = 0
    Path("out/metrics.csv").write_text("mine")
    assert "was edited" in follow(clip, out="out").warnings[0]
    assert model.looked_at == 0 and Path("out/metrics.csv").read_text() == "mine"
    Path("out/tracks.csv").write_text("corrected")
    with pytest.raises(medosjepa.UserError, match="was edited"):
        follow(clip, out="out", fps=5)
    assert Path("out/tracks.csv").read_text() == "corrected"


def test_an_overlay_is_drawn_again_without_what_was_hidden_since(clip):
    follow(clip, out="out")
    assert medosjepa.open_video("out/overlay.mp4")[0][10:30, 60:100].mean() > 40
    medosjepa.prepare(clip, out="prepared", mask=["0,0,1,0.3"])
    follow(clip, out="out")
    assert medosjepa.open_video("out/overlay.mp4")[0][10:30, 60:100].max() < 10


def test_scores_against_mot_boxes_count_a_switch_and_misses(command, clip):
    follow(clip, out="out", overlay=False)
    lines = [line.split(",") for line in Path("out/mot.txt").read_text().splitlines()]
    scores = follow(clip, out="out", overlay=False, truth="out/mot.txt")
    assert (
        scores.metrics == pytest.approx(dict.fromkeys(scores.metrics, 100))
        and len(scores.metrics) == 5
    )
    assert scores.baselines["centre"]["tip_recall"] < 50

    # One of the two changes its identity halfway, and a third is never found.
    lines = [[f, "7" if i == "1" and int(f) > 20 else i, *rest] for f, i, *rest in lines]
    lines += [[str(frame), "9", "1", "1", "5", "5", "1"] for frame in range(1, 21)]
    Path("gt.txt").write_text("\n".join(map(";".join, lines)))
    scores = follow(clip, out="out", overlay=False, truth="gt.txt").metrics
    expected = {"tip_recall": 80, "tip_precision": 100, "mota": 80, "idf1": 100 * 120 / 180}
    assert scores == pytest.approx(expected | {"hota": 100 * np.sqrt(0.8 * 0.75)})

    for text, cause in [
        ("0,1,1,1,5,5", "row 1: it is not MOT's"),
        ("1,1,1,1,5,5\n" * 2, "twice"),
        ("", "no box"),
    ]:
        Path("gt.txt").write_text(text)
        assert cause in command.refusal("instruments", clip, "--truth", "gt.txt", *ANY)


def test_a_models_classes_count_by_name_or_when_they_are_given():
    classes = MaskClasses(names=("background", "liver", "Grasper", "L-hook"), values=(0, 3, 5, 9))
    assert instrument_classes(classes, []) == [2, 3]
    assert instrument_classes(classes, ["grasper", "3"]) == [1, 2]
    with pytest.raises(medosjepa.UserError, match="names knife"):
        instrument_classes(classes, ["knife"])
    with pytest.raises(medosjepa.UserError, match="with --classes"):
        instrument_classes(MaskClasses(names=("background", "liver"), values=(0, 1)), [])
