"""The card that a weights file carries in its header: its settings, and what it was trained on."""

from collections.abc import Iterable, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, Field

from medosjepa.core.settings.config import ModelConfig
from medosjepa.core.settings.medos import HeadsConfig, Vocabulary

FORMAT_VERSION = 3
WEIGHTS_FILE = "model.safetensors"
START_FILE = "start.safetensors"  # a run's copy of its first weights, unless they are random
MCJEPA_HEADS = ("flow", "content", "salience")  # as a card's `trained_heads` names them
HEADER_KEY = "medosjepa"


# As a first class, these are the background: it is not coloured, and annotation tools omit it.
BACKGROUND_NAMES = ("background", "bg", "0", "#000000")


def has_background(classes: Sequence[str]) -> bool:
    return classes[0].lower() in BACKGROUND_NAMES


class MaskClasses(BaseModel, frozen=True):
    """A segmenter's classes, in the order of its outputs."""

    names: tuple[str, ...]
    values: tuple[Annotated[int, Field(ge=0, le=255)], ...]  # what a mask holds for each


INSTRUMENTS = MaskClasses(names=("background", "instrument"), values=(0, 1))


class ModelCard(BaseModel):
    """The settings and provenance of a weights file.

    It holds no file names, since one could name a patient.
    """

    # The fields that a model inherits from the one that it was fine-tuned from.
    HISTORY: ClassVar[tuple[str, ...]] = (
        *("started_from", "taught_by", "video_hashes", "public_videos", "public_sets"),
        "knows_timelines",
    )

    format_version: int = FORMAT_VERSION
    kind: Literal["mcjepa", "medos", "segmenter"] = "mcjepa"
    model: ModelConfig  # with the preprocessing: image_size, mean and std
    heads: HeadsConfig = HeadsConfig()  # of a MedOS
    vocabulary: Vocabulary | None = None  # of a MedOS: its classes, inputs and sample rate
    masks: MaskClasses | None = None  # if it has a segmenter, as most of the kind mcjepa do too
    mask_pictures: int = 0  # the labelled pictures from which its segmenter learned
    steps: int = 0  # of training
    unfinished: bool = False  # whether it was saved before its run ended in order
    started_from: str | None = None  # a hub model's name, or a few words on other initial weights
    taught_by: str | None = None  # the same, for the model that `--teacher` named
    trained_heads: list[str] = []
    video_hashes: list[str] = []  # fingerprints of the videos that the model has seen
    public_videos: list[str] = []  # the names of those that belong to a public dataset
    public_sets: list[str] = []  # the datasets that its public weights or teacher were trained on
    knows_timelines: bool = False  # whether it learned when in their operations its frames lie

    def with_videos(self, videos: Iterable[tuple[str, str | None]]) -> "ModelCard":
        """A copy that also lists `videos`: each a hash, and its public dataset's name for it."""
        listed = list(videos)
        hashes = sorted({*self.video_hashes, *(video_hash for video_hash, _ in listed)})
        public = sorted({*self.public_videos, *(name for _, name in listed if name)})
        return self.model_copy(update={"video_hashes": hashes, "public_videos": public})

    def with_videos_of(self, other: "ModelCard") -> "ModelCard":
        """A copy that also lists the videos that `other` has seen."""
        hashes = sorted({*self.video_hashes, *other.video_hashes})
        public = sorted({*self.public_videos, *other.public_videos})
        sets = sorted({*self.public_sets, *other.public_sets})
        lists = {"video_hashes": hashes, "public_videos": public, "public_sets": sets}
        knows_timelines = self.knows_timelines or other.knows_timelines
        return self.model_copy(update={**lists, "knows_timelines": knows_timelines})
