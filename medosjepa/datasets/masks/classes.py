"""Telling the classes of masks: by a list of names, or else by their numbers or colours."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key
from medosjepa.core.text import printable
from medosjepa.datasets.episode import Warn
from medosjepa.datasets.masks.mask_files import GREY_STEP, MAX_CLASSES, SMOOTHED, MaskFile
from medosjepa.datasets.segmentation import BACKGROUND, UNKNOWN

_WHITE = 0xFFFFFF
_VOC_UNKNOWN = 0xE0E0C0  # the colour of the index 255 in PASCAL VOC's palette
IGNORE = "__ignore__"  # LabelMe's label for unknown pixels
_Codes = list[dict[int, int]]  # for each mask, each value's class number or packed colour


class Classes(NamedTuple):
    """A dataset's classes, and how each of its masks spells them."""

    names: list[str]
    values: list[int] | None  # as in `MaskDataset`
    indices: list[dict[int, int]]  # for each mask, each value's index into `names`, or UNKNOWN


def index_labels(labels: Iterable[str], source: Path) -> tuple[list[str], dict[str, int]]:
    """The classes that labels name, with any background first, and each label's index.

    Labels that differ only in letter case or spacing are one class.
    """
    keys = {label: class_key(label) for label in labels}
    keys |= {label: BACKGROUND for label, key in keys.items() if key.strip("_") == BACKGROUND}
    names = {BACKGROUND: BACKGROUND} if BACKGROUND in keys.values() else {}
    for label, key in keys.items():
        if key != IGNORE:
            names.setdefault(key, printable(label.strip()))
    if "" in names:
        raise UserError(f"{source} has a class without a name. Name it.")
    if len(names) > MAX_CLASSES:
        raise UserError(
            f"{source} has {len(names)} classes, and the limit is {MAX_CLASSES}. Merge some."
        )
    index_of = {key: index for index, key in enumerate(names)}
    return list(names.values()), {label: index_of.get(key, UNKNOWN) for label, key in keys.items()}


def drawn_classes(names: list[str], masks: Sequence[MaskFile], warn: Warn) -> Classes:
    """The classes of masks that a reader drew, which hold indices into `names` already."""
    return Classes(names, None, [{value: value for value in mask.pixels} for mask in masks])


def numbered_classes(
    listed: Mapping[int, str], source: Path, masks: Sequence[MaskFile], warn: Warn
) -> Classes:
    """The classes of masks whose numbers `source` names."""
    numbers = _class_numbers(masks, warn)
    if numbers is None:
        warn(f"{source} is not used, since it names numbers and the masks hold colours.")
        return found_classes(masks, warn)
    present = set(_present(numbers))
    if not present <= {*listed, UNKNOWN} and all(mask.kind == "palette" for mask in masks):
        numbers = [{index: index for index in mask.pixels} for mask in masks]  # greys for show
    elif present == {0, UNKNOWN} and set(listed) == {0, 1}:
        _warn_of_binary_masks(warn)
        listed = {0: listed[0], UNKNOWN: listed[1]}
    return _listed_classes(listed, UNKNOWN, source, masks, numbers, "{}")


def coloured_classes(
    listed: Mapping[int, str], source: Path, masks: Sequence[MaskFile], warn: Warn
) -> Classes:
    """The classes of masks whose packed colours `source` names."""
    colours = [mask.colours for mask in masks]
    classes = _listed_classes(listed, _VOC_UNKNOWN, source, masks, colours, "the colour #{:06x}")
    return classes._replace(values=None)


def _listed_classes(
    listed: Mapping[int, str],
    unknown: int,
    source: Path,
    masks: Sequence[MaskFile],
    codes: _Codes,
    spelling: str,
) -> Classes:
    """`listed` has a label for each code, and `spelling` formats a code for a message."""
    listed = {**listed, unknown: listed.get(unknown, IGNORE)}
    for mask, by_value in zip(masks, codes, strict=True):
        if unlisted := set(by_value.values()).difference(listed):
            raise UserError(
                f"{mask.path} holds {spelling.format(min(unlisted))}, which {source} does not "
                "name. Name every class there, the background too, or correct the mask."
            )
    names, index_of = index_labels(listed.values(), source)
    first_code = {index_of[label]: code for code, label in reversed(list(listed.items()))}
    indices = [{value: index_of[listed[code]] for value, code in each.items()} for each in codes]
    return Classes(names, [first_code[index] for index in range(len(names))], indices)


def found_classes(masks: Sequence[MaskFile], warn: Warn) -> Classes:
    """The classes that masks have in common, with names such as "6" or "#ff0000"."""
    numbers = _class_numbers(masks, warn)
    codes = numbers or [mask.colours for mask in masks]
    present = _present(codes)
    if numbers and present == [0, UNKNOWN]:
        _warn_of_binary_masks(warn)
    elif numbers and UNKNOWN in present:
        present.remove(UNKNOWN)
        if len(present) == 2:
            _refuse_mixed_binary_masks(masks, numbers, foreground=present[1])
    folder = masks[0].path.parent
    if len(present) > MAX_CLASSES:
        raise UserError(
            f"The masks in {folder} have {len(present)} values, {SMOOTHED}, and the limit is "
            f"{MAX_CLASSES} classes. Export them again, with one value for each class."
        )
    if len(present) < 2:
        raise UserError(f"The masks in {folder} have fewer than two classes. Check their export.")
    index_of = {code: index for index, code in enumerate(present)}
    return Classes(
        [str(code) if numbers else f"#{code:06x}" for code in present],
        present if numbers else None,
        [{value: index_of.get(code, UNKNOWN) for value, code in each.items()} for each in codes],
    )


def _present(codes: _Codes) -> list[int]:
    return sorted({code for by_value in codes for code in by_value.values()})


def _warn_of_binary_masks(warn: Warn) -> None:
    warn(f"The masks hold only 0 and {UNKNOWN}, so {UNKNOWN} is read as a class, not unknown.")


def _refuse_mixed_binary_masks(masks: Sequence[MaskFile], numbers: _Codes, foreground: int) -> None:
    """If no mask has both the foreground and 255, then 255 may be another tool's foreground."""
    held = [set(by_value.values()) for by_value in numbers]
    if not any({foreground, UNKNOWN} <= values for values in held):
        white = next(mask for mask, values in zip(masks, held, strict=True) if UNKNOWN in values)
        raise UserError(
            f"{white.path} holds {UNKNOWN} and other masks hold {foreground}, but none holds both, "
            f"so {UNKNOWN} may be that class or unknown. Save all masks with the same values."
        )


def _class_numbers(masks: Sequence[MaskFile], warn: Warn) -> _Codes | None:
    """For each mask, the class number of each value. None if the classes are colours."""
    coloured = [mask for mask in masks if not _looks_grey(mask)]
    if not coloured:
        return [{v: colour // GREY_STEP for v, colour in mask.colours.items()} for mask in masks]
    if all(mask.kind != "rgb" for mask in masks):
        if _palettes_agree([mask for mask in masks if mask.kind == "palette"]):
            return [{value: value for value in mask.colours} for mask in masks]
        warn("The masks' palettes differ, so their colours are the classes, not their indices.")
    # An image optimiser saves a colour mask as grey if it can, so known greys are let through.
    known = {0, _WHITE} | {colour for mask in coloured for colour in mask.colours.values()}
    for mask in masks:
        if not known.issuperset(mask.colours.values()) and mask.kind == "grey":
            raise UserError(
                f"{mask.path} holds class numbers, and {coloured[0].path} holds colours. "
                "Save all masks in one way."
            )
    return None


def _looks_grey(mask: MaskFile) -> bool:
    """Whether each value shows as a grey of its own, whose level can then be the class number."""
    colours = set(mask.colours.values())
    return len(colours) == len(mask.colours) and not any(c % GREY_STEP for c in colours)


def _palettes_agree(masks: Sequence[MaskFile]) -> bool:
    """Whether an index means the same in every file. An image optimiser renumbers each file."""
    entries = {entry for mask in masks for entry in mask.colours.items()}
    return len(entries) == len({index for index, _ in entries})
