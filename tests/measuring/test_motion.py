"""The measures, on motion whose true values are known."""

import numpy as np
import pytest

import medosjepa
from medosjepa.measuring import metrics
from medosjepa.measuring.tracks import Stretch
from medosjepa.synthetic.scenes import Scene

from .conftest import film, reach, tool, two_reaches


def measured(path, seconds, fps):
    times = np.arange(round(seconds * fps)) / fps
    samples = metrics.samples_of([Stretch(1, times, path(times))])
    return metrics.measures(samples, samples[:0])


def by_hand(frames, fps):
    result = medosjepa.instruments(frames, model="", fps=fps, device="cpu")
    assert len(result.instruments) == len(result.hands)
    return {row["hand"]: row for row in result.instruments}


@pytest.mark.parametrize("fps", [5, 25, 60])
def test_a_circle_and_a_reach_have_their_true_measures_at_any_rate(fps):
    circle = measured(lambda t: 0.2 * np.exp(2j * np.pi * t / 4), 8, fps)
    assert circle["time_in_view_s"] == 8
    assert circle["path_length_heights"] == pytest.approx(2 * 2 * np.pi * 0.2, rel=0.01)
    assert circle["mean_speed_heights_per_s"] == pytest.approx(2 * np.pi * 0.2 / 4, rel=0.01)
    assert circle["working_area_square_heights"] == pytest.approx(np.pi * 0.2**2, rel=0.01)
    assert (circle["idle_share"], circle["movements"]) == (0, 1)

    smooth = measured(lambda t: 0.6j * (reach(t, 1, 2) - reach(t, 5, 2)), 8, fps)
    assert smooth["movements"] == 2
    assert smooth["idle_share"] == pytest.approx(0.58, abs=0.02)
    assert smooth["spectral_arc_length"] == pytest.approx(-1.40, abs=0.03)
    assert smooth["log_dimensionless_jerk"] == pytest.approx(-np.log(204.8), abs=0.35)
    halting = measured(lambda t: 0.3j * (reach(t, 1, 1.2) + reach(t, 1.9, 1.2)), 4, fps)
    assert halting["movements"] == 1
    assert halting["spectral_arc_length"] < -1.7
    assert halting["log_dimensionless_jerk"] < -7


def test_filmed_reaches_measure_the_same_at_any_size_and_rate(model):
    versions = [(10, (160, 120)), (20, (160, 120)), (10, (400, 300))]
    rows = [by_hand(film(two_reaches, 4, fps, size), fps) for fps, size in versions]
    for hands in rows:
        right, left = hands["right"], hands["left"]
        assert (right["entry_side"], left["entry_side"]) == ("right", "left")
        assert (right["movements"], left["movements"]) == (2, 1)
        assert right["time_in_view_s"] == 4
        assert right["path_length_heights"] == pytest.approx(0.5, rel=0.1)
        assert left["path_length_heights"] == pytest.approx(0.3, rel=0.1)
        assert right["working_area_square_heights"] == pytest.approx(0.03, rel=0.15)
        assert right["idle_share"] == pytest.approx(0.6, abs=0.05)
        assert right["both_moving_share"] == pytest.approx(0.21, abs=0.04)
        assert right["bimanual_correlation"] == pytest.approx(0.77, abs=0.07)
        assert right["spectral_arc_length"] == pytest.approx(-1.4, abs=0.1)


@pytest.mark.parametrize("fps", [8, 25])
def test_a_still_instrument_under_a_moving_camera_travels_nowhere(model, fps):
    (whole,) = film(lambda _: [tool(0.02 + 0j, 0.2)], 0.1, size=(640, 480))
    shifts = [
        (round(40 * np.sin(2 * n / fps)), round(25 * np.sin(3 * n / fps))) for n in range(3 * fps)
    ]
    frames = [whole[120 + y : 360 + y, 160 + x : 480 + x] for x, y in shifts]
    result = medosjepa.instruments(frames, model="", fps=fps, device="cpu")
    in_picture = np.hypot(np.diff(result.tracks["tip_x"]), np.diff(result.tracks["tip_y"])).sum()
    assert in_picture / 240 > 0.8
    (row,) = result.instruments
    assert row["path_length_heights"] < 0.03
    assert row["movements"] == 0
    assert row["idle_share"] > 0.9


def test_a_cut_is_no_movement(model):
    before = film(lambda _: [tool(0.1 + 0.1j, 0.2)], 1)
    scene = Scene(5, (160, 120))
    after = [scene.render(0.6 * scene.tissue(9), [tool(0.1 - 0.15j, 0.2)])] * 10
    assert by_hand([*before, *after], 10)["right"]["path_length_heights"] < 0.01
