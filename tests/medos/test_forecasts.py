"""Forecasts agree with each other, cost little, and are shown with the right time."""

import numpy as np
import pytest
import torch

from medosjepa.core.settings.medos import Vocabulary
from medosjepa.datasets.forecasts import minutes_until
from medosjepa.medos.answers import Answers
from medosjepa.medos.course.learned import consistent
from medosjepa.medos.course.system2 import Remembering, System2
from medosjepa.medos.course.waits import LATER, SOON, Waits
from medosjepa.prediction.overlay import Overlay

FORECASTS = ("next_step", "step_change", "remaining")
VOCABULARY = Vocabulary(heads=("step",), steps=("a", "b", "c"), forecasts=FORECASTS, sample_rate=1)


def test_no_forecast_contradicts_another():
    torch.manual_seed(0)
    low, until, high = (6 * torch.rand(3, 300, 4)).clamp(max=5).sort(0).values
    answers = Answers(
        step=torch.randn(300, 3).softmax(1),
        next_step=torch.randn(300, 4).softmax(1),
        step_change=5 * torch.rand(300),
        remaining=0.1 + 8 * torch.rand(300),
        **{"until": until, "until_low": low, "until_high": high},
    )
    agreed = consistent(answers, rate=1).arrays()
    change, remaining, until = (agreed[name] for name in ("step_change", "remaining", "until"))
    now, following = (agreed[name].argmax(1) for name in ("step", "next_step"))
    is_last = following == 3
    assert 10 < is_last.sum() < 290 and (now != following).all()
    np.testing.assert_array_equal(change[is_last], remaining[is_last].clip(max=5))
    assert (change[~is_last] < remaining[~is_last]).all() and (change >= 0).all()
    is_now = now[:, None] == range(3)
    assert not until[:, :3][is_now].any() and (until[:, :3] >= change[:, None])[~is_now].all()
    np.testing.assert_array_equal(until[~is_last, following[~is_last]], change[~is_last])
    assert ((until == 5) | (until <= remaining[:, None])).all()
    assert (agreed["until_low"] <= until).all() and (until <= agreed["until_high"]).all()


def test_a_rare_start_is_announced_once_it_is_likelier_than_usual():
    waits = Waits(2, 1, SOON)
    # In the second stage, a tenth of the samples, the event comes in two minutes four times in ten.
    minutes = torch.full((1000, 1), torch.inf).index_fill(0, torch.arange(960, 1000), 2)
    waits.fit((torch.arange(1000) >= 900).long(), minutes, videos=50)
    calm, warned = waits.estimates(waits.hazards(torch.eye(2)))[:, 0, 1].tolist()
    assert calm == pytest.approx(5) and warned == pytest.approx(2, abs=0.4)


@pytest.mark.parametrize(("bins", "longest"), [(SOON, 4.0), (LATER, 90.0)])
def test_counted_waits_give_the_quantiles_of_each_stage(bins, longest):
    waits = Waits(2, 1, bins)
    minutes = torch.linspace(1e-3, longest, 1000)
    waits.fit(
        torch.arange(2).repeat_interleave(1000), torch.cat([minutes, minutes / 4])[:, None], 999
    )
    found = waits.quantiles(waits.hazards(torch.eye(2)), torch.tensor([0.1, 0.5]))[:, 0]
    torch.testing.assert_close(
        found, longest * torch.tensor([[0.1, 0.5], [0.025, 0.125]]), rtol=0.02, atol=0
    )


def test_a_wait_beyond_the_cap_passes_every_bin_and_an_unknown_one_teaches_nothing():
    outcomes = Waits(1, 4, SOON).outcomes(torch.tensor([torch.inf, 4.9, 0, torch.nan]))
    assert outcomes[:2].sum(1).tolist() == [0, 1] and outcomes[1, -1] == 1
    assert outcomes[2:].isnan().all()


def test_a_wait_is_known_only_as_far_as_the_labels_go():
    times = 30.0 * np.arange(16)
    present = np.zeros((16, 1))
    present[2] = 1
    cut_off, whole = (minutes_until(times, present, end)[:, 0] for end in (False, True))
    assert whole.tolist() == [1, 0.5, 0, *[np.inf] * 13]
    np.testing.assert_array_equal(cut_off, [*whole[:6], *[np.nan] * 10])
    present[1] = np.nan  # it might have begun in that minute
    assert np.isnan(minutes_until(times, present, True)[:2]).all()


@pytest.mark.parametrize("stride", [1, 4])
@torch.no_grad()
def test_system_2_starts_from_no_correction_and_is_causal_in_any_chunks(stride):
    system = System2(5, 8, {"step": 3})
    inputs = torch.randn(50, 5)
    assert not Remembering(system, stride)(inputs)["step"].any()
    for parameter in system.parameters():
        parameter.normal_(std=0.5)

    def corrections(inputs, sizes):
        memory = Remembering(system, stride)
        shapes = [each.shape for each in memory.state.values()]
        found = torch.cat([memory(each)["step"] for each in inputs.split(sizes)], 1)
        assert shapes == [each.shape for each in memory.state.values()]
        return found

    whole = corrections(inputs, 50)
    for sizes in (1, [3, 7, 1, 16, 23]):
        torch.testing.assert_close(corrections(inputs, sizes), whole, atol=1e-4, rtol=1e-4)
    inputs[20] += 1
    changed = (corrections(inputs, 50) != whole).any(2).any(0)
    assert not changed[:20].any() and changed[20] and changed[24:30].all()


def test_the_overlays_clock_shows_each_frames_own_time():
    def drawn(sample_time, frame_time):
        overlay = Overlay((320, 240), VOCABULARY, [], ["#ff0000"] * 3, (0, 60))
        overlay.show({"time": np.array([sample_time]), "step": np.eye(3)[:1]}, 0)
        overlay.on(np.zeros((240, 320, 3), np.uint8), sample_time)
        return overlay.on(np.zeros((240, 320, 3), np.uint8), frame_time)

    np.testing.assert_array_equal(drawn(0.0, 3.0), drawn(3.0, 3.0))
    first_line = slice(240, 257)
    assert (drawn(0.0, 3.0)[first_line] != drawn(0.0, 2.0)[first_line]).any()
