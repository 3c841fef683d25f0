"""What must stay with a score, and what must stay out of a report, in every file."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from medosjepa.cli.tables import score_text

import medosjepa
from medosjepa.comparing import figures
from medosjepa.core.scores import SCORES
from medosjepa.evaluation.label_metrics import calibration_error
from medosjepa.evaluation.scoring import average_folds

from ..comparing.test_table import made_up
from ..samples import Notes
from ..weights.test_surgical_weights import plain_vit

MARK = "test data leaked"
NAMES = ("VID01", "VID02", "VID80", "VID92")  # CholecT50's last is not among Cholec80's


def rows_of(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.fixture(scope="module")
def study(episodes, tmp_path_factory):
    """Videos with CholecT50's names, EndoViT, and a cross-validation of it, in a named folder."""
    root = tmp_path_factory.mktemp("study") / "Jane Doe"
    (root / "videos").mkdir(parents=True)
    for number, name in enumerate(NAMES):
        shutil.copy(episodes / f"op{number}.mp4", root / f"videos/{name}.mp4")
    rows = [f"{name},0,7,early\n{name},7,16,late\n" for name in NAMES[1:]]
    rows.append("VID01,0,16,late\n")  # the model is too sure here, and not sure enough elsewhere
    (root / "steps.csv").write_text("video,start,end,step\n" + "".join(rows))
    torch.save(plain_vit().state_dict(), root / "endovit.pth")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        options = {"model": root / "endovit.pth", "labels": root / "steps.csv", "steps": 2}
        medosjepa.finetune(
            root / "videos", out=root / "tuned", split="loo", observer=Notes(), **options
        )
    return root


def test_a_fine_tunes_files_mark_the_videos_that_public_weights_saw(study):
    run = study / "tuned"
    assert list(json.loads((run / "scores.json").read_text())["leaks"]) == list(NAMES[:3])
    assert {row["video"] for row in rows_of(run / "scores.csv") if row["leak"]} == set(NAMES[:3])
    assert f"model ({MARK})" in (run / "report.html").read_text()
    for name in NAMES:
        assert (MARK in (run / f"folds/{name}/report.html").read_text()) == (name != "VID92")


def test_probe_marks_only_the_model_that_saw_the_videos(study):
    with pytest.warns(match="Cholec80"):
        options = {"model": study / "endovit.pth", "labels": study / "steps.csv", "out": "out"}
        medosjepa.probe(study / "videos", **options)
    seen, untrained = json.loads(Path("out/scores.json").read_text())["models"]
    assert list(seen["leaks"]) == list(NAMES[:3]) and not untrained["leaks"]
    report = Path("out/report.html").read_text()
    assert f">endovit.pth ({MARK})<" in report and "Doe" not in report


def test_no_report_or_table_shows_an_absolute_path(study):
    twin = shutil.copytree(study / "tuned", study / "twin")
    files = medosjepa.table([study / "tuned", twin], observer=Notes()).files
    for path in [*files, *study.rglob("report.html")]:
        assert "Doe" not in path.read_text("utf-8")
    assert "<td>steps.csv</td>" in (study / "tuned/folds/VID01/report.html").read_text()


@pytest.mark.parametrize("is_old", [False, True])
def test_table_marks_a_leaked_row_in_every_file(is_old, monkeypatch):
    runs = [made_up("clean", [[1, 2]], train=1), made_up("seen", [[3, 4]], "two")]
    sentence = "The backbone was pretrained on the test video(s) v0, so the scores may be too good."
    saved = json.loads(Path("seen/scores.json").read_text())
    saved |= {"warnings": [sentence]} if is_old else {"leaks": {"v0": sentence}}
    Path("seen/scores.json").write_text(json.dumps(saved))
    legend = []
    monkeypatch.setattr(figures.textwrap, "fill", lambda text, _: legend.append(text) or text)
    with pytest.warns(match="pretrained on"):
        out = medosjepa.table(runs, out="out").out
    for name in ("table.md", "table.tex"):
        text = (out / name).read_text("utf-8")
        assert text.count(f"two ({MARK})") == text.count(MARK) == 2  # its score and its gain
    assert [row["caveats"] for row in rows_of(out / "table.csv")] == ["", MARK]
    assert legend[:2] == ["one", f"two ({MARK})"]


def test_step_ece_pools_the_samples_of_all_folds(study):
    confidence, is_right = [], []
    for path in study.glob("tuned/folds/*/predictions/*.csv"):
        for row in rows_of(path):
            if row["true_step"]:
                confidence.append(float(row[f"step:{row['step']}"]))
                is_right.append(row["step"] == row["true_step"])
    bins = (np.array(confidence) * 10).astype(int).clip(max=9)
    expected = abs(np.bincount(bins, np.subtract(is_right, confidence))).sum() / len(bins)
    saved = json.loads((study / "tuned/scores.json").read_text())
    assert saved["metrics"]["step_ece"] == pytest.approx(expected, abs=1e-3)
    assert np.mean([video["step_ece"] for video in saved["videos"].values()]) > expected + 0.01


def test_calibrated_answers_on_short_videos_have_a_small_step_ece():
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.2, 1, (20, 5, 60))
    is_right = rng.random(confidence.shape) < confidence
    folds = [
        [{"step_ece": calibration_error(*video)} for video in zip(*fold, strict=True)]
        for fold in zip(confidence, is_right, strict=True)
    ]
    pooled = calibration_error(confidence.ravel(), is_right.ravel())
    assert average_folds(folds)["step_ece"] == pytest.approx(pooled) and pooled < 0.03


def test_every_score_of_a_fine_tune_has_a_row_and_is_rounded_alike_everywhere(study):
    metrics = json.loads((study / "tuned/scores.json").read_text())["metrics"]
    assert metrics.keys() <= SCORES.keys()
    medosjepa.table(study / "tuned", out="t.md", scores=list(metrics), observer=Notes())
    report = (study / "tuned/report.html").read_text()
    for key, decimals in (("step_accuracy", 1), ("remaining_mae", 2), ("step_ece", 3)):
        text = f"{metrics[key]:.{decimals}f}"
        assert score_text(metrics[key], key) == text
        assert f"<td>{key}</td><td>{text}</td>" in report and SCORES[key].label in report
        assert f"| {text} " in Path("t.md").read_text("utf-8")


def test_export_leaves_a_fine_tunes_heads_behind_only_if_asked(study, command):
    fold = study / "tuned/folds/VID01"
    assert "--encoder-only" in command.refusal("export", fold, "--out", "out")
    assert not Path("out").exists()
    assert command.json("export", fold, "--encoder-only")["largest_difference"] < 1e-4
