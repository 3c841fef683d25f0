"""The model at step 0, and the guards against forgetting when it starts from existing weights."""

import copy

import torch

from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.mimetic import mimetic_init
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.data.content_frames import Teach
from medosjepa.pretraining.objectives.heads import add_pretext_heads
from medosjepa.pretraining.objectives.teacher import teaching
from medosjepa.training.average import WeightAverage
from medosjepa.training.schedule import LRSchedule, layer_of, layerwise_decay

# The starter's refiner has seen far more jumps than a run will, and must not forget them.
_BORROWED_RATE_FACTOR = 0.1
_BLOCK_MATRICES = ("qkv.weight", "attn.proj.weight", "fc1.weight", "fc2.weight")
_MUON_RATE_FACTOR = 2  # on AdamW's rate


def starting_model(
    config: PretrainConfig, start: MCJEPA | None, teacher: MCJEPA | None = None
) -> MCJEPA:
    """The model at step 0: the modules that `start` has, and seeded random weights elsewhere.

    A run on whole frames adds its `PretextHeads`.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = MCJEPA(config.model)
        if start is None and config.mimetic_init:
            mimetic_init(model.encoder.vit)
        if config.uses_whole_frames:
            add_pretext_heads(model, config, start, teacher)
    if start is not None:
        for name, module in start.named_children():
            own = model.get_submodule(name)
            stored = module.state_dict()
            # A model of less depth takes the first blocks.
            own.load_state_dict({key: stored[key] for key in own.state_dict()})
    return model


class Adaptation:
    """The ViT's freezing and layer-wise learning rates, its teacher, and the averaged model."""

    def __init__(
        self, model: MCJEPA, config: PretrainConfig, teacher: MCJEPA | None = None
    ) -> None:
        """Freeze the layers that never train.

        Args:
            model: on its device, and still with its starting weights.
            teacher: the model that `--teacher` names. Without one, a copy of the start teaches.
        """
        self._config = config
        depth = config.model.depth
        trained_blocks = config.adapt.trained_blocks
        lowest_trained = 0 if trained_blocks is None else depth + 1 - trained_blocks
        for name, parameter in model.encoder.named_parameters("encoder"):
            parameter.requires_grad_(layer_of(name, depth) >= lowest_trained)
        self._trainable = [p for p in model.encoder.parameters() if p.requires_grad]
        self.teach: Teach | None = None
        if config.has_teacher:
            encoder = teacher.encoder if teacher else copy.deepcopy(model.encoder)
            self.teach = teaching(encoder, next(model.parameters()).device, config)
        self.average = WeightAverage(model)

    def schedule_of(self, name: str) -> LRSchedule:
        """The schedule of the parameter `name`. The ViT's begins when the ViT is unfrozen."""
        config = self._config
        is_borrowed = config.refiner.start == "starter" and config.model.global_matching
        if is_borrowed and name.startswith("refiner."):
            return LRSchedule(config.head_learning_rate * _BORROWED_RATE_FACTOR)
        if not name.startswith("encoder."):
            return LRSchedule(config.head_learning_rate)
        decay = layerwise_decay(name, config.model.depth, config.adapt.layer_decay)
        rate = config.learning_rate * decay
        if config.muon and name.endswith(_BLOCK_MATRICES):
            return LRSchedule(_MUON_RATE_FACTOR * rate, config.adapt.frozen_share, is_muon=True)
        return LRSchedule(rate, config.adapt.frozen_share)

    def begin_step(self, progress: float) -> None:
        """Freeze the ViT early in the run, while new heads would send it random gradients."""
        is_unfrozen = progress >= self._config.adapt.frozen_share
        for parameter in self._trainable:
            parameter.requires_grad_(is_unfrozen)
