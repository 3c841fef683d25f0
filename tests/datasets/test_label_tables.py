"""The tables that labs keep: their shapes, their headings, and which video they belong to."""

import datetime
import zipfile

import openpyxl
import pytest

from medosjepa import UserError

from ..label_samples import Read, pictures, put, video

# Every table here says: cut from 1.5 s to 4.5 s, and sew from 6.5 s to 9.5 s of a 10 s video.
CUT_AND_SEW = "2, 3 cut, 2, 3 sew"
ROWS = "1.5,4.5,cut\n6.5,9.5,sew\n"


@pytest.mark.parametrize(
    "text",
    [
        "start,end,step\n" + ROWS,
        "Begin Time (s),End Time (s),Surgical Phase\n" + ROWS,
        "Case 4\n\nOnset,Offset,Behaviour\n" + ROWS + ",,\n",
        "from,to,label\n6.5,9.5,sew\n1.5,4.5,cut",
        "Phase;Phase start;Phase end\ncut;1,5;4,5\nsew;6,5;9,5",
        "start_ms,end_ms,phase_name,phase_id\n1500,4500,cut,\n6500,9500,sew,",
        "Start (min),End,Step\n0.025,0.075,cut\n0.11,0.16,sew",
        "start,duration,step,notes\n0:01.5,3,cut,hard\n0:06.5,3,sew,\n,,,all done",
        "start_frame,end_frame,step\n30,90,cut\n130,190,sew",
        "id,step,frame,endFrame,sec,endSec\n,cut,360,1080,1.5,4.5\n,sew,1560,2280,6.5,9.5",
        "start,end,step,confidence\n1.5,4.5,cut,0.9\n6.5,9.5,sew,0.7",
        "Timestamp,Phase\n1.5,cut\n4.5,\n6.5,sew",
        "time,step,event\n1.5,cut,Start\n6.5,sew,START\n4.5,cut,stop\n9.5,Sew,End",
        "Time,Phase,Action\n1.5,cut,start\n4.5,cut,stop\n6.5,sew,start\n9.5,sew,stop",
        "1.5,cut,BEGIN\n4.5,cut,END\n6.5,sew,BEGIN\n9.5,sew,END",
        "Aufnahme,start,end,step\nop1,1.5,4.5,cut\nop1,6.5,9.5,sew",
        "time,event\n1.5,cut start\n4.5,cut_end\n6.5,Start: sew\n9.5,Stop: sew",
        "start,end,phase_cut,phase_sew\n1.5,4.5,1,0\n6.5,9.5,0,1",
        "start end step\n1.5  4.5  cut\n6.5  9.5  sew\n",
        ROWS,
        "Operation 4\n" + ROWS.replace(",", "\t"),
        ROWS.replace(",", " "),
        ROWS.replace(",", ";").replace(".", ","),
        "cut,1.5,4.5\nsew,6.5,9.5",
        "op1.mp4,1.5,4.5,cut\nop1.mp4,6.5,9.5,sew",
        "1.5,cut\n4.5,\n6.5,sew\n",
    ],
    ids=range(26),
)
def test_each_shape_of_table_gives_the_same_steps(text):
    video()
    put("set/op1.csv", text)
    assert Read().runs() == CUT_AND_SEW


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Anfang,Ende,Abschnitt\n" + ROWS, "start=Anfang,end=ende,step=Abschnitt"),
        ("Anfang,Ende,Abschnitt\n" + ROWS, {"start": "1", "end": "2", "step": "3"}),
        ("Onset,Offset,Code,Phase\n1.5,4.5,cut,\n6.5,9.5,sew,", "step=Code,start=Onset"),
        ("start,end,step,truth\n1.5,4.5,,cut\n6.5,9.5,,sew", "step=truth"),
        ("x,y,z\n" + ROWS, "start=x,end=y,step=z"),
        ("start,end,cut,sew\n1.5,4.5,x,\n6.5,9.5,,x", "step=cut+sew"),
    ],
)
def test_columns_settles_what_the_headings_do_not_say(text, columns):
    video()
    put("set/op1.csv", text)
    assert Read(columns=columns).runs() == CUT_AND_SEW


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Anfang,Ende,Abschnitt\n" + ROWS, "--columns .* Its columns are: Anfang, Ende"),
        ("start,end,a,b\n1,2,c,d", "Its columns are: start, end, a, b.*--columns step="),
        ("min,sec,step\n0,5,cut", "both min and sec"),
        ("start,end,step\n5,2,cut", "row 2: it ends before it starts"),
        ("start,end,step\n1,2,cut\n5,,sew", "row 3: give a time or frame of 0 or more under end"),
        ("start,end,step\n0,9,cut\n2,8,sew", r"row 3: several steps hold at 2 s.*action=step"),
        ("time,step\n0,cut | sew", "row 2: several steps"),
        ("time,step,status\n1,cut,start\n2,cut,start\n3,cut,stop", "row 2: this start has no stop"),
        ("time,step,status\n1,cut,stop\n2,cut,start", "row 2: this stop has no start"),
        ("time,step,status\n1,a,start\n2,a,stop\n3,b,strat", "row 4: status is 'strat'"),
        ("time,hook,clip,bag\n0,0,1,0\n4,1,0,1\n8,0,0,0.5", "row 4: bag is '0.5'. Write 0 or 1"),
        ("1,2,7,9,cut\n3,4,7,9,sew", "no header row"),
        ("start,end,action\n" + "0,9,a\n" * 101, "over 100 labels hold at once"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(text, cause):
    video()
    put("set/op1.csv", text)
    with pytest.raises(UserError, match=rf"op1\.csv.*{cause}"):
        Read()


def test_a_fault_in_columns_is_named():
    video()
    put("set/op1.csv", "start,end,step\n" + ROWS)
    with pytest.raises(UserError, match=r"no column Phaze for step\. Its columns are: start, end"):
        Read(columns="step=Phaze")
    with pytest.raises(UserError, match=r"'phase=step'\. Write ROLE=HEADING"):
        Read(columns="phase=step")


def test_a_guess_at_the_label_column_and_an_unread_one_are_said():
    video()
    put("set/op1.csv", "start,end,Abschnitt\n" + ROWS)
    assert Read(warns="the steps are read from Abschnitt").runs() == CUT_AND_SEW
    put("set/op1.csv", "start,end,step,phase\n1.5,4.5,cut,early\n6.5,9.5,sew,late")
    assert Read(warns="--columns 'action=phase'").runs() == CUT_AND_SEW
    assert Read(columns="action=phase").runs("action") == "2, 3 early, 2, 3 late"


def test_a_short_overlap_of_steps_is_left_without_a_step():
    video(seconds=20)
    put("set/op1.csv", "start,end,step\n0,5.1,a\n5,11,b\n10,20,c")
    assert Read(warns="row 4: several steps hold at 10 s").runs() == "5 a, 5 b, 1, 9 c"


def test_the_next_interval_shows_whether_a_last_frame_is_included():
    video()
    put("set/op1.csv", "start_frame,end_frame,step\n0,40,a\n41,160,b")
    assert Read().runs() == "3 a, 6 b, 1"
    put("set/op1.csv", "start_frame,end_frame,step\n0,40,a\n40,160,b")
    assert Read().runs() == "2 a, 6 b, 2"


@pytest.mark.parametrize(
    "text",
    [
        "time,action\n0,hook\n3,Hook|bag\n6,bag\n8,none",
        "start,end,tool\n0,6,hook\n3,8,bag\n8,10,none",
        "time,hook,bag\n0,1,0\n3,1,1\n6,0,1\n8,0,0",
        "time,tool_hook,tool_bag\n0,x,\n3,X,x\n6,,x\n8,,",
        "time,action,status\n0,hook,on\n3,bag,on\n6,hook,off\n8,bag,off\n8,none,on\n10,none,off",
    ],
)
def test_several_actions_at_once_are_classes_of_their_own(text):
    video()
    put("set/op1.csv", text)
    read = Read()
    assert read.runs("action") == "3 hook, 3 bag | hook, 2 bag, 2 none"
    shares = {each.name: each.share for each in read.result.classes["action"]}
    assert shares == {"bag": 0.5, "hook": 0.6}


@pytest.mark.parametrize("both", ["hook + bag", "hook;bag;", '"hook, bag"', "hook and bag"])
def test_actions_joined_in_another_way_are_several(both):
    video()
    put("set/op1.csv", f"time,action\n0,hook\n5,{both}\n7,bag\n9,needle/thread")
    assert Read().runs("action") == "5 hook, 2 bag | hook, 2 bag, 1 needle/thread"


def test_one_sheet_for_all_videos():
    for name in ("op1", "OP_02", "op3", "op4"):
        video(f"set/archive/{name}.mp4")
    rows = "D:\\rec\\op1.MP4,1.5,4.5,cut\n,6.5,9.5,sew\nop 2,0,10,cut\n3,0,10,sew\nop9,0,1,cut"
    put("set/all.csv", "Case,Start,End,Phase\n" + rows)
    read = Read(warns=["1 video(s) without labels, such as set/archive/op4", "for op9: no such"])
    runs = {each.name: read.runs(video=each.name) for each in read.result.videos}
    assert runs == {"op1": CUT_AND_SEW, "OP_02": "10 cut", "op3": "10 sew"}


def test_labels_may_lie_apart_and_in_a_file_for_each_kind():
    video("set/2024/op1.mp4")
    put("set/2024/op1.csv", "time,step\n0,stale")
    put("notes/op01_phases.txt", ROWS)
    put("notes/op1/tools.tsv", "time\ttool\n0\thook")
    put("notes/README.txt", "Notes in Latin-1: \xe9".encode("latin-1"))
    read = Read(labels="notes")
    assert (read.runs(), read.runs("action")) == (CUT_AND_SEW, "10 hook")
    put("notes/op1.csv", "time,step\n0,other")
    with pytest.raises(UserError, match=r"op01_phases\.txt both give the step of op1"):
        Read(labels="notes")
    assert Read(labels="notes/*.csv", warns="The only step").runs() == "10 other"


def test_a_file_is_never_paired_with_a_video_of_a_similar_name():
    video("set/op1.mp4")
    for name in ("op11", "op1b", "op1_part2"):
        put(f"set/{name}.csv", "time,step\n0,cut")
    with pytest.raises(UserError, match=r"No labels were found in set, among op1.*No video is"):
        Read()


def test_videos_of_one_name_are_told_apart_by_their_folders():
    for site in ("north", "south"):
        video(f"set/{site}/op1.mp4")
        put(f"notes/{site}/op1.csv", f"time,step\n0,{site}")
    assert Read(labels="notes").runs(video="south/op1") == "10 south"
    with pytest.raises(UserError, match=r"could belong to set/north/op1\.mp4 or to set/south"):
        Read(labels=put("op1.csv", "time,step\n0,cut"))


def test_predictions_are_labels_only_on_request():
    video()
    put("set/runs/predict-op1/predictions.csv", "frame,time,step\n0,0,cut")
    segments = put("set/runs/predict-op1/segments.csv", "start,end,step\n" + ROWS)
    with pytest.raises(UserError, match="No labels were found"):
        Read()
    assert Read(labels=segments).runs() == CUT_AND_SEW


@pytest.mark.parametrize("heading", ["Frame,Phase\n", "filename,label\n", ""])
def test_rows_may_name_pictures(heading):
    pictures("set/op1", [0, 50, 100], "op1_{:04d}.png")
    put("set/op1.csv", heading + "op1_0000.png,2\nop1_0100.png,0\nop1_0050.png,1")
    assert Read().column("step") == ["2", "1", "0"]


def test_picture_paths_name_their_videos():
    for name in ("a", "b"):
        pictures(f"set/{name}", [1, 2])
    put("set/index.csv", "image,phase\na/1.png,x\na/2.png,y\nb/1.png,y\nb/2.png,z")
    assert Read().column("step") == ["x", "y", "y", "z"]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)


def test_a_workbook_with_times_as_excel_stores_them():
    video()
    rows = [
        ["Study"],
        [],
        ["Video", "Start", "End", "Phase"],
        ["op1", datetime.time(0, 0, 1, 500_000), datetime.timedelta(seconds=4.5), "cut"],
        [None, "0:06.5", 9.5, "sew"],
    ]
    workbook("set/study.xlsx", Labels=rows, Empty=[])
    put("set/~$study.xlsx", "a lock file")
    assert Read().runs() == CUT_AND_SEW
    workbook("set/study.xlsx", Labels=[*rows, ["op1", "noon", 1, "cut"]])
    with pytest.raises(UserError, match=r"study\.xlsx, sheet Labels, row 6: start is 'noon'"):
        Read()


def test_a_workbook_with_a_sheet_for_each_video():
    video("set/op1.mp4")
    video("set/op2.mp4")
    sheets = {name: [["time", "step"], [0, step]] for name, step in [("op1", 1), ("op2", "sew")]}
    workbook("set/study.xlsx", **sheets, Key=[["Phase", "Meaning"]])
    assert Read(warns="sheet(s) Key").runs() == "10 1, 10 sew"


def test_a_workbook_past_its_limits_or_damaged_is_refused(monkeypatch):
    video()
    workbook("whole.xlsx", Labels=[["time", "step"], [0, "cut"]])

    def refused_with(change, cause):
        with zipfile.ZipFile("whole.xlsx") as whole:
            members = {name: whole.read(name) for name in whole.namelist()}
        members["xl/worksheets/sheet1.xml"] = change(members["xl/worksheets/sheet1.xml"])
        with zipfile.ZipFile("set/op1.xlsx", "w", zipfile.ZIP_DEFLATED) as changed:
            for name, content in members.items():
                changed.writestr(name, content)
        with pytest.raises(UserError, match=rf"op1\.xlsx {cause}"):
            Read()

    monkeypatch.setattr("medosjepa.datasets.tables.workbook.MAX_WORKBOOK_BYTES", 10**6)
    monkeypatch.setattr("medosjepa.datasets.tables.workbook.MAX_LABEL_LINES", 1000)
    refused_with(lambda xml: xml + b" " * 10**6, "unpacks to over 1 MB")
    refused_with(lambda xml: xml.replace(b'<row r="2"', b'<row r="999999999"'), "has over 1,000")
    entity = b'<!DOCTYPE worksheet [<!ENTITY a "cut">]><worksheet'
    refused_with(lambda xml: xml.replace(b"<worksheet", entity), "cannot be read")
    refused_with(lambda xml: xml[:-40], "cannot be read")
