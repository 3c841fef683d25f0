import pytest
import torch
import yaml

import medosjepa
from medosjepa.weights.store import read_card

from ..public_models import timm_folder
from ..samples import MICRO, AtStep, Killed, kill, log_rows, same_weights

CHEAP = {key: value for key, value in MICRO.items() if key not in ("model", "data")} | {
    "model": {"flow_width": 16, "refiner_width": 8, "projector_width": 32},
    "data": {"content_frames_per_pair": 2, "reads_per_pair": 1, "crop_size": 42, "view_size": 42},
}


@pytest.fixture
def public(tmp_path):
    return timm_folder("vit_small_patch14_reg4_dinov2", tmp_path / "public")


@pytest.fixture
def adapt(prepared, public, tmp_path):
    (tmp_path / "cheap.yaml").write_text(yaml.safe_dump(CHEAP))

    def call(out="run", device="cpu", **options):
        options = {"init": "public", "preset": "cheap.yaml", "steps": 4} | options
        return medosjepa.pretrain(prepared, out=out, device=str(device), **options)

    return call


def changed_weights(result, start):
    weights = medosjepa.load(result.model).encoder.vit.state_dict()
    return {name for name, now in weights.items() if not torch.equal(now, start.state_dict()[name])}


def test_the_vit_waits_for_the_new_heads_and_then_moves(adapt, public, device):
    options = {"settings": {"adapt.frozen_share": 0.5, "checkpoint_every": 1}, "device": device}
    with pytest.raises(Killed):
        adapt(observer=AtStep(2, kill), **options)
    waiting = medosjepa.load("unfinished:run")
    start = medosjepa.load("run/start.safetensors")
    assert torch.equal(waiting.encoder.vit.pos_embed, public.pos_embed)
    assert not torch.equal(waiting.content_head[0].weight, start.content_head[0].weight)
    result = adapt(**options)
    assert {"blocks.0.ls1.gamma", "norm.weight"} <= changed_weights(result, public)
    assert "start" in result.baselines
    assert read_card(result.model).started_from == "a public model's files"


def test_an_adapted_run_resumes_exactly_and_only_from_the_same_start(adapt, tmp_path):
    options = {"steps": 6, "settings": {"adapt.frozen_share": 0.5, "checkpoint_every": 2}}
    unbroken = adapt("unbroken", **options)
    for step in (3, 5):  # before the ViT has optimiser state, and after
        with pytest.raises(Killed):
            adapt(observer=AtStep(step, kill), **options)
    assert same_weights(adapt(**options).model, unbroken.model)
    timm_folder("vit_small_patch14_reg4_dinov2", tmp_path / "public")
    with pytest.raises(medosjepa.UserError, match="started from another model"):
        adapt(**options)


def test_only_the_last_blocks_train_if_asked(adapt, public):
    changed = changed_weights(adapt(settings={"adapt.trained_blocks": 1}), public)
    assert {name.split(".attn")[0] for name in changed if ".attn" in name} == {"blocks.1"}
    assert "pos_embed" not in changed
    assert not changed_weights(adapt("frozen", settings={"adapt.trained_blocks": 0}), public)


def test_the_start_holds_the_patch_tokens_near_it(adapt):
    def drift(weight):
        settings = {"loss.gram": weight, "learning_rate": 1e-3}
        return log_rows(adapt(str(weight), steps=10, settings=settings).out)[-1]["gram"]

    assert 0 < drift(1e3) < 0.6 * drift(1e-6)


def test_an_earlier_run_is_taken_whole_with_the_videos_that_it_saw(adapt, run):
    result = adapt(init=run, steps=0, preset="mini")
    assert same_weights(run / "model.safetensors", result.model)
    before = read_card(run)
    after = read_card(result.model)
    assert (after.video_hashes, after.trained_heads) == (before.video_hashes, before.trained_heads)


@pytest.mark.parametrize(
    ("settings", "terms"),
    [
        ({"loss.flow": 0}, {"vicreg", "focus"}),
        ({"loss.flow": 0, "loss.content": 0}, {"focus"}),
    ],
)
def test_the_start_is_guarded_whichever_objectives_are_left(adapt, settings, terms):
    last = log_rows(adapt(steps=2, settings=settings).out)[-1]
    assert last.keys() & {"vicreg", "focus"} == terms


def test_a_salience_head_that_the_vit_has_left_behind_is_not_trained(adapt, run):
    result = adapt(init=run, steps=1, preset="mini", batch_size=2, settings={"loss.salience": 0})
    assert read_card(result.out).trained_heads == ["flow", "content"]


def test_a_setting_that_the_start_cannot_have_is_refused(adapt):
    with pytest.raises(medosjepa.UserError, match=r"model\.depth is set to 3.* has 2"):
        adapt(settings={"model.depth": 3})
    with pytest.raises(medosjepa.UserError, match="at which a --teacher sees frames"):
        adapt(settings={"data.frame_size": 112})
