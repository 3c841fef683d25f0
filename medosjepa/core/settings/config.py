"""The base of all settings, and those of the model and the training loop."""

import re
from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=32, le=1024)]  # of a square image, in pixels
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
    depth: Annotated[int, Field(ge=1, le=64)] = 4  # blocks; --init keeps the first so many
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
    salience: bool = True  # whether there is a salience head
    # Whether matching all patches starts the flow and guides the refiner.
    global_matching: bool = True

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
    weight_decay: Weight = 0.05  # not on biases, norms or position embeddings
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05  # the run's share before the cosine decay
    gradient_clip: Positive = 1.0  # maximum gradient norm, for the ViT and each head separately
    # These three intervals are in steps.
    checkpoint_every: Count = 200
    log_every: Count = 10
    evaluate_every: Count = 200

    @property
    def samples_per_step(self) -> int:
        """What a run's speed counts."""
        return self.batch_size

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
