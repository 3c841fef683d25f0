"""Tables without video: signals, a memory that the chain lacks, adverse events, and deploying."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import medosjepa
from medosjepa.core.storage.csv_files import csv_bytes
from medosjepa.synthetic.episodes import GeneratedEpisode

from ..samples import Notes, rows_of

TEST = "case12,case13,case14,case15"
OPTIONS = {"signals": "Hook,Mode", "device": "cpu", "observer": Notes()}


def operation(seed):
    """Whether the last step is a repair shows only at the start, in the device's mode."""
    rng = np.random.default_rng(seed)
    names = ["open", "dissect", "repair" if seed % 2 else "close"]
    steps = np.repeat(names, rng.integers(12, 20, 3))
    hook = (steps == "dissect") ^ (rng.random(len(steps)) < 0.05)
    mode = np.where(steps == "open", "high" if seed % 2 else "low", "idle")
    times = 10 * np.arange(len(steps))
    bleeds = np.where(times == times[steps == "dissect"][8], "bleeding", "none")
    return {"time": times, "phase": steps, "Hook": hook * 1, "Mode": mode, "Adverse event": bleeds}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    root = tmp_path_factory.mktemp("signals")
    (root / "logs").mkdir()
    for seed in range(16):
        (root / f"logs/case{seed}.csv").write_bytes(csv_bytes(operation(seed)))
    settings = {"sample_rate": 0.1, "heads": {"fast_width": 16, "slow_width": 16}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("medosjepa.finetuning.rivals._STEPS", 60)
        options = {"test": TEST, "steps": 100, "settings": settings, "baselines": "gru,tcn"}
        return medosjepa.finetune(root / "logs", out=root / "run", **options, **OPTIONS)


def test_the_memory_learns_what_the_chain_cannot_know(tuned):
    assert tuned.metrics["step_accuracy"] > 90 and tuned.metrics["step_accuracy_offline"] > 90
    assert tuned.confusion["step"].classes[:2] == ["open", "dissect"]
    model = medosjepa.load(tuned.model)
    assert model.calibration["trust_step"] >= 0.5
    assert model.config.vocabulary.anticipated == ["close", "dissect", "open", "repair", "hook"]

    def last_steps():
        for seed in (12, 13):
            stream, rows = model.stream(0), operation(seed)
            for hook, mode in zip(rows["Hook"], rows["Mode"], strict=True):
                answer = stream(signals={"hook": hook, "MODE": mode})
            yield model.config.vocabulary.steps[answer.step.argmax()]

    assert list(last_steps()) == ["close", "repair"]
    model.calibration["trust_step"] = 0
    assert len(set(last_steps())) == 1


def test_events_and_waits_are_foreseen_with_honest_intervals(tuned):
    scores, majority = tuned.metrics, tuned.baselines["majority"]
    assert scores["risk_auroc"] > 0.9 and majority["risk_auroc"] == 0.5
    assert scores["risk_false_alarms"] < majority["risk_false_alarms"] / 3
    for key in ("anticipation_wmae_5", "instrument_anticipation_wmae_2", "remaining_mae"):
        assert scores[key] < 0.6 * majority[key], key
    assert 60 < scores["remaining_coverage"] < 99 and 60 < scores["anticipation_coverage"] < 99


def test_predict_a_stream_and_onnx_agree_over_a_whole_operation(tuned, command):
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    rows = operation(13)
    Path("log.csv").write_bytes(
        csv_bytes({"t": rows["time"], "m": rows["Mode"], "h": rows["Hook"]})
    )
    flags = ["--model", tuned.model, "--starts-at", 0, "--device", "cpu"]
    predicted = rows_of(command.json("predict", "log.csv", *flags, "--signals", "h,m")["out"])
    exported = command.json("export", tuned.model, "--format", "onnx")
    assert not exported["warnings"] and "1 mode=high" in Path(exported["card"]).read_text()
    session = onnxruntime.InferenceSession(exported["out"])
    state = np.zeros(session.get_inputs()[-1].shape)
    stream = medosjepa.load(tuned.model).stream(0)
    assert len(predicted) == len(rows["time"])
    for row, time, hook, mode in zip(
        predicted, rows["time"], rows["Hook"], rows["Mode"], strict=True
    ):
        signals = np.float32([hook, *(mode == each for each in ("high", "idle", "low")), 0])
        times = {"time": np.array(time, float), "starts_at": np.array(0.0)}
        outputs = session.run(None, {"signals": signals, "state": state, **times})
        theirs = {
            each.name: value for each, value in zip(session.get_outputs(), outputs, strict=True)
        }
        state = theirs["next_state"]
        ours = vars(stream(None, float(time), signals={"hook": hook, "mode": mode}))
        names = ("step:repair", "risk", "remaining_minutes_high", "until:dissect")
        for each in (ours, theirs):
            found = each["step"][3], each["risk"], each["remaining_high"], each["until"][1]
            assert found == pytest.approx([float(row[name]) for name in names], abs=2e-3)


def test_a_folder_of_tables_is_predicted_and_what_does_not_fit_is_refused(tuned, command):
    shutil.copytree(tuned.out.parent / "logs", "logs", ignore=shutil.ignore_patterns("case1[0-9]*"))
    Path("logs/list.csv").write_text("name,room\na,1\n")
    flags = ["--model", tuned.model, "--device", "cpu"]
    result = command.json("predict", "logs", *flags, "--offline")
    assert len(result["videos"]) == 10 and list(result["skipped"]) == ["logs/list.csv"]
    Path("other.csv").write_text("time,step\n0,a\n5,b\n")
    assert "none of the signals hook, mode" in command.refusal("predict", "other.csv", *flags)
    assert "has no video" in command.refusal("predict", "logs", *flags, "--overlay", "o.mp4")
    stream = medosjepa.load(tuned.model).stream()
    for signals, cause in (({"hok": 1}, "not among"), ({"hook": "on"}, "must be a number")):
        with pytest.raises(medosjepa.UserError, match=cause):
            stream(signals=signals)
    with pytest.raises(medosjepa.UserError, match="as a dict"):
        stream(signals=[1, 0])
    with pytest.warns(UserWarning, match="the mode 'hihg'"):
        stream(signals={"mode": "hihg"})
    Path("percent.csv").write_text("time,hook,mode\n0,100,low\n20,0,low\n")
    assert "was 0 or 1" in command.json("predict", "percent.csv", *flags)["warnings"][0]


def test_a_table_has_the_baselines_and_another_tools_files(tuned, command):
    Path("theirs").mkdir()
    for name in TEST.split(","):
        rows = operation(int(name[4:]))
        late = {"Frame": 25 * rows["time"], "Phase": np.append("Open", rows["phase"][:-1])}
        Path(f"theirs/{name}-phase.txt").write_bytes(csv_bytes(late))
    flags = ["--predictions", "theirs", "--label-fps", 25]
    own, gru, tcn, other = command.json("table", tuned.out, *flags)["rows"]
    assert [gru["name"][:3], tcn["name"][:3], other["name"]] == ["GRU", "TCN", "theirs"]
    for row in (gru, tcn):
        assert row["metrics"]["step_accuracy"] > own["baselines"]["clock"]["step_accuracy"] - 10
        difference = row["differences"]["anticipation_wmae_5"]
        assert difference["low"] < difference["value"] < difference["high"]
    assert "gru" not in own["baselines"]
    samples = [len(operation(seed)["time"]) for seed in range(12, 16)]
    assert other["metrics"]["step_accuracy"] == pytest.approx(
        np.mean([100 - 200 / n for n in samples])
    )
    Path("theirs/case12-phase.txt").write_text("frame,phase\n0,0\n900,1\n")
    assert "Use their names" in command.refusal("table", tuned.out, *flags)
    Path("theirs/case12-phase.txt").unlink()
    assert "test video(s) case12" in command.refusal("table", tuned.out, *flags)


def test_one_test_video_is_scored_on_its_own_predictions_alone(tuned, command):
    logs = tuned.out.parent / "logs"
    options = OPTIONS | {"test": "case1", "steps": 2, "settings": {"sample_rate": 0.1}}
    run = medosjepa.finetune(logs, **options)
    own = command.json("table", run.out, "--predictions", run.out / "predictions")["rows"][1]
    assert own["metrics"]["step_accuracy"] == pytest.approx(run.metrics["step_accuracy"])
    Path("theirs/case2").mkdir(parents=True)
    Path("theirs/case2/segments.csv").write_text("start,end,step\n0,900,open\n")
    assert "test video(s) case1" in command.refusal("table", run.out, "--predictions", "theirs")
    Path("theirs/case2").rename("theirs/case1")
    assert len(command.json("table", run.out, "--predictions", "theirs")["rows"]) == 2


def test_episodes_with_and_without_video_train_one_model_that_exports(run, command):
    pytest.importorskip("onnxscript")
    for seed in range(3):
        GeneratedEpisode(seed, 4).save(Path(f"data/op{seed}.mp4"))
    Path("data/op0.mp4").unlink()
    options = OPTIONS | {"signals": "action", "model": run, "test": "op2", "steps": 3}
    result = medosjepa.finetune("data", without="robot", **options)
    assert "have no video, only signals: op0" in " ".join(result.warnings)
    model = medosjepa.load(result.model)
    assert "action" not in model.config.vocabulary.heads and model.config.vocabulary.signals
    assert all(each.isfinite().all() for each in model.state_dict().values())
    assert torch.isfinite(torch.tensor(result.metrics["step_accuracy"]))
    exported = command.json("export", result.model, "--format", "onnx")
    assert exported["largest_difference"] < 1e-3 and "'frame' is (32, 32, 3)" in exported["usage"]
    with pytest.raises(medosjepa.UserError, match="op0 has no video"):
        medosjepa.finetune("data", freeze=False, out="other", **options)
