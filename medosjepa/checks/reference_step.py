"""A fixed pretraining step, for checking that devices, precisions and world sizes agree."""

import copy
from contextlib import closing

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from medosjepa.compute.devices import without_tf32
from medosjepa.compute.distributed import current_dist_context
from medosjepa.compute.ops import resize
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.adaptation import starting_model
from medosjepa.pretraining.data.batches import PretrainBatch
from medosjepa.pretraining.data.loader import pretraining_batches
from medosjepa.pretraining.data.sampler import TextureSampler
from medosjepa.pretraining.data.shuffle_buffer import FramePairs, Moments
from medosjepa.pretraining.data.views import Scenes, WholeFrames, own_motion_side, whole_frames
from medosjepa.pretraining.loss import pretraining_losses
from medosjepa.training.steps.agreement import StepResult, step_result
from medosjepa.training.steps.step import TrainStep

_CPU = torch.device("cpu")


class ReferenceStep:
    """Fixed weights, and this rank's part of a fixed batch of generated scenes."""

    def __init__(self, config: PretrainConfig) -> None:
        data = config.data.model_copy(update={"generated": True})
        generated = config.model_copy(update={"data": data, "workers": 0})
        self._config = config
        self._dist_ctx = current_dist_context()
        # The batch is made on the CPU, because each kind of device has its own random numbers.
        batches = pretraining_batches(TextureSampler(generated), generated, _CPU, 0)
        with closing(batches):
            self._batch: PretrainBatch = next(batches)[0]
        if config.uses_whole_frames and self._batch.views is not None:
            self._batch = PretrainBatch(self._batch.motion, frames=self._frames(self._batch.views))
        self._model = starting_model(config, None)
        # Untrained decoders output zeros, and would pass no gradient to the layers before them.
        # The salience head stays at zero, or rounding could move a crop to another patch.
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for name, weight in self._model.named_parameters():
                if not (weight.any() or name.startswith("salience_head.")):
                    weight.normal_(0, 0.01, generator=generator)

    def _frames(self, views: Tensor) -> WholeFrames:
        """A content batch like one of video: generated views, in which one corner moves."""
        first = views.chunk(2)[0]
        second = first.clone()
        half = first.shape[-1] // 2
        second[..., :half, :half] = first[..., 1 : half + 1, 1 : half + 1]
        images = resize(first, [self._config.scene_size] * 2)
        small = [resize(each, [own_motion_side(self._config)] * 2) for each in (first, second)]
        pairs = FramePairs(small[0], small[1], torch.ones_like(small[0][:, :1]))
        batch_rng = BatchRNG(_CPU, 0, dist_ctx=self._dist_ctx)
        progress = batch_rng.uniform(0, 1, len(images))
        # Each frame has its own timeline, since frames of two ranks are never compared.
        moments = Moments(torch.arange(len(images)), 3600 * progress, progress)
        return whole_frames(batch_rng, Scenes(images, pairs, moments), self._config)

    def run(
        self, device: torch.device, bfloat16: bool = False, compiled: bool = False
    ) -> StepResult:
        """Run the forward and backward pass on a copy of the model."""
        model = copy.deepcopy(self._model).to(device)
        batch = tree_map_only(Tensor, lambda tensor: tensor.to(device), self._batch)
        train_step = TrainStep[PretrainBatch](
            model,
            lambda batch, progress: pretraining_losses(model, batch, self._config, progress),
            self._dist_ctx,
            bfloat16=bfloat16,
            compiled=compiled,
            has_unused_parameters=False,
        )
        with without_tf32():
            return step_result(model, train_step(batch, 0.0)["loss"])
