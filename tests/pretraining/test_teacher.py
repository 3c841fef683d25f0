import pytest
import torch
from safetensors.torch import load_file

import medosjepa
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.encoder import Tokens
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.salience import SalienceHead
from medosjepa.pretraining.adaptation import Adaptation
from medosjepa.pretraining.data.views import Taught
from medosjepa.pretraining.objectives.teacher import WhitenedTargets, start_terms
from medosjepa.weights.store import read_card

from ..public_models import timm_folder
from ..samples import MICRO, AtStep, Killed, kill, log_rows, same_weights


@pytest.fixture
def distil(prepared, micro_preset, tmp_path):
    """The teacher differs from the student in its width, patches and image size."""
    timm_folder("vit_small_patch14_reg4_dinov2", tmp_path / "public")

    def call(out="run", videos=prepared, device="cpu", **options):
        options = {"teacher": "public", "preset": micro_preset, "steps": 4} | options
        return medosjepa.pretrain(videos, out=out, device=str(device), **options)

    return call


def test_the_cls_tokens_target_is_the_salient_patches_less_the_mean_plus_half_the_scene():
    patches = torch.tensor([[8.0, 0], [0, 0], [0, 4], [0, 4]]).view(1, 2, 2, 2)
    start = Taught(torch.tensor([[2.0, 6]]), patches, torch.ones(1, 2, 2))
    attention = torch.tensor([[[1.0, 0], [0, 0]]])

    def focus(cls_token, attention):
        return start_terms(Tokens(cls_token, patches), start, attention, None)["focus"]

    assert focus(torch.tensor([[7.0, 1]]), attention) == 0
    assert focus(start.cls, attention) == pytest.approx(25 / 12)
    assert focus(start.cls, None) == 0


def test_gram_anchoring_holds_the_similarities_of_seen_patches_and_not_their_values():
    patches = torch.randn(2, 3, 3, 8)
    start = Taught(torch.zeros(2, 8), patches, torch.ones(2, 3, 3))
    corner = torch.zeros(2, 3, 3)
    corner[:, 0, 0] = 1

    def gram(tokens, start=start, hidden=None):
        return start_terms(Tokens(start.cls, tokens), start, None, hidden)["gram"]

    assert gram(3 * patches @ torch.linalg.qr(torch.randn(8, 8)).Q) < 1e-10
    changed = patches.lerp(-patches, corner[..., None])
    assert gram(changed) > 0.01
    assert gram(changed, hidden=corner) == gram(changed, start._replace(seen=1 - corner)) == 0


def test_the_start_teaches_its_own_tokens_however_the_model_moves(device):
    config = build_config(PretrainConfig, MICRO, {"loss.focus": 1})
    model = MCJEPA(config.model).to(device)
    frames = torch.randint(256, (2, 3, 32, 32), device=device)
    expected = model.encode(frames / 255).detach()
    teach = Adaptation(model, config).teach
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    torch.testing.assert_close(teach(frames).cls, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(model.encode(frames / 255), expected, atol=0.01)


def test_a_teachers_leading_components_get_unit_variance_and_the_rest_are_dropped(device):
    heads = WhitenedTargets(8, 32).to(device)
    salience = SalienceHead(32).to(device)
    deviations = torch.tensor([30.0, 10, 5, 2, *[0.1] * 28], device=device)
    tokens = 7 + torch.randn(20, 8, 8, 32, device=device) * deviations
    heads.fit([Tokens(None, each) for each in tokens.split(4)], salience)
    whitened = heads.whitened(tokens).flatten(0, 2).cpu()
    torch.testing.assert_close(whitened.T.cov(), torch.eye(4), atol=1e-3, rtol=0)
    assert whitened.mean(0).abs().max() < 1e-3 and heads.whitening[4:].abs().max() < 0.01
    assert salience.training and not salience.mean.any()
    heads.fit([Tokens(None, torch.ones_like(tokens))], salience)
    assert heads.whitened(tokens).isfinite().all()


def test_a_student_learns_its_teachers_tokens_and_stays_the_presets_model(distil, run, device):
    # Reframing blurs the targets, and so would lower their variance.
    # These clips are too short to teach order, whose runs of one patient only slow the rest.
    settings = {"head_learning_rate": 0.01, "data.reframing": 0, "loss.order": 0}
    result = distil(steps=30, settings=settings, device=device)
    first, last = (log_rows(result.out)[index] for index in (1, -1))
    assert last["focus"] < first["focus"] / 2
    assert last["distil"] < 0.85  # the targets are whitened, so a constant guess scores about 1
    assert load_file(result.model).keys() == load_file(run / "model.safetensors").keys()
    card = read_card(result.out)
    assert (card.started_from, card.taught_by) == (None, "a public model's files")


def test_a_student_resumes_exactly_and_only_with_the_same_teacher(distil, tmp_path):
    # The teacher's frames are then replaced after four steps, and the run resumes at the sixth.
    settings = {"checkpoint_every": 6, "drop_path": 0.5, "data.content_frames_per_pair": 1}
    settings |= {"data.shuffled_clips": 24}
    options = {"settings": settings, "steps": 8}
    unbroken = distil("unbroken", **options)
    with pytest.raises(Killed):
        distil(observer=AtStep(7, kill), **options)
    with pytest.raises(medosjepa.UserError, match="Repeat its --teacher"):
        distil(teacher=None, **options)
    assert same_weights(distil(**options).model, unbroken.model)
    timm_folder("vit_small_patch14_reg4_dinov2", tmp_path / "public")
    with pytest.raises(medosjepa.UserError, match="another --teacher"):
        distil(**options)


def test_a_student_counts_as_having_seen_its_teachers_videos(distil, run, videos):
    result = distil(teacher=run, videos=videos / "case0.mp4", steps=1)
    assert read_card(result.out).video_hashes == read_card(run).video_hashes


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"teacher": None, "settings": {"loss.focus": 1}}, "need a teacher"),
        ({"teacher": "starter"}, "nothing to teach"),
        ({"settings": {"data.views": "random"}}, "data.views=salient"),
        ({"settings": {"data.frame_size": 64}}, "teacher's patch size, 14"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused(distil, options, cause):
    with pytest.raises(medosjepa.UserError, match=cause):
        distil(**options)
