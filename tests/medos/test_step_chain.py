import numpy as np
import pytest
import torch

from medosjepa.core.settings.medos import Vocabulary
from medosjepa.datasets.forecasts import END, closing_steps, forecast_targets
from medosjepa.evaluation.label_metrics import calibration_error
from medosjepa.medos.course.step_chain import ChainInference, StepChain

STEPS = np.repeat([0, 1, 2], [60, 240, 120])  # one sample a second


@pytest.fixture
def chain():
    fitted = StepChain(3)
    fitted.fit([(np.arange(420.0), STEPS, True)] * 20, period=1)
    return ChainInference(fitted, memory=1)


def start(chain, seconds):
    return chain.start(torch.tensor(np.nan if seconds is None else seconds).double())


def evidence(seen):
    gaps = np.diff(np.arange(len(seen)), prepend=-np.inf)
    return torch.tensor(np.log(0.05 + 0.85 * np.eye(3)[seen])), torch.tensor(gaps)


def follow(chain, seen, starts_at):
    log_probs, gaps = evidence(seen)
    likelihoods = chain.likelihoods(log_probs, gaps, 5)
    beliefs = chain.filtered(start(chain, starts_at), likelihoods, gaps)
    return beliefs, chain.smoothed(beliefs, likelihoods, gaps)


def test_the_start_is_known_given_or_anywhere(chain):
    assert chain.steps(start(chain, 0))[0] > 0.99
    assert [chain.steps(start(chain, time)).argmax() for time in (150, 450)] == [1, 2]
    assert chain.steps(start(chain, None)).numpy() == pytest.approx(np.bincount(STEPS) / 420)
    assert start(chain, 48 * 3600).isfinite().all()


def test_a_flicker_is_overruled_and_hindsight_removes_the_lag(chain):
    seen = STEPS.copy()
    seen[150:156] = 0
    online, offline = (chain.steps(each).argmax(1).numpy() for each in follow(chain, seen, 0))
    assert (online[100:290] == 1).all()
    assert (offline != STEPS).sum() < (online != STEPS).sum() / 2 < 10


def test_a_clip_is_judged_by_its_pictures_unless_it_is_said_to_be_the_start(chain):
    assert chain.steps(follow(chain, [2], None)[0]).argmax() == 2
    assert chain.steps(follow(chain, [2], 0)[0]).argmax() == 0


def test_one_wrong_first_frame_does_not_decide_a_clip(chain):
    log_probs, gaps = evidence([0, 2, 2, 2])
    likelihoods = chain.likelihoods(log_probs, gaps, 60)
    assert chain.steps(chain.filtered(start(chain, None), likelihoods, gaps))[-1].argmax() == 2
    later = chain.likelihoods(log_probs[2:], gaps[2:], 60, log_probs[:2].sum(0), 2)
    np.testing.assert_allclose(later, likelihoods[2:])


def test_targets_are_known_only_where_the_labels_show_them():
    times = 60.0 * np.arange(12)
    steps = np.array([*"aaaaaaabbbcc"])
    vocabulary = Vocabulary(sample_rate=1 / 60, closing_steps=("c",))
    whole = forecast_targets(times, steps, vocabulary)
    assert whole.step_change.tolist() == [5, 5, 5, 4, 3, 2, 1, 3, 2, 1, 2, 1]
    assert whole.remaining.tolist() == list(range(12, 0, -1))
    assert whole.next_step.tolist() == [*"bbbbbbbccc", END, END]
    cut_off = forecast_targets(times[:9], steps[:9], vocabulary)
    assert np.isnan(cut_off.remaining).all() and np.isnan(cut_off.step_change[7:]).all()
    assert cut_off.next_step[7:].tolist() == ["", ""]
    unlabelled_end = forecast_targets(60.0 * np.arange(20), np.append(steps, [""] * 8), vocabulary)
    assert np.isnan(unlabelled_end.remaining).all()
    steps[5:8] = ""
    gapped = forecast_targets(times, steps, vocabulary).step_change
    assert gapped[0] == 5 and np.isnan(gapped[1:8]).all()


def test_only_whole_operations_have_closing_steps():
    def closing(*videos):
        return closing_steps([np.array([*video]) for video in videos])

    assert closing("aabbbbcc", "aabbbbcc", "aabb") == ("c",)
    assert closing("aaa", "bbb", "ccc", "abb") == ()


def test_the_calibration_error_compares_confidence_with_accuracy_in_each_bin():
    confidence = np.array([0.75] * 4 + [1.0] * 4)
    is_right = np.array([1, 1, 1, 0, 1, 1, 0, 0], bool)
    assert calibration_error(confidence, is_right) == pytest.approx(0.25)


def test_a_filter_that_forgets_still_knows_how_far_a_step_has_come():
    fitted = StepChain(3)
    fitted.fit([(np.arange(420.0), STEPS, True)] * 20, period=1)
    beliefs, _ = follow(ChainInference(fitted, memory=0.4), STEPS, 0)
    assert beliefs[[65, 295]].argmax(1).tolist() == [3, 5]  # the middle step's first and last stage
