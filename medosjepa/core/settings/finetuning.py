"""The settings of fine-tuning, with their defaults and limits."""

from typing import Annotated, ClassVar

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
