"""Exports and public sets as people really hold them, which all read without a flag."""

import csv
import io
import json
from pathlib import Path

import pytest

from medosjepa import UserError
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.datasets.splits import make_folds

from ..label_samples import Read, put, video


def boxes(read, second):
    row = read.rows[second]
    return [float(row[f"box_{part}"]) for part in ("left", "top", "width", "height")]


def test_cvats_turned_boxes_get_the_upright_box_around_them():
    video()
    box = '<box {} xtl="60" ytl="40" xbr="140" ybr="60" rotation="{}"/>'
    size = "<original_size><width>200</width><height>100</height></original_size>"
    keys = [box.format('frame="0"', 330), box.format('frame="40"', 30)]
    keys += [box.format('frame="80"', 150), box.format('frame="81" outside="1"', 150)]
    image = '<image name="f_120.png" width="200" height="70">' + box.format('label="a"', 270)
    put(
        "set/op1.xml",
        f'<annotations><meta>{size}</meta><track label="a">{"".join(keys)}</track>{image}</image>'
        "</annotations>",
    )
    read = Read()
    assert boxes(read, 0) == pytest.approx([0.3018, 0.2134, 0.3964, 0.5732], abs=1e-4)
    assert boxes(read, 1) == [0.3, 0.4, 0.4, 0.2]  # it turns through 0, and not through 180
    assert boxes(read, 3) == [0.45, 0.1, 0.1, 0.8]
    assert boxes(read, 6) == pytest.approx([0.45, 1 / 7, 0.1, 6 / 7], abs=1e-4)


def test_boris_finds_the_video_that_it_did_not_find():
    video("set/op1.mp4")
    video("set/op2.mp4")
    header = "Observation id,Source,Behavior,Start (s),Stop (s),Media file name\n"
    rows = "x,player #1:C:/op1.mp4,cut,0,4,Not found\nx,player #1:C:/op1.mp4,sew,4,9,C:/op1.mp4\n"
    put("set/events.csv", header + rows + "y,player #1:op2.mp4|player #2:b.mp4,sew,0,10,Not found")
    assert [Read().runs(video=name) for name in ("op1", "op2")] == ["4 cut, 5 sew, 1", "10 sew"]
    put("set/events.csv", header + "x,player #1:op1.mp4;op2.mp4,cut,10.5,11,op2.mp4")
    with pytest.raises(UserError, match="through several videos"):
        Read()


def cholec80(name):
    video(f"set/{name}.mp4", seconds=6, fps=25)
    phases = ["Preparation"] * 50 + ["ClippingCutting"] * 100
    by_frame = "".join(f"{n}\t{phase}\n" for n, phase in enumerate(phases))
    by_time = "".join(f"00:00:{n / 25:05.2f}\t{phase}\n" for n, phase in enumerate(phases))
    put(f"set/{name}-phase.txt", "Frame\tPhase\n" + by_frame)
    put(f"set/{name}-timestamp.txt", "Zeit\tPhase\n" + by_time)
    header = "Frame\tGrasper\tBipolar\tHook\tScissors\tClipper\tIrrigator\tSpecimenBag\n"
    put(f"set/{name}-tool.txt", header + "0\t0\t0\t0\t0\t0\t0\t0\n25\t1\t0\t1\t0\t0\t0\t0\n")


def test_cholec80_in_one_folder_with_its_timestamps():
    cholec80("video01")
    cholec80("video02")
    Path("set/video02-phase.txt").unlink()
    read = Read()
    assert read.result.format == "Cholec80"
    assert read.runs() == ", ".join(["2 Preparation, 4 ClippingCutting"] * 2)
    assert read.runs("action", "video02") == "1 none, 1 Grasper | Hook, 4"
    assert Read("set/video01.mp4").runs() == "2 Preparation, 4 ClippingCutting"
    (fold,) = make_folds(read_dataset(Path("set"), pytest.fail), None, [], [], pytest.fail)
    assert (fold.name, fold.test) == ("holdout", ["video02"])  # too few for the official split


def test_a_labs_own_phases_in_cholec80s_files_are_read_too():
    video("set/video01.mp4")
    put("set/video01-phase.txt", "Frame\tPhase\n0\tPreparation\n100\tHernia repair")
    assert Read().runs() == "5 Preparation, 5 Hernia repair"


def test_pitvis():
    video("set/video_03.mp4", seconds=5)
    rows = ["-1,-1,-2", "1,0,-2", "1,1,-2", "2,1,9", "2,9,-2", "-1,-1,-2"]
    header = "int_video,int_time,int_step,int_instrument1,int_instrument2\n"
    put("set/annotations_03.csv", header + "".join(f"3,{n},{row}\n" for n, row in enumerate(rows)))
    assert (Read().runs(), Read().runs("action")) == ("1, 2 1, 2 2", "1, 1 none, 1 1, 1 1 | 9, 1 9")
    put("set/map_steps.csv", "int_step,str_step\n-1,out\n-1,over\n1,cut \n2,sew")
    put("set/map_instruments.csv", "int_instrument,str_instrument\n0,dark\n0,idle\n1,bag\n9,hook")
    read = Read()
    assert (read.result.format, read.runs()) == ("PitVis", "1, 2 cut, 2 sew")
    assert read.runs("action") == "1, 1 none, 1 bag, 1 bag | hook, 1 hook"


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ("int_step,str_step\n1,cut", "has no name for step 2"),
        ("int_step,str_step\n1,cut\n2,sew\n2,tie", "row 4: step 2 has a second name"),
        ("1,cut\n2,sew", r"^set.Map_Steps.CSV has no header row"),
    ],
)
def test_a_pitvis_map_is_found_in_any_spelling_and_never_passed_over(rows, problem):
    video("set/video_03.mp4", seconds=2)
    put("set/annotations_03.csv", "int_time,int_step,int_instrument1\n0,1,4\n1,2,4")
    put("set/Map_Steps.CSV", "int_step,str_step\n1,cut\n2,sew")
    put("set/map_instrument.csv", "int_instrument,str_instrument\n4,bag")
    assert (Read().runs(), Read().runs("action")) == ("1 cut, 1 sew", "2 bag")
    put("set/Map_Steps.CSV", rows)
    with pytest.raises(UserError, match=problem):
        Read()


@pytest.mark.parametrize("folder", ["labels", "videos"])
def test_surgvu_in_parts(folder):
    parts = [f"case_00{case}_video_part_00{part}" for case, part in ("11", "12", "13", "22")]
    for name in parts:
        video(f"set/videos/{name[:8]}/{name}.mp4")
    tasks = "index,start_part,start_time,stop_part,stop_time,taskname,groundtruth_taskname\n"
    rows = "0,1,-3.5,1,2.5,x,cut\n" * 2 + "1,1,6.5,3,1.5,x,sew\n2,3,8,3,4,x,tie\n3,3,8.5,3,40,x,Cut"
    put(f"set/{folder}/case_001/tasks.csv", tasks + rows)
    put(f"set/{folder}/case_002/tasks.csv", tasks + "0,1,5,2,4.5,x,sew")
    put(
        f"set/{folder}/case_001/tools.csv",
        "install_case_part,install_case_time,uninstall_case_part,uninstall_case_time,arm,"
        "groundtruth_toolname\n1.0,00:00:00.000000,3.0,00:00:09.000000,USM2,nan(camera in)\n"
        "1.0,00:00:03.500000,2.0,00:00:01.500000,USM1,hook/spatula\n"
        "1.0,00:00:07.500000,1.0,00:00:08.500000,USM3,stapler\n",
    )
    read = Read(warns="Left out 1 row(s)")
    steps = ["3 cut, 4, 3 sew", "10 sew", "2 sew, 7, 1 cut", "5 sew, 5"]
    assert [read.runs(video=name) for name in parts] == steps
    assert [read.runs("action", name) for name in parts] == [
        "4 none, 4 hook/spatula, 1 hook/spatula | stapler, 1 hook/spatula",
        "2 hook/spatula, 8 none",
        "10 none",
        "10",
    ]
    assert read.result.patients == [parts[:3], parts[3:]]


ATTRIBUTES = {
    "1": {"aname": "My timeline", "type": 4, "options": {"0": "cut", "7": "sew"}},
    "2": {"aname": "Instruments", "type": 2, "options": {"0": "bag", "1": "hook"}},
    "3": {"aname": "Comment", "type": 1, "options": {}},
}
SEGMENTS = [
    ("op1.mp4", [6.5, 9.5], {"1": "7", "2": "0,1", "3": "hard, long"}),
    ("op2.mp4", [0, 10], {"1": "tie"}),
    ("op1.mp4", [1.5, 4.5], {"1": "0", "2": "1"}),
    ("op1.mp4", [0, 1], {"1": "_DEFAULT"}),
]


def via_project(segments):
    views = {"op1.mp4": "2", "op2.mp4": "1"}
    project = {
        "attribute": ATTRIBUTES,
        "file": {"1": {"fname": "op1.mp4"}, "5": {"fname": "", "src": "file:///a/op2.mp4"}},
        "view": {"1": {"fid_list": [5]}, "2": {"fid_list": ["1"]}},
        "metadata": {
            f"m{n}": {"vid": views[name], "z": times, "xy": [], "av": values}
            for n, (name, times, values) in enumerate(segments)
        },
    }
    return put("set/project.json", json.dumps(project))


def via_csv(comments, rows):
    text = io.StringIO()
    csv.writer(text).writerows([n, *map(json.dumps, row)] for n, row in enumerate(rows))
    return put("set/Study01Jan2020_export.csv", f"# Exported by VIA\n{comments}\n{text.getvalue()}")


def via_general(segments):
    return via_csv(
        f"# ATTRIBUTE = {json.dumps(ATTRIBUTES)}\n# CSV_HEADER = metadata_id,file_list,flags,"
        "temporal_coordinates,spatial_coordinates,metadata",
        [([name], 0, times, [], values) for name, times, values in segments],
    )


def via_temporal(_):
    return via_csv(
        "# CSV_HEADER = metadata_id,file_list,temporal_segment_start,temporal_segment_end,metadata",
        [
            (["op1.mp4"], 6.5, 9.5, {"TEMPORAL-SEGMENTS": "sew", "Tool": "bag;hook"}),
            (["op2.mp4"], 0, 10, {"TEMPORAL-SEGMENTS": "tie"}),
            (["op1.mp4"], 1.5, 4.5, {"TEMPORAL-SEGMENTS": "cut", "Tool": "hook"}),
        ],
    )


@pytest.mark.parametrize("write", [via_project, via_general, via_temporal])
def test_each_of_vias_files_gives_the_same_labels(write):
    video("set/op1.mp4")
    video("set/op2.mp4")
    write(SEGMENTS)
    read = Read()
    assert (read.result.format, read.runs()) == ("VIA", "2, 3 cut, 2, 3 sew, 10 tie")
    assert read.runs("action", "op1") == "2, 3 hook, 2, 3 bag | hook"


def test_what_via_holds_besides_segments_is_named():
    video("set/op1.mp4")
    video("set/op2.mp4")
    path = via_general([*SEGMENTS, ("op1.mp4", [2], {"1": "7"})])
    assert Read(warns="1 region(s) or single frame(s)").runs(video="op1") == "2, 3 cut, 2, 3 sew"
    put(path, path.read_text().replace("# ATTRIBUTE", "# OTHER"))
    with pytest.raises(UserError, match="no whole line '# ATTRIBUTE ='"):
        Read()
