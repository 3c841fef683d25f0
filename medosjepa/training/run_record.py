"""What a run's folder says of its run. Reading it needs no torch."""

from typing import Any

from pydantic import BaseModel, Field

FORMAT_VERSION = 3
MODEL_INPUT = "model:"  # in a run's inputs, the prefix of the hash of its starting weights
TEACHER_INPUT = "teacher:"  # the same, for its teacher's weights


class Kept(BaseModel):
    """A pretraining run's latest scoring that was not clearly worse than its best."""

    step: int
    scores: dict[str, float | None]
    best_order: float  # the highest `frame_order` of any scoring so far
    is_the_model: bool = False  # whether a later scoring was rejected


class TrainState(BaseModel):
    """A run's counters and validation scores, as they are saved with each checkpoint."""

    step: int = 0
    seconds: float = 0.0  # of training, over all commands on this run
    skipped_steps: int = 0  # those whose loss or gradient was not finite
    first_scores: dict[str, float | None] = {}  # at step 0; None stands for a non-finite score
    scores: dict[str, float | None] = {}  # the latest
    kept: Kept | None = None  # None if no held-out score chooses the model


class RunRecord(BaseModel):
    """The content of the JSON file that marks a folder as a run."""

    format_version: int = FORMAT_VERSION
    command: str
    settings: dict[str, Any]
    inputs: list[str]  # hashes of the data and the starting weights
    # `standing` is the stored name of the train state, here and in checkpoints. This one is that
    # of the last save, or None if nothing is saved yet.
    standing: TrainState | None = None
    defaults: dict[str, str] = {}  # the `preset` and `init` that the first command chose by itself
    # Why the run cannot train on, as an error message. `Upgrade` sets it, and it is never stored.
    closed: str | None = Field(default=None, exclude=True)
