import pytest

from medosjepa import UserError
from medosjepa.core.settings.loading import parse_assignments
from medosjepa.core.settings.presets import Preset
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.training.schedule import progress_of, rate_factor


def from_file(tmp_path, content):
    (tmp_path / "preset.yaml").write_bytes(content)
    return recipe_config(tmp_path / "preset.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_preset_file_is_read_as_it_was_meant(tmp_path, encoding):
    text = "learning_rate: 3e-4\r\n\r\nbatch_size: 010\r\nloss:\r\nmodel:\r\n  depth: 2\r\n"
    config = from_file(tmp_path, text.encode(encoding))
    assert (config.learning_rate, config.batch_size, config.model.depth) == (3e-4, 10, 2)


def test_a_count_may_have_an_exponent(tmp_path):
    config = from_file(tmp_path, b"steps: 2.5e4\nlog_every: 1E+2\nmax_minutes: 1.500")
    assert (config.steps, config.log_every, config.max_minutes) == (25_000, 100, 1.5)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"steps: 1\nsteps: 2", "line 2: steps is set twice"),
        (b"steps: 20.000", "steps cannot be 20.000. A count has no decimal mark"),
        (b"model: {depth: 1.25e1}", "model.depth cannot be 12.5"),
        (b"Batch_Size: 4", "Did you mean batch_size"),
        (b"depth: 4", "Did you mean model.depth"),
        (b"max_minutes: 1:30", "max_minutes cannot be 1:30"),
        (b"learning_rate: 0,001", "learning_rate cannot be 0,001"),
        (b"learning_rate: nan", "learning_rate cannot be nan"),
        (b"model: {image_size: 100}", "100 must be a multiple of patch_size 16"),
        (b"adapt: {anchor: 10}", "adapt.anchor no longer exists. Remove it"),
        (b"- steps", "must hold lines"),
        (b"\x89PNG\x00", "not YAML"),
        (b"#" * 200_000, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_preset_file_names_the_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        from_file(tmp_path, content)


def test_assignments_change_one_key_and_keep_its_section():
    changes = parse_assignments(["model.depth=2", "model.mean=[0, 0.1, 0.2]"])
    model = recipe_config("mini", changes).model
    assert (model.depth, model.mean, model.patch_size) == (2, (0, 0.1, 0.2), 8)


def test_the_schedule_warms_up_then_falls_by_steps_or_by_time():
    rates = [rate_factor(progress, warmup=0.1) for progress in (0.05, 0.1, 0.55, 1)]
    assert rates == pytest.approx([0.5, 1, 0.505, 0.01])
    assert progress_of(PretrainConfig(steps=None, max_minutes=2), 999, 30) == 0.25
    assert progress_of(PretrainConfig(steps=10, max_minutes=2), 5, 30) == 0.5


def test_a_size_may_name_its_recipe_in_any_letter_case(tmp_path):
    (tmp_path / "size.yaml").write_text("recipe: Short\n")
    assert Preset.read(tmp_path / "size.yaml", PretrainConfig).resolve(PretrainConfig).muon
