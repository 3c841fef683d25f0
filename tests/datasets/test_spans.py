"""Labels in a mistaken unit are refused with the flag that mends them. Partial ones are usable."""

import re

import pytest

from medosjepa import UserError

from ..label_samples import Read, long_video, pictures, put, video


def refusal(**flags):
    with pytest.raises(UserError) as error:
        Read(**flags)
    return str(error.value)


def first_advice():
    """The flags that the refusal proposes first, as keywords."""
    advice = re.search(r": give (--.*?)\.( |$)", refusal())[1]
    return {name.replace("-", "_"): value for name, value in re.findall(r"--(\S+) (\S+)", advice)}


# Each says that the steps change at 20 and at 70 minutes.
@pytest.mark.parametrize(
    ("times", "unit"),
    [
        (("0", "0.013888889", "0.048611111"), "days"),
        (("0", "20", "70"), "min"),
        (("0", "0.3333333", "1.1666666"), "h"),
        (("0:00", "0:20", "1:10"), "h:mm"),
        (("0", "1200000", "4200000"), "ms"),
        (("00:00:00", "20:00:00", "70:00:00"), "mm:ss:00"),
        (("0.00", "19.59", "69.59"), "m.ss"),
    ],
)
def test_times_in_another_unit(times, unit):
    long_video(80)
    put("set/op1.csv", "time,step\n{},a\n{},b\n{},c".format(*times))
    assert "set/op1.csv" in refusal() and first_advice() == {"time_unit": unit}
    assert Read(time_unit=unit).runs() == "60 a, 150 b, 30 c"


def test_intervals_in_minutes_and_a_heading_that_says_so():
    long_video(80)
    put("set/op1.csv", "start,end,step\n0,20,a\n30,80,b")
    assert first_advice() == {"time_unit": "min"}
    put("set/op1.csv", "start (minutes),end,step\n0,20,a\n30,80,b")
    assert Read(time_unit="s", warns="--time-unit s is not used").runs() == "60 a, 30, 150 b"


@pytest.mark.parametrize("first", [0, 1])
def test_rows_that_count_seconds_under_the_heading_frame(first):
    video(seconds=30)
    put("set/op1.csv", "frame,step\n" + "".join(f"{n + first},{n // 10}\n" for n in range(30)))
    assert first_advice() == {"label_fps": "1"}
    assert Read(label_fps=1).runs() == "10 0, 10 1, 10 2"


def test_frames_under_the_heading_time_and_frames_at_another_rate():
    video()
    put("set/op1.csv", "start,end,step\n0,80,a\n80,200,b")
    assert first_advice() == {"time_unit": "frames"}
    assert Read(time_unit="frames").runs() == "4 a, 6 b"
    put("set/op1.csv", "start_frame,end_frame,step\n0,120,a\n120,300,b")
    assert first_advice() == {"label_fps": "30"}
    assert Read(label_fps=30).runs() == "4 a, 6 b"


@pytest.mark.parametrize(("numbers", "fps"), [(range(0, 300, 30), 30), (range(250), 25)])
def test_pictures_that_are_numbered_by_frames(numbers, fps):
    pictures("set/op1", numbers)
    put("set/op1.csv", "time,step\n0,a\n4,b")
    assert first_advice() == {"folder_fps": str(fps)}
    assert Read(folder_fps=fps).runs() == "4 a, 6 b"


def test_frame_labels_for_pictures_that_are_numbered_otherwise():
    pictures("set/op1", range(10))
    put("set/op1.csv", "frame,step\n" + "".join(f"{n},{n // 125}\n" for n in range(250)))
    assert Read(**first_advice()).runs() == "5 0, 5 1"
    pictures("other/op1", range(0, 1000, 50))
    put("other/op1.csv", "frame,step\n" + "".join(f"{n},{n // 10}\n" for n in range(20)))
    assert "count the pictures, whatever those are named: give --label-fps 0.02" in refusal(
        dataset="other"
    )
    assert Read("other", label_fps=0.02).runs() == "10 0, 10 1"


def test_times_that_lost_their_hours():
    long_video(80)
    put("set/op1.csv", "time,step\n00:00.0,a\n40:00.0,b\n10:00.0,c")
    assert "op1.csv, row 4" in refusal() and "drops the hours" in refusal()
    assert Read(time_unit="mm:ss").runs() == "30 a, 90 c, 120 b"
    long_video(50)  # now the rows can only be out of order
    assert Read().runs() == "30 a, 90 c, 30 b"


def test_times_of_day():
    long_video(80)
    put("set/op1.csv", "time,step\n09:15:10,a\n10:02:30,b")
    assert "row 3" in refusal() and "times of day" in refusal()


def test_labels_of_a_part_of_a_video_stay_usable():
    video(seconds=30)
    put("set/op1.csv", "frame,step\n" + "".join(f"{n},a\n" for n in range(100)))
    assert Read(warns=["stop at 4.95 s", "only step"]).runs() == "5 a, 25"
    put("set/op1.csv", "start,end,step\n20,22,a")
    assert Read(warns="only step").runs() == "20, 2 a, 8"
    long_video(80)
    put("set/op1.csv", "start,end,step\n0,200,a")
    assert Read(warns=["stop at 200 s", "only step"]).runs() == "10 a, 230"
    put("set/op1.csv", "start,end,step\n0,60,a")  # this could be an hour
    assert "If they really stop there, give --time-unit s" in refusal()
    assert Read(time_unit="s", warns=["stop at 60 s", "only step"]).runs() == "3 a, 237"


def test_a_sheets_other_videos_rule_a_unit_out():
    long_video(80)
    video("set/op2.mp4")
    put("set/all.csv", "video,start,end,step\nop1,0,60,a\nop2,0,10,b")
    assert Read(warns="stop at 60 s").runs() == "3 a, 237, 10 b"


def cholec80(frames, top="set"):
    phases = [f"{n}\t{'Preparation' if n < 50 else 'ClippingCutting'}" for n in range(frames)]
    put(f"{top}/phase_annotations/video07-phase.txt", "\n".join(["Frame\tPhase", *phases]))


@pytest.mark.parametrize("numbers", [range(1, 201), range(200), range(0, 200, 5), range(1, 9)])
def test_cholec80_tells_from_its_labels_how_pictures_are_numbered(numbers):
    pictures("set/frames/video07", numbers)
    cholec80(200)
    assert Read().runs() == "2 Preparation, 6 ClippingCutting"


def test_cholec80_with_every_frame_and_half_the_labels_which_lie_apart():
    pictures("set/frames/video07", range(1, 301))
    cholec80(175, "notes")
    assert "--folder-fps 50. Check the rate, since 25 or" in refusal(labels="notes")
    assert Read(labels="notes", folder_fps=25).runs() == "2 Preparation, 5 ClippingCutting, 5"
