import numpy as np
import pytest

from medosjepa import UserError
from medosjepa.tracking.marks import grid_marks, read_marks
from medosjepa.tracking.scores import TrackScores, TruthScorer
from medosjepa.tracking.tracker import Positions

SIZE = (512, 256)
NAN = [np.nan, np.nan]


@pytest.fixture
def read(tmp_path):
    def call(text):
        (tmp_path / "points.csv").write_text(text, encoding="utf-8")
        return read_marks(tmp_path / "points.csv", SIZE, 0)

    return call


@pytest.mark.parametrize(
    "text",
    [
        "frame,point,x,y\n0,tip,10.5,20\n3,jaw,30,40\n3,tip,11,21\n",
        "\ufeffMarks\n\nY (px);X (px);Point ID;Frame No\n20;10,5;tip;0\n\n40;30;jaw;3\n21;11;TIP;3",
        "frame\tname\tx\ty\tvisible\n3\ttip\t11\t21\tyes\n0\ttip\t10.5\t20\t1\n0\tjaw\t-9\t0\t0\n"
        "3.0\tjaw\t30\t40\tTRUE\n",
        "frame,point,x,y,occluded\n0,tip,10.5,20,0\n0,jaw,,,\n3,jaw,30,40,0\n3,tip,11,21,no\n",
    ],
)
def test_marks_read_alike_in_any_spelling(read, text):
    marks = read(text)
    assert marks.names == ["tip", "jaw"] and marks.marked_frames.tolist() == [0, 3]
    np.testing.assert_array_equal(marks.in_frame(0), [[10.5, 20], NAN])
    np.testing.assert_array_equal(marks.in_frame(3), [[11, 21], [30, 40]])
    np.testing.assert_array_equal(marks.first().in_frame(3), [NAN, [30, 40]])


def test_bare_coordinates_start_in_the_first_frame(read):
    np.testing.assert_array_equal(read("x,y\n5,6\n7,8").in_frame(0), [[5, 6], [7, 8]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0,a,1,2", "no header row"),
        ("img_no,point,x,y\n1,a,5,5", "has the column img_no, but none called frame"),
        ("frame,point,x,y\n0,a,10,300", "row 2: a at x 10, y 300 lies outside the 512x256"),
        ("frame,point,x,y\n0,a,-3,3", "lies outside"),
        ("frame,point,x,y\n0,a,0.3,0.4", "between 0 and 1"),
        ("frame,point,x (mm),y (mm)\n0,a,3,4", "gives x in mm"),
        ("frame,point,x,y\n0,a,3,4\n0,A,5,6", "row 2 marks a in frame 0 too"),
        ("frame,point,x,y\n0,a,3,", "row 2: its y is empty"),
        ("frame,point,x,y\n0,,3,4", "its point is empty"),
        ("frame,Marker,x,y\n0,a,3,4\n0,b,5,6\n1,a,4,4", "If Marker names the points"),
        ("frame,point,x,y\n,a,3,4", "its frame is empty"),
        ("frame,point,x,y\n1.5,a,3,4", "whole number"),
        ("time,point,x,y\n1.5,a,3,4", "has the column time, but none called frame"),
        ("frame,id,name,x,y\n0,1,a,3,4", "both id and name"),
        ("frame,point,x,y\n", "no visible point"),
        ("x,y\n" + "3,4\n" * 10_001, "over 10,000 points"),
    ],
    ids=lambda text: text[:40],
)
def test_unclear_marks_are_refused_with_the_cause(read, text, cause):
    with pytest.raises(UserError, match=cause):
        read(text)


@pytest.mark.parametrize("size", [(854, 480), (3, 700)])
def test_a_grid_is_even_and_inside_the_picture(size):
    places = grid_marks(0, size).places
    assert 100 < len(places) < 200 and places.min() >= 0
    assert places.mean(0) == pytest.approx((np.array(size) - 1) / 2)


def test_tap_vids_scores_on_a_worked_example():
    scores = TrackScores(SIZE)
    # At 256 x 256 the errors are 0.5, 3 and 3. The third point is wrongly called hidden, and the
    # fourth wrongly visible.
    truth = np.array([[0, 0], [0, 0], [0, 0], NAN])
    places = np.array([[1, 0], [6, 0], [0, 3], [0, 0]])
    scores.add(truth, places, np.array([True, True, False, True]))
    assert scores.percents() == pytest.approx(
        {
            "position_accuracy": 100 * (2 * 1 / 3 + 3 * 1) / 5,
            "occlusion_accuracy": 50,
            "average_jaccard": 100 * (2 * 1 / 5 + 3 * 2 / 4) / 5,
        }
    )


def test_points_are_paired_by_name_and_scored_only_after_their_start(read):
    starts = read("frame,point,x,y\n0,other,9,9\n2,Tip,10,10")
    truth = read("frame,point,x,y\n0,tip,99,99\n2,tip,10,10\n4,tip,10,30")
    warnings = []
    scorer = TruthScorer(starts, truth, SIZE, warnings.append)
    for number in range(5):
        scorer.add(number, Positions(np.array([[0, 0], [10, 30]]), np.ones(2)))
    metrics, baselines = scorer.percents()
    assert metrics["average_jaccard"] == 100 and baselines["hold_still"]["position_accuracy"] == 0
    assert "such as other" in warnings[0]
    with pytest.raises(UserError, match="nothing can be scored"):
        TruthScorer(starts, starts, SIZE, warnings.append)
