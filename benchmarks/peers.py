"""What a user would run in place of `pretrain`. Each peer yields after every training step."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from medosjepa.archive.store import PreparedCopy
from medosjepa.compute.augment import Frames, flow_crops, photometric_noise
from medosjepa.compute.devices import uses_bfloat16
from medosjepa.compute.ops import sample_at
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa import vicreg
from medosjepa.mcjepa.flow import head
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.data.batches import MotionBatch, PretrainBatch
from medosjepa.pretraining.data.loader import default_workers
from medosjepa.pretraining.data.views import content_views
from medosjepa.pretraining.loss import pretraining_losses
from medosjepa.pretraining.objectives import motion as motion_objective
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.synthetic.warped_pairs import known_pairs

CPU = torch.device("cpu")
TILE = 256
JPEG_FRAMES = 500
PIECES = 8  # a batch is loaded in this many pieces, so that workers prefetch only a few batches
Steps = Iterator[None]
# The peers have the paper's content objective, so `pretrain` is set to it too, for equal work.
_PAPERS_OBJECTIVE = {"data.views": "random", "model.salience": False, "drop_path": 0}
_PAPERS_OBJECTIVE |= {"data.long_share": 0, "data.jump_share": 0, "muon": False}
_PAPERS_VIEWS = {
    "tiny": {"data.content_frames_per_pair": 8},
    "small": {"data.view_size": 160},
    "base": {"data.view_size": 160},
}


def paper_config(preset: str, settings: dict[str, object]) -> PretrainConfig:
    """A preset with VICReg on two random crops, and neither salience nor a teacher."""
    return recipe_config(preset, _PAPERS_OBJECTIVE, _PAPERS_VIEWS.get(preset, {}), settings)


@dataclass(frozen=True)
class Setup:
    config: PretrainConfig
    device: torch.device
    copies: list[PreparedCopy]
    sources: list[Path]
    scratch: Path
    preset: str


def shifted_products(first: Tensor, second: Tensor, radius: int) -> Tensor:
    height, width = first.shape[-2:]
    padded = F.pad(second, [radius] * 4)
    span = range(2 * radius + 1)
    windows = (padded[..., y : y + height, x : x + width] for y in span for x in span)
    return torch.stack([(first * window).mean(1) for window in windows], 1)


def full_covariance(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    centred = embeddings.float() - embeddings.float().mean(0)
    covariance = (centred.T @ centred).float() / (len(centred) - 1)
    off_diagonal = covariance - covariance.diag().diag()
    variance_loss = F.relu(1 - (centred.var(0) + 1e-4).sqrt()).mean()
    return variance_loss, off_diagonal.square().sum() / len(covariance)


def pair_from_copy(setup: Setup, rng: np.random.Generator) -> np.ndarray:
    table = (copy := setup.copies[rng.integers(len(setup.copies))]).table()
    row = table[rng.integers(len(table))]
    return copy.read(int(row["part"]), [max(int(row["offset"]) - 2, 0), int(row["offset"])])


def pair_from_source(setup: Setup, rng: np.random.Generator) -> np.ndarray:
    import decord

    reader = decord.VideoReader(str(setup.sources[rng.integers(len(setup.sources))]), num_threads=1)
    first = int(rng.integers(len(reader) - 4))
    return reader.get_batch([first, first + 2]).asnumpy()


class PlainSamples(Dataset):
    """One read and one augmentation a sample. In the peer's favour, views reuse the pair."""

    def __init__(self, setup: Setup, read: Callable[[Setup, np.random.Generator], np.ndarray]):
        self.setup = setup
        self.read = read

    def __getitem__(self, number: int) -> tuple[Tensor, ...]:
        config = self.setup.config
        batch_rng = BatchRNG(CPU, number)
        cv2.setNumThreads(0)
        pixels = [
            cv2.resize(p, (TILE, TILE))
            for p in self.read(self.setup, np.random.default_rng(number))
        ]
        frames = (torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255).split(1)
        size = config.crop_size
        if number % config.batch_size < config.real_pairs:
            positions = flow_crops(batch_rng, 1, TILE, size).positions()
            pair = torch.cat([sample_at(frame, positions) for frame in frames])
            flow = torch.zeros(2, size, size)
            mask = torch.ones(1, size, size)
        else:
            layers = (Frames(frame, torch.ones_like(frame[:, :1])) for frame in frames)
            known = known_pairs(batch_rng, *layers, size, config.data.max_jump)
            pair = torch.cat([known.first, known.second])
            flow = known.flow[0]
            mask = known.mask[0]
        count = config.data.content_frames_per_pair
        side = config.data.view_size
        views = torch.stack([content_views(batch_rng, frames[n % 2], side) for n in range(count)])
        return pair, photometric_noise(batch_rng, pair), mask, flow, views


def batches_of(samples: Dataset, size: int, device: torch.device) -> Iterator[list[Tensor]]:
    pieces = math.gcd(size, PIECES) if device.type == "cuda" else 1
    loader = DataLoader(
        samples,
        size // pieces,
        sampler=itertools.count(),
        num_workers=default_workers(device),
        pin_memory=device.type == "cuda",
    )
    for group in zip(*[iter(loader)] * pieces, strict=False):
        yield [
            torch.cat([piece.to(device, non_blocking=True) for piece in part])
            for part in zip(*group, strict=True)
        ]


def train(
    model: nn.Module,
    loss: Callable[[], Tensor],
    setup: Setup,
    bfloat16: bool,
    fused: bool | None = None,
) -> Steps:
    optimiser = torch.optim.AdamW(model.to(setup.device).parameters(), 1e-4, fused=fused)
    while True:
        optimiser.zero_grad()
        with torch.autocast(setup.device.type, torch.bfloat16, bfloat16):
            value = loss()
        value.backward()
        optimiser.step()
        yield


def plain(setup: Setup, bfloat16: bool = False, seek: bool = False) -> Steps:
    """Our model and losses, with the fast paths patched out. It needs its own process."""
    head.cost_volume = shifted_products
    motion_objective.variance_covariance_losses = vicreg.variance_covariance_losses = (
        full_covariance
    )
    MCJEPA.encode = lambda model, images: model.encoder(images).cls
    config = setup.config
    model = MCJEPA(setup.config.model)
    num_real = setup.config.real_pairs
    samples = PlainSamples(setup, pair_from_source if seek else pair_from_copy)
    batches = batches_of(samples, config.batch_size, setup.device)
    index = torch.arange(num_real + config.batch_size, device=setup.device)
    target_index = torch.cat(
        [index[: 2 * num_real].roll(num_real), index[2 * num_real :] + config.known_pairs]
    )

    def loss() -> Tensor:
        pairs, noisy_pairs, masks, flows, views = next(batches)
        motion = MotionBatch(
            torch.cat([*noisy_pairs[:num_real].unbind(1), *noisy_pairs[num_real:].unbind(1)]),
            target_index,
            torch.cat(pairs[:num_real].unbind(1)),
            torch.cat([masks[:num_real], masks]),
            flows[num_real:],
            visible=torch.ones_like(masks[num_real:]),
        )
        batch = PretrainBatch(motion, torch.cat(views.flatten(0, 1).unbind(1)))
        return pretraining_losses(model, batch, config, 0)["loss"]

    return train(model, loss, setup, bfloat16)


def bare_vit(config: PretrainConfig) -> VisionTransformer:
    shape = config.model
    return VisionTransformer(
        shape.image_size,
        shape.patch_size,
        embed_dim=shape.width,
        depth=shape.depth,
        num_heads=shape.heads,
        num_classes=0,
        dynamic_img_size=True,
    )


def ceiling(setup: Setup) -> Steps:
    """The ViT alone, on as many images of the same sizes, already on the device."""
    config = setup.config
    vit = bare_vit(setup.config)
    for block in vit.blocks:
        block.compile(dynamic=False)
    shapes = (config.batch_size, config.crop_size), (config.content_frames, config.data.view_size)
    images = [torch.randn(2 * n, 3, side, side, device=setup.device) for n, side in shapes]
    bfloat16 = uses_bfloat16(setup.device, config.precision)
    return train(vit, lambda: torch.cat([vit(p) for p in images]).mean(), setup, bfloat16, True)


class JpegFrames(Dataset):
    """Small frames extracted beforehand, the fastest of the inputs that lightly takes."""

    def __init__(self, setup: Setup, transform: Callable[[Image.Image], list[Tensor]]) -> None:
        self.files = [setup.scratch / f"{number}.jpg" for number in range(JPEG_FRAMES)]
        self.transform = transform
        rng = np.random.default_rng(0)
        for file in self.files:
            Image.fromarray(pair_from_copy(setup, rng)[0]).save(file, quality=90)

    def __getitem__(self, number: int) -> list[Tensor]:
        return self.transform(Image.open(self.files[number % JPEG_FRAMES]).convert("RGB"))


def lightly(setup: Setup) -> Steps:
    from lightly.loss import VICRegLoss
    from lightly.models.modules.heads import VICRegProjectionHead
    from lightly.transforms.vicreg_transform import VICRegTransform

    config = setup.config
    criterion = VICRegLoss()
    width = setup.config.model.projector_width
    model = nn.Sequential(bare_vit(config), VICRegProjectionHead(config.model.width, width, width))
    frames = JpegFrames(setup, VICRegTransform(input_size=config.data.view_size))
    batches = batches_of(frames, config.content_frames, setup.device)
    bfloat16 = uses_bfloat16(setup.device, config.precision)
    return train(model, lambda: criterion(*map(model, next(batches))), setup, bfloat16)
