"""`probe` on images and masks, and the files that `probe --out` saves."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import medosjepa
from medosjepa.core.observer import Silent
from medosjepa.evaluation.segmentation_metrics import compare_miou, confusion_matrix, iou_scores
from medosjepa.probing import segmentation_probe

from ..mask_samples import save_masks


def test_iou_equals_scikit_learns_over_the_classes_in_the_truth():
    rng = np.random.default_rng(0)
    truth = rng.integers(0, 3, 500)
    predicted = rng.integers(0, 4, 500)
    ious = 100 * jaccard_score(truth, predicted, labels=[0, 1, 2], average=None)
    expected = dict(zip(["miou", "iou_a", "iou_b", "iou_c"], [ious.mean(), *ious], strict=True))
    assert iou_scores(confusion_matrix(truth, predicted, 4), "abcd") == pytest.approx(expected)


def test_a_gain_counts_only_if_the_patients_agree():
    good = [[9, 1], [1, 9]]
    poor = [[5, 5], [5, 5]]
    steady = compare_miou("a", np.array([good] * 3), "b", np.array([poor] * 3))
    assert steady.difference == pytest.approx(100 * (9 / 11 - 5 / 15))
    assert steady.verdict == "better"
    mixed = compare_miou("a", np.array([good, good, poor]), "b", np.array([poor, poor, good]))
    assert mixed.verdict == "within the noise"


def test_classes_are_weighted_by_the_inverse_root_of_their_frequency():
    weighted = segmentation_probe.balanced(torch.eye(3)[[0] * 9 + [1]])
    assert weighted[-1, 1] / weighted[0, 0] == pytest.approx(3)
    assert weighted.sum() == pytest.approx(10)


def test_masks_are_learned_and_saved_with_names_as_text(command, run, tmp_path, device):
    root = save_masks(tmp_path / "set&co", patients=("p1", "p2", "a&lt;b"))
    result = command.json("probe", root, "-m", run, "--out", "scores", "--device", device)
    assert result == json.loads((tmp_path / "scores/scores.json").read_text())
    assert result["test_videos"] == ["a&lt;b", "p1", "p2"]
    metrics = result["models"][0]["metrics"]
    assert list(metrics) == ["miou", "iou_0", "iou_4"]
    assert metrics["miou"] > 75
    assert max(baseline["miou"] for baseline in result["baselines"].values()) < 50
    assert [(c["against"], c["score"]) for c in result["comparisons"]] == [("untrained", "miou")]
    report = (tmp_path / "scores/report.html").read_text()
    assert "a&amp;lt;b_0.png" in report
    assert "a&lt;b" not in report
    assert report.count("<figcaption>truth") == 8
    again = command("probe", root, "-m", run, "--out", "scores", "--test", "P2")
    assert "1 test patient(s)" in again.stdout


def test_a_test_patients_masks_are_not_fitted(run, tmp_path, monkeypatch):
    monkeypatch.setattr(segmentation_probe, "_MAX_TRAINING_PATCHES", 30)
    root = save_masks(tmp_path / "set")
    for path in root.glob("masks/p3_*"):
        Image.fromarray(np.asarray(Image.open(path)) | 1).save(path)
    result = medosjepa.probe(root, model=run, test="p3", observer=Silent())
    assert result.models[0].metrics == {"miou": 0, "iou_1": 0, "iou_5": 0}
    assert any("Class 5 is tested where no training patient" in text for text in result.warnings)


@pytest.mark.parametrize("name", ["report.html", "scores.json"])
def test_files_of_others_are_not_replaced(command, run, tmp_path, name):
    (tmp_path / name).write_text("{}")
    refusal = command.refusal("probe", save_masks(tmp_path / "set"), "-m", run, "--out", tmp_path)
    assert "Choose another --out" in " ".join(refusal.split())
    assert (tmp_path / name).read_text() == "{}"


@pytest.mark.usefixtures("shared_features")
def test_the_probe_of_videos_is_saved_too(command, episodes, run, tmp_path):
    result = command.json("probe", episodes, "-m", run, "--test", "op0", "--out", "scores")
    assert result == json.loads((tmp_path / "scores/scores.json").read_text())
    report = (tmp_path / "scores/report.html").read_text()
    assert f"{result['models'][0]['metrics']['step_accuracy']:.1f}" in report
    assert result["comparisons"][0]["sentence"].replace(str(run), run.name) in report
