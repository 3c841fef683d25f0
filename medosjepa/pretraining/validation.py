"""Validation during pretraining: scores, flow previews, and warnings of collapse or divergence."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from medosjepa.compute.augment import Frames
from medosjepa.compute.ops import in_bounds_mask, resize, resize_flow
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.evaluation.embedding_metrics import effective_rank, embedding_spread
from medosjepa.mcjepa.model import MCJEPA, FlowEstimate
from medosjepa.motion.colour_wheel import colour_scale, flow_colours
from medosjepa.motion.metrics import end_point_error
from medosjepa.pretraining.data.shuffle_buffer import Clips
from medosjepa.synthetic.layered_pairs import scene_pairs
from medosjepa.synthetic.warped_pairs import known_pairs
from medosjepa.training.run_record import TrainState
from medosjepa.video.images import titled_grid, write_image
from medosjepa.video.tensors import to_array, to_pixels

HELD_OUT_FRAMES = 96  # for the content scores
_KNOWN_PAIRS = 24  # for the flow scores
_PREVIEW_ROWS = 3  # of known pairs, and at most as many of real ones
_VIEW_BATCH_SIZE = 16
_PAIR_BATCH_SIZE = 8


class Validator:
    """Scores a model on held-out frames.

    The warps are drawn once, so that scores at different steps can be compared.
    """

    def __init__(
        self, model: MCJEPA, held_out: Clips, config: PretrainConfig, preview_folder: Path | None
    ) -> None:
        self._model = model
        self._preview_folder = preview_folder
        device = next(model.parameters()).device
        size = config.crop_size
        clips = held_out.to(device)
        batch_rng = BatchRNG(device, 0)
        frames = clips.frames[:, 0] / 255
        self._views = resize(frames, [size] * 2)

        spaced = torch.linspace(0, len(frames) - 1, _KNOWN_PAIRS, device=device).long()
        shifts = itertools.count()

        def next_layer() -> Frames:
            """The same frames, rolled further each time, so that a pair's layers differ."""
            index = spaced.roll(next(shifts))
            return Frames(frames[index], clips.masks[index].float())

        max_jump = config.data.max_jump
        self._known = (
            scene_pairs(
                batch_rng,
                lambda: next_layer().images,
                _KNOWN_PAIRS,
                size,
                max_jump,
                config.data.jump_share,
            )
            if config.data.generated
            else known_pairs(batch_rng, next_layer(), next_layer(), size, max_jump)
        )
        real_pairs = clips.frames[clips.pairs > 0]
        stride = max(len(real_pairs) // _PREVIEW_ROWS, 1)
        self._real_pairs = real_pairs[::stride][:_PREVIEW_ROWS] / 255  # only for the previews

    def __call__(self, train_state: TrainState) -> dict[str, float]:
        """The scores by name. With a flow head and a preview folder, this also draws the flow."""
        batches = self._views.split(_VIEW_BATCH_SIZE)
        cls_tokens = torch.cat([self._model.encoder.cls(each) for each in batches])
        return {
            **(self._flow_scores(train_state) if self._model.config.flow_width else {}),
            "embedding_spread": embedding_spread(cls_tokens),
            "effective_rank": effective_rank(cls_tokens),
        }

    def _flow_scores(self, train_state: TrainState) -> dict[str, float]:
        known = self._known
        mask = known.mask * in_bounds_mask(known.flow)
        estimate = self._estimate_flow(known.first, known.second)
        if self._preview_folder:
            self._write_preview(estimate, self._preview_folder / f"flow-{train_state.step:07d}.png")
        return {
            "epe": end_point_error(estimate.final, known.flow, mask),
            "epe_patch_grid": end_point_error(estimate.patch_grid, known.flow, mask),
            "epe_zero_flow": end_point_error(0 * known.flow, known.flow, mask),
        }

    def _estimate_flow(self, first: Tensor, second: Tensor) -> FlowEstimate:
        """Flow with two refiner iterations a level.

        This costs far less than the `flow` command, and shows the same trend.
        """
        final = []
        patch_grid = []
        for sources, targets in zip(
            first.split(_PAIR_BATCH_SIZE), second.split(_PAIR_BATCH_SIZE), strict=True
        ):
            target_index = torch.arange(len(sources), device=first.device) + len(sources)
            images = torch.cat([sources, targets])
            motion = self._model.motion(images, target_index, 1, lambda _: 2)
            final.append(motion.refined_flows[-1])
            patch_grid.append(resize_flow(motion.patch_flows[-1], first.shape[-2:]))
        return FlowEstimate(torch.cat(final), torch.cat(patch_grid))

    def _write_preview(self, estimate: FlowEstimate, path: Path) -> None:
        """Draw a few of the known pairs with their `estimate`, then a few real pairs."""
        known = self._known
        shown = slice(None, None, _KNOWN_PAIRS // _PREVIEW_ROWS)
        flows = [flow[shown] for flow in (known.flow, estimate.patch_grid, estimate.final)]
        rows = _preview_rows(known.first[shown], known.second[shown], flows)
        if len(self._real_pairs):
            size = known.first.shape[-2:]
            first = resize(self._real_pairs[:, 0], size)
            second = resize(self._real_pairs[:, 1], size)
            real = self._estimate_flow(first, second)
            unknown = torch.full_like(real.final, torch.nan)
            rows += _preview_rows(first, second, [unknown, real.patch_grid, real.final])
        titles = ["first", "second", "truth, if known", "patch grid", "final"]
        write_image(path, titled_grid(titles, rows))


def _preview_rows(first: Tensor, second: Tensor, flows: list[Tensor]) -> list[list[np.ndarray]]:
    """For each pair, its two images and its flows, which share one colour scale."""
    rows = []
    for first_image, second_image, *fields in zip(
        to_pixels(first), to_pixels(second), *map(to_array, flows), strict=True
    ):
        scale = 1.2 * max(colour_scale(fields[0]), colour_scale(fields[-1]))
        rows.append([first_image, second_image, *(flow_colours(field, scale) for field in fields)])
    return rows


def diagnose(
    scores: Mapping[str, float | None],
    first_scores: Mapping[str, float | None],
    config: PretrainConfig,
) -> list[str]:
    """Warnings of collapse or divergence, from the validation scores.

    Args:
        scores: the latest scores. None stands for one that was not finite.
        first_scores: those of step 0.
    """
    now = _none_as_nan(scores)
    before = _none_as_nan(first_scores)
    remedy = "Start a new run with a lower learning_rate and head_learning_rate"
    if np.isnan([now["embedding_spread"], now["effective_rank"]]).any():
        return [f"The run diverged: the model's outputs are not finite. {remedy}."]
    warnings = []
    low_spread = now["embedding_spread"] < min(0.2 * before["embedding_spread"], 0.08)
    low_rank = now["effective_rank"] < min(before["effective_rank"] / 3, 2)
    if low_spread or low_rank:
        warnings.append(
            "The embedding has collapsed: different frames get nearly the same features. "
            f"{remedy}, a larger batch or a higher loss.content."
        )
    if not config.loss.flow:
        return warnings
    max_epe = 1.5 * max(now["epe_zero_flow"], before["epe_patch_grid"], before["epe"])
    if max(now["epe"], now["epe_patch_grid"]) > max_epe:
        warnings.append(
            f"The flow has diverged: it is far worse than guessing no motion. {remedy}."
        )
    return warnings


def _none_as_nan(scores: Mapping[str, float | None]) -> dict[str, float]:
    return {name: np.nan if score is None else score for name, score in scores.items()}
