import pytest
import torch

from medosjepa.compute.ops import resize
from medosjepa.core.settings.config import ModelConfig
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.encoder import SharedEncoder
from medosjepa.pretraining.compression import compress, compression_obstacle, fitting_views

STUDENT = {"image_size": 32, "patch_size": 8, "width": 48, "depth": 2, "heads": 2}
TEACHER = {"image_size": 42, "patch_size": 7, "width": 96, "depth": 3, "heads": 4}


def pictures(count, device):
    return resize(torch.rand(count, 3, 8, 8, device=device), [32, 32])


@torch.no_grad()
def redundant_teacher(**changes):
    """It writes to 40 directions of its stream, with two of its heads and half its MLP channels."""
    teacher = SharedEncoder(ModelConfig(**TEACHER | changes))
    vit = teacher.vit
    directions = torch.randn(40, 96) / 40**0.5
    directions -= directions.mean(1, keepdim=True)

    def written(*shape):
        return torch.randn(*shape, 40) @ directions

    vit.patch_embed.proj.weight.copy_(0.05 * written(3, 7, 7).permute(3, 0, 1, 2))
    vit.patch_embed.proj.bias.zero_()
    for token in filter(torch.is_tensor, (vit.pos_embed, vit.cls_token, vit.reg_token)):
        token.copy_(0.5 * written(*token.shape[:2]))
    for block in vit.blocks:
        block.attn.qkv.weight.normal_(std=0.15)
        block.mlp.fc1.weight.normal_(std=0.1)
        block.attn.proj.weight.copy_(0.2 * written(96).T)
        block.mlp.fc2.weight.copy_(0.15 * written(384).T)
        block.attn.proj.weight.view(96, 4, 24)[:, ::2] = 0
        block.mlp.fc2.weight[:, ::2] = 0
    return teacher


@torch.no_grad()
def unexplained(teacher, student, images):
    """The share of the teacher's variance that no linear map finds in the student's tokens."""
    taught = teacher.advance(teacher.embed(resize(images, [28, 28])), 2).tokens
    own = student.advance(student.embed(images), 2).tokens
    shares = []
    for part in (slice(0, 1), slice(-16, None)):  # the CLS token, and the patches
        x, y = (tokens[:, part].flatten(0, 1).cpu().double() for tokens in (own, taught))
        x, y = x - x.mean(0), y - y.mean(0)
        rest = y - x @ torch.linalg.lstsq(x, y, driver="gelsd").solution
        shares.append(float(rest.square().sum() / y.square().sum()))
    return shares


@pytest.mark.parametrize(
    ("teacher_changes", "student_changes", "limit"),
    [
        ({}, {}, 0.05),
        ({"layer_scale": True}, {"layer_scale": True, "mean": (0.2, 0.4, 0.6)}, 0.05),
        ({"registers": 1}, {}, 0.2),  # what its patches read from a register is lost
    ],
)
def test_a_compressed_teacher_gives_the_tokens_of_its_first_blocks_on_new_pictures(
    teacher_changes, student_changes, limit, device
):
    torch.manual_seed(0)
    teacher = redundant_teacher(**teacher_changes).to(device)
    student = SharedEncoder(ModelConfig(**STUDENT | student_changes)).to(device)
    new = pictures(512, device)
    assert min(unexplained(teacher, student, new)) > 0.5
    compress(teacher, student, pictures(256, device), seed=0)
    assert max(unexplained(teacher, student, new)) < limit


def test_a_loud_last_block_does_not_shrink_the_students_first_weights():
    teacher = redundant_teacher()
    teacher.vit.blocks[1].mlp.fc2.weight.data *= 50
    student = SharedEncoder(ModelConfig(**STUDENT))
    images = pictures(64, "cpu")
    compress(teacher, student, images, seed=0)
    halfway = student.advance(student.embed(images), 1).tokens
    assert halfway.std().item() == pytest.approx(0.5, rel=0.1)


def test_a_student_does_not_follow_its_teachers_few_huge_tokens():
    teacher = redundant_teacher()
    mlp = teacher.vit.blocks[0].mlp
    mlp.fc1.bias.data[1] = -2
    mlp.fc1.weight.data[1] *= 1 / mlp.fc1.weight.data[1].norm()
    mlp.fc2.weight.data[:, 1] *= 1000  # so a channel that seldom fires is very loud
    student = SharedEncoder(ModelConfig(**STUDENT))
    images = pictures(64, "cpu")
    compress(teacher, student, images, seed=0)

    def longest(encoder, side):
        lengths = encoder.advance(encoder.embed(resize(images, [side] * 2)), 1).tokens.norm(dim=2)
        return lengths.max() / lengths.median()

    assert longest(teacher, 28) > 8 and longest(student, 32) < 4


@pytest.mark.parametrize("brightness", [0.0, 0.5])
def test_blank_footage_gives_a_student_whose_tokens_are_of_ordinary_size(brightness):
    student = SharedEncoder(ModelConfig(**STUDENT))
    compress(redundant_teacher(), student, torch.full((2, 3, 32, 32), brightness), seed=0)
    assert student.advance(student.embed(pictures(4, "cpu")), 2).tokens.std() < 2


def test_the_views_to_fit_on_cover_the_footage_and_are_fewer_for_a_larger_student():
    frames = torch.arange(1, 201, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 64, 64)
    for size, count in ((64, 800), (256, 128)):
        views = fitting_views(frames, PretrainConfig(model={"image_size": size}))
        assert views.shape == (count, 3, size, size)
        shown = (255 * views[:, 0, size // 2, size // 2]).round()
        assert shown[0] == 1 and shown[-1] >= 199 and len(shown.unique()) == min(count, 200)


@pytest.mark.parametrize(
    ("teacher", "student", "cause"),
    [
        ({"rotary_base": 100}, {}, "the teacher has rotary positions"),
        ({"swiglu": True}, {}, "the teacher has SwiGLU"),
        ({}, {"swiglu": True}, "the student has SwiGLU"),
        ({}, {"registers": 2}, "the student has registers"),
        ({"heads": 4}, {}, "heads are 64 wide and the teacher's 96"),
        ({"depth": 3}, {}, "wider or deeper"),
        ({"width": 128, "heads": 2, "mlp_ratio": 8}, {}, "wider or deeper"),
        ({"mlp_ratio": 1}, {}, "MLP is wider"),
    ],
)
def test_what_keeps_a_teacher_from_being_compressed_is_named(teacher, student, cause):
    fitting = {"width": 384, "heads": 6, "registers": 4}
    assert compression_obstacle(ModelConfig(), ModelConfig(**fitting)) is None
    assert cause in compression_obstacle(ModelConfig(**student), ModelConfig(**fitting | teacher))
