"""The files of BORIS, ELAN, Anvil, Label Studio and CVAT, made to their documented formats."""

import json

import pytest

from medosjepa import UserError

from ..label_samples import Read, put, video

CUT_AND_SEW = "2, 3 cut, 2, 3 sew"
SPANS = [("cut", 1.5, 4.5), ("sew", 6.5, 9.5)]


@pytest.fixture(autouse=True)
def _video(_own_folder):
    video()


def boris_events(template, offset=0):
    events = [
        (name, t, s) for name, *ts in SPANS for t, s in zip(ts, ["START", "STOP"], strict=True)
    ]
    return "".join(template.format(name=n, time=t + offset, status=s) for n, t, s in events)


def test_boris_events_under_a_preamble_and_with_a_time_offset():
    preamble = "Observation id,first,,\nPlayer #1,C:/op1.mp4,,\nTime offset (s),100.0,,\n,,,\n"
    header = "Time,Media file path,Subject,Behavior,Status\n"
    rows = boris_events("{time:.3f},C:/op1.mp4,,{name},{status}\n", 100)
    put("set/first.csv", preamble + header + rows + "105.000,C:/op1.mp4,,smoke,POINT")
    read = Read(warns="1 event(s) of set/first.csv, from row 10 on, have no length")
    assert (read.result.format, read.runs()) == ("BORIS", CUT_AND_SEW)


def test_boris_events_of_a_newer_version():
    header = "Observation id\tTime offset (s)\tBehavior\tBehavior type\tTime\tMedia file name\n"
    rows = boris_events("a\t2\t{name}\t{status}\t{time}\t/v/op1.mp4\n", 2)
    put("set/a.tsv", header + rows)
    assert Read().runs() == CUT_AND_SEW
    put("set/a.tsv", header + rows.replace("op1", "op0", 1))
    with pytest.raises(UserError, match=r"row 3: BORIS counts .* through several videos"):
        Read()


def test_boris_categories_are_tiers_and_points_are_changes_on_request():
    header = "Observation id,Behavior,Behavioral category,Behavior type,Start (s),Stop (s)\n"
    rows = [f"op1,{name},Phases,STATE,{start},{end}\n" for name, start, end in SPANS]
    put("set/all.csv", header + "".join(rows) + "op1,hook,Instruments,STATE,0,7")
    read = Read()
    assert (read.runs(), read.runs("action")) == (CUT_AND_SEW, "7 hook, 3")
    put("set/all.csv", header + "op1,cut,,POINT,2,2\nop1,sew,,POINT,7,NA")
    with pytest.raises(UserError, match=r"have no length and are left out.* --columns end="):
        Read()
    assert Read(columns="end=").runs() == "2, 5 cut, 3 sew"


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Begin Time - ss.msec\tEnd Time - ss.msec\tPhase\n", "{1}\t{2}\t{0}\n"),
        ("Anfangszeit - msec\tEndzeit - msec\tDauer - msec\tstep\n", "{3}\t{4}\t3000\t{0}\n"),
        (
            '"#file:///op1.mp4 -- offset: 0"\nBegin Time - hh:mm:ss.ms\tBegin Time - msec\t'
            "End Time - hh:mm:ss.ms\tEnd Time - msec\tstep\n",
            "00:00:0{1}\t{3}\t00:00:0{2}\t{4}\t{0}\n",
        ),
        ("", "default\t\t00:00:0{1}\t{1}\t00:00:0{2}\t{2}\t00:00:03.000\t3.0\t{0}\n"),
        ("", "phase\tP1\t{1}\t{2}\t3\t{0}\n"),
    ],
)
def test_elans_text_exports(header, row):
    rows = (row.format(*span, int(1000 * span[1]), int(1000 * span[2])) for span in SPANS)
    put("set/op1.txt", header + "".join(rows))
    warns = "are read from default" if row.startswith("default") else ()
    assert Read(warns=warns).runs() == CUT_AND_SEW


def eaf(tier="step", origin=0, more=""):
    times = [int(1000 * time) - origin for _, *span in SPANS for time in span]
    slots = [f'<TIME_SLOT TIME_SLOT_ID="t{n}" TIME_VALUE="{ms}"/>' for n, ms in enumerate(times)]
    annotations = [
        f'<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a{n}" TIME_SLOT_REF1="t{2 * n}" '
        f'TIME_SLOT_REF2="t{2 * n + 1}"><ANNOTATION_VALUE>{name}</ANNOTATION_VALUE>'
        "</ALIGNABLE_ANNOTATION></ANNOTATION>"
        for n, (name, *_) in enumerate(SPANS)
    ]
    return (
        '<ANNOTATION_DOCUMENT><HEADER><MEDIA_DESCRIPTOR MEDIA_URL="file:///x/op%31.mp4" '
        f'MIME_TYPE="video/mp4" TIME_ORIGIN="{origin}"/></HEADER><TIME_ORDER>{"".join(slots)}'
        f'<TIME_SLOT TIME_SLOT_ID="open"/></TIME_ORDER><TIER TIER_ID="{tier}">'
        f"{''.join(annotations)}</TIER>{more}</ANNOTATION_DOCUMENT>"
    )


def test_an_eaf_with_an_offset_a_dependent_tier_and_a_slot_without_a_time():
    tools = (
        '<TIER TIER_ID="Tools"><ANNOTATION><REF_ANNOTATION ANNOTATION_ID="b" ANNOTATION_REF="a1">'
        "<ANNOTATION_VALUE>needle</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION><ANNOTATION>"
        '<ALIGNABLE_ANNOTATION ANNOTATION_ID="c" TIME_SLOT_REF1="t0" TIME_SLOT_REF2="open"/>'
        "</ANNOTATION></TIER>"
    )
    put("set/rater.eaf", eaf(origin=1000, more=tools))
    read = Read(warns="without times, such as annotation c")
    assert (read.result.format, read.runs()) == ("ELAN", CUT_AND_SEW)
    assert read.runs("action") == "7, 3 needle"


def test_columns_names_a_tier():
    put("set/op1.eaf", eaf("Rater A"))
    assert Read(columns="action=rater a").runs("action") == CUT_AND_SEW


def test_anvil():
    elements = "".join(
        f'<el index="{n}" start="{start}" end="{end}">'
        f'<attribute name="name">{name}</attribute></el>'
        for n, (name, start, end) in enumerate(SPANS)
    )
    spans = '<track name="tools" type="span"><el index="0" start="0" end="1"/></track>'
    text = (
        '<?xml version="1.0" encoding="UTF-16"?><annotation><head><video src="op1.mp4"/></head>'
        f'<body><track name="Phases" type="primary">{elements}</track>{spans}</body></annotation>'
    )
    put("set/coded.anvil", text.encode("utf-16"))
    read = Read(warns="track tools of set/coded.anvil is not read")
    assert (read.result.format, read.runs()) == ("Anvil", CUT_AND_SEW)


def label_studio(**data):
    results = [
        {"from_name": "phase", "value": {"ranges": [{"start": a, "end": b}], "timelinelabels": [n]}}
        for n, a, b in [("sew", 169, 217), ("cut", 49, 120)]  # frames from 1, at 24 a second
    ]
    annotations = [{"was_cancelled": True, "result": []}, {"result": results}]
    data["video"] = "/data/upload/3/0a1b2c3d-op1.mp4"
    put("set/project-3.json", json.dumps([{"id": 1, "data": data, "annotations": annotations}]))


def test_label_studio_counts_frames_at_the_projects_rate():
    label_studio(fps=24)
    assert Read().runs() == CUT_AND_SEW
    label_studio()
    with pytest.raises(UserError, match=r"project-3\.json counts frames .* --label-fps: 24"):
        Read()
    read = Read(label_fps=24)
    assert (read.result.format, read.runs()) == ("Label Studio", CUT_AND_SEW)


def cvat(body):
    size = "<original_size><width>200</width><height>100</height></original_size>"
    meta = f"<meta><task><name>t</name><stop_frame>199</stop_frame>{size}</task></meta>"
    text = f"<annotations>{meta}{body}</annotations>"
    put("set/annotations.xml", text.replace("</task>", "<source>op1.mp4</source></task>"))


def box(frame, left, outside=0):
    corners = f'xtl="{left}" ytl="10" xbr="{left + 40}" ybr="110"'
    return f'<box label="bag" frame="{frame}" outside="{outside}" {corners}/>'


def test_cvat_tracks_move_between_their_boxes_and_may_coincide():
    first = f'<track label="hook">{box(20, 0)}{box(100, 80)}{box(101, 80, outside=1)}</track>'
    cvat(f'{first}<track label="bag">{box(100, 150)}</track>')
    read = Read()
    assert read.column("box_left") == ["", "0", "0.1", "0.2", "0.3", "0.4", *["0.75"] * 4]
    assert read.runs("box2_left") == "5, 1 0.75, 4" and read.runs("action") == "10"
    assert [read.rows[1][f"box_{part}"] for part in ("top", "width", "height")] == [
        "0.1",
        "0.2",
        "0.9",
    ]
    assert Read(columns="action=box class").runs("action") == "1, 4 hook, 1 bag | hook, 4 bag"


def test_a_cvat_track_of_endless_frames_is_refused_before_it_is_unrolled():
    cvat(f'<track label="hook">{box(0, 0)}{box(10**9, 80)}</track>')
    with pytest.raises(UserError, match="over 2,000,000 boxes"):
        Read()


def test_cvat_tags_of_images_are_steps():
    image = '<image id="0" name="frame_{:06d}" width="200" height="100">{}</image>'
    cvat(image.format(40, '<tag label="cut"/><polygon/>') + image.format(160, box(0, 20)))
    read = Read(warns=["polygon shapes", "The only step"])
    assert (read.runs(), read.runs("box_left")) == ("2, 1 cut, 7", "8, 1 0.1, 1")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("op1.eaf", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "declares XML entities"),
        ("op1.eaf", eaf()[:-9], "is not whole XML"),
        ("op1.eaf", eaf().replace("1500", "soon"), "is not as ELAN writes it"),
        ("op1.eaf", eaf().replace("1500", "inf"), "annotation a0: its times are not finite"),
        ("op1.xml", "<a/>" * 2000, "has over 1,000 tags"),
        ("op1.xml", "<NonRealTimeMeta/>", "is not the XML of ELAN, Anvil or CVAT"),
        ("op1.json", '[{"data": {}, "annotations": 3}]', "is not as Label Studio writes it"),
        ("op1.json", "[" * 100_000, "is not as its tool writes it"),
        ("op1.boris", "{}", "is not read. In BORIS, export"),
    ],
    ids=range(9),
)
def test_a_damaged_or_unknown_file_is_named(name, text, cause, monkeypatch):
    monkeypatch.setattr("medosjepa.datasets.tables.tiers.MAX_XML_TAGS", 1000)
    put(f"set/{name}", text)
    with pytest.raises(UserError, match=f"{name},? {cause}"):
        Read()
