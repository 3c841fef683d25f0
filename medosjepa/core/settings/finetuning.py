"""The settings of fine-tuning, with their defaults and limits."""

import math
from typing import Annotated, ClassVar, Self

from pydantic import Field

from medosjepa.core.settings.config import (
    Count,
    Positive,
    TrainingConfig,
    Weight,
)
from medosjepa.core.settings.medos import (
    HeadsConfig,
    Input,
)
from medosjepa.core.settings.reading import ReadingConfig

# These bound a run's length if the user gives no steps, minutes or epochs.
_MIN_STEPS = 400
_MAX_STEPS = 20_000
_MAX_STEPS_WITHOUT_PICTURE = 1200  # a few columns are soon learned, and System 2 does the rest
_MASK_EPOCHS = 40  # in place of the default `epochs`, which suits the samples of videos


class FinetuneConfig(TrainingConfig):
    """Settings of phase 2: supervised training of MedOS on labelled episodes."""

    # A resumed run compares the labels themselves, so their files may move.
    FREE_ON_RESUME: ClassVar[frozenset[str]] = TrainingConfig.FREE_ON_RESUME | {
        f"reading.{name}" for name in ReadingConfig.model_fields
    }

    steps: Annotated[int, Field(ge=0)] | None = None
    batch_size: Annotated[int, Field(ge=2, le=65536)] = 64
    learning_rate: Positive = 5e-5  # the last ViT block's peak rate, unless it is frozen
    evaluate_every: Count = 100
    epochs: Positive = 15  # sets the length if neither `steps` nor `max_minutes` does
    freeze: bool = True  # freeze the backbone, and train the heads on cached features
    # The learning rate is multiplied by this for each ViT block below the last.
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 0.75
    # The fraction of each training video's labelled samples that is kept.
    label_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    train_videos: Count | None = None  # how many of each fold's training videos are drawn
    sample_rate: Annotated[float, Field(gt=0, le=120)] | None = None  # Hz; None is the dataset's
    without: tuple[Input, ...] = ()  # inputs that are hidden, in training and afterwards
    direct_penalty: Weight = 50.0  # L2 on the linear read-outs, divided by the number of labels
    beta: Weight = 1.0  # weight of the world model's L_repr, as in the paper
    inverse_dynamics: Weight = 2.0  # weight of predicting the action from the change of state
    heads: HeadsConfig = HeadsConfig()
    reading: ReadingConfig = ReadingConfig()

    def with_length(self, samples: int, of_masks: bool = False) -> Self:
        """These settings, with steps from the epochs if they have neither steps nor minutes."""
        if self.steps is not None or self.max_minutes is not None:
            return self
        steps = math.ceil(self.epochs * samples / self.batch_size)
        if "epochs" not in self.model_fields_set:
            epochs = _MASK_EPOCHS if of_masks else self.epochs
            most = _MAX_STEPS_WITHOUT_PICTURE if "picture" in self.without else _MAX_STEPS
            steps = min(max(math.ceil(epochs * samples / self.batch_size), _MIN_STEPS), most)
        changes = {"steps": steps}
        if "evaluate_every" not in self.model_fields_set:
            changes["evaluate_every"] = max(self.evaluate_every, steps // 20)
        return self.model_copy(update=changes)
