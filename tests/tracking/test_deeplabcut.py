from pathlib import Path

import pytest

import medosjepa
from medosjepa.tracking.marks import read_marks

from ..samples import panning, save_video

JAW = {("jaw", 2, 60.5, 40), ("jaw", 4, 56.5, 40)}
BOTH = JAW | {("duct", 4, 30, 20.25)}
ONE_PART = "scorer,me,me\nbodyparts,jaw,jaw\ncoords,x,y\n"


def sightings(text):
    Path("marks.csv").write_text(text)
    marks = read_marks(Path("marks.csv"), (128, 96), 0)
    names = [marks.names[point] for point in marks.points]
    return set(zip(names, marks.frames.tolist(), *marks.places.T.tolist(), strict=True))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ONE_PART + "data\\op 7\\img004.png,56.5,40\ndata\\op 7\\img002.png,60.5,40\n", JAW),
        (
            "Marks\n\nScorer;;;me;me;me;me\nBodyparts;;;jaw;jaw;duct;duct\n\nCoords;;;X;Y;X;Y\n"
            "data;7;img2.png;60,5;40;;\n;;\ndata;7;img4.png;56,5;40;30;20,25\n",
            BOTH,
        ),
        (
            "scorer,me,me,me,me,me,me\nindividuals,left,left,right,right,single,single\n"
            "bodyparts,jaw,jaw,jaw,jaw,duct,duct\ncoords,x,y,x,y,x,y\nop/img2.png,1,2,3,4,5,6\n",
            {("left/jaw", 2, 1, 2), ("right/jaw", 2, 3, 4), ("duct", 2, 5, 6)},
        ),
        (
            "scorer,net,net,net\nbodyparts,jaw,jaw,jaw\ncoords,x,y,likelihood\n"
            "1,-3.5,2,0.01\n2,60.5,40,0.9\n4,56.5,40,0.99\n",
            JAW,
        ),
    ],
)
def test_each_variant_gives_its_points_by_name_and_frame(text, expected):
    assert sightings(text) == expected


def test_a_file_of_several_videos_scores_this_videos_rows(command):
    rows = "a/op/img2.png,60.5,40\na/op/img4.png,56.5,40\na/other/img2.png,9,9\n"
    Path("marks.csv").write_text(ONE_PART + rows)
    video = save_video(Path("op.mp4"), panning(5))
    result = medosjepa.track(video, truth="marks.csv", quality="fast", device="cpu")
    assert (result.points, result.frames) == (1, 3) and result.metrics["position_accuracy"] >= 80
    assert "several videos" in command.refusal("track", video.rename("c.mp4"), "--truth=marks.csv")


def test_a_picture_without_a_frame_number_is_refused():
    with pytest.raises(medosjepa.UserError, match=r"row 4.*no frame number"):
        sightings(ONE_PART + "op7/start.png,1,2\n")
