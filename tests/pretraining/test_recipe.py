import re
from importlib import resources
from itertools import product
from pathlib import Path

import pytest
import torch
import yaml

import medosjepa
from medosjepa import ModelConfig
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Silent, WarningRecorder
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.presets import PRESETS, Preset
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.formats.runs import record_to_resume
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining import scaling, trial
from medosjepa.pretraining.data.loader import random_batch
from medosjepa.pretraining.loss import pretraining_losses
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.pretraining.run import Choices, PretrainRun
from medosjepa.pretraining.scaling import steps_for, with_scaled_rates
from medosjepa.training.run_folder import RunFolder

from ..samples import MICRO, AtStep, Killed, kill


def stored_config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_the_length_follows_the_footages_worth_and_the_batch():
    base = recipe_config("base")
    assert [steps_for(base, worth) for worth in (360, 36_000)] == [500, 11_200]
    assert steps_for(recipe_config("base", {"batch_size": 128}), 36_000) == 5600


def test_a_run_without_a_length_states_its_own_and_keeps_it(
    prepared, micro_preset, monkeypatch, tmp_path
):
    monkeypatch.setattr(trial, "_ESTIMATE_SECONDS", 0)
    observer = AtStep(1, kill)
    notes = []
    observer.note = notes.append
    options = {"preset": micro_preset, "settings": {"epochs": 600, "checkpoint_every": 1}}
    with pytest.raises(Killed):
        medosjepa.pretrain(prepared, out="run", observer=observer, **options)
    # 11.4 seconds that are not held out, drawn 600 times each, in batches of 8 frames.
    stated = r"For 11 seconds of footage of 4 patients the run has 900 steps, which should take "
    assert any(re.match(stated, note) for note in notes)
    monkeypatch.setattr(scaling, "MIN_STEPS", 2000)
    with pytest.raises(Killed):
        medosjepa.pretrain(prepared, out="run", observer=AtStep(2, kill), **options)
    assert stored_config(tmp_path / "run")["steps"] == 900


def test_the_learning_rates_follow_the_batch_unless_they_are_set(prepared, micro_preset):
    base = Preset.read("base", PretrainConfig)
    config = with_scaled_rates(recipe_config(base, {"batch_size": 256}), base, ())
    assert (config.learning_rate, config.head_learning_rate) == (6e-4, 1.2e-3)
    options = {"preset": micro_preset, "steps": 1, "settings": {"learning_rate": 1e-4}}
    first = medosjepa.pretrain(prepared, out="run", batch_size=2, **options)
    stored = stored_config(first.out)
    assert (stored["learning_rate"], stored["head_learning_rate"]) == (1e-4, 1e-3)


@pytest.mark.parametrize("preset", ["small", "base"])
def test_large_presets_drop_paths_and_read_many_clips(preset):
    config = recipe_config(preset)
    assert config.drop_path > 0 and config.content_frames <= 8 * config.clips_per_read


@pytest.mark.parametrize("views", ["salient", "random"])
def test_drop_path_skips_deep_branches_most_and_keeps_their_mean(views, device):
    settings = {"drop_path": 0.5, "data.views": views, "data.content_frames_per_pair": 64}
    config = recipe_config("tiny", MICRO, settings, {"loss.flow": 0})
    batch = random_batch(config, device)
    shallow, deep = batch.drop_path.unbind(2)
    assert shallow.unique().tolist() == [1] and deep.unique().tolist() == [0, 2]
    assert deep.mean().item() == pytest.approx(1, abs=0.15)

    model = MCJEPA(config.model).to(device)
    factors = torch.ones_like(batch.drop_path)
    factors[:, :, 1, 1] = 0
    pretraining_losses(model, batch._replace(drop_path=factors), config, 0)["loss"].backward()
    last = model.encoder.vit.blocks[1]
    assert last.attn.qkv.weight.grad.any() and not last.mlp.fc1.weight.grad.any()


def test_a_teachers_recipe_wins_over_that_of_the_start_and_never_blurs_the_student():
    start = ModelConfig(image_size=224, depth=12)
    config = recipe_config("tiny", start=start, teacher=ModelConfig(image_size=64))
    assert (config.adapt.trained_blocks, config.loss.focus) == (None, 30)
    assert (config.frame_size, config.largest_frame_size) == (64, 224)


def test_tinys_recipe_for_random_weights_is_not_laid_on_a_public_vit():
    def recipe(config):
        return config.muon, config.model.global_matching, config.data.long_share > 0

    public = ModelConfig(image_size=224, depth=12).without_heads()
    assert recipe(recipe_config("tiny")) == (True, False, False)
    assert recipe(recipe_config("tiny", teacher=public)) == (True, False, False)
    assert recipe(recipe_config("tiny", start=public)) == (False, True, True)
    assert recipe(recipe_config("Tiny", start=public, guard_start=False)) == (False, True, True)
    assert recipe(recipe_config("tiny", {"muon": True}, start=public)) == (True, True, True)
    assert recipe(recipe_config("tiny", start=recipe_config("tiny").model)) == (False, False, False)


def test_a_models_own_settings_do_not_contradict_it():
    start = recipe_config("tiny").model
    assert start.position_grid is None
    assert recipe_config("tiny", {"model": start.model_dump()}, start=start).model == start
    with pytest.raises(UserError, match="position_grid is set to 4"):
        recipe_config("tiny", {"model": start.model_dump() | {"image_size": 64}}, start=start)


def copy_of(name):
    path = Path("copy.yaml")
    path.write_bytes((resources.files("medosjepa.presets") / f"{name}.yaml").read_bytes())
    return path


def resolved(name, overrides, **models):
    """A run's config and the settings that no fitting may change, or else its refusal."""
    preset = Preset.read(name, PretrainConfig)
    user_keys = preset.user_keys(overrides)
    try:
        config = recipe_config(preset, overrides, **models)
    except UserError as error:
        return str(error)
    return with_scaled_rates(config, preset, user_keys), user_keys


@pytest.mark.parametrize("name", PRESETS)
def test_a_copy_of_a_preset_resolves_like_its_original(name):
    copy = copy_of(name)
    public = ModelConfig(image_size=224, patch_size=14, depth=12).without_heads()
    starts = (None, public, recipe_config("tiny").model, recipe_config("mini").model)
    cases = product(starts, (True, False), (None, public), ({}, {"batch_size": 24}))
    for start, guard_start, teacher, overrides in cases:
        models = {"start": start, "guard_start": guard_start, "teacher": teacher}
        assert resolved(copy, overrides, **models) == resolved(name, overrides, **models)
    assert Preset.read(copy, FinetuneConfig) == Preset.read(name, FinetuneConfig)


def test_a_copied_size_is_fitted_to_the_gpu_and_a_users_own_file_is_not(monkeypatch):
    def halve_unless_fixed(config, _device, user_keys, *_):
        fitted = config.batch_size if "batch_size" in user_keys else config.batch_size // 2
        return config.model_copy(update={"batch_size": fitted})

    def batch_and_rate(preset):
        recorder = WarningRecorder(Silent())
        folder = RunFolder(Path("run"), "pretrain", record_to_resume)
        choices = Choices(preset, None, None)
        run = PretrainRun(folder, choices, None, None, torch.device("cuda"), recorder)
        run.configure(Preset.read(preset, PretrainConfig), {}, has_videos=True)
        return run._config.batch_size, run._config.learning_rate

    monkeypatch.setattr("medosjepa.pretraining.run.fit_to_gpu", halve_unless_fixed)
    monkeypatch.setattr(PretrainRun, "_announce", lambda *_: None)
    assert batch_and_rate(copy_of("base")) == batch_and_rate("base") == (32, 2.12e-4)
    Path("own.yaml").write_text("batch_size: 32")
    assert batch_and_rate("own.yaml") == (32, 1e-3)


def test_a_recipe_wins_over_a_size_but_not_over_a_users_own_file():
    public = ModelConfig(image_size=224, depth=12).without_heads()
    Path("own.yaml").write_text("loss: {content: 0.7}")
    Path("size.yaml").write_text("recipe: short\nloss: {content: 0.7}")
    assert recipe_config("own.yaml", start=public).loss.content == 0.7
    assert recipe_config("size.yaml", start=public).loss.content == 0.1
    from_random = recipe_config("size.yaml")
    assert (from_random.loss.content, from_random.muon) == (0.7, True)


@pytest.mark.parametrize("recipe", ["adapt", "../tiny", "[short]", ""])
def test_a_size_names_a_recipe_for_random_weights(recipe):
    Path("size.yaml").write_text(f"recipe: {recipe}")
    with pytest.raises(UserError, match="must be scratch or short"):
        recipe_config("size.yaml")


def test_adapting_with_no_teacher_warns_that_nothing_holds_the_vit(prepared, run, micro_preset):
    def warnings(out, settings):
        options = {"init": run, "preset": micro_preset, "steps": 0, "settings": settings}
        return " ".join(medosjepa.pretrain(prepared, out=out, **options).warnings)

    assert "nothing holds the ViT" in warnings("random", {"data.views": "random"})
    assert "nothing holds the ViT" not in warnings("salient", {})


def test_every_block_adapts_and_a_small_preset_affords_that_by_smaller_frames():
    public = ModelConfig(image_size=224, patch_size=14, depth=12).without_heads()
    configs = [recipe_config(name, start=public) for name in ("tiny", "small")]
    assert [(each.adapt.trained_blocks, each.scene_size) for each in configs] == [
        (None, 168),
        (None, 224),
    ]
    assert recipe_config("tiny", {"model.image_size": 336}, start=public).scene_size == 336
    with pytest.raises(UserError, match=r"loss\.gram holds the ViT"):
        recipe_config("tiny", {"loss.distil": 10}, start=public)
    with pytest.raises(UserError, match=r"takes the place of loss\.gram"):
        recipe_config("tiny", {"loss.gram": 10}, teacher=public)
