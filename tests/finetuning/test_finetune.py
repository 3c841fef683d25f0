import csv
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import medosjepa
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.features import feature_cache
from medosjepa.finetuning import testing
from medosjepa.finetuning.data import training_set
from medosjepa.finetuning.task import learning_rate_of
from medosjepa.video.writer import write_video
from medosjepa.weights.store import read_card

from ..samples import AtStep, Killed, kill, log_rows, same_weights, save_image

pytestmark = pytest.mark.usefixtures("shared_features")

SMALL = {"heads": {"fast_width": 32, "slow_width": 32, "world_width": 16, "state_width": 4}}


@pytest.fixture
def copied(episodes, tmp_path):
    return shutil.copytree(episodes, tmp_path / "copied")


@pytest.fixture
def tune(episodes, run):
    def call(out="tuned", dataset=episodes, device="cpu", settings=None, **options):
        options = {"model": run, "steps": 4, "batch_size": 16, "test": "op4"} | options
        settings = SMALL | {"precision": "float32"} | (settings or {})
        return medosjepa.finetune(
            dataset, out=out, settings=settings, device=str(device), **options
        )

    return call


@pytest.fixture(scope="module")
def tuned(episodes, run, tmp_path_factory):
    """A finished run on the CPU, tested on op4. Tests must not change it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEDOSJEPA_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
        options = {"steps": 20, "batch_size": 16, "test": "op4", "device": "cpu"}
        out = tmp_path_factory.mktemp("tuned")
        return medosjepa.finetune(episodes, model=run, out=out, settings=SMALL, **options)


def read_rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def edit_rows(path, change):
    rows = [row | change(row) for row in read_rows(path)]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def predicted(path):
    return [{k: v for k, v in row.items() if not k.startswith("true_")} for row in read_rows(path)]


def test_every_head_learns_and_beats_its_baseline(tune, prepared, micro_preset, device):
    # With only 4 x 4 patches, whether the world model can place the tool depends on the seed.
    settings = {"model.image_size": 64, "model.flow_width": 0, "loss.flow": 0}
    options = {"preset": micro_preset, "settings": settings, "steps": 0, "device": "cpu"}
    encoder = medosjepa.pretrain(prepared, **options).out
    result = tune(model=encoder, steps=500, batch_size=48, test="op3,op4", device=device)
    scores = result.metrics
    baselines = result.baselines
    for key in ("step_accuracy", "action_accuracy", "heatmap_hit"):
        assert scores[key] > baselines["majority"][key] + 15, key
    assert scores["risk_auroc"] > 0.75
    for name in ("hold_still", "constant_velocity"):
        assert np.less(scores["waypoint_mm"], baselines[name]["waypoint_mm"]).all()
    assert scores["rollout_error"] < min(1, 0.9 * baselines["shuffled_actions"]["rollout_error"])


def test_nothing_after_t_and_no_label_changes_the_output_at_t(tuned, copied, tmp_path, device):
    table = copied / "op4.csv"
    options = {"model": tuned.model, "episode": table, "device": str(device)}
    frames = list(medosjepa.open_video(copied / "op4.mp4"))
    lossless = {"qp": "0"}
    write_video(tmp_path / "before.mp4", frames, 6, lossless)
    before = read_rows(medosjepa.predict("before.mp4", **options).out)

    def other_labels_and_future(row):
        labels = {"step": "other", "action": "other", "risk": "1", "box_left": "0"}
        future = {"x": "99", "gripper": "0", "vital_heart_rate": "200", "context_age": "5"}
        return labels | (future if float(row["time"]) > 12.01 else {})

    edit_rows(table, other_labels_and_future)
    write_video(tmp_path / "after.mp4", frames[:73] + frames[:9], 6, lossless)
    after = read_rows(medosjepa.predict("after.mp4", **options).out)
    assert before[36]["time"] == "12.0" and before[37]["risk"] != after[37]["risk"]
    for one, other in zip(before[:37], after, strict=False):
        for key, value in one.items():
            same = value == other[key] or float(value) == pytest.approx(float(other[key]), abs=1e-3)
            assert same, (one["time"], key)


def test_test_labels_never_reach_the_model(tune, copied):
    edit_rows(copied / "op4.csv", lambda row: {"step": "typo", "risk": "0"})
    clean = tune("clean", val="op3")
    with pytest.warns(match=r"op4\.csv, row 2: the step 'typo' is unknown"):
        changed = tune("changed", copied, val="op3")
    assert same_weights(clean.model, changed.model)
    assert changed.metrics["step_accuracy"] == 0
    # Validation chooses the weights, so its scores must not depend on the test labels either.
    clean_scores, changed_scores = (
        [row["step_accuracy"] for row in log_rows(result.out) if "step_accuracy" in row]
        for result in (clean, changed)
    )
    assert changed_scores == clean_scores and any(clean_scores)


def test_validation_videos_choose_the_weights(tune, monkeypatch):
    scores = iter([0.1, 0.9, 0.5])
    monkeypatch.setattr("medosjepa.finetuning.task.selection_score", lambda *_: next(scores))
    result = tune(val="op3", settings={"evaluate_every": 2})
    assert read_card(result.model).steps == 2 and result.folds[0].steps == 4
    assert "step_accuracy" in log_rows(result.out)[-1]


@pytest.mark.parametrize(
    ("scores", "kept_step"), [([0.9, 0.5, 0.1], 2), ([0.9, 0.1, 0.5], 4), ([np.nan] * 3, 4)]
)
def test_validation_never_keeps_the_untrained_weights(tune, monkeypatch, scores, kept_step):
    remaining = iter(scores)
    monkeypatch.setattr("medosjepa.finetuning.task.selection_score", lambda *_: next(remaining))
    assert read_card(tune(val="op3", settings={"evaluate_every": 2}).model).steps == kept_step


def test_workers_read_the_pixels_ahead_and_change_no_weight(tune, monkeypatch):
    readers = set()
    stored = training_set.TrainingSet.stored

    def recording(data, name, rows):
        if name == "pixels":
            readers.add(threading.current_thread())
        return stored(data, name, rows)

    monkeypatch.setattr(training_set.TrainingSet, "stored", recording)
    alone = tune("alone", freeze=False, workers=0)
    assert readers == {threading.current_thread()}
    readers.clear()
    ahead = tune("ahead", freeze=False, workers=2)
    assert readers and not any(reader.is_alive() for reader in readers)
    assert same_weights(alone.model, ahead.model)


@pytest.mark.parametrize("freeze", [True, False])
def test_a_killed_run_resumes_exactly_and_only_unfreezing_moves_the_backbone(
    tune, run, freeze, monkeypatch
):
    monkeypatch.setattr("medosjepa.finetuning.held_out.inner_folds._MIN_STEPS", 1)
    monkeypatch.setattr("medosjepa.finetuning.held_out.teaching._MIN_STEPS", 2)
    heads = SMALL["heads"] | {"relative_appearance": True}
    options = {"freeze": freeze, "settings": {"checkpoint_every": 2, "heads": heads}}
    unbroken = tune("unbroken", **options)
    with pytest.raises(Killed):
        tune(observer=AtStep(3, kill), **options)
    assert same_weights(tune(**options).model, unbroken.model)
    before = medosjepa.load(run).encoder
    after = medosjepa.load(unbroken.model).backbone.encoder
    assert torch.equal(before.vit.cls_token, after.vit.cls_token) == freeze


def test_layers_nearer_the_pixels_learn_more_slowly():
    config = FinetuneConfig(learning_rate=1, head_learning_rate=9, layer_decay=0.5)
    names = ["patch_embed.proj.weight", "blocks.0.norm1.bias", "blocks.1.norm1.bias", "norm.bias"]
    rates = [learning_rate_of(f"backbone.encoder.vit.{name}", config, 2) for name in names]
    assert [*rates, learning_rate_of("fusion.1.bias", config, 2)] == [0.25, 0.5, 1, 1, 9]


def test_features_are_computed_once_and_other_labels_are_another_run(tune, copied, monkeypatch):
    tune(dataset=copied)
    monkeypatch.setattr(feature_cache, "extract_features", None)
    assert tune("again", copied, seed=1).metrics
    edit_rows(copied / "op0.csv", lambda row: {"risk": "1"})
    with pytest.raises(medosjepa.UserError, match="other inputs"):
        tune(dataset=copied)


def test_a_label_fraction_hides_labels_from_the_model_and_the_baselines(tune, monkeypatch):
    counts = []
    make = testing.Baselines

    def counting(labels, times, vocabulary):
        counts.append([int(each.known("step").sum()) for each in labels])
        return make(labels, times, vocabulary)

    monkeypatch.setattr(testing, "Baselines", counting)
    assert not same_weights(tune("all").model, tune("few", label_fraction=0.25).model)
    assert counts == [[48] * 4, [12] * 4]


def test_a_model_trained_without_images_ignores_them(tune):
    result = tune(without="picture")
    assert not {"heatmap_hit", "rollout_error"} & result.metrics.keys()
    first, second = (vars(medosjepa.load(result.model)(torch.rand(1, 3, 32, 32))) for _ in range(2))
    assert first["risk_score"] is not None
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_cross_validation_reports_mean_and_spread(command, episodes, run):
    arguments = ["finetune", episodes, "--model", run, "--out", "cv", "--steps", 2]
    result = command.json(*arguments, "--split", "loo", "--without", "robot,vitals")
    accuracies = [fold["metrics"]["step_accuracy"] for fold in result["folds"]]
    assert [fold["test"] for fold in result["folds"]] == [[f"op{n}"] for n in range(5)]
    assert result["metrics"]["step_accuracy"] == pytest.approx(np.mean(accuracies))
    assert result["spread"]["step_accuracy"] == pytest.approx(np.std(accuracies, ddof=1))
    assert result["videos"]["op1"] == result["folds"][1]["metrics"]
    recalls = [fold["videos"][fold["name"]]["phase_recall"] for fold in result["folds"]]
    clip = np.mean([recall["clip"] for recall in recalls if "clip" in recall])
    assert result["classes"]["phase_recall"]["clip"] == pytest.approx(clip)
    saved = {
        (row["video"], row["predictor"], row["score"], row["class"]): float(row["value"])
        for row in read_rows(Path("cv/scores.csv"))
    }
    assert saved["op1", "model", "step_accuracy", ""] == pytest.approx(accuracies[1])
    assert saved["op1", "model", "phase_recall", "clip"] == pytest.approx(recalls[1]["clip"])
    assert ("op1", "clock", "step_edit", "") in saved
    assert "cv/folds/op0" in command.refusal("predict", episodes / "op0.mp4", "--model", "cv")
    assert "cross-validation" in command.refusal(*arguments, "--test", "op0")


@pytest.mark.filterwarnings("ignore:.*no training video has the context")
def test_a_backbone_that_saw_a_test_video_is_warned_of(
    tune, copied, micro_preset, videos, tmp_path
):
    (tmp_path / "seen").mkdir()
    shutil.copy(videos / "case0.mp4", "seen/video06.mp4")
    shutil.copy(copied / "op4.mp4", "seen/renamed.mp4")
    for suffix in ("mp4", "csv"):
        (copied / f"op0.{suffix}").rename(copied / f"VID06.{suffix}")
    backbone = medosjepa.pretrain("seen", preset=micro_preset, steps=1, device="cpu").out
    with pytest.warns(match=r"pretrained on the test video\(s\) VID06, op4,"):
        tune(dataset=copied, model=backbone, test="op4,op1,VID06")


def test_seeds_draw_their_own_videos_and_share_the_features(tune, monkeypatch, run, command):
    options = {"out": None, "steps": 2, "train_videos": 2, "without": "robot"}
    alone = tune(**options, seed=2)
    tune("all", steps=0)  # this caches the videos that were not drawn
    monkeypatch.setattr(feature_cache, "extract_features", None)
    first = tune(**options, seed=1, seeds=2)
    saved = first.folds[0].model.stat().st_mtime_ns
    # The length is not repeated, so the third seed takes that of the stored run.
    result = tune(**options | {"steps": None}, seed=1, seeds=3)
    assert result.out == first.out != alone.out and result.model is None
    assert [(fold.seed, fold.steps) for fold in result.folds] == [(1, 2), (2, 2), (3, 2)]
    assert result.folds[0].model.stat().st_mtime_ns == saved
    assert same_weights(result.folds[1].model, alone.model)
    draws = {tuple(fold.train) for fold in result.folds}
    assert len(draws) > 1 and {len(draw) for draw in draws} == {2}
    assert len(read_card(alone.model).video_hashes) == len(read_card(run).video_hashes) + 2
    errors = [fold.metrics["phase_ap"] for fold in result.folds]
    assert result.metrics["phase_ap"] == pytest.approx(np.mean(errors))
    assert result.spread["phase_ap"] == pytest.approx(np.std(errors, ddof=1))
    assert np.sum(result.confusion["step"].counts) == 3 * 48
    assert f"Backbone: {run.name} (width 32" in result.report.read_text(encoding="utf-8")

    (row,) = medosjepa.table(result.out, scores="phase_ap").rows
    assert (row.backbone, row.train_videos, row.spread_over) == (run.name, 2, "3 seeds")
    assert row.spread["phase_ap"] == pytest.approx(result.spread["phase_ap"])
    assert "seeds/1" in command.refusal("export", result.out)
    with pytest.raises(medosjepa.UserError, match="train_videos is 2 there and 3 here"):
        tune(**options | {"out": result.out, "train_videos": 3}, seed=1, seeds=3)
    with pytest.raises(medosjepa.UserError, match="is 5, and the split custom leaves 4"):
        tune(train_videos=5)


def test_predict_repeats_the_test_predictions_and_draws_them(tuned, episodes, command, tmp_path):
    video = episodes / "op4.mp4"
    options = ["--episode", episodes / "op4.csv", "--overlay", "o.mp4", "--starts-at", "0:00"]
    out = command.json("predict", video, "--model", tuned.out, "--device", "cpu", *options)["out"]
    rows = read_rows(tmp_path / out)
    saved = predicted(tuned.out / "predictions/op4.csv")
    assert [row["frame"] for row in rows] == [str(number) for number in range(0, 96, 2)]
    assert [row["step"] for row in rows] == [row["step"] for row in saved]
    risks = [[float(row["risk"]) for row in table] for table in (rows, saved)]
    assert risks[0] == pytest.approx(risks[1], abs=1e-3)
    overlay = medosjepa.open_video("o.mp4")
    assert len(overlay) == 96 and overlay[50].shape == (680, 676, 3)
    assert overlay[50][548:576, 46:120].max() > 200  # the step's name, below the picture
    assert "vital_heart_rate" in command("predict", video, "--model", tuned.out).stderr


def test_only_trained_heads_are_shown_and_class_names_stay_text(tune, copied, run, command):
    for table in copied.glob("*.csv"):
        table.write_text('time,step\n0,=SUM(A1)\n8,"@x, y"\n')
    result = tune(dataset=copied)
    rows = read_rows(medosjepa.predict(copied / "op4.mp4", model=result.model).out)
    assert list(rows[0]) == [
        *("frame", "time", "step", "salience_x", "salience_y"),
        *("next_step", "step_change_minutes", "remaining_minutes"),
        *("remaining_minutes_low", "remaining_minutes_high", "surprise"),
        *(
            f"{kind}:{name}"
            for kind in ("step", "until", "until_low", "until_high")
            for name in ("=SUM(A1)", "@x, y")
        ),
    ]
    assert {row["next_step"] for row in rows} <= {"'=SUM(A1)", "'@x, y", "(END)"}
    assert len(rows) == 16 and {row["step"] for row in rows} <= {"'=SUM(A1)", "'@x, y"}
    assert not any(key.startswith(("action", "risk", "heat", "way")) for key in result.metrics)
    assert "only pretrained" in command.refusal("predict", copied / "op4.mp4", "--model", run)
    over_labels = ["--model", result.out, "--out", copied / "op4.csv"]
    assert "one of the inputs" in command.refusal("predict", copied / "op4.mp4", *over_labels)
    assert medosjepa.encode(copied / "op4.mp4", model=result.model, fps=1).rows == 16


def test_faults_of_an_episode_folder_are_named(command, copied, run):
    (copied / "op1.csv").write_text("time,step\n0,a\n\n2:00,b\n")
    assert "op1.csv, row 4: this label is at 120.0 s" in command.refusal(
        "finetune", copied, "-m", run
    )
    (copied / "op1.csv").unlink()
    assert "op1.csv is missing" in command.refusal("finetune", copied, "-m", run)
    assert "No labels were found" in command.refusal("finetune", run, "-m", run)


def test_inputs_that_the_model_cannot_use_are_warned_of(tune, copied, command, tmp_path):
    table = copied / "op4.csv"
    table.write_text(table.read_text().replace("vital_heart_rate", "vital_pulse"))
    with pytest.warns(match="trained with vital_heart_rate, and goes without. Add that for op4"):
        model = tune(dataset=copied).model
    (tmp_path / "monitor.csv").write_text(
        "time,vital_heart_rate,context_procedure,risk\n10:00:00,80,unheard-of,not a number\n"
    )
    arguments = ["predict", copied / "op4.mp4", "-m", model, "--episode", "monitor.csv"]
    warnings = " ".join(command.json(*arguments)["warnings"])
    assert "vital_heart_rate, context_procedure start after" in warnings
    assert "row 2: no training video has the context_procedure 'unheard-of'" in warnings


def test_predict_replaces_its_own_files_and_no_others(tuned, copied, command):
    short = copied.parent / "short"
    short.mkdir()
    for number in range(2):
        save_image(short / f"{number}.png", np.zeros((32, 32, 3), np.uint8))
    arguments = ["predict", short, "-m", tuned.model, "--folder-fps", 1]
    for flag, path in (("--out", copied / "op1.csv"), ("--overlay", copied / "op1.mp4")):
        before = path.read_bytes()
        stderr = command(*arguments, flag, path).stderr
        assert "Choose another name" in stderr and "is replaced" not in stderr
        assert path.read_bytes() == before
    first, again = (command(*arguments, "--out", "p.csv", "--overlay", "p.mp4") for _ in range(2))
    assert again.exit_code == 0 and "replaced" in again.stderr and "replaced" not in first.stderr
