"""The public sets whose labels are tables, in small copies of their layouts."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from medosjepa import UserError
from medosjepa.datasets.episode import Episode, Signals
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.datasets.splits import make_folds

from ..label_samples import Read, pictures, put, video


def by_frame(separator, first=0, count=200, classes="25"):
    """A row for each frame. The class changes after 3 of the 10 seconds, and at no other frame."""
    rows = (f"{n + first}{separator}{classes[n > 0.3 * count]}\n" for n in range(count))
    return "".join(rows)


def entries(*spans):
    return [{"start": start, "end": end, "label_name": name} for name, start, end in spans]


PHASES = entries(("2", 0, 3500), ("out_of_body", 2000, 6000), ("5", 3500, 10_000))
SETS = {
    "AutoLaparo": ("videos/03.mp4", "labels/label_03.txt", "No Stage\n" + by_frame(" ", 1, 10)),
    "M2CAI16": (
        "test_workflow_video_03.mp4",
        "test_workflow_video_03.txt",
        "Frame\tPhase\n" + by_frame("\t"),
    ),
    "HeiChole": ("Full/Hei-Chole3.mp4", "Phase/Hei-Chole3_Annotation_Phase.csv", by_frame(",")),
    "CATARACTS": ("micro/dev03.mp4", "truth/dev03.csv", "Frame,Steps\n" + by_frame(",", 1)),
    "Cataract-101": ("case_33.mp4", "annotations.csv", "VideoID;FrameNo;Phase\n33;0;2\n33;61;5"),
    "Cataract-1K": (
        "videos/case_33.mp4",
        "annotations/case_33/case_33_annotations_phases.csv",
        "caseId,comment,frame,endFrame,sec,endSec\n33,2,0,840,0,3.5\n33,5,840,2400,3.5,10",
    ),
    "MultiBypass140": (
        "videos/SBP03.mp4",
        "labels/SBP03.mp4.json",
        json.dumps({"phases": PHASES, "steps": entries(("tie", 0, 1000))}),
    ),
    "SAR-RARP50": (
        "video_3_1/video_left.avi",
        "video_3_1/action_continuous.txt",
        "0,60,2\n66,199,5",
    ),
}


def make(kind):
    video_path, label_path, text = SETS[kind]
    video(f"set/{video_path}")
    put(f"set/{label_path}", text)


@pytest.mark.parametrize("kind", SETS)
def test_each_set_is_recognised_and_read_to_the_frame(kind):
    make(kind)
    read = Read()
    assert (read.result.format, read.runs()) == (kind, "4 2, 6 5")


def test_a_damaged_first_row_is_not_taken_for_a_title():
    make("SAR-RARP50")
    put("set/video_3_1/action_continuous.txt", "O,60,2\n66,199,5")
    with pytest.raises(UserError, match="row 1: start is 'O'"):
        Read()


def test_multibypass_steps_are_actions():
    make("MultiBypass140")
    assert Read().runs("action") == "1 tie, 9"


def test_sar_rarp50s_masks_are_no_videos_and_its_discrete_file_serves_too():
    video("set/video_03/video_left.avi")
    pictures("set/video_03/segmentation", [0, 60])
    put(
        "set/video_03/action_discrete.txt",
        "".join(f"{n:09d},{n // 99}\n" for n in range(0, 199, 2)),
    )
    assert Read(warns="No sample has the step(s) 2").runs(video="video_03") == "5 0, 5 1"


def test_cataract101_names_its_phases_and_surgeons(tmp_path):
    make("Cataract-101")
    put(
        "set/annotations.csv",
        "VideoID;FrameNo;Phase\n" + "".join(f"33;{n}0;{n}\n" for n in range(5)),
    )
    put("set/phases.csv", "Phase;Meaning\n2;Rinse\n4;Close")
    put("set/videos.csv", "VideoID;Frames;FPS;Surgeon;Experience\n33;200;20;4;1")
    assert Read(warns="No sample has the step(s) 1, 3").runs() == "1 0, 1 Rinse, 8 Close"
    assert read_dataset(tmp_path / "set", pytest.fail).episodes[0].surgeon == "4"


def test_autolaparo_names_its_phases_in_its_readme_and_has_a_split():
    make("AutoLaparo")
    put("set/README.txt", "Phases:\n" + "".join(f"{n}    Name {n}\n" for n in range(1, 8)))
    assert Read().runs() == "4 Name 2, 6 Name 5"
    episodes = [Episode(f"{number:02d}", None, Signals()) for number in range(1, 22)]
    dataset = read_dataset(Path("set"), pytest.fail)
    (fold,) = make_folds(replace(dataset, episodes=episodes), None, [], [], pytest.fail)
    assert (len(fold.train), fold.val[0], fold.test[0]) == (10, "11", "15")
    (fold,) = make_folds(replace(dataset, episodes=episodes[:2]), None, [], [], pytest.fail)
    assert fold.test == ["02"]


def test_a_set_that_was_converted_by_hand_is_read_from_the_conversion():
    make("AutoLaparo")
    put("set/videos/03.csv", "time,step\n0,corrected")
    assert Read(warns="The only step").runs(video="videos/03") == "10 corrected"
