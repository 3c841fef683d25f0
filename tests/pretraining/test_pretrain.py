import os
import shutil
import signal
from statistics import fmean

import pytest
import torch
from filelock import FileLock

import medosjepa
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.data.loader import pretraining_batches
from medosjepa.pretraining.data.sampler import TextureSampler
from medosjepa.pretraining.loss import pretraining_losses
from medosjepa.pretraining.validation import diagnose
from medosjepa.weights.store import read_card

from ..samples import (
    MICRO,
    AtStep,
    Killed,
    kill,
    log_rows,
    panning,
    same_weights,
    save_image,
    save_video,
    scene_frames,
)


@pytest.fixture
def train(prepared, micro_preset):
    def call(out="run", videos=prepared, device="cpu", **options):
        return medosjepa.pretrain(
            videos, out=out, preset=micro_preset, device=str(device), **options
        )

    return call


@pytest.mark.whole_run
def test_a_short_run_learns_motion_in_the_vit_and_content(train, device, tmp_path):
    # A few scenes span only a few directions, which would pass for a collapse.
    (tmp_path / "scenes").mkdir()
    for seed in range(12):
        save_video(tmp_path / f"scenes/case{seed}.mp4", scene_frames(seed, 40))
    settings = {"data.content_frames_per_pair": 8, "data.max_jump": 0.35, "learning_rate": 2e-3}
    settings |= {"data.reads_per_pair": 0.25, "refiner.finest_stride": 8, "data.long_share": 0}
    result = train(
        videos=tmp_path / "scenes", steps=160, batch_size=8, settings=settings, device=device
    )
    learned = result.metrics
    untrained = result.baselines["untrained"]
    assert learned["epe_patch_grid"] < 0.6 * result.baselines["zero_flow"]["epe"]
    # Even random tokens match across a warp, so the untrained model is well ahead of zero flow.
    assert learned["epe_patch_grid"] < 0.9 * untrained["epe_patch_grid"]
    rows = log_rows(result.out)
    # One row is too noisy to hold on a GPU, which draws other random numbers.
    assert fmean(row["vicreg"] for row in rows[-10:]) < 0.9 * rows[1]["vicreg"]
    assert not result.warnings


def test_the_refiner_learns_to_follow_known_motion(device):
    """It overfits one batch, because on new ones a short run gains less than seeds differ."""
    config = build_config(PretrainConfig, MICRO, {"loss.content": 0, "data.generated": True})
    model = MCJEPA(config.model).to(device).requires_grad_(False)
    optimiser = torch.optim.Adam(model.refiner.requires_grad_().parameters(), 5e-3)
    batch, _ = next(pretraining_batches(TextureSampler(config), config, device, 0))
    errors = []
    for _ in range(30):
        terms = pretraining_losses(model, batch, config, progress=0)
        optimiser.zero_grad()
        terms["loss"].backward()
        optimiser.step()
        errors.append(terms["known_motion"].item())
    assert min(errors[-5:]) < 0.6 * errors[0]


@pytest.mark.parametrize(
    ("loss", "width", "term"),
    [("flow", "flow_width", "photometric"), ("content", "projector_width", "vicreg")],
)
def test_either_head_can_be_left_out(train, loss, width, term, device):
    result = train(steps=2, settings={f"loss.{loss}": 0, f"model.{width}": 0}, device=device)
    assert {"photometric", "vicreg"} - set(log_rows(result.out)[-1]) == {term}
    assert ("epe" in result.metrics) == ("zero_flow" in result.baselines) == (loss != "flow")
    assert read_card(result.out).trained_heads == (
        ["content"] if loss == "flow" else ["flow", "salience"]
    )


def test_the_run_folder_holds_all_that_it_should(run):
    assert set(log_rows(run)[-1]) >= {
        *("loss", "photometric", "smoothness", "backward", "feature_prediction", "known_motion"),
        *("vicreg", "invariance", "variance", "covariance", "data_wait_share"),
        "salience",
        *("embedding_spread", "effective_rank", "epe", "epe_patch_grid"),
    }
    assert [path.name for path in sorted((run / "previews").iterdir())] == [
        "flow-0000000.png",
        "flow-0000006.png",
    ]
    card = read_card(run)
    assert (card.steps, len(card.video_hashes)) == (6, 4)
    assert card.trained_heads == ["flow", "content", "salience"]
    assert not any(b"case0" in path.read_bytes() for path in run.rglob("*") if path.is_file())


def test_a_killed_run_resumes_to_the_same_weights_even_past_a_damaged_checkpoint(train, tmp_path):
    options = {"steps": 9, "settings": {"checkpoint_every": 3}}
    unbroken = train("unbroken", **options)
    with pytest.raises(Killed):
        train(observer=AtStep(8, kill), **options)
    shutil.copytree("run", "damaged")
    assert same_weights(train(workers=1, **options).model, unbroken.model)
    assert [row["step"] for row in log_rows(tmp_path / "run")] == [0, 2, 3, 4, 6, 8, 9]

    newest = tmp_path / "damaged/checkpoints/step-000000006.pt"
    content = bytearray(newest.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 2000] = bytes(2000)
    newest.write_bytes(content)
    with pytest.warns(match="step-000000006.pt is damaged"):
        assert same_weights(train("damaged", **options).model, unbroken.model)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_and_says_how_to_resume(train, signal_number):
    observer = AtStep(2, lambda: os.kill(os.getpid(), signal_number))
    notes = []
    observer.note = notes.append
    with pytest.raises(KeyboardInterrupt, match=r"step 3\. The same command resumes"):
        train(steps=9, observer=observer)
    assert read_card("run").steps == 3
    assert notes[-1].startswith("Stopping")


def test_a_finished_run_is_reported_or_extended_and_never_overwritten(train, videos, tmp_path):
    first = train(steps=2)
    written = first.model.stat().st_mtime_ns
    assert train(steps=2) == train() == first
    for change, difference in [
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"steps": 0}, "it has done 2 steps"),
        ({"videos": videos / "case0.mp4"}, "3 are gone"),
    ]:
        with pytest.raises(medosjepa.UserError, match=difference):
            train(**change)
    assert first.model.stat().st_mtime_ns == written
    assert train(steps=4).steps == read_card("run").steps == 4
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert train(steps=4).finished
    with pytest.raises(medosjepa.UserError, match="no whole checkpoint"):
        train(steps=6)


def test_a_finished_runs_damaged_weights_come_back_from_its_checkpoint(train, tmp_path):
    weights = train(steps=2).model
    whole = shutil.copy(weights, "whole.safetensors")
    os.truncate(weights, weights.stat().st_size // 2)
    assert same_weights(train().model, whole)
    os.truncate(weights, 5000)
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(medosjepa.UserError, match=r"no whole checkpoint.*weights are lost too"):
        train()


def test_a_forgotten_init_is_named(train, run):
    train(steps=1, init=run)
    with pytest.raises(medosjepa.UserError, match="Repeat its --init"):
        train(steps=1)


def test_minutes_are_summed_over_restarts_and_pause_a_run_that_has_steps(train):
    first = train(max_minutes=0.01)
    assert first.finished and first.steps > 0
    assert train(max_minutes=0.01).steps == first.steps
    paused = train("paused", steps=10_000, max_minutes=0.001)
    assert not paused.finished
    seconds_at_pause = log_rows(paused.out)[-1]["seconds"]
    assert train("paused", steps=10_000, max_minutes=0.001).steps > paused.steps
    # The second command trained for at least 0.06 s, and the log rounds to 0.01 s.
    assert log_rows(paused.out)[-1]["seconds"] > seconds_at_pause + 0.045


def test_zero_steps_saves_the_seeds_untrained_model(train):
    first = train("a", steps=0)
    again = train("b", steps=0)
    other = train("c", steps=0, seed=1)
    assert read_card(first.model).trained_heads == []
    assert same_weights(first.model, again.model) and not same_weights(first.model, other.model)


def test_a_runs_config_is_a_preset_that_repeats_it(train, prepared):
    first = train(steps=2, seed=5, settings={"loss.smoothness": 0.25})
    again = medosjepa.pretrain(prepared, out="again", preset="run/config.yaml", device="cpu")
    assert same_weights(first.model, again.model)


def test_a_second_command_on_one_folder_is_refused(train, tmp_path):
    (tmp_path / "run").mkdir()
    with FileLock("run/.lock"), pytest.raises(medosjepa.UserError, match="Another command"):
        train(steps=1)


@pytest.mark.filterwarnings("ignore:A step")
def test_a_run_that_diverges_says_so_and_keeps_good_weights(train, device):
    settings = {"learning_rate": 1e30, "head_learning_rate": 1e30}
    with pytest.raises(medosjepa.TrainingError, match="diverged"):
        train(steps=30, settings=settings, device=device)
    assert all(weight.isfinite().all() for weight in medosjepa.load("unfinished:run").parameters())


def test_a_run_that_collapses_says_so(train, device):
    # This decay erases the ViT's matrices. A huge learning rate collapses it only by chance.
    settings = {"learning_rate": 1e-3, "weight_decay": 1000}
    with pytest.warns(UserWarning):
        result = train(steps=20, settings=settings, device=device)
    assert any("collapsed" in warning for warning in result.warnings)


def test_flow_that_is_worse_than_zero_flow_is_reported():
    first = {"epe": 1, "epe_patch_grid": 9, "epe_zero_flow": 10}
    first |= {"embedding_spread": 0.4, "effective_rank": 20}
    assert diagnose(first, first, PretrainConfig()) == []
    assert "flow has diverged" in diagnose(first | {"epe": 40}, first, PretrainConfig())[0]


def test_frames_a_second_apart_train_with_a_warning(train, tmp_path):
    for number, frame in enumerate(panning(30)):
        save_image(tmp_path / f"root/videos/VID01/{number:06d}.png", frame)
    with pytest.warns(match="a second apart.*teach little flow"):
        result = train(videos=tmp_path / "root", steps=2)
    # Such footage trains content, but gives the salience head no target.
    assert read_card(result.out).trained_heads == ["flow", "content"]
    last = log_rows(result.out)[-1]
    assert "salience" not in last and last["vicreg"] > 0
    assert not medosjepa.load(result.out).salience_head.weight.any()


def test_a_damaged_copy_is_named_also_from_a_worker(train, prepared, tmp_path):
    train(steps=1)
    copy = shutil.copytree(prepared, tmp_path / "copy")
    for part in copy.rglob("*.mp4"):
        part.write_bytes(b"")
    with pytest.raises(medosjepa.UserError, match=r"training copy .* is damaged"):
        train(videos=copy, steps=2, workers=1)
