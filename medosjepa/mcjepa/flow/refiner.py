"""Coarse-to-fine refinement of the flow head's output, from the patch grid down to pixels.

This is an addition to the paper's section 2.1. Most motion between two frames is far smaller than
a patch, so the ViT cannot resolve it alone. One small unit runs on every level of an image pyramid.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from medosjepa.compute.cpu_threads import is_cpu_inference, side_by_side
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
from medosjepa.compute.precision import working_copy
from medosjepa.core.indices import even_slices, row_strips
from medosjepa.mcjepa.flow.decoder import Decoder
from medosjepa.mcjepa.flow.full_size import finest_size, resized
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
# The pixels from which each half of an iteration draws.
_CHOOSING_REACH = 7
_CORRECTING_REACH = 11
_MIN_SHARED_PIXELS = 25_000  # of a level, from which a CPU's cores each take a strip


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

    def costs(chunk: Tensor) -> Tensor:
        warped = sample_at(second, chunk.flatten(3).transpose(1, 2)).unflatten(3, first.shape[2:])
        return warped.sub_(first[:, :, None]).abs_().mean(1)

    # A GPU prefers few, large steps. One flow at a time stays in a CPU's cache.
    return (
        costs(positions)
        if positions.is_cuda
        else torch.cat([*map(costs, positions.split(1, 1))], 1)
    )


def _in_strips(
    step: Callable[[Tensor, Tensor, Tensor, Tensor, Guide | None], Tensor],
    reach: int,
    first: Tensor,
    second: Tensor,
    grid: Tensor,
    flow: Tensor,
    guide: Guide | None,
) -> Tensor:
    """`step`, which needs `second` whole, on strips of the rest that overlap by `reach` rows.

    A step takes over 1 kB a pixel. And torch samples one image on one core, however many it has.
    """
    height, width = flow.shape[-2:]
    strips = row_strips(height, width)
    is_shared = is_cpu_inference(flow) and len(flow) == 1 and height * width >= _MIN_SHARED_PIXELS
    if is_shared:
        # Thinner strips would be mostly overlap.
        count = max(len(strips), min(torch.get_num_threads(), height // (2 * reach)))
        strips = even_slices(height, count)
    if len(strips) == 1 or torch.is_grad_enabled():
        return step(first, second, grid, flow, guide)

    def strip(rows: slice) -> Tensor:
        top = max(rows.start - reach, 0)
        wide = slice(top, rows.stop + reach)
        part = guide.on_rows(wide) if guide else None
        updated = step(first[:, :, wide], second, grid[:, :, wide], flow[:, :, wide], part)
        return updated[:, :, rows.start - top : rows.stop - top]

    return torch.cat(side_by_side(strip, strips) if is_shared else list(map(strip, strips)), 2)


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
        return torch.cat([fixed, learned.float()], 1)

    def forward(
        self, first: Tensor, second: Tensor, grid: Tensor, flow: Tensor, guide: Guide | None
    ) -> Tensor:
        """Update the flow, (N, 2, H, W) in pixels, between two images' `features`.

        Args:
            grid: Their `pixel_grid`.
        """
        for step, reach in ((self._choose, _CHOOSING_REACH), (self._correct, _CORRECTING_REACH)):
            flow = _in_strips(step, reach, first, second, grid, flow, guide)
        return flow

    def _choose(
        self, first: Tensor, second: Tensor, grid: Tensor, flow: Tensor, guide: Guide | None
    ) -> Tensor:
        """Soft choice at each pixel among its own flow, eight neighbours', zero and the guide's.

        This mends what a coarser level blurred or got wrong, which small corrections cannot.
        """
        first_fixed = first[:, :_FIXED_CHANNELS].detach()
        second_fixed = second[:, :_FIXED_CHANNELS].detach()
        others = [torch.zeros_like(flow), *([guide.flow] if guide else [])]
        candidates = torch.stack([*shifted(flow, _NEIGHBOURS), *others], 1)
        positions = grid + candidates
        pixel_costs = _matching_costs(first_fixed, second_fixed, positions)
        changes = candidates - flow[:, None]
        costs = box_blur(pixel_costs, 3)
        distances = changes.square().sum(2).sqrt_().add_(1).log_()  # a CPU's log1p is far slower
        current_cost = costs[:, :1]
        colour = first_fixed[:, :_COLOUR_CHANNELS]
        in_bounds = inside_image(positions[:, 0], *second_fixed.shape[-2:])
        cost_reductions = current_cost - costs
        # An occluded pixel has no match. Its evidence is the neighbour that a candidate comes from:
        # how its colour differs, how well it matches, and how fast it moves away.
        colours = torch.stack(shifted(colour, self._sources), 1)
        colour_distances = colours.sub_(colour[:, None]).abs_().mean(2).add_(1).log_()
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
        self, first: Tensor, second: Tensor, grid: Tensor, flow: Tensor, guide: Guide | None
    ) -> Tensor:
        """A gated Lucas-Kanade step and a residual, then smoothing with predicted 3x3 kernels."""
        colour = first[:, :_COLOUR_CHANNELS].detach()
        first_texture = first[:, _COLOUR_CHANNELS:]
        second_texture = second[:, _COLOUR_CHANNELS:]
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
    pyramid = [resized(images, finest_size(images, finest_stride))]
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
        matches: Guide | None = None,
        searching_iterations: float = math.inf,
    ) -> list[Tensor]:
        """Refine the flow of N pairs among B images.

        Args:
            images: (B, 3, H, W), RGB in [0, 1], or uint8.
            target_index: (N,). Pair i runs from image i to image `target_index[i]`.
            start: (N, 2, h, w), the flow on a coarse grid, in that grid's cells. It gets no
                gradient.
            finest_stride: Image pixels across one pixel of the finest level.
            iterations: Gives the number of iterations for a level of so many pixels.
            matches: The guide on the grid of `start`, for a guided refiner. It gets no gradient.
                Motion of a few pixels can be found without it.
            searching_iterations: From so many on a level, it also gets a `local_search`.

        Returns:
            The flow after every iteration, coarsest first. Each is (N, 2, rows, columns) on its
            own level, in that level's pixels.
        """
        rows, columns = start.shape[-2:]
        flow = start.detach()
        if self.guided:
            matches = matches or Guide.without_tokens(flow)
            matches = matches._replace(flow=matches.flow.detach())
        # On a level as coarse as the patch grid, pixels know less than the matched tokens do.
        coarsest_side = (3 if self.guided else 1.5) * max(min(rows, columns), 4)
        pyramid = _image_pyramid(images, finest_stride, coarsest_side)
        unit = working_copy(self.unit, images)
        flows: list[Tensor] = []
        for level in reversed(range(len(pyramid))):
            size = pyramid[level].shape[-2:]
            features = unit.features(pyramid[level])
            first = features[: len(target_index)]
            second = features.index_select(0, target_index)
            guide = matches.on_level(size) if matches else None
            grid = pixel_grid(size[0], size[1], images.device)
            count = iterations(size.numel())
            if guide and not flows:
                count = min(count, _MAX_FIRST_ITERATIONS)
                flow = enlarged(flow, size) / guide.patches_per_pixel
            else:
                flow = resize_flow(flow.detach(), size)
            for iteration in range(count):
                # The search comes halfway, so that it starts from a settled flow and leaves
                # iterations to bring its whole-pixel shifts to sub-pixel accuracy.
                if count >= searching_iterations and iteration == count // 2:
                    fixed = slice(_FIXED_CHANNELS)
                    flow = local_search(first[:, fixed], second[:, fixed], flow)
                flow = unit(first, second, grid, flow.detach(), guide)
                flows.append(flow)
        return flows
