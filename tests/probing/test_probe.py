import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression

import medosjepa
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.evaluation import classifiers
from medosjepa.evaluation.significance import compare, paired_test
from medosjepa.probing.frozen_probe import Probe, probe_folds

from ..samples import log_rows, save_image, texture

pytestmark = pytest.mark.usefixtures("shared_features")


@pytest.mark.parametrize("exclusive", [True, False])
def test_the_linear_probe_equals_scikit_learns(exclusive, device):
    train = torch.randn(300, 20)
    test = torch.randn(40, 20)
    classes = (train[:, :3] + 0.5 * torch.randn(300, 3) + torch.tensor([1, 0, 0])).argmax(1)
    targets = torch.eye(4)[classes]  # the fourth class never occurs
    probs = classifiers.linear(*(t.to(device) for t in (train, targets, test)), exclusive).cpu()

    def reference(labels):
        return LogisticRegression(C=0.01, tol=1e-8).fit(train, labels).predict_proba(test)

    columns = np.stack([reference(column)[:, 1] for column in targets.T[:3]], 1)
    np.testing.assert_allclose(
        probs[:, :3], reference(classes) if exclusive else columns, atol=3e-3
    )
    assert not probs[:, 3].any()


def test_the_neighbours_vote_by_direction():
    train = torch.tensor([[1.0, 0], [9, 1], [0, 1]])
    votes = classifiers.nearest_neighbours(train, torch.eye(2)[[0, 0, 1]], 5 * torch.eye(2), True)
    torch.testing.assert_close(votes, torch.eye(2), atol=1e-3, rtol=0)
    short_and_long = torch.tensor([[0.1, 0.1], [10, 10]])
    short, long = classifiers.nearest_neighbours(train, torch.eye(3), short_and_long, True)
    torch.testing.assert_close(short, long)


def test_the_noise_is_the_paired_t_interval():
    def comparison(ours, theirs):
        ours, theirs = ([{"step_accuracy": value} for value in v] for v in (ours, theirs))
        return compare("a", ours, "b", theirs)[0]

    base = np.array([20.0, 50, 80, 35])
    steady = comparison(base + np.array([3, 4, 3, 5]), base)
    interval = stats.ttest_1samp([3, 4, 3, 5], 0).confidence_interval()
    assert steady.margin == pytest.approx((interval.high - interval.low) / 2)
    assert steady.sentence == "a is 3.8 above b in step_accuracy: beyond the noise (+/- 1.5)."
    assert comparison(base, base + np.array([3, 4, 3, 5])).verdict == "worse"
    assert comparison(base + np.array([20, -9, 10, -6]), base).verdict == "within the noise"
    assert comparison([50], [10]).verdict == "too few videos"


def test_a_lower_error_is_better():
    assert paired_test("a", "b", "waypoint_mm", [-3, -4, -3, -5], np.mean).verdict == "better"


def test_a_run_is_probed_beside_its_start_and_tracks_the_same_score(
    command, episodes, prepared, run, micro_preset
):
    options = {"init": run, "preset": micro_preset, "steps": 2, "workers": 0, "device": "cpu"}
    adapted = medosjepa.pretrain(prepared, out="adapted", probe=episodes, **options)
    result = command.json("probe", episodes, "--model", "adapted", "--device", "cpu")
    assert [m["name"] for m in result["models"]] == ["adapted", "start of adapted", "untrained"]
    ours, start, _ = (model["metrics"] for model in result["models"])
    assert ours["step_accuracy"] > result["baselines"]["majority"]["step_accuracy"] + 10
    assert {"knn_step_accuracy", "action_accuracy", "risk_auroc"} <= set(ours)
    assert ours.keys() == result["models"][0]["spread"].keys()
    best = max(model["metrics"]["step_accuracy"] for model in result["models"])
    assert result["baselines"]["clock"]["step_accuracy"] > best
    assert "No linear probe reaches the clock baseline in step_accuracy." in result["warnings"]
    first, *_, last = log_rows(adapted.out)
    assert first["probe_risk_auroc"] == pytest.approx(start["risk_auroc"])
    assert last["probe_risk_auroc"] == pytest.approx(ours["risk_auroc"])
    shown = command("probe", episodes, "-m", "adapted", "-m", run, "--test", "op0").stdout
    assert "start of" not in shown and "one video cannot tell the noise" in " ".join(shown.split())


def test_a_test_videos_labels_are_not_fitted(episodes, run, tmp_path):
    for number in range(3):
        (tmp_path / f"op{number}.mp4").write_bytes((episodes / f"op{number}.mp4").read_bytes())
        (tmp_path / f"op{number}.csv").write_text(f"time,step\n0,early{number}\n8,late{number}\n")
    scores = medosjepa.probe(tmp_path, model=run).models[0].metrics
    assert scores["step_accuracy"] == scores["knn_step_accuracy"] == 0


def test_triplets_are_probed_part_by_part(real_data, run):
    result = medosjepa.probe(real_data / "cholect50", model=run, test="VID68,VID70")
    assert result.test_videos == ["VID68", "VID70"]
    assert result.models[0].metrics["ap_i"] > result.baselines["majority"]["ap_i"]
    assert result.models[0].metrics["ap_i"] > result.models[0].metrics["ap_ivt"]


@pytest.mark.parametrize(
    ("numbers", "max_frames", "seconds"),
    [
        (range(1, 41), 5, [0, 8, 16, 24, 32]),  # Cholec80's frames as they are shipped
        (range(0, 1000, 25), 5, [0, 8, 16, 24, 32]),
        (range(0, 4000, 100), 5, [0, 32, 64, 96, 128]),  # a picture every four seconds
        ([1, 2, 3, 4, 38, 39, 40], 7, [0, 1, 2, 3, 37, 38, 39]),
    ],
)
def test_a_folder_of_frames_is_thinned_to_max_frames(numbers, max_frames, seconds, tmp_path):
    (tmp_path / "phase_annotations").mkdir()
    length = max(numbers[-1] + 1, 1000)
    for name in ("video01", "video02"):
        for number in numbers:
            save_image(tmp_path / f"frames/{name}/{number}.png", texture(8, 8, number))
        rows = "".join(f"{frame}\tPreparation\n" for frame in range(length))
        (tmp_path / f"phase_annotations/{name}-phase.txt").write_text(f"Frame\tPhase\n{rows}")
    data = read_dataset(tmp_path, pytest.fail)
    observer = medosjepa.Observer()
    probe = Probe(data, probe_folds(data, observer), max_frames, tmp_path / "cache", observer)
    assert probe.videos(8)["video01"].features.times.tolist() == seconds
