"""Every setting, with its default and its limits. docs/training.md explains them."""

import math
import re
from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=32, le=1024)]  # of a square image, in pixels
Rate = Annotated[float, Field(ge=0.001, le=1000)]  # frames a second
TimeUnit = Literal["s", "ms", "min", "h", "days", "mm:ss", "h:mm", "mm:ss:00", "m.ss", "frames"]
Quality = Literal["fast", "standard", "best"]
QUALITIES: tuple[Quality, ...] = get_args(Quality)


def _is_int(annotation: object) -> bool:
    return annotation is int or any(map(_is_int, get_args(annotation)))


class Settings(BaseModel):
    """Base class of all settings: immutable, and unknown keys are an error."""

    # Validation is not strict, because values from YAML arrive as text.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _read_counts(cls, value: object, info: ValidationInfo) -> object:
        """Reads a count such as 1e5, and refuses 100.000, which pydantic would take for 100."""
        if not isinstance(value, str) or not _is_int(
            cls.model_fields[info.field_name or ""].annotation
        ):
            return value
        if re.fullmatch(r"[0-9]+([.,][0-9]{3})+", value):
            raise ValueError("A count has no decimal mark, and none for thousands")
        if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?[eE]\+?0?[0-9]", value):
            return float(value)  # pydantic takes it if it is whole
        return value


class ModelConfig(Settings):
    """The architecture of an MC-JEPA, and the size and normalisation of its input."""

    image_size: Side = 128  # pixels
    patch_size: Annotated[int, Field(ge=4, le=32)] = 16  # pixels
    width: Annotated[int, Field(ge=8, le=4096)] = 192  # the ViT's embedding dimension
    depth: Annotated[int, Field(ge=1, le=64)] = 4  # transformer blocks
    heads: Count = 3  # attention heads
    # The model normalises each channel of an RGB image in [0, 1] by these.
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[Positive, Positive, Positive] = (0.25, 0.25, 0.25)

    # Public ViTs differ in the next nine, and loading one sets them.
    # The side of the stored position embeddings, in patches. None is image_size / patch_size.
    position_grid: Annotated[int, Field(ge=1, le=256)] | None = None
    antialias_positions: bool = True  # when position embeddings are resampled to another grid
    layer_scale: bool = False  # a learned scale for each channel of each residual branch
    registers: Annotated[int, Field(ge=0, le=64)] = 0  # register tokens beside the CLS token
    mlp_ratio: Annotated[float, Field(ge=1, le=16)] = 4.0  # a block's hidden width over `width`
    norm_eps: Positive = 1e-6  # LayerNorm's epsilon
    swiglu: bool = False  # a gated MLP (Shazeer, arXiv:2002.05202) in place of the one with GELU
    # The base of the periods of DINOv3's rotary positions. None is learned position embeddings.
    rotary_base: Positive | None = None
    key_bias: bool = False  # with rotary positions, whether attention's keys have a bias

    # The heads' widths, in channels. A flow or projector width of 0 leaves that head out.
    flow_width: Annotated[int, Field(ge=0, le=1024)] = 64
    refiner_width: Annotated[int, Field(ge=8, le=256)] = 32
    projector_width: Annotated[int, Field(ge=0, le=16384)] = 512  # the paper's d_z
    salience: bool = False  # whether there is a salience head. Pretraining adds one by default
    # Whether matching all patches starts the flow and guides the refiner. Pretraining's default.
    global_matching: bool = False

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.image_size % self.patch_size:
            raise ValueError(
                f"image_size {self.image_size} must be a multiple of patch_size {self.patch_size}"
            )
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads {self.heads}")
        if self.rotary_base and self.width % (4 * self.heads):
            raise ValueError(
                f"with rotary positions, width {self.width} must be a multiple of 4 times "
                f"heads {self.heads}"
            )
        return self

    def without_heads(self) -> Self:
        """The same ViT alone."""
        widths = {"flow_width": 0, "projector_width": 0}
        return self.model_copy(update=widths | {"salience": False, "global_matching": False})


class LossConfig(Settings):
    """Weights of the pretraining terms. Those of the flow are multiplied by `flow`."""

    flow: Weight = 1.0  # the whole motion objective; the paper's w_f
    content: Weight = 0.12  # VICReg; the paper's w_ssl
    salience: Weight = 100.0  # predicting each patch's own motion. It needs `flow` above 0
    # The next two need a teacher, and `--init` or `--teacher` sets them.
    focus: Weight = 0.0  # the CLS token's distance to the teacher's salient patch tokens
    distil: Weight = 0.0  # the patch tokens' distance to the teacher's
    photometric: Weight = 1.0
    smoothness: Weight = 0.5  # the paper's w_s
    backward: Weight = 0.05  # forward-backward consistency; the paper's w_b
    known_motion: Weight = 1.0  # end-point error on pairs whose flow is known
    chained_motion: Weight = 1.0  # the same on long real pairs, against chained short flows
    # The weights, in `known_motion`, of pixels that get hidden, and of those that jump.
    occluded: Weight = 0.1
    jumping: Weight = 6.0
    patch_grid: Weight = 1.0  # the terms on the ViT's own flow, before the refiner
    # A factor on the census, smoothness and backward terms among those.
    patch_grid_unsupervised: Weight = 1.0
    matching: Weight = 0.5  # the cross-entropy of global matching, where the flow is known
    feature_prediction: Weight = 0.2  # error between a frame's features and the other's, warped
    feature_spread: Weight = 0.2  # variance and covariance terms on those features
    occlusion_start: Fraction = 0.5  # fraction of the run after which occluded pixels are masked


class DataConfig(Settings):
    """The contents of a pretraining batch: frame pairs for flow, and single frames for VICReg."""

    generated: bool = False  # train on synthetic scenes with exact flow, in place of any video
    crop_size: Side | None = None  # side of the flow pairs, in pixels; None is model.image_size
    # The fraction of pairs that are made by a known warp. The others are real pairs of frames.
    known_share: Annotated[float, Field(gt=0, lt=1)] = 0.75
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

    start: Literal["model", "starter"] = "model"  # whose refiner gives the initial weights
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
    anchor: Weight = 0.0  # weight of the cosine distance to the initial model's tokens


class TrainingConfig(Settings):
    """Settings of the training loop, common to pretraining and fine-tuning."""

    # These do not change what is learned from a step, so a resumed run may set them anew.
    FREE_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {"steps", "max_minutes", "workers", "precision", "compile", "cuda_graph", "recompute"}
        | {"checkpoint_every", "log_every", "evaluate_every"}
    )

    steps: Annotated[int, Field(ge=0)] | None = 1500
    # Without `steps` this is the schedule's length. With it, each command pauses after this long.
    max_minutes: Positive | None = None
    # The global batch, over all ranks. In pretraining it counts frame pairs.
    batch_size: Annotated[int, Field(ge=2, le=65536)] = 8
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    workers: Annotated[int, Field(ge=0, le=256)] | None = None  # data loaders; None is automatic
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto: bfloat16 where it is native
    compile: bool | None = None  # the ViT's blocks; None is on for long pretraining on a GPU
    cuda_graph: bool = True  # on one GPU, replay each pretraining step as a CUDA graph
    recompute: bool = False  # activation checkpointing in the ViT, to save memory
    learning_rate: Positive = 5e-4  # the ViT's peak rate
    head_learning_rate: Positive = 2e-3  # the peak rate of everything else
    weight_decay: Weight = 0.05
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05  # fraction of the run
    gradient_clip: Positive = 1.0  # maximum gradient norm, for the ViT and each head separately
    # These three intervals are in steps.
    checkpoint_every: Count = 200
    log_every: Count = 10
    evaluate_every: Count = 200

    @property
    def num_shards(self) -> int:
        """The largest number of equal shards in a batch. The world size must divide it."""
        return self.batch_size

    def first_divisible_batch_size(self, sizes: Iterable[int], world_size: int) -> int | None:
        """The first of these batch sizes that gives every rank the same mix of samples."""
        for size in sizes:
            if self.model_copy(update={"batch_size": size}).num_shards % world_size == 0:
                return size
        return None


class PretrainConfig(TrainingConfig):
    """Settings of phase 1: self-supervised pretraining of MC-JEPA."""

    # With no length given, each second of footage is drawn this often, on average, for content.
    epochs: Positive = 40
    # Stochastic depth on content views: the chance of skipping a branch of the last block.
    drop_path: Annotated[float, Field(ge=0, le=0.9)] = 0.0
    # These two make a ViT learn faster from random weights. `tiny` and `--teacher` set them.
    mimetic_init: bool = False  # a token starts out attending to those like it
    muon: bool = False  # Muon, in place of AdamW, updates the matrices of its blocks
    # With a `--teacher` that fits and no `--init`, the ViT starts as its first blocks, compressed.
    compress_teacher: bool = True
    model: ModelConfig = ModelConfig(salience=True, global_matching=True)
    loss: LossConfig = LossConfig()
    data: DataConfig = DataConfig()
    refiner: RefinerConfig = RefinerConfig()
    adapt: AdaptConfig = AdaptConfig()

    @field_validator("model")
    @classmethod
    def _newer_parts_by_default(cls, model: ModelConfig) -> ModelConfig:
        # `ModelConfig` has them off, which is what a stored model that does not name them means.
        unset = {"salience", "global_matching"} - model.model_fields_set
        return model.model_copy(update=dict.fromkeys(unset, True))

    @model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if self.steps is None and self.max_minutes is None:
            raise ValueError("give steps or max_minutes")
        return self

    @model_validator(mode="after")
    def _views_fit_the_patches(self) -> Self:
        for name, size in (("view_size", self.data.view_size), ("crop_size", self.crop_size)):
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
        return self.uses_whole_frames and bool(self.loss.focus or self.loss.distil)

    @property
    def has_content_batch(self) -> bool:
        return self.loss.content > 0 or self.has_teacher or self.learns_salience

    @property
    def frame_size(self) -> int:
        """The side at which a teacher sees whole frames, in pixels."""
        return self.data.frame_size or self.model.image_size

    @property
    def largest_frame_size(self) -> int:
        """The side at which whole frames must be kept, for the student and for its teacher."""
        return max(self.frame_size, self.model.image_size)

    @property
    def crop_size(self) -> int:
        """The side of the flow pairs, in pixels."""
        return self.data.crop_size or self.model.image_size

    @property
    def known_pairs(self) -> int:
        """Pairs with known flow in a global batch, which always has both kinds of pair."""
        return min(max(1, round(self.batch_size * self.data.known_share)), self.batch_size - 1)

    @property
    def real_pairs(self) -> int:
        """Pairs of real frames in a global batch."""
        return self.batch_size - self.known_pairs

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
        return math.gcd(self.real_pairs, self.known_pairs, self.clips_per_read)


Input = Literal["picture", "robot", "vitals", "context"]
Head = Literal["step", "action", "risk", "heatmap", "waypoints", "world"]
Forecast = Literal["next_step", "step_change", "remaining"]
Width = Annotated[int, Field(ge=8, le=2048, multiple_of=4)]


class HeadsConfig(Settings):
    """The parts that MedOS adds to its backbone, and their sizes."""

    design: Annotated[int, Field(ge=1, le=2)] = 2  # 1 is that of format 1, which stored runs keep
    fast_width: Width = 128  # System 1's dimension; the paper's d1
    slow_width: Width = 128  # System 2's dimension; the paper's d2
    slow_layers: Annotated[int, Field(ge=1, le=24)] = 1  # System 2's transformer layers
    state_width: Annotated[int, Field(ge=2, le=2048)] = 16  # dimension of the belief state D_t
    world_width: Width = 64  # dimension of the world model's transformer
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5
    # The weight of the linear read-outs in their blend with the deep ones. With None, held-out
    # videos decide it for each head.
    direct_share: Fraction | None = None
    # How much of its past belief the step filter keeps: 0 is no filter. None is decided likewise.
    step_memory: Fraction | None = None
    # Whether the two systems and the step head see appearance minus its mean over the video so far.
    # With None, fine-tuning decides from its training videos. In a model, None acts as False.
    relative_appearance: bool | None = None
    # Whether frames are resized as RGB, as a stream must, or else by the video's decoder. With
    # None, fine-tuning chooses True. In a model, None acts as False, which keeps its answers.
    rgb_resize: bool | None = None
    # The rest are for ablations, and design 1 ignores them.
    queries: Annotated[int, Field(ge=0, le=64)] = 4  # of System 1's patch attention; 0 is none
    motion: bool = True  # whether the heads see the flow
    system2: bool = True  # without it there is no memory, clock or step filter
    world_model: bool = True

    @property
    def makes_stills_alike(self) -> bool:
        """Whether a single picture is all mean, and so has no relative appearance left."""
        return self.design == 1 and bool(self.relative_appearance)


class ReadingConfig(Settings):
    """How a dataset's label files are found and read. docs/datasets.md explains each setting."""

    labels: str | None = None  # a file, folder or pattern; None is the dataset's own folder
    columns: str | None = None  # such as "step=Behavior,start=Onset"
    time_unit: TimeUnit | None = None  # of times whose heading names none
    label_fps: Rate | None = None  # at which the labels count frames; None is the video's rate
    folder_fps: Rate | None = None  # at which the names of pictures count frames; None is 1
    layout: str | None = None  # as --layout; None guesses it from the picture
    tone: str | None = None  # as --tone; None follows the video's tag
    # Whether labels are also read under other headings than ours, and a doubtful unit is refused.
    # A run that was stored without these settings resumes with false.
    infer: bool = True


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


class Vocabulary(Settings):
    """What a MedOS reads and predicts. The defaults describe one with every head."""

    heads: tuple[Head, ...] = ("step", "action", "risk", "heatmap", "waypoints", "world")
    sample_rate: Positive = 1.0  # Hz
    steps: tuple[str, ...] = ("first", "second")  # surgical steps, in the logits' order
    actions: tuple[str, ...] = ("hold", "move")  # in the logits' order
    # This is set only for multi-label actions. For each average-precision score, it gives the class
    # that each action counts towards: for `ap_i`, each triplet's instrument.
    action_groups: dict[str, tuple[int, ...]] = {}
    vitals: tuple[str, ...] = ("heart_rate",)
    context: dict[str, tuple[str, ...]] = {}  # each column's categories; empty if it is numeric
    tools: Annotated[int, Field(ge=0)] = 1  # robot tools whose poses are inputs
    without: tuple[Input, ...] = ()  # inputs that were hidden in training
    forecasts: tuple[Forecast, ...] = ()  # what is anticipated of the steps
    closing_steps: tuple[str, ...] = ()  # the class keys of the steps with which operations end


class MedOSConfig(Settings):
    """The architecture of a MedOS, as stored with its weights."""

    backbone: ModelConfig = ModelConfig(projector_width=0)
    heads: HeadsConfig = HeadsConfig()
    vocabulary: Vocabulary = Vocabulary()
