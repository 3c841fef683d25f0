"""No patient is on both sides of any split, and sets whose names give a split use it."""

import shutil
from pathlib import Path

import pytest

import medosjepa
from medosjepa import UserError
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.datasets.splits import draw_training_videos, make_folds

from ..label_samples import Read, put, video
from .test_label_tables import workbook

PATIENTS = {"a": "P1", "b": "P2", "c": "p01", "d": "P3", "e": "P2", "f": "P3"}
TOGETHER = [["a", "c"], ["b", "e"], ["d", "f"]]


def sheet(heading="patient", patients=PATIENTS):
    for name in patients:
        video(f"set/{name}.mp4")
    rows = (f"{p},{name},0,5,cut\n{p},{name},5,10,sew\n" for name, p in patients.items())
    put("set/all.csv", f"{heading},filename,start,end,step\n" + "".join(rows))


def named(*names):
    for name in names:
        video(f"set/{name}.mp4")
        put(f"set/{name}.csv", "time,step\n0,cut\n5,sew")


def read(**reading):
    return read_dataset(Path("set"), lambda _: None, ReadingConfig(**reading))


def folds(split=None, test=(), val=(), **reading):
    return make_folds(read(**reading), split, test, val, lambda _: None)


def held_out(split="loo", **arguments):
    return [fold.test for fold in folds(split, **arguments)]


@pytest.mark.parametrize("heading", ["patient", "Patient ID", "Case No", "MRN", "subject"])
def test_a_patient_column_keeps_videos_together_in_every_split(heading):
    sheet(heading)
    assert held_out("crossval") == held_out("loo") == TOGETHER
    assert held_out(None) == [["d", "f"]]
    assert held_out(val=["a", "c"]) == TOGETHER[1:]


def test_a_case_number_is_not_taken_for_the_number_of_a_video():
    sheet("case", {"v1": 2, "v2": 1, "v3": 2})
    assert held_out() == [["v1", "v3"], ["v2"]]


def test_cases_count_only_where_no_patient_is_named():
    sheet("patient,case", {"a": "A,1", "b": "B,1", "c": "A,2", "d": ",7", "e": ",7", "f": ","})
    assert held_out() == [["a", "c"], ["b"], ["d", "e"], ["f"]]


@pytest.mark.parametrize(("heading", "kind"), [("Animal", "Pig"), ("Case", "elective")])
def test_a_kind_of_subject_or_case_is_no_patient(heading, kind):
    sheet(heading, {"a": kind, "b": kind, "c": f"{kind} 2", "d": f"{kind} 2"})
    assert held_out() == [["a"], ["b"], ["c", "d"]]


def test_a_patient_may_be_named_in_one_row_or_in_each_videos_own_file():
    for name in "abc":
        video(f"set/{name}.mp4")
    put("set/all.csv", "patient,video,start,end,step\nX,a,0,9,cut\n,b,0,9,sew\nY,c,0,9,cut")
    assert held_out() == [["a", "b"], ["c"]]
    for name, patient in zip("abc", "121", strict=True):
        put(f"set/{name}.csv", f"time,step,patient\n0,cut,{patient}\n5,sew,")
    Path("set/all.csv").unlink()
    assert held_out() == [["a", "c"], ["b"]]
    Read()  # without a warning


def test_a_list_of_videos_gives_their_patients():
    named(*PATIENTS)
    rows = "".join(f"{name}.mp4;{patient};61\n" for name, patient in PATIENTS.items())
    path = put("set/list.csv", "Video;Patient;Age\n" + rows)
    assert held_out() == TOGETHER
    Read()
    path.unlink()
    workbook("set/list.xlsx", People=[["Case", "Patient"], *PATIENTS.items()])
    assert held_out() == TOGETHER


@pytest.mark.parametrize(
    "names",
    [
        ["smith_part1", "smith_part2", "wu_part1"],
        ["rec1", "rec1 (Part 2)", "rec2"],
        ["rec1_clip1", "rec1_clip2", "rec11_clip1"],
        ["case01_a", "case01_b", "case02_a"],
        ["patient 7/early", "patient 7/late", "patient 8/only"],
        ["north/part1", "north/part2", "south/part3"],
    ],
)
def test_names_show_the_parts_of_one_recording(names):
    named(*names)
    assert sorted(map(sorted, held_out())) == sorted([sorted(names[:2]), names[2:]])


def test_names_that_show_no_case_are_kept_apart():
    names = ["clip1", "clip2", "case_2024_01", "case_2024_02", "study_pt01", "study_pt02"]
    named(*names, "set_part1_video1", "set_part1_video2", "2023/case1", "2024/case1")
    assert len(held_out()) == 10


def test_a_choice_that_parts_a_patient_is_refused():
    sheet()
    with pytest.raises(UserError, match="--test has a but not c, of the same patient"):
        folds(test=["a"])
    with pytest.raises(UserError, match="--val has b but not e"):
        folds(test=["a", "c"], val=["b"])
    assert held_out(None, test=["a"], columns="patient=") == [["a"]]


def test_the_user_may_name_the_column_and_one_patient_is_too_few():
    sheet("Kranker", dict.fromkeys("ab", "X"))
    assert held_out() == [["a"], ["b"]]
    with pytest.raises(UserError, match="all of one patient"):
        folds(columns="patient=Kranker")


def test_a_split_by_surgeon_never_trains_on_a_test_patient():
    sheet("patient,surgeon", {"a": "1,X", "b": "2,X", "c": "2,Y", "d": "3,Y"})
    assert [(f.train, f.test) for f in folds("louo")] == [(["d"], ["a", "b"]), (["a"], ["c", "d"])]
    assert held_out(None) == [["d"]]


def test_fewer_training_videos_are_whole_patients():
    sheet()
    (fold,) = folds()
    drawn = [draw_training_videos(read(), fold, 2, seed).train for seed in range(8)]
    assert {tuple(names) for names in drawn} == {("a", "c"), ("b", "e")}


def test_the_written_table_keeps_the_patients_without_their_names(command):
    sheet()
    assert "3 patient(s)" in command("labels", "set", "--out", "read.csv").stdout
    assert "P2" not in Path("read.csv").read_text(encoding="utf-8")
    assert held_out(labels=str(shutil.move("read.csv", "written.csv"))) == TOGETHER


def test_inner_folds_and_probes_hold_out_whole_patients(run, monkeypatch):
    from medosjepa.finetuning.held_out import calibrating, inner_folds

    sheet()
    trained, voters = [], set()
    training_set = inner_folds.TrainingSet

    def recording(videos, *arguments):
        trained.append([each.episode.name for each in videos])
        return training_set(videos, *arguments)

    monkeypatch.setattr(inner_folds, "TrainingSet", recording)
    monkeypatch.setattr(calibrating, "clearly_best", lambda rows, *_: voters.add(len(rows)) or 0)
    monkeypatch.setattr(inner_folds, "_MIN_STEPS", 1)
    monkeypatch.setattr("medosjepa.finetuning.held_out.teaching._MIN_STEPS", 2)
    quiet = medosjepa.Observer()
    quiet.warn = lambda message: None
    medosjepa.finetune("set", model=run, steps=2, batch_size=4, observer=quiet)
    assert trained == [["b", "e"], ["a", "c"]] and voters == {2}
    assert medosjepa.probe("set", model=run, observer=quiet).folds == 3


def test_cataracts_and_m2cai16_default_to_the_split_in_their_names():
    for name in ("train01", "train02", "dev01", "test01", "test02"):
        video(f"set/{name}.mp4")
        put(f"set/{name}.csv", "Frame,Steps\n1,0\n100,1")
    (fold,) = folds()
    assert (fold.train, fold.val) == (["train01", "train02"], ["dev01"])
    assert fold.test == ["test01", "test02"]
    shutil.rmtree("set")
    names = ["workflow_video_01", "workflow_video_02", "test_workflow_video_01"]
    for name in names:
        video(f"set/{name}.mp4")
        put(f"set/{name}.txt", "Frame\tPhase\n0\ta\n100\tb")
    assert [(f.train, f.test) for f in folds()] == [(names[:2], names[2:])]
    assert [(f.train, f.val) for f in folds(val=names[1:2])] == [(names[:1], names[1:2])]


def test_sar_rarp50s_two_parts_are_one_operation():
    for name in ("video_11_1", "video_11_2", "video_12"):
        video(f"set/{name}/video_left.avi")
        put(f"set/{name}/action_continuous.txt", "0,60,2\n66,199,5")
    assert held_out() == [["video_11_1", "video_11_2"], ["video_12"]]
