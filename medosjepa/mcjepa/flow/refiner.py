"""Coarse-to-fine refinement of the flow head's output, from the patch grid down to pixels.

This is an addition to the paper's section 2.1. Most motion between two frames is far smaller than
a patch, so the ViT cannot resolve it alone. One small unit runs on every level of an image pyramid.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from medosjepa.compute.ops import (
    box_blur,
    inside_image,
    magnitude,
    pixel_grid,
    resize,
    resize_flow,
    sample_at,
    shifted,
    windows,
)
from medosjepa.core.indices import row_strips
from medosjepa.mcjepa.flow.decoder import Decoder
from medosjepa.mcjepa.flow.full_size import resized
from medosjepa.mcjepa.flow.local_search import local_search
from medosjepa.mcjepa.flow.matching import Guide, enlarged
from medosjepa.mcjepa.flow.structure_tensor import structure_tensor

# A feature map holds three channels of colour, three of normalised detail, and the learned ones.
_COLOUR_CHANNELS = 3
_FIXED_CHANNELS = 6
_LEARNED_CHANNELS = 5
_WINDOW = 9  # pixels in the corrector's window
# Offsets (dx, dy) of the pixels whose flows are candidates.
_NEIGHBOURS = [(0, 0), (2, 0), (-2, 0), (0, 2), (0, -2), (5, 5), (-5, 5), (5, -5), (-5, -5)]
_NUM_CUES = 5  # terms of a candidate's score whose weights the chooser predicts, without a guide
_SUPPORT_WEIGHT = 20  # of the tokens' support in a candidate's score, before any training
# On a guided pyramid's coarsest level, an instrument is a few pixels that iterations wear away.
_MAX_FIRST_ITERATIONS = 2
_DAMPING = 0.02  # weight of ||flow - local mean flow||^2 in the Lucas-Kanade step
_REACH = 18  # pixels from which one iteration draws: 7 in choosing, and then 11 in correcting


def normalise_contrast(images: Tensor) -> Tensor:
    """Local contrast normalisation of (B, C, H, W), in 7x7 windows.

    An endoscope's light moves with the camera, and this removes most of its effect.
    """
    detail = images - box_blur(images, 7)
    variance = box_blur(detail.square().mean(1, keepdim=True), 7)
    return detail * (variance + 1e-4).rsqrt()


def lucas_kanade_step(
    first: Tensor, warped: Tensor, flow: Tensor, mean_flow: Tensor, in_bounds: Tensor
) -> tuple[Tensor, Tensor]:
    """One damped Lucas-Kanade step in 5x5 windows (Lucas and Kanade, IJCAI 1981).

    Args:
        first: (B, C, H, W), features of the first image.
        warped: (B, C, H, W), features of the second image, warped by `flow`.
        flow: (B, 2, H, W), in pixels.
        mean_flow: (B, 2, H, W), its mean in each window.
        in_bounds: (B, 1, H, W), 1 where the flow ends inside the image.

    Returns:
        The update to `flow`, (B, 2, H, W), of at most 2 pixels along each axis, and its
        confidence, (B, 1, H, W), which is the scaled log determinant of the window's system.
    """
    squares, tt, xy, changes = structure_tensor(first, warped).split([2, 1, 1, 2], 1)
    # Each pixel was warped by its own flow, so solve for the whole flow, not for a change.
    right_side = torch.addcmul(squares * flow, xy, flow.flip(1)) - changes
    # Pixels that match badly or leave the image count less.
    weights = in_bounds * (0.05 + tt.detach()).rsqrt()
    moments = box_blur(weights * torch.cat([squares, xy, right_side], 1), 5)
    squares, xy, right_side = moments.split([2, 1, 2], 1)

    # Where a window has no texture, the damping makes its mean flow the solution.
    squares = squares + _DAMPING
    right_side = right_side.add(mean_flow, alpha=_DAMPING)

    # Solve [[xx, xy], [xy, yy]] (u, v) = right_side by Cramer's rule.
    xx, yy = squares.split(1, 1)
    determinant = torch.addcmul(xx * yy, xy, xy, value=-1).clamp_min(_DAMPING**2)
    solution = torch.addcmul(squares.flip(1) * right_side, xy, right_side.flip(1), value=-1)
    step = (solution / determinant - flow).clamp(-2, 2)
    confidence = determinant.log() / 4
    return step, confidence


def _matching_costs(first: Tensor, second: Tensor, positions: Tensor) -> Tensor:
    """Mean absolute difference, (B, K, H, W), from `second` at K positions, (B, K, 2, H, W)."""
    # One flow at a time stays in a CPU's cache. A GPU prefers few, large steps.
    chunk_size = positions.shape[1] if positions.is_cuda else 1

    def chunk_costs(chunk: Tensor) -> Tensor:
        warped = sample_at(second, chunk.transpose(1, 2).flatten(2, 3))
        return warped.unflatten(2, (chunk.shape[1], -1)).sub_(first[:, :, None]).abs_().mean(1)

    return torch.cat([chunk_costs(chunk) for chunk in positions.split(chunk_size, 1)], 1)


class RefinementUnit(nn.Module):
    """One iteration of the refiner: choose among candidate flows, then correct the choice."""

    directions: Tensor  # (K, 2, 1, 1), towards each candidate's source, and half a pixel long

    def __init__(self, width: int, guided: bool) -> None:
        """With `guided`, the unit also weighs what the ViT's tokens say of each flow."""
        super().__init__()
        num_candidates = len(_NEIGHBOURS) + 1 + guided  # with zero flow, and the guide's
        # Whose flow each candidate is. Zero flow and the guide's count as the pixel's own.
        self._sources = _NEIGHBOURS + [(0, 0)] * (1 + guided)
        offsets = torch.tensor(self._sources, dtype=torch.float32)
        directions = offsets / (2 * offsets.norm(dim=1, keepdim=True)).clamp(min=1)
        self.register_buffer("directions", directions[..., None, None], persistent=False)
        self.describe = nn.Sequential(
            nn.Conv2d(_FIXED_CHANNELS, 16, 3, padding=1),
            nn.LeakyReLU(0.1),
            nn.Conv2d(16, _LEARNED_CHANNELS, 3, padding=1),
        )
        self.chooser = Decoder(
            # Three cues a candidate, with the current cost in place of its own reduction; then
            # colour (3), the in-bounds mask and the best cost. A guide adds a cue and its context.
            inputs=3 * num_candidates + 5 + guided * (num_candidates + 3),
            width=width // 2,
            outputs=num_candidates + _NUM_CUES + guided,
            dilations=(1,),
        )
        self.corrector = Decoder(
            # The window's costs and the texture; then colour (3), the step (2), its confidence,
            # the roughness (2), the in-bounds mask and the step's length. A guide adds its support
            # and its context.
            inputs=_WINDOW + 3 + _LEARNED_CHANNELS + 10 + guided * 4,
            width=width,
            outputs=3 + _WINDOW,
            dilations=(1, 2, 4),
        )

    def features(self, images: Tensor) -> Tensor:
        """Colour, normalised detail and learned features, (B, 11, H, W), of (B, 3, H, W)."""
        fixed = torch.cat([images * 4 - 2, normalise_contrast(images)], 1)
        learned = self.describe(fixed.contiguous(memory_format=torch.channels_last))
        return torch.cat([fixed, learned.contiguous().float()], 1)

    def forward(self, first: Tensor, second: Tensor, flow: Tensor, guide: Guide | None) -> Tensor:
        """Update the flow, (N, 2, H, W) in pixels, between two images' `features`."""
        height, width = flow.shape[-2:]
        grid = pixel_grid(height, width, flow.device)
        strips = row_strips(height, width)
        if len(strips) == 1 or torch.is_grad_enabled():
            return self._update(first, second, grid, flow, guide)
        # An update takes over 1 kB a pixel, so a large level is done in overlapping strips.
        updated = torch.empty_like(flow)
        for rows in strips:
            top = max(rows.start - _REACH, 0)
            wide = slice(top, rows.stop + _REACH)
            part = guide.on_rows(wide) if guide else None
            strip = self._update(
                first[:, :, wide], second, grid[:, :, wide], flow[:, :, wide], part
            )
            updated[:, :, rows] = strip[:, :, rows.start - top : rows.stop - top]
        return updated

    def _update(
        self, first: Tensor, second: Tensor, grid: Tensor, flow: Tensor, guide: Guide | None
    ) -> Tensor:
        """`forward` for the pixels at the (1, 2, h, W) places of `grid`. `second` is whole."""
        first_fixed = first[:, :_FIXED_CHANNELS].detach()
        second_fixed = second[:, :_FIXED_CHANNELS].detach()
        flow = self._choose(first_fixed, second_fixed, grid, flow, guide)

        colour = first[:, :_COLOUR_CHANNELS]
        first_texture = first[:, _COLOUR_CHANNELS:]
        second_texture = second[:, _COLOUR_CHANNELS:]
        return self._correct(colour, first_texture, second_texture, grid, flow, guide)

    def _choose(
        self,
        first_fixed: Tensor,
        second_fixed: Tensor,
        grid: Tensor,
        flow: Tensor,
        guide: Guide | None,
    ) -> Tensor:
        """Soft choice at each pixel among its own flow, eight neighbours', zero and the guide's.

        This mends what a coarser level blurred or got wrong, which small corrections cannot.
        """
        others = [torch.zeros_like(flow), *([guide.flow] if guide else [])]
        candidates = torch.stack([*shifted(flow, _NEIGHBOURS), *others], 1)
        positions = grid + candidates
        pixel_costs = _matching_costs(first_fixed, second_fixed, positions)
        changes = candidates - flow[:, None]
        costs = box_blur(pixel_costs, 3)
        distances = changes.square().sum(2).sqrt_().log1p_()
        current_cost = costs[:, :1]
        colour = first_fixed[:, :_COLOUR_CHANNELS]
        in_bounds = inside_image(positions[:, 0], *second_fixed.shape[-2:])
        cost_reductions = current_cost - costs
        # An occluded pixel has no match. Its evidence is the neighbour that a candidate comes from:
        # how its colour differs, how well it matches, and how fast it moves away.
        colours = torch.stack(shifted(colour, self._sources), 1)
        colour_distances = colours.sub_(colour[:, None]).abs_().mean(2).log1p_()
        neighbour_costs = torch.cat(shifted(current_cost, self._sources), 1)
        divergences = (changes * self.directions).sum(2).tanh_()
        best_cost = costs.amin(1, keepdim=True)
        cues = [cost_reductions, pixel_costs, colour_distances, neighbour_costs, distances]
        guidance = []
        if guide:
            # An instrument that has turned matches no better in pixels than hidden tissue does.
            # Its tokens tell the two apart.
            support = guide.support(candidates)
            cues.append(support)
            guidance = [4 * support, guide.context]

        decoded = self.chooser(
            4 * cost_reductions[:, 1:],
            2 * current_cost,
            distances,
            colour,
            in_bounds,
            2 * best_cost,
            divergences,
            *guidance,
        )
        scores, *cue_weights = decoded.split([candidates.shape[1]] + [1] * len(cues), 1)
        # The fixed terms let an untrained unit prefer good matches that lie near the current flow.
        scores = torch.addcmul(scores.mul(4) - distances, cost_reductions, in_bounds, value=20)
        if guide:
            scores = scores.add(support, alpha=_SUPPORT_WEIGHT)
        # A cue's weight serves all candidates, so it is learned much sooner than their scores.
        for weight, cue in zip(cue_weights, cues, strict=True):
            scores = torch.addcmul(scores, weight, cue, value=8)
        return (scores.softmax(1)[:, :, None] * candidates).sum(1)

    def _correct(
        self,
        colour: Tensor,
        first_texture: Tensor,
        second_texture: Tensor,
        grid: Tensor,
        flow: Tensor,
        guide: Guide | None,
    ) -> Tensor:
        """A gated Lucas-Kanade step and a residual, then smoothing with predicted 3x3 kernels."""
        initial_flow = flow.detach()
        positions = grid + initial_flow
        warped = sample_at(second_texture, positions)
        in_bounds = inside_image(positions, *second_texture.shape[-2:])
        mean_flow = box_blur(initial_flow, 5)
        step, confidence = lucas_kanade_step(
            first_texture, warped, initial_flow, mean_flow, in_bounds
        )
        with torch.no_grad():
            costs = (windows(warped) - first_texture[:, :, None, None]).abs_().mean(1).flatten(1, 2)
            roughness = (initial_flow - mean_flow).clamp(-4, 4)
            guidance = [4 * guide.support(initial_flow[:, None]), guide.context] if guide else []

        decoded = self.corrector(
            costs,
            first_texture,
            colour,
            step,
            confidence,
            roughness,
            in_bounds,
            magnitude(step.detach()),
            *guidance,
        )
        residual, gate, kernel_logits = decoded.split([2, 1, _WINDOW], 1)
        flow = torch.addcmul(flow, (gate + 1.5).sigmoid(), step).add(residual, alpha=0.3)

        # Each pixel has its own kernel, so the smoothing can follow the image's edges.
        kernels = (2 * kernel_logits).softmax(1).unflatten(1, (1, 3, 3))
        return (kernels * windows(flow)).sum((2, 3))


def _image_pyramid(images: Tensor, finest_stride: float, coarsest_side: float) -> list[Tensor]:
    """Images of halving size, finest first, until the short side is `coarsest_side` or less."""
    finest_size = [math.ceil(side / finest_stride) for side in images.shape[-2:]]
    pyramid = [resized(images, finest_size)]
    while min(pyramid[-1].shape[-2:]) > coarsest_side:
        half_size = [(side + 1) // 2 for side in pyramid[-1].shape[-2:]]
        pyramid.append(resize(pyramid[-1], half_size))
    return pyramid


class Refiner(nn.Module):
    """Runs one `RefinementUnit`, with shared weights, from a pyramid's coarsest level down."""

    def __init__(self, width: int, guided: bool = False) -> None:
        super().__init__()
        self.guided = guided
        self.unit = RefinementUnit(width, guided)

    def forward(
        self,
        images: Tensor,
        target_index: Tensor,
        start: Tensor,
        finest_stride: float,
        iterations: Callable[[int], int],
        similarity: Tensor | None = None,
    ) -> list[Tensor]:
        """Refine the flow of N pairs among B images.

        Args:
            images: (B, 3, H, W), RGB in [0, 1], or uint8.
            target_index: (N,). Pair i runs from image i to image `target_index[i]`.
            start: (N, 2, h, w), the flow on a coarse grid, in that grid's cells. It gets no
                gradient.
            finest_stride: Image pixels across one pixel of the finest level.
            iterations: Gives the number of iterations for a level of so many pixels.
            similarity: `token_similarity` on the grid of `start`, for a guided refiner. It gets
                no gradient. Motion of a few pixels can be found without it.

        Returns:
            The flow after every iteration, coarsest first. Each is (N, 2, rows, columns) on its
            own level, in that level's pixels.
        """
        rows, columns = start.shape[-2:]
        flow = start.detach()
        matches = None
        if self.guided:
            matches = (
                Guide.without_tokens(flow) if similarity is None else Guide.of(similarity.detach())
            )
        # On a level as coarse as the patch grid, pixels know less than the matched tokens do.
        coarsest_side = (3 if self.guided else 1.5) * max(min(rows, columns), 4)
        pyramid = _image_pyramid(images, finest_stride, coarsest_side)
        flows: list[Tensor] = []
        for level in reversed(range(len(pyramid))):
            size = pyramid[level].shape[-2:]
            features = self.unit.features(pyramid[level])
            first = features[: len(target_index)]
            second = features.index_select(0, target_index)
            guide = matches.on_level(size) if matches else None
            count = iterations(size.numel())
            if guide and not flows:
                count = min(count, _MAX_FIRST_ITERATIONS)
                flow = enlarged(flow, size) / guide.patches_per_pixel
            else:
                flow = resize_flow(flow.detach(), size)
            for iteration in range(count):
                # The search comes halfway, so that it starts from a settled flow and leaves
                # iterations to bring its whole-pixel shifts to sub-pixel accuracy.
                if not guide and count > 2 and iteration == count // 2:
                    fixed = slice(_FIXED_CHANNELS)
                    flow = local_search(first[:, fixed], second[:, fixed], flow)
                flow = self.unit(first, second, flow.detach(), guide)
                flows.append(flow)
        return flows
