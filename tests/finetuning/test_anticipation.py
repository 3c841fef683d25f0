"""A model that was trained on steps alone: any start, forecasts, hindsight and streams."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import medosjepa
from medosjepa.core.storage.csv_files import csv_bytes
from medosjepa.medos.calibration import Calibration
from medosjepa.synthetic.episodes import GeneratedEpisode
from medosjepa.video.tensors import to_tensor

from ..samples import save_image

SECONDS = 30
HEADS = {"fast_width": 32, "slow_width": 32, "world_width": 16, "state_width": 8}


class Plain(GeneratedEpisode):
    """A dry episode on one background, in which an almost untrained encoder can see the tool."""

    def __init__(self, seed, bleed_at=np.inf):
        super().__init__(seed, SECONDS, bleed_at)
        self._scene = GeneratedEpisode(0, SECONDS)._scene

    def _tool(self, time, tip_mm):
        return replace(super()._tool(time, tip_mm), radius=0.15)


def save_frames(folder, episode, times, fps=1):
    folder.mkdir(parents=True)
    for time in times:
        save_image(folder / f"{round(fps * (time - times[0]))}.png", episode.image(time))
    return folder


def column(path, name):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [row[name] for row in csv.DictReader(file)]


def true_steps(episode, times):
    return [episode.row(time)["step"] for time in times]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, run):
    root = tmp_path_factory.mktemp("steps")
    for seed in range(7):
        episode = Plain(seed)
        save_frames(root / f"data/op{seed}", episode, range(SECONDS))
        (root / f"data/op{seed}.csv").write_bytes(csv_bytes(episode.intervals()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEDOSJEPA_CACHE", str(root / "cache"))
        patch.setattr("medosjepa.finetuning.testing._CLIP_SECONDS", 3)
        patch.setattr("medosjepa.finetuning.held_out.inner_folds._MIN_STEPS", 40)
        options = {"steps": 120, "batch_size": 32, "settings": {"heads": HEADS}, "device": "cpu"}
        return medosjepa.finetune(
            root / "data", model=run, out=root / "run", test="op5,op6", **options
        )


def test_steps_are_recognised_from_any_point_and_forecast(tuned):
    scores = tuned.metrics
    majority = tuned.baselines["majority"]
    for key in ("", "_offline", "_no_start", "_clips"):
        assert scores[f"step_accuracy{key}"] > majority[f"step_accuracy{key}"] + 20, key
    assert scores["next_step_accuracy"] > majority["next_step_accuracy"] + 20
    assert scores["remaining_mae"] < 0.7 * majority["remaining_mae"]
    assert scores["step_ece"] < 0.25
    assert scores["anticipation_wmae_2"] < 0.5 * majority["anticipation_wmae_2"]
    assert "rollout_error" in tuned.baselines["shuffled_actions"]
    calibration = medosjepa.load(tuned.model).calibration
    assert calibration["temperature"] != Calibration()["temperature"]


def test_a_single_picture_is_judged(tuned):
    model = medosjepa.load(tuned.model)
    episode = Plain(5)
    output = model(to_tensor([episode.image(time) for time in range(SECONDS)], model.device))
    named = np.array(model.config.vocabulary.steps)[output.step_logits.argmax(1)]
    assert (named == true_steps(episode, range(SECONDS))).mean() > 0.5
    assert output.heatmap is None and output.salience.shape == (SECONDS, 1, 4, 4)


def test_predict_assumes_no_start_unless_it_is_given(tuned, command):
    clip = save_frames(Path("clip"), Plain(5), range(SECONDS - 2, SECONDS))

    def first_step(*flags):
        out = command.json(
            "predict", clip, "-m", tuned.model, "--device", "cpu", "--folder-fps", 1, *flags
        )["out"]
        return float(column(Path(out), "step:expose")[0])

    # The picture alone may mislead this weak encoder, so only the odds' ratios are judged.
    shares = [first_step("--starts-at", "0:28"), first_step(), first_step("--starts-at", "0")]
    late, unknown, at_start = (share / (1 - share + 1e-6) for share in shares)
    assert 10 * late < unknown < at_start / 10
    for time, cause in (("soon", "is no time"), ("-5", "is no time"), ("99:00:00", "48 hours")):
        assert cause in command.refusal(
            "predict", clip, "-m", tuned.model, "--folder-fps", 1, f"--starts-at={time}"
        )


def test_offline_looks_ahead_and_repeats_the_tests_score(tuned):
    episode = Plain(5)
    save_frames(Path("archive/op5"), episode, range(SECONDS))
    options = {"model": tuned.model, "out": "results", "starts_at": 0, "device": "cpu"}
    (online,) = medosjepa.predict("archive", folder_fps=1, **options).videos
    before = column(online.predictions, "step:dissect")
    (offline,) = medosjepa.predict(
        "archive", folder_fps=1, offline=True, overlay="o.mp4", **options
    ).videos
    assert not offline.cached and column(offline.predictions, "step:dissect") != before
    is_right = np.equal(column(offline.predictions, "step"), true_steps(episode, range(SECONDS)))
    assert 100 * is_right.mean() == pytest.approx(tuned.videos["op5"]["step_accuracy_offline"])


def test_surprise_peaks_at_an_unplanned_bleed(tuned):
    for seed, second in ((5, 11), (6, 19)):
        episode = Plain(seed, bleed_at=second - 1)
        folder = save_frames(Path(f"bleed{seed}"), episode, range(SECONDS))
        out = medosjepa.predict(folder, folder_fps=1, model=tuned.model, device="cpu").out
        assert np.array(column(out, "surprise"), float).argmax() == second


def test_a_stream_gives_predicts_answers_whatever_comes_between_its_samples(tuned, device):
    episode = Plain(5)
    folder = save_frames(Path("op"), episode, range(8))
    out = medosjepa.predict(
        folder, folder_fps=1, model=tuned.model, starts_at=3, device=str(device)
    ).out
    model = medosjepa.load(tuned.model).to(device)
    stream = model.stream(starts_at=3)
    outputs = [stream(episode.image(frame / 2), frame / 2) for frame in range(16)]
    assert [each.is_sample for each in outputs] == [True, False] * 8
    assert outputs[1].step is outputs[0].step and outputs[1].risk is None
    assert outputs[1].salience is outputs[0].salience and outputs[1].time == 0.5
    streamed = [[each.step[0], each.surprise, each.remaining] for each in outputs[::2]]
    names = ("step:clip", "surprise", "remaining_minutes")
    predicted = np.array([column(out, name) for name in names], float).T
    np.testing.assert_allclose(streamed, predicted, atol=0.02)

    assert stream(torch.rand(3, 50, 40)).time == 8.5
    for arguments in ([episode.image(0), 2], [episode.image(0) / 255], [episode.image(0), 10, [1]]):
        with pytest.raises(medosjepa.UserError):
            stream(*arguments)


@pytest.mark.parametrize("part", ["motion", "memory", "system2", "world_model"])
def test_sparse_frames_set_the_rate_and_each_part_can_be_left_out(run, part):
    for seed in range(2):
        save_frames(Path(f"data/op{seed}"), GeneratedEpisode(seed, 16), range(0, 16, 4))
        Path(f"data/op{seed}.csv").write_text("time,step\n0,a\n8,b\n")
    settings = {"heads": HEADS | {part: 0}}
    result = medosjepa.finetune("data", model=run, steps=2, settings=settings, device="cpu")
    model = medosjepa.load(result.model)
    assert model.config.vocabulary.sample_rate == 0.25
    parts = {"system2": model.system2, "world_model": model.world}
    assert [name for name, each in parts.items() if each is None] == (
        {"memory": ["system2"]}.get(part, [part] if part in parts else [])
    )
    assert "next_step_accuracy" in result.metrics


def test_a_trial_run_is_calibrated_once_when_it_is_extended(run, monkeypatch):
    monkeypatch.setattr("medosjepa.finetuning.held_out.inner_folds._MIN_STEPS", 3)
    monkeypatch.setattr("medosjepa.finetuning.held_out.teaching._MIN_STEPS", 2)
    for seed in range(3):
        save_frames(Path(f"data/op{seed}"), Plain(seed), range(4))
        Path(f"data/op{seed}.csv").write_text("time,step\n0,early\n2,late\n")

    def calibration_after(steps):
        options = {"batch_size": 4, "settings": {"heads": HEADS}, "device": "cpu"}
        result = medosjepa.finetune("data", model=run, test="op2", steps=steps, **options)
        return medosjepa.load(result.model).calibration.state_dict()

    assert not calibration_after(2)["is_fitted"]
    assert (fitted := calibration_after(3))["is_fitted"]
    monkeypatch.setattr("medosjepa.finetuning.task.fit_on_inner_folds", None)
    assert calibration_after(4) == fitted


def test_a_folders_forecasts_from_before_they_agreed_are_made_again(tuned):
    save_frames(Path("archive/op5"), Plain(5), range(2))

    def is_reused():
        options = {"model": tuned.model, "out": "results", "folder_fps": 1, "device": "cpu"}
        return medosjepa.predict("archive", **options).videos[0].cached

    assert [is_reused(), is_reused()] == [False, True]
    path = Path("results/op5/.predictions.json")
    record = json.loads(path.read_text())
    model_video_rate_episode = " ".join(record["inputs"].split()[:4])
    path.write_text(json.dumps(record | {"inputs": model_video_rate_episode}))
    assert not is_reused()


def test_float64_pictures_give_float32s_answers(tuned):
    model = medosjepa.load(tuned.model)
    pictures = to_tensor([Plain(5).image(time) for time in (0, 1)], model.device)
    for answer in (
        model.belief_state,
        model.backbone.encode,
        lambda pair: model.backbone.flow(pair[:1], pair[1:], "fast"),
    ):
        assert torch.equal(answer(pictures.double()), answer(pictures))
