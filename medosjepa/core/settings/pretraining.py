"""The settings of pretraining, with their defaults and limits."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from medosjepa.core.settings.config import (
    Fraction,
    ModelConfig,
    Positive,
    Settings,
    Side,
    TrainingConfig,
)
from medosjepa.core.settings.losses import LossConfig

_PATIENT_RUN = 4


class DataConfig(Settings):
    """The contents of a pretraining batch: frame pairs for flow, and single frames for VICReg."""

    generated: bool = False  # train on synthetic scenes with exact flow, in place of any video
    crop_size: Side | None = None  # side of the flow pairs, in pixels; None is model.image_size
    # The fraction of pairs that are made by a known warp. The others are real pairs of frames.
    known_share: Annotated[float, Field(gt=0, lt=1)] = 0.75
    # The fraction of the batch's pairs that flow gets. The content batch keeps its size.
    flow_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    # The largest camera jump in a known warp, as a fraction of the crop's side.
    max_jump: Annotated[float, Field(ge=0, le=0.5)] = 0.27
    # The fraction of known pairs in which instruments jump, turn and change, as over a second.
    jump_share: Fraction = 0.5
    # The fraction of real pairs that span many frames of their clip, and not just two in a row.
    long_share: Fraction = 0.75
    # The range of the time from one frame of a clip to the next.
    min_gap_seconds: Positive = 0.03
    max_gap_seconds: Positive = 0.15
    # VICReg's two views. `salient` is the whole frame and a crop of what moves by itself. `random`
    # is two crops, as in the paper; it trains no salience head and uses no teacher.
    views: Literal["salient", "random"] = "salient"
    # The content batch has this many frames for each flow pair.
    content_frames_per_pair: Annotated[int, Field(ge=1, le=256)] = 3
    scene_size: Side | None = None  # side of its whole frames, in pixels; None is model.image_size
    view_size: Side = 64  # side of VICReg's crops, in pixels
    frame_size: Side | None = None  # side of a teacher's frames; None is model.image_size
    jitter: Annotated[float, Field(ge=0, le=0.9)] = 0.1  # strength of the whole frames' recolouring
    # Whole frames are zoomed in or out by up to this fraction, and turned by as many radians.
    reframing: Annotated[float, Field(ge=0, le=0.9)] = 0.3
    # Whole frames are drawn from this many of the latest clips, or from two batches' at least.
    shuffled_clips: Annotated[int, Field(ge=0, le=65536)] = 384
    # Clips decoded in a step for each flow pair. With more, each clip is reused less.
    reads_per_pair: Annotated[float, Field(gt=0, le=8)] = 0.25
    clip_frames: Annotated[int, Field(ge=2, le=64)] = 13  # frames in a decoded clip

    @model_validator(mode="after")
    def _gaps_in_order(self) -> Self:
        if self.min_gap_seconds > self.max_gap_seconds:
            raise ValueError("min_gap_seconds must not be above max_gap_seconds")
        return self


class RefinerConfig(Settings):
    """How the refiner is trained. At inference it runs at any stride, any number of times."""

    # `starter` takes the starter's refiner, and trains it at a tenth of the heads' rate. Without
    # global matching it takes that of `starter-1`, at the full rate.
    start: Literal["model", "starter"] = "model"
    # The finest pyramid level's stride, in pixels. None is 1 for crops up to 64 px, and else 2.
    finest_stride: Annotated[int, Field(ge=1, le=8)] | None = None
    repeats: Annotated[int, Field(ge=1, le=8)] = 1  # iterations on each level but the finest
    # Weigh each known pair by the inverse of its error, so that a few failed pairs do not dominate.
    relative_error: bool = False
    # The power of the end-point error. Below 1, the refiner gains more from choosing one of two
    # motions than from a blend of them.
    error_power: Annotated[float, Field(gt=0, le=1)] = 0.5


class AdaptConfig(Settings):
    """Measures against forgetting when a pretrained ViT is adapted. All are off by default."""

    # The fraction of the run, from its start, in which the ViT is frozen and only the heads learn.
    frozen_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    # Only this many of the last blocks are trained. None trains all, and 0 freezes the ViT.
    trained_blocks: Annotated[int, Field(ge=0)] | None = None
    # The learning rate is multiplied by this for each block below the last.
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0


class PretrainConfig(TrainingConfig):
    """Settings of phase 1: self-supervised pretraining of MC-JEPA."""

    # With no length given, each second of footage is drawn this often, on average, for content.
    # A patient's seconds past the first minute count by their square root.
    epochs: Positive = 40
    # Stochastic depth on content views: the chance of skipping a branch of the last block.
    drop_path: Annotated[float, Field(ge=0, le=0.9)] = 0.0
    # These two make a ViT learn faster from random weights. `tiny` and `--teacher` set them.
    mimetic_init: bool = False  # a token starts out attending to those like it
    muon: bool = False  # Muon, in place of AdamW, updates the matrices of its blocks
    # Of the instrument segmenter, which is trained last. None follows the run's length; 0 is none.
    segmenter_steps: Annotated[int, Field(ge=0, le=100_000)] | None = None
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    data: DataConfig = DataConfig()
    refiner: RefinerConfig = RefinerConfig()
    adapt: AdaptConfig = AdaptConfig()

    @model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if self.steps is None and self.max_minutes is None:
            raise ValueError("give steps or max_minutes")
        return self

    @model_validator(mode="after")
    def _views_fit_the_patches(self) -> Self:
        sizes = {
            "view_size": self.data.view_size,
            "crop_size": self.crop_size,
            "scene_size": self.scene_size,
        }
        for name, size in sizes.items():
            if size % self.model.patch_size:
                raise ValueError(
                    f"data.{name} {size} must be a multiple of "
                    f"model.patch_size {self.model.patch_size}"
                )
        return self

    @model_validator(mode="after")
    def _losses_have_their_heads(self) -> Self:
        if self.loss.flow and not self.model.flow_width:
            raise ValueError("loss.flow needs a model.flow_width above 0")
        if self.loss.content and not self.model.projector_width:
            raise ValueError("loss.content needs a model.projector_width above 0")
        if not (self.loss.flow or self.has_content_batch):
            raise ValueError("flow and content are both 0, so nothing would be learned")
        return self

    @property
    def uses_whole_frames(self) -> bool:
        """Whether the content batch is of whole frames. Generated textures have nothing salient."""
        return self.data.views == "salient" and not self.data.generated

    @property
    def learns_salience(self) -> bool:
        has_weight = self.loss.salience > 0 and self.loss.flow > 0
        return has_weight and self.model.salience and self.uses_whole_frames

    @property
    def has_teacher(self) -> bool:
        loss = self.loss
        return self.uses_whole_frames and bool(loss.focus or loss.distil or loss.gram)

    @property
    def learns_timelines(self) -> bool:
        return self.uses_whole_frames and bool(self.loss.order or self.loss.progress)

    @property
    def patient_run(self) -> int:
        """How many clips of one patient are read and drawn together, to be compared."""
        return _PATIENT_RUN if self.loss.order or self.loss.jepa else 1

    @property
    def has_crops(self) -> bool:
        """Whether each whole frame also gives a salient crop."""
        return bool(self.loss.content or self.loss.dense)

    @property
    def has_content_batch(self) -> bool:
        trains_patches = self.uses_whole_frames and bool(self.loss.jepa or self.loss.dense)
        has_pretext = self.learns_salience or self.learns_timelines or trains_patches
        return self.loss.content > 0 or self.has_teacher or has_pretext

    @property
    def scene_size(self) -> int:
        """The side at which the model trains on whole frames, in pixels."""
        return self.data.scene_size or self.model.image_size

    @property
    def frame_size(self) -> int:
        """The side at which a teacher sees whole frames, in pixels."""
        return self.data.frame_size or self.model.image_size

    @property
    def largest_frame_size(self) -> int:
        """The side at which whole frames must be kept, for the student and for its teacher."""
        return max(self.frame_size, self.scene_size)

    @property
    def crop_size(self) -> int:
        """The side of the flow pairs, in pixels."""
        return self.data.crop_size or self.model.image_size

    @property
    def known_pairs(self) -> int:
        """Pairs with known flow in a global batch, which always has both kinds of pair."""
        return self._for_flow(self._known_of_batch)

    @property
    def real_pairs(self) -> int:
        """Pairs of real frames in a global batch."""
        return self._for_flow(self.batch_size - self._known_of_batch)

    @property
    def samples_per_step(self) -> int:
        """The flow pairs in a global batch."""
        return self.real_pairs + self.known_pairs

    @property
    def _known_of_batch(self) -> int:
        return min(max(1, round(self.batch_size * self.data.known_share)), self.batch_size - 1)

    def _for_flow(self, pairs: int) -> int:
        """Flow's share of so many pairs. Every shard keeps one at least."""
        return self.num_shards * max(int(self.data.flow_share * pairs / self.num_shards), 1)

    @property
    def content_frames(self) -> int:
        """The global content batch's size, in frames."""
        return self.batch_size * self.data.content_frames_per_pair

    @property
    def clips_per_read(self) -> int:
        """Clips that are decoded for a step, over all ranks."""
        return math.ceil(self.batch_size * self.data.reads_per_pair)

    @property
    def num_shards(self) -> int:
        """Every shard has the same numbers of real pairs, known pairs and clips."""
        return math.gcd(self.batch_size, self._known_of_batch, self.clips_per_read)
