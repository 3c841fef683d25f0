"""What a user asks to be left out of a copy or changed in it, and the name that this gives it."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from medosjepa.archive.store import EDIT_SEPARATOR
from medosjepa.core.errors import UserError
from medosjepa.video.decoding.excerpts import Span
from medosjepa.video.frames import Frame, Size
from medosjepa.video.viewing import Viewing

MAX_MASKS = 100
# Scaling and chroma subsampling smear a pixel over its neighbours, so a mask has this margin.
_MASK_MARGIN_PIXELS = 3
_TIME_TOLERANCE = 1e-3  # seconds; containers round times to a millisecond
_REDACTED = f"{EDIT_SEPARATOR}redacted-"
_EXCERPT = f"{EDIT_SEPARATOR}excerpt-"

MaskArgument = str | Sequence[float]


class Box(NamedTuple):
    """A rectangle, in shares of the picture's width and height."""

    left: float
    top: float
    width: float
    height: float

    def __str__(self) -> str:
        """The box as `--mask` takes it, rounded outwards to hundredths."""
        left, top = (max(math.floor(100 * share + 1e-6), 0) for share in self[:2])
        right = min(math.ceil(100 * (self.left + self.width) - 1e-6), 100)
        bottom = min(math.ceil(100 * (self.top + self.height) - 1e-6), 100)
        return ",".join(f"{value / 100:g}" for value in (left, top, right - left, bottom - top))

    def within(self, outer: "Box") -> "Box":
        """This box in shares of the whole picture, if it is given in shares of `outer`."""
        return Box(
            outer.left + self.left * outer.width,
            outer.top + self.top * outer.height,
            self.width * outer.width,
            self.height * outer.height,
        )

    def covers(self, other: "Box") -> bool:
        return (
            self.left <= other.left
            and self.top <= other.top
            and other.left + other.width <= self.left + self.width
            and other.top + other.height <= self.top + self.height
        )

    def covered(self, size: Size) -> tuple[slice, slice]:
        """The rows and columns that a mask of this box blacks out, in a frame of this size."""
        margin = _MASK_MARGIN_PIXELS
        rows, columns = (
            slice(max(int(start * side) - margin, 0), math.ceil((start + extent) * side) + margin)
            for start, extent, side in (
                (self.top, self.height, size[1]),
                (self.left, self.width, size[0]),
            )
        )
        return rows, columns


class Exclusion(NamedTuple):
    """A stretch of a video that is left out, with both of its ends."""

    start: float = 0.0
    end: float = math.inf
    in_frames: bool = False  # whether the ends are frame numbers, and not seconds

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.end == math.inf

    def has_begun(self, number: float, time: float) -> bool:
        """Whether a frame of this number, and this time in seconds, lies in it or after it."""
        return (number if self.in_frames else time) >= self.start - _TIME_TOLERANCE

    def holds(self, number: float, time: float) -> bool:
        position = number if self.in_frames else time
        return self.has_begun(number, time) and position <= self.end + _TIME_TOLERANCE

    def covers(self, other: "Exclusion") -> bool:
        is_comparable = self.is_whole or self.in_frames == other.in_frames
        return is_comparable and all(self.holds(edge, edge) for edge in (other.start, other.end))


@dataclass(frozen=True, slots=True)
class Edits:
    """How one source's copy differs from the plain one."""

    exclusions: tuple[Exclusion, ...] = ()
    masks: tuple[Box, ...] = ()
    layout: str = "auto"  # this and the tone are as in `Viewing`
    tone: str = "auto"
    spans: tuple[Span, ...] = ()  # an excerpt's stretches; without any, the copy is whole

    def excludes(self, frame: Frame) -> bool:
        return any(each.holds(frame.number, frame.time) for each in self.exclusions)

    def suffix(self) -> str:
        """What follows the source's key in the copy's name. Other edits give another one."""
        hidden = [sorted(set(self.exclusions)), sorted(set(self.masks))]
        text = _REDACTED + _short_hash(hidden) if any(hidden) else ""
        text += "".join(
            EDIT_SEPARATOR + word for word in (self.layout, self.tone) if word != "auto"
        )
        return text + (_EXCERPT + _short_hash(self.spans) if self.spans else "")


def redaction_of(copy_name: str) -> str:
    """The hash of the exclusions and masks with which a copy was made, or "" if there were none."""
    return copy_name.partition(_REDACTED)[2].partition(EDIT_SEPARATOR)[0]


def whole_name(copy_name: str) -> str:
    """The name of the whole copy of which this one is an excerpt, or the name itself."""
    return copy_name.partition(_EXCERPT)[0]


def _short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def parse_edits(
    mask: MaskArgument | Sequence[MaskArgument], layout: str | None, tone: str | None
) -> Edits:
    """The edits that the flags ask of every video. `mask` is one box or several."""
    viewing = Viewing.of(layout, tone)
    is_one = isinstance(mask, str) or any(isinstance(each, int | float) for each in mask)
    masks: Sequence = [mask] if is_one else mask
    if len(masks) > MAX_MASKS:
        raise UserError(f"--mask is given {len(masks)} times. Give at most {MAX_MASKS} boxes.")
    return Edits(masks=tuple(map(_parse_box, masks)), layout=viewing.layout, tone=viewing.tone)


def _parse_box(mask: MaskArgument) -> Box:
    # With semicolons between the numbers, a comma is a decimal mark.
    if isinstance(mask, str):
        cells = mask.replace(",", ".").split(";") if ";" in mask else re.findall(r"[^\s,]+", mask)
    else:
        cells = list(map(str, mask))
    remedy = (
        "Give left,top,width,height as shares of the picture, from 0 to 1. For example, "
        "0,0,0.3,0.1 covers the top left corner."
    )
    try:
        box = Box(*(float(c.strip().removesuffix("%")) / (100 if "%" in c else 1) for c in cells))
    except (TypeError, ValueError):
        raise UserError(f"--mask {mask} is not four numbers. {remedy}") from None
    is_inside = box.left + box.width <= 1 + 1e-6 and box.top + box.height <= 1 + 1e-6
    if not (is_inside and min(box.left, box.top) >= 0 and min(box.width, box.height) > 0):
        raise UserError(f"--mask {mask} is empty, or reaches outside the picture. {remedy}")
    return box
