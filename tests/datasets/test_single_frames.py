"""Rows that label their own frame, the rate of sparse pictures, and a workbook's epoch."""

import datetime
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import openpyxl
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

import medosjepa
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.features.feature_cache import FeatureCache
from medosjepa.features.labelled_video import LabelledVideo

from ..label_samples import Read, pictures, put, video

BOX = "box_left,box_top,box_width,box_height"
SECONDS = (1, 4, 5, 8)


def labelled(read, column):
    return [second for second, cell in enumerate(read.column(column)) if cell]


@pytest.mark.parametrize(
    ("header", "row", "column"),
    [
        (f"frame,{BOX}", "{frame},0.1,0.1,0.5,0.5", "box_left"),
        (f"time,step,{BOX}", "{second},s{second},0.1,0.1,0.5,0.5", "step"),
        ("frame,hook,bag", "{frame},1,{odd}", "action"),
        ("time,hook,bag", "{second},1,{odd}", "action"),
        ("image,phase", "op1_{frame}.png,s{second}", "step"),
    ],
)
def test_a_row_about_one_frame_labels_no_other(header, row, column):
    video()
    rows = [row.format(second=s, frame=20 * s, odd=s % 2) for s in SECONDS]
    put("set/op1.csv", "\n".join([header, *rows]))
    assert labelled(Read(), column) == list(SECONDS)
    assert labelled(Read(columns="end="), column) == list(range(1, 10))


def test_a_named_picture_labels_no_other():
    pictures("set/op1", range(10))
    put("set/op1.csv", "image,phase\n" + "".join(f"{n}.png,s{n}\n" for n in SECONDS))
    assert labelled(Read(), "step") == list(SECONDS)


def test_a_frame_may_have_a_row_for_each_box_and_a_list_of_changes_a_few_boxes():
    video()
    put("set/op1.csv", f"frame,{BOX}\n40,0.1,0,0.1,0.1\n40,0.6,0,0.1,0.1\n120,0.3,0,0.1,0.1")
    assert Read().runs("box2_left") == "2, 1 0.6, 7"
    put("set/op1.csv", f"time,step,{BOX}\n0,a\n3,b,0.1,0,0.1,0.1\n7,c")
    assert (Read().runs(), Read().runs("box_left")) == ("3 a, 4 b, 3 c", "3, 1 0.1, 6")


def test_a_log_beside_the_samples_still_labels_them_but_not_its_gaps():
    video(seconds=20)
    seconds = [*range(5), *range(12, 17)]
    put("set/op1.csv", "frame,hook,bag\n" + "".join(f"{20 * s + 1},1,0\n" for s in seconds))
    assert labelled(Read(), "action") == [second + 1 for second in seconds]


def test_a_time_finds_its_frame_at_any_rate():
    video(seconds=100, fps=Fraction(30_000, 1001))
    put("set/op1.csv", f"time,{BOX}\n" + "".join(f"{s},0,0,1,1\n" for s in range(0, 100, 2)))
    assert labelled(Read(), "box_left") == list(range(0, 100, 2))


@pytest.mark.parametrize(
    ("header", "row", "column"),
    [
        (f"frame,{BOX}", "{frame},0,0,1,1", "box_left"),
        ("frame,hook,bag", "{frame},1,1", "action"),
        ("time,hook,bag", "{time},1,1", "action"),
        ("image,phase", "op1_{frame}.png,s{frame}", "step"),
    ],
)
def test_a_labelled_frame_between_the_seconds_is_a_sample(header, row, column):
    video()
    rows = [row.format(frame=frame, time=frame / 20) for frame in (27, 75, 84, 120, 174)]
    put("set/op1.csv", "\n".join([header, *rows]))
    read = Read()
    assert read.column("frame") == "0 27 40 60 75 84 100 120 140 160 174".split()
    assert labelled(read, column) == [1, 4, 5, 7, 10]
    assert medosjepa.labels("set").coverage["any"] == 5 / 11
    assert Read(labels=Path("read.csv").rename("written.csv")).rows == read.rows


def test_frequent_boxes_keep_the_sample_rate():
    video(seconds=4)
    put("set/op1.csv", f"frame,{BOX}\n" + "".join(f"{n},0,0,1,1\n" for n in range(1, 68, 7)))
    assert Read().column("frame") == ["1", "22", "43", "57"]


def test_training_gets_the_labelled_frames_and_not_those_of_earlier_labels():
    video(seconds=3)
    cache = FeatureCache(Path("cache"), 16, None, medosjepa.Observer())
    for frame in (27, 13):
        put("set/op1.csv", f"frame,{BOX}\n{frame},0,0,1,1")
        data = read_dataset(Path("set"), pytest.fail)
        samples = cache.of(data.episodes[0], 1, "pixels", lambda _: None)
        labels = LabelledVideo.of(data.episodes[0], samples, data, 1).labels
        assert samples.frames.tolist() == [0, frame, 40]
        assert labels.known("heatmap").tolist() == [False, True, False]


def test_labels_reports_the_rate_that_training_uses(command):
    pictures("set/op1", range(0, 44, 4))
    put("set/op1.csv", "frame,step\n0,cut\n20,sew")
    assert "11 samples at 0.25 a second" in command("labels", "set").stdout


@pytest.mark.parametrize("epoch", [None, CALENDAR_MAC_1904])
def test_a_time_of_over_a_day_in_either_date_system(epoch):
    pictures("set/op1", [0, 89_999, 90_000])
    book = openpyxl.Workbook()
    book.epoch = epoch or book.epoch
    for row in (["time", "step"], [datetime.time(0), "cut"], [25 / 24, "sew"]):
        book.active.append(row)
    book.active["A3"].number_format = "h:mm:ss"
    book.save("set/op1.xlsx")
    assert Read().column("step") == ["cut", "cut", "sew"]


def late_picture(path):
    """10 s of picture at 20 fps, which starts 3 s after the sound."""
    with av.open(str(put(path, b"")), "w") as container:
        picture = container.add_stream("mpeg4", rate=20, width=32, height=16)
        sound = container.add_stream("mp2", rate=32_000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 32_000), np.int16), layout="mono")
        silence.rate, silence.pts = 32_000, 0
        container.mux(sound.encode(silence))
        frame = av.VideoFrame.from_ndarray(np.zeros((24, 32), np.uint8), format="yuv420p")
        for frame.pts in range(60, 260):
            container.mux(picture.encode(frame))
        container.mux(picture.encode(None))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_frames_count_from_a_late_picture_and_seconds_from_the_sound(suffix):
    late_picture(f"set/op1.{suffix}")
    put("set/op1_phases.csv", "frame,step\n0,cut\n180,sew")
    assert Read().runs() == "9 cut, 1 sew"
    put("set/op1_tools.csv", "time,tool\n0,hook\n12,bag")
    read = Read()
    assert (read.runs(), read.runs("action")) == ("9 cut, 1 sew", "9 hook, 1 bag")
    assert medosjepa.labels("set").classes == read.result.classes
    put("set/op1_phases.csv", "frame,step\n0,cut\n90,sew")
    assert Read(label_fps=10).runs() == "9 cut, 1 sew"


def test_a_table_of_frames_and_times_shows_its_folders_rate():
    pictures("set/op1", range(0, 100, 25))
    put("set/op1.csv", "frame,time,step\n0,0,cut\n50,2,sew")
    assert Read().column("time") == ["0.0", "1.0", "2.0", "3.0"]
