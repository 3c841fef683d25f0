"""Files that are easily misread: each is read rightly, or its true fault is named."""

import re

import openpyxl
import pytest

from medosjepa import UserError

from ..label_samples import Read, put, video
from .test_annotation_tools import cvat, eaf

GAPS = "1, 3 cut, 2, 3 sew, 1"  # cut from 1 s to 4 s, and sew from 6 s to 9 s
BORIS = "Observation id,Behavior,Modifier #1,Start (s),Stop (s)\n"


@pytest.fixture(autouse=True)
def _video(_own_folder):
    video()


def read(text, **flags):
    put("set/op1.csv", text)
    return Read(**flags)


def log(header, start, stop):
    rows = [(1, start, "cut"), (4, stop, "cut"), (6, start, "sew"), (9, stop, "sew")]
    return f"{header}\n" + "".join(f"{time},{form.format(name)}\n" for time, form, name in rows)


@pytest.mark.parametrize(
    "text",
    [
        log("time,event", "Start of {}", "End of the {}"),
        log("time,event", "{} (begins)", "{} finished"),
        log("time,event", "{}Start", "{}End"),
        log("time,event", "{} in", "{} out"),
        log("time,phase,status", "{},started", "{},Ended"),
        log("time,phase,action", "{},start", "{},finished"),
        log("time,phase,state", "{},in", "{},out"),
        log("time,phase,active", "{},1", "{},0"),
        log("", "{},started", "{},ended"),
        "Time,Phase,Time finished\n1,cut,4\n6,sew,9",
        "Time in,Time out,Phase\n1,4,cut\n6,9,sew",
    ],
    ids=range(11),
)
def test_stops_in_other_words_leave_the_gaps_empty(text):
    assert read(text).runs() == GAPS


def test_an_odd_row_does_not_break_a_log():
    text = log("time,event", "{}_start", "{}_end")
    assert read(text + "5,bleeding", warns="from row 6 on, have no length").runs() == GAPS
    with pytest.raises(UserError, match="row 4: this start has no stop"):
        read(text.replace("sew_end", "sew_edn"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time,step\n0,a\n2,scope in\n3,scope out\n5,c", "read as classes"),
        ('time,tool\n0,hook\n5,"hook, bag"', "'hook, bag' are each read as one class"),
        ("start,end,step\n0,10,a", "The only step is 'a'"),
        ("start,end,step\n0,4.2,a\n4.2,4.8,b\n4.8,10,c", "No sample has the step(s) b,"),
    ],
)
def test_a_doubtful_table_is_warned_of(text, cause):
    assert cause in read(text, warns=cause).result.warnings[0]


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        (log("time,phase,flag", "{},1", "{},0"), "status=flag"),
        ("time,step,bis\n1,cut,4\n6,sew,9", "end=bis"),
    ],
)
def test_an_unread_column_of_stops_is_named_with_its_cure(text, cure):
    with pytest.raises(UserError, match=f"--columns '{cure}'"):
        read(text)
    assert Read(columns=cure).runs() == GAPS


@pytest.mark.parametrize(
    ("heading", "unit"),
    [
        ("Start (mm.ss)", None),
        ("Start [min.sec]", None),
        ("Start m.ss", None),
        ("Start (min)", "m.ss"),
    ],
)
def test_minutes_and_seconds_around_a_dot(heading, unit):
    assert read(f"{heading},End,Phase\n0.01,0.04,cut\n0.06,0.09,sew", time_unit=unit).runs() == GAPS


def test_minutes_that_could_be_dotted_are_refused():
    text = "Start (min),End (min),Phase\n0.00,0.10,a\n0.10,0.15,b"
    with pytest.raises(UserError, match=r"--time-unit m\.ss"):
        read(text)
    assert Read(time_unit="min").runs() == "6 a, 3 b, 1"


@pytest.mark.parametrize(
    "text",
    [log("time,phase,was", "{},Anfang", "{},Ende"), "time,step\n0,a\n2,b start\n3,b end\n5,c\n7,d"],
)
def test_a_list_of_changes_that_seems_to_hold_stops_is_refused(text):
    with pytest.raises(UserError, match="until the next row, give --columns end="):
        read(text)


def test_a_row_that_only_says_end_is_no_class():
    assert read("time,step\n0,a\n2,b\n8,End").runs() == "2 a, 6 b, 2"
    assert Read(columns="end=").runs() == "2 a, 6 b, 2 End"


@pytest.mark.parametrize("flag", [{"time_unit": "min"}, {"label_fps": 25}, {"folder_fps": 25}])
def test_a_flag_without_effect_is_said(flag):
    text = "start,end,step\n0:01,0:04,cut\n0:06,0:09,sew"
    assert read(text, warns="is not used", **flag).runs() == GAPS


def test_durations_without_a_header():
    assert read("0,2,a\n2,3,b\n5,5,c").runs() == "2 a, 3 b, 5 c"
    with pytest.raises(UserError, match=r"durations or ends.*start=1,duration=2,step=3"):
        read("0,1,a\n1,2,b\n3,7,c")
    assert Read(columns="start=1,duration=2,step=3").runs() == "1 a, 2 b, 7 c"


def test_whole_seconds_include_their_last_if_the_next_row_follows_it():
    assert read("start,end,step\n0:00,0:02,a\n0:03,0:03,b\n0:04,0:09,c").runs() == "3 a, 1 b, 6 c"
    assert read("start,end,step\n0,3,a\n3,5,b\n6,9,c").runs() == "3 a, 2 b, 1, 3 c, 1"


def test_ditto_marks_repeat_and_errors_are_no_classes():
    text = 'start,end,step\n0,2,a\n2,4,""""\n4,6,#REF!\n6,8,?\n8,10,b'
    assert read(text, warns="has #REF!, ? in set/op1.csv, from row 4").runs() == "4 a, 4, 2 b"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Case,cut,sew\nop1,0:00,0:05", "a row for each video and a column for each step"),
        ("Case,a start,a end,b start,b end\nop1,0,4,4,9", "a column for each step"),
        ("min,sec,step\n0,0,a\n0,5,b", "parts of one time"),
        ("time (mm.ss),step\n0.00,a\n0.75,b", "row 3: time is '0.75', which is not m.ss"),
        ("time,step\n0,ditto\n5,b", "row 2: step is a ditto mark"),
    ],
)
def test_a_refusal_names_the_cause(text, cause):
    with pytest.raises(UserError, match=cause):
        read(text)


def test_merged_cells_and_formulas_without_a_value():
    book = openpyxl.Workbook()
    sheet = book.active
    header = ["Start", "End", "Phase", "Duration"]
    for row in [["Study"], header, [0, 3, "a", "=B3-A3"], [3, 6], [6, 8], [8, 10, "b"]]:
        sheet.append(row)
    sheet.merge_cells("A1:C1")
    sheet.merge_cells("C3:C4")
    book.save("set/op1.xlsx")
    assert Read().runs() == "6 a, 2, 2 b"
    sheet["C6"] = "=C3"
    book.save("set/op1.xlsx")
    with pytest.raises(UserError, match="row 6: Phase is a formula without a saved value"):
        Read()


def test_boris_modifiers():
    rows = "op1,Phase,cut,1,4\nop1,Phase,sew,6,9\nop1,Tool,hook,0,5\nop1,Tool,bag,5,10"
    both = read(BORIS + rows)
    assert (both.runs(), both.runs("action")) == (GAPS, "5 hook, 5 bag")
    text = BORIS + "op1,cut,left,1,4\nop1,sew,right,6,9"
    assert read(text, warns="--columns 'action=Modifier #1'").runs() == GAPS
    assert Read(columns="action=Modifier #1").runs("action") == "1, 3 left, 2, 3 right, 1"


@pytest.mark.parametrize(("label", "attribute"), [("Phase", "name"), ("phase", "phase")])
def test_cvat_tags_with_attributes_and_only_at_changes(label, attribute):
    tag = f'<tag label="{label}" frame="{{}}"><attribute name="{attribute}">{{}}</attribute></tag>'
    cvat(tag.format(0, "cut") + tag.format(125, "sew"))
    sparse = Read(warns="give --columns end=.")
    assert sparse.runs() == "1 cut, 5, 1 sew, 3"
    assert Read(columns="end=").runs() == "7 cut, 3 sew"


def test_videos_that_differ_only_in_suffix_or_folder():
    video("set/op1.mov")
    video("set/old/op1.mp4")
    for name in ("op1.mov", "op1.mp4", "old/op1.mp4"):
        text = re.sub('MEDIA_URL="[^"]*', f'MEDIA_URL="set/{name}', eaf()).replace(
            ">cut<", f">in {name}<"
        )
        put(f"out/{name}/{name.removeprefix('old/')}.eaf", text)
    found = Read(labels="out/**/*.eaf")
    steps = {each.name: found.column("step", each.name)[2] for each in found.result.videos}
    assert steps == {"op1.mov": "in op1.mov", "op1.mp4": "in op1.mp4", "old/op1": "in old/op1.mp4"}
