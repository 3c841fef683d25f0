"""Every setting, with its default and its limits. docs/training.md explains them."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=32, le=1024)]


class Settings(BaseModel):
    # Not strict, because YAML reads 3e-4 as text.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelConfig(Settings):
    """The shape of an MC-JEPA, and how pictures are prepared for it."""

    image_size: Side = 128
    patch_size: Annotated[int, Field(ge=4, le=32)] = 16
    width: Annotated[int, Field(ge=8, le=4096)] = 192
    depth: Annotated[int, Field(ge=1, le=64)] = 4
    heads: Count = 3
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[Positive, Positive, Positive] = (0.25, 0.25, 0.25)
    flow_width: Annotated[int, Field(ge=8, le=1024)] = 64
    refiner_width: Annotated[int, Field(ge=8, le=256)] = 32
    projector_width: Annotated[int, Field(ge=8, le=16384)] = 512

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.image_size % self.patch_size:
            raise ValueError(
                f"image_size {self.image_size} must be a multiple of patch_size {self.patch_size}"
            )
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads {self.heads}")
        return self


class LossConfig(Settings):
    """Weights of the pretraining terms. All but `content` are multiplied by `flow`."""

    flow: Weight = 1.0
    content: Weight = 0.1
    photometric: Weight = 1.0
    smoothness: Weight = 0.5
    backward: Weight = 0.05
    known_motion: Weight = 1.0
    patch_grid: Weight = 1.0
    feature_prediction: Weight = 0.2
    feature_spread: Weight = 0.2
    occlusion_start: Share = 0.5

    @model_validator(mode="after")
    def _something_is_learned(self) -> Self:
        if not self.flow and not self.content:
            raise ValueError("flow and content are both 0, so nothing would be learned")
        return self


class DataConfig(Settings):
    """What a pretraining batch is made of."""

    known_share: Annotated[float, Field(gt=0, lt=1)] = 0.75
    max_jump: Annotated[float, Field(ge=0, le=0.5)] = 0.27
    min_gap_seconds: Positive = 0.03
    max_gap_seconds: Positive = 0.15
    content_frames_per_pair: Count = 8
    view_size: Side = 64
    reads_per_pair: Annotated[float, Field(gt=0, le=8)] = 0.5

    @model_validator(mode="after")
    def _gaps_in_order(self) -> Self:
        if self.min_gap_seconds > self.max_gap_seconds:
            raise ValueError("min_gap_seconds must not be above max_gap_seconds")
        return self


class TrainingConfig(Settings):
    """What the training loop needs, in either phase."""

    # These do not change what is learned from a step, so a resumed run may set them anew.
    FREE_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {"steps", "max_minutes", "workers", "precision"}
        | {"checkpoint_every", "log_every", "evaluate_every"}
    )

    steps: Annotated[int, Field(ge=0)] | None = 1500
    max_minutes: Positive | None = None
    batch_size: Annotated[int, Field(ge=2, le=65536)] = 8
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    learning_rate: Positive = 5e-4
    head_learning_rate: Positive = 2e-3
    weight_decay: Weight = 0.05
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05
    gradient_clip: Positive = 1.0
    checkpoint_every: Count = 200
    log_every: Count = 10
    evaluate_every: Count = 200

    @model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if self.steps is None and self.max_minutes is None:
            raise ValueError("give steps or max_minutes")
        return self

    def as_preset(self) -> dict[str, Any]:
        """What a preset file must hold to give these settings."""
        return self.model_dump(mode="json")


class PretrainConfig(TrainingConfig):
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    data: DataConfig = DataConfig()

    @model_validator(mode="after")
    def _views_fit_the_patches(self) -> Self:
        if self.data.view_size % self.model.patch_size:
            raise ValueError(
                f"data.view_size {self.data.view_size} must be a multiple of "
                f"model.patch_size {self.model.patch_size}"
            )
        return self

    @property
    def known_pairs(self) -> int:
        return min(max(1, round(self.batch_size * self.data.known_share)), self.batch_size - 1)

    @property
    def real_pairs(self) -> int:
        return self.batch_size - self.known_pairs

    @property
    def content_frames(self) -> int:
        return self.batch_size * self.data.content_frames_per_pair
