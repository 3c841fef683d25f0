"""The MC-JEPA backbone (paper, section 2.1): one ViT, a flow head and a content head.

The method is by Bardes, Ponce and LeCun (arXiv:2307.12698, 2023).
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from medosjepa.compute.cuda_graphs import Replayer
from medosjepa.compute.devices import uses_bfloat16, without_tf32
from medosjepa.core.settings.config import ModelConfig, Quality
from medosjepa.mcjepa.encoder import SharedEncoder
from medosjepa.mcjepa.flow.full_size import finest_size, flow_at_size, resized
from medosjepa.mcjepa.flow.head import PyramidalFlowHead
from medosjepa.mcjepa.flow.local_search import blend_by_matching_cost
from medosjepa.mcjepa.flow.matching import Guide, token_similarity, without_black_matches
from medosjepa.mcjepa.flow.quality import QUALITY_PRESETS, UNGUIDED_PRESETS, QualityPreset
from medosjepa.mcjepa.flow.refiner import Refiner
from medosjepa.mcjepa.flow.variational import variational_refine
from medosjepa.mcjepa.flow.weighted_median import weighted_median_filter
from medosjepa.mcjepa.pictures import checked_pictures
from medosjepa.mcjepa.projector import content_head
from medosjepa.mcjepa.salience import SalienceHead

# Without global matching, the ViT sees an image at the scale of the training copies at most.
_VIT_MAX_SHORT_SIDE = 256  # pixels; a model with a larger `image_size` uses that
_VIT_MAX_LONG_SIDE = 1024  # pixels


@dataclass(frozen=True)
class Motion:
    """Every intermediate flow of N pairs among B images. The lists run from coarse to fine."""

    patch_flows: list[Tensor]  # (N, 2, h, w), in patches
    refined_flows: list[Tensor]  # (N, 2, H / stride, W / stride), each in its own pixels
    features: list[Tensor]  # (B, C, h, w), the features that each level of the flow head matched
    similarity: Tensor | None = None  # (N, h * w, h, w): the cosines of global matching, if any


@dataclass(frozen=True)
class FlowEstimate:
    """The flow of a batch of pairs, at the images' size."""

    final: Tensor  # (B, 2, H, W), in pixels
    patch_grid: Tensor  # (B, 2, H, W), in pixels: the flow head's output, before the refiner


class MCJEPA(nn.Module):
    """The shared encoder with its flow head, refiner, content head and salience head.

    Images are RGB in [0, 1], and the model normalises them itself. A `flow_width` of 0 leaves out
    the flow head and the refiner, and a `projector_width` of 0 leaves out the content head.
    """

    def __init__(self, config: ModelConfig | None = None) -> None:
        super().__init__()
        config = config or ModelConfig()
        self.config = config
        self.guided_presets = QUALITY_PRESETS  # a stored model may have its own
        self._replayer = Replayer()
        self.encoder = SharedEncoder(config)
        if config.flow_width:
            self.flow_head = PyramidalFlowHead(
                config.width, config.flow_width, config.global_matching
            )
            self.refiner = Refiner(config.refiner_width, guided=config.global_matching)
        if config.projector_width:
            self.content_head = content_head(config.width, config.projector_width)
        if config.salience:
            self.salience_head = SalienceHead(config.width)

    def borrow_refiner(self, other: "MCJEPA") -> None:
        """Give a bare ViT flow: global matching, and then the guided refiner of `other`."""
        self.refiner = other.refiner
        self.config = self.config.model_copy(update={"global_matching": True})

    def drop_projector(self) -> None:
        """Remove the content head, if there is one. Only pretraining uses it."""
        if self.config.projector_width:
            del self.content_head
            self.config = self.config.model_copy(update={"projector_width": 0})

    def drop_salience(self) -> None:
        """Remove the salience head, if there is one. An untrained one points nowhere."""
        if self.config.salience:
            del self.salience_head
            self.config = self.config.model_copy(update={"salience": False})

    @without_tf32()
    def encode(self, pictures: Tensor) -> Tensor:
        """The content features of images.

        Args:
            pictures: (B, 3, H, W). H and W may be any multiples of the patch size.

        Returns:
            (B, width), the CLS tokens.
        """
        return self.encoder.cls(checked_pictures(pictures))

    @without_tf32()
    def salience(self, pictures: Tensor) -> Tensor:
        """How much each patch of a still image looks like something that moves by itself.

        Args:
            pictures: (B, 3, H, W). H and W may be any multiples of the patch size.

        Returns:
            (B, H / patch, W / patch). It is near 0 on still tissue, and higher on instruments.
        """
        if not self.config.salience:
            raise ValueError("this model has no salience head")
        hidden = self.encoder.embed(checked_pictures(pictures))
        return self.salience_head(self.encoder.finish(hidden).patches)

    def flow(self, first: Tensor, second: Tensor, quality: Quality = "standard") -> Tensor:
        """The optical flow from `first` to `second`.

        Args:
            first: (B, 3, H, W), at any size.
            second: (B, 3, H, W).
            quality: "fast", "standard" or "best", which trades time for accuracy.

        Returns:
            (B, 2, H, W), as (dx, dy) in pixels.
        """
        return self.flow_of_pixels(*_checked_pair(first, second), quality)

    def estimate_flow(
        self, first: Tensor, second: Tensor, quality: Quality = "standard"
    ) -> FlowEstimate:
        """The result of `flow` for the same arguments, and the ViT's flow before the refiner."""
        first, second = _checked_pair(first, second)
        taps = self.flow_taps(torch.cat([first, second]), quality)
        final = self.flow_of_pixels(first, second, quality, taps)
        return FlowEstimate(final, self.patch_grid_flow(first, second, taps))

    @without_tf32()
    def flow_of_pixels(
        self, first: Tensor, second: Tensor, quality: Quality, taps: Sequence[Tensor] = ()
    ) -> Tensor:
        """`flow` without its checks. Images may be uint8, which takes far less memory.

        Args:
            taps: `flow_taps` of the first images and then the second, if the caller has them.
        """
        solve = partial(self._solve, quality)
        if first.is_cuda:
            settings = (self._preset(quality), *(each.data_ptr() for each in self.parameters()))
            flow = self._replayer(solve, [first, second, *taps], settings)
        else:
            flow = solve(first, second, *taps)
        return _flow_between(first, second, flow)

    @without_tf32()
    def patch_grid_flow(self, first: Tensor, second: Tensor, taps: list[Tensor]) -> Tensor:
        """`FlowEstimate.patch_grid`, for the arguments of `flow_of_pixels`."""
        target_index = _second_half(first)
        _, guide = self._matches(taps, target_index)
        return _flow_between(first, second, self._patch_flows(taps, target_index, guide)[0][-1])

    def _solve(self, quality: Quality, first: Tensor, second: Tensor, *taps: Tensor) -> Tensor:
        """The post-processed flow on the refiner's finest level, in that level's pixels."""
        preset = self._preset(quality)
        pixels = first.shape[-2:].numel()
        iterations = partial(preset.iterations, image_pixels=pixels)
        images = torch.cat([first, second])  # both frames go through the network as one batch
        size = finest_size(images, max(math.sqrt(pixels / preset.max_pixels), 1))
        finest = resized(images, size)

        def refined(finest: Tensor, taps: list[Tensor]) -> Tensor:
            with _precision(preset, finest):
                motion = self.motion(finest, _second_half(first), 1, iterations, taps, preset)
            return motion.refined_flows[-1]

        flow = refined(finest, list(taps) or self.flow_taps(images, quality))
        first, second = finest.chunk(2)
        if pixels <= preset.max_flipped_pixels:
            # The network makes other mistakes on the pair upside down, so a blend mends some.
            flipped = refined(finest.flip(2, 3), self.flow_taps(images.flip(2, 3), quality))
            flow = blend_by_matching_cost(first, second, flow, -flipped.flip(2, 3))
        for _ in range(preset.rounds(pixels)):
            flow = weighted_median_filter(first, second, flow, preset.always_filter)
            flow = variational_refine(first, second, flow, preset.solver_iterations)
        return flow

    def _preset(self, quality: Quality) -> QualityPreset:
        return (self.guided_presets if self.config.global_matching else UNGUIDED_PRESETS)[quality]

    @without_tf32()
    def flow_taps(self, images: Tensor, quality: Quality = "standard") -> list[Tensor]:
        """The encoder's taps of (B, 3, H, W) images, at the size and precision of `quality`."""
        with _precision(self._preset(quality), images):
            return self.encoder(self._shrunk(images, quality)).taps

    def _shrunk(self, images: Tensor, quality: Quality) -> Tensor:
        """The ViT's input for flow. Its cost grows with the square of the area."""
        height, width = images.shape[-2:]
        patch = self.config.patch_size
        preset = self._preset(quality)
        if self.config.global_matching:
            scale = patch * math.sqrt(preset.max_patches / (height * width))
        else:
            short_side = max(_VIT_MAX_SHORT_SIDE, self.config.image_size)
            scale = min(short_side / min(height, width), _VIT_MAX_LONG_SIDE / max(height, width))
        size = [max(2, round(side * min(scale, 1) / patch)) * patch for side in (height, width)]
        return resized(images, size)

    def motion(
        self,
        images: Tensor,
        target_index: Tensor,
        finest_stride: float,
        iterations: Callable[[int], int] = lambda _: 1,
        taps: list[Tensor] | None = None,
        preset: QualityPreset | None = None,
    ) -> Motion:
        """The flow network's forward pass, without post-processing, for N pairs among B images.

        Args:
            images: (B, 3, H, W).
            target_index: (N,). Pair i runs from image i to image `target_index[i]`.
            finest_stride: Image pixels across one pixel of the refiner's finest level.
            iterations: Gives the refiner's iterations for a level of so many pixels.
            taps: The encoder's taps for these images, if the caller has them already.
            preset: In inference, it says whether the head and the refiner's search run.

        Returns:
            The flow after each level of the flow head and each iteration of the refiner.
        """
        if not hasattr(self, "refiner"):
            raise ValueError("this model has no flow head")
        taps = taps or self.encoder(self._shrunk(images, "standard")).taps
        similarity, guide = self._matches(taps, target_index)
        if guide and preset and not preset.uses_head:
            start = without_black_matches(guide.flow, images[: len(target_index)])
            patch_flows, features = [start], list[Tensor]()
        else:
            patch_flows, features = self._patch_flows(taps, target_index, guide)
        searching = preset.searching_iterations if preset else math.inf
        refined = self.refiner(
            images, target_index, patch_flows[-1], finest_stride, iterations, guide, searching
        )
        return Motion(patch_flows, refined, features, similarity)

    def _matches(
        self, taps: list[Tensor], target_index: Tensor
    ) -> tuple[Tensor, Guide] | tuple[None, None]:
        if not self.config.global_matching:
            return None, None
        similarity = token_similarity(taps, self.encoder.tap_depths, target_index)
        return similarity, Guide.of(similarity)

    def _patch_flows(
        self, taps: list[Tensor], target_index: Tensor, guide: Guide | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The flow head's answer. Without one, the matches are the flow."""
        if self.config.flow_width:
            return self.flow_head(taps, target_index, guide)
        assert guide is not None
        return [guide.flow], []


def _checked_pair(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    first, second = checked_pictures(first), checked_pictures(second)
    if first.shape != second.shape:
        raise ValueError(f"the shapes differ: {tuple(first.shape)} and {tuple(second.shape)}")
    return first, second


def _second_half(first: Tensor) -> Tensor:
    """The `target_index` of a batch that has the images of `first` and then their partners."""
    return torch.arange(len(first), 2 * len(first), device=first.device)


def _flow_between(first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
    """A flow on any grid, at the images' size."""
    # Identical frames have no motion, but the network cannot tell so in their flat regions.
    frames_differ = (first != second).any((1, 2, 3), keepdim=True)
    return flow_at_size(flow * frames_differ, first.shape[-2:])


def _precision(preset: QualityPreset, images: Tensor) -> AbstractContextManager[object]:
    """On a GPU, flow's time goes to launches, to which bfloat16 would add."""
    if preset.bfloat16 and images.is_cpu and uses_bfloat16(images.device, "auto"):
        return torch.autocast("cpu", torch.bfloat16)
    return nullcontext()
