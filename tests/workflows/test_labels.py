"""The `labels` command, and the flags that it shares with `probe` and `finetune`."""

import json
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest

import medosjepa

from ..datasets.test_datasets import cholect50, vector
from ..label_samples import Read, pictures, put, video
from ..samples import panning, save_image


def test_the_summary_in_the_terminal_and_as_json(command):
    video("set/a.mp4")
    video("set/b.mp4", seconds=30)
    put("set/all.csv", "Video,Start,End,Phase\na,0,6,cut\nb,0,10,Cut\nb,16,30,[sew]")
    result = command.json("labels", "set")
    assert (result["format"], result["samples"], result["hours"]) == ("episodes", 40, 40 / 3600)
    assert result["columns"] == {"start": ["Start"], "end": ["End"], "step": ["Phase"]}
    assert [(each["name"], each["coverage"]) for each in result["videos"]] == [
        ("a", 0.6),
        ("b", 0.8),
    ]
    assert result["coverage"] == {"any": 0.75, "step": 0.75, "action": 0, "risk": 0, "boxes": 0}
    assert result["classes"]["step"] == [
        {"name": "[sew]", "share": 14 / 30, "videos": 1},
        {"name": "cut", "share": 16 / 30, "videos": 2},
    ]
    text = command("labels", "set").stdout
    assert all(part in text for part in ("step=Phase", "2 video(s)", "step 75%", "[sew]", "46.7%"))


@pytest.mark.parametrize("fps", [Fraction(30_000, 1001), Fraction(2, 3)])
def test_the_summary_has_the_samples_that_decoding_finds(fps):
    video(seconds=40, fps=fps)
    put("set/op1.csv", "start,end,step\n3.02,17.01,a\n20,39,b")
    assert medosjepa.labels("set").classes == Read().result.classes


def test_one_video_or_frame_folder_is_read_without_torch():
    video("set/a.mp4")
    pictures("set/b", range(3))
    put("set/a.txt", "0\t10\tcut")
    put("set/b.csv", "frame,step\n0,sew")
    runs = [Read(path, warns="The only step").runs() for path in ("set/a.mp4", "set/b")]
    assert runs == ["10 cut", "3 sew"]
    script = "import sys, medosjepa; medosjepa.labels('set'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_written_table_keeps_names_as_text_and_reads_back():
    video("set/=op.mp4")
    put(
        "set/=op.csv",
        "start,end,step,action,risk,box_left,box_top,box_width,box_height\n"
        '0,3,=1+1,"a, b",0.25,0,0.1,0.2,0.3\n2,3,,-c,1,0.5,0.5,0.5,0.5\n5,7,@x,none,,,,,',
    )
    first = Read()
    assert list(first.rows[0])[:7] == "video frame time step action risk box_left".split()
    assert list(first.rows[2].values()) == [
        *["'=op", "40", "2.0", "'=1+1", "'-c | a, b", "1"],
        *["0", "0.1", "0.2", "0.3", "0.5", "0.5", "0.5", "0.5"],
    ]
    again = Read(labels=shutil.move("read.csv", "written.csv"))
    assert again.rows == first.rows and again.result.classes == first.result.classes


def test_a_dataset_with_its_own_reader_reads_back_too():
    box = [0.125, 0.25, 0.5, 0.5]
    labels = {"2": [vector(-1, 0)], "10": [vector(0, 1), vector(2, 1, box)], "11": [vector(0, 1)]}
    cholect50(Path("set"), labels)
    first = Read()
    assert first.column("action") == ["none", "", "a | c", "a"]
    assert first.column("box_left") == ["", "", "0.125", ""]
    assert Read(labels=shutil.move("read.csv", "written.csv")).rows == first.rows


def test_no_label_file_is_overwritten(command):
    video()
    put("set/op1.csv", "time,step\n0,cut")
    put("other.csv", "patient,age")
    assert "one of the inputs" in command.refusal("labels", "set", "--out", "set/op1.csv")
    assert "holds no sampled labels" in command.refusal("labels", "set", "--out", "other.csv")
    assert "must end in .csv" in command.refusal("labels", "set", "--out", "set/op1.mp4")


def test_where_no_format_fits_the_files_and_the_way_out_are_named(command):
    video()
    put("set/phases.ods", "")
    put("set/README.txt", "Recorded in theatre 2.")
    message = command.refusal("labels", "set")
    assert "among phases.ods, README.txt" in message and "Save it as .xlsx or CSV" in message
    assert "columns video, start, end and step" in message
    assert "with --labels" in command.refusal("labels", "set/phases.ods")
    assert "does not exist" in command.refusal("labels", "set", "--labels", "lost.csv")
    assert "'h:mm'" in command.refusal("labels", "set", "--time-unit", "weeks")


@pytest.fixture
def archive():
    """Two folders of ten pictures, named by frames at 5 fps, and a sheet in minutes elsewhere."""
    for seed, name in enumerate("ab"):
        for number, frame in enumerate(panning(10, 32, 48, seed)):
            save_image(Path(f"archive/{name}/{5 * number}.png"), frame)
    rows = (f"{name},0,0.1,cut,hook\n{name},0.1,0.17,sew,hook | bag\n" for name in "ab")
    sheet = put("sheet.csv", "video,start,end,Abschnitt,tool\n" + "".join(rows))
    return [
        "--labels",
        sheet,
        "--columns",
        "step=Abschnitt",
        "--time-unit",
        "min",
        "--folder-fps",
        5,
    ]


def true_steps(run):
    rows = Path(run, "predictions/b.csv").read_text().splitlines()
    return [row.split(",")[rows[0].split(",").index("true_step")] for row in rows[1:]]


def test_a_run_stores_how_it_read_its_labels(command, archive, run):
    finetune = ["finetune", "archive", "-m", run, "--out", "tuned", "--batch-size", 4]
    result = command.json(*finetune, "--steps", 2, *archive)
    assert "ap_i" in result["metrics"] and true_steps("tuned") == ["cut"] * 6 + ["sew"] * 4
    resumed = command(*finetune, "--steps", 3)
    assert "Trained for 3 steps" in resumed.stdout and "--time-unit min" in resumed.stderr
    assert true_steps("tuned") == ["cut"] * 6 + ["sew"] * 4
    moved = shutil.move("sheet.csv", "moved.csv")
    assert command.json(*finetune, "--steps", 4, "--labels", moved)["folds"][0]["steps"] == 4
    assert "other inputs" in command.refusal(*finetune, "--columns", "step=Abschnitt,action=")


def test_the_cached_samples_follow_the_rate_of_the_pictures(command, archive, run):
    command.json("probe", "archive", "-m", run, *archive)
    command.json("probe", "archive", "-m", run, *archive[:-1], 2.5)
    lasts = {json.loads(path.read_text())["last"][1] for path in Path("runs").rglob("index.json")}
    assert lasts == {9, 18}
