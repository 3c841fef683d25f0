import re

import pytest
import torch
import yaml

import medosjepa
from medosjepa import ModelConfig
from medosjepa.core.errors import UserError
from medosjepa.core.settings.loading import flatten, read_packaged
from medosjepa.formats.settings import CHANGED_DEFAULTS, FORMAT_1_RECIPE
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining import scaling, trial
from medosjepa.pretraining.data.batches import random_batch
from medosjepa.pretraining.loss import pretraining_losses
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.pretraining.scaling import steps_for, with_scaled_rates

from ..samples import MICRO, AtStep, Killed, kill


def stored_config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_the_length_follows_the_hours_and_the_batch():
    base = recipe_config("base")
    assert [steps_for(base, hours) for hours in (0.1, 10, 200)] == [500, 11_200, 225_000]
    assert steps_for(recipe_config("base", {"batch_size": 128}), 200) == 112_500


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
    # 12 seconds, drawn 600 times each, in batches of 8 frames.
    stated = r"For 12 seconds of footage the run has 900 steps, which should take roughly \d+ \w+\."
    assert any(re.match(stated, note) for note in notes)
    monkeypatch.setattr(scaling, "MIN_STEPS", 2000)
    with pytest.raises(Killed):
        medosjepa.pretrain(prepared, out="run", observer=AtStep(2, kill), **options)
    assert stored_config(tmp_path / "run")["steps"] == 900


def test_the_learning_rates_follow_the_batch_unless_they_are_set(prepared, micro_preset):
    config = with_scaled_rates(recipe_config("base", {"batch_size": 256}), "base", ())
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


@pytest.mark.parametrize("name", ["tiny", "adapt"])
def test_a_run_of_format_1_overrules_all_that_these_presets_have_gained(name):
    assert flatten(read_packaged(name)).keys() <= {*FORMAT_1_RECIPE, *CHANGED_DEFAULTS}
