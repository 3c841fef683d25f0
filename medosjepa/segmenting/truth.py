"""Scoring `segment`'s masks against the true ones that `--truth` names."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key
from medosjepa.core.model_card import (
    BACKGROUND_NAMES,
    INSTRUMENTS,
    MaskClasses,
    ModelCard,
    has_background,
)
from medosjepa.core.observer import Observer
from medosjepa.core.text import counted, first_few
from medosjepa.datasets.masks.reading import holds_masks, read_masks, read_masks_of
from medosjepa.datasets.segmentation import UNKNOWN, MaskDataset
from medosjepa.datasets.splits import Fold
from medosjepa.evaluation.leakage import warn_of_leaks
from medosjepa.evaluation.scoring import Scores, average
from medosjepa.evaluation.segmentation_metrics import confusion_matrix, mask_counts, mask_scores
from medosjepa.segmenting.inputs import Item, Picture, picture_fingerprint

ReadMask = Callable[[Picture], np.ndarray]


@dataclass(frozen=True)
class Truth:
    """The true masks of the input's pictures. It is read before any work is done."""

    data: MaskDataset
    rows: dict[Path, int]  # in `data`, by the pictures' names
    classes: MaskClasses  # the model's
    # For each true class, the model's. None leaves it to the masks which of them are instruments.
    mapping: list[int] | None

    @classmethod
    def read(
        cls,
        path: Path,
        items: Sequence[Item],
        card: ModelCard,
        instruments: Sequence[str],
        observer: Observer,
    ) -> "Truth":
        """`path` is a dataset of masks, its annotation file, or a folder of masks alone."""
        assert card.masks
        pictures = [item for item in items if isinstance(item, Picture)]
        if not pictures:
            raise UserError("--truth scores pictures, and the input has none. Give its images.")
        if path.is_dir() and not holds_masks(path):
            data = read_masks_of({each.name: each.file for each in pictures}, path, observer)
        else:
            data = read_masks(path, observer)
        # The dataset may hold copies of the pictures, which may be encoded again.
        by_place = {image.resolve(): row for row, image in enumerate(data.images)}
        by_content = {picture_fingerprint(image): row for row, image in enumerate(data.images)}
        names = Counter(path.name for path in (*data.images, *(each.file for each in pictures)))
        by_name = {each.name: row for row, each in enumerate(data.images) if names[each.name] == 2}
        rows = {}
        for each in pictures:
            row = by_content.get(picture_fingerprint(each.file), by_name.get(each.file.name))
            if (row := by_place.get(each.file.resolve(), row)) is not None:
                rows[each.name] = row
        if not rows:
            raise UserError(f"{path} has no mask of {pictures[0].file}, or of any other input.")
        if unscored := [each.file for each in pictures if each.name not in rows]:
            observer.warn(f"{len(unscored)} picture(s) have no true mask, such as {unscored[0]}.")
        scored = set(rows.values())
        patients = [name for name, own in data.patients.items() if scored.intersection(own)]
        warn_of_leaks(data.as_videos(), [Fold("", [], [], patients)], {"The model": card}, observer)
        return cls(data, rows, card.masks, _mapping(data, card.masks, instruments))

    def scores(
        self, items: Sequence[Item], read: ReadMask, observer: Observer
    ) -> tuple[Scores, dict[str, Scores]]:
        """The scores over all pixels, and those of masks that hold only the commonest class."""
        pictures = [each for each in items if isinstance(each, Picture) and each.name in self.rows]
        names = self.classes.names
        mapping = self.mapping or self._found_instruments(pictures, read, observer)
        table = np.full(UNKNOWN + 1, UNKNOWN, np.uint8)
        table[: len(mapping)] = mapping
        counts = np.zeros((len(names), 5), np.int64)
        for done, picture in enumerate(pictures, 1):
            counts += mask_counts(table[self._mask(picture, read)[0]], read(picture), len(names))
            observer.progress("Scoring", done, len(pictures))
        true = counts[:, 1]
        is_commonest = np.arange(len(names)) == true.argmax()
        constant = np.stack(
            [true * is_commonest, true, true.sum() * is_commonest, 0 * true, true], 1
        )
        observer.note(f"Scored {counted(len(pictures), 'picture')}.")
        return average([mask_scores(counts, names)]), {
            "majority": average([mask_scores(constant, names)])
        }

    def _mask(self, picture: Picture, read: ReadMask) -> tuple[np.ndarray, np.ndarray]:
        """A picture's true and predicted class indices."""
        truth, predicted = self.data.mask(self.rows[picture.name]), read(picture)
        if truth.shape != predicted.shape:
            raise UserError(
                f"The true mask of {picture.file} has another size. Give it the picture's, and "
                "leave --layout out."
            )
        return truth, predicted

    def _found_instruments(
        self, pictures: Sequence[Picture], read: ReadMask, observer: Observer
    ) -> list[int]:
        """For each true class, whether the model calls most of it an instrument."""
        count = len(self.data.classes)
        confusion = np.zeros((count, count), np.int64)
        for picture in pictures:
            truth, predicted = self._mask(picture, read)
            confusion += confusion_matrix(truth[truth < count], predicted[truth < count], count)
        mapping = confusion.argmax(1).tolist()
        names = [name for name, index in zip(self.data.classes, mapping, strict=True) if index]
        if not names:
            raise UserError(
                "The masks match none of the true classes. Name those with --instruments."
            )
        observer.warn(
            f"Of the true classes, {first_few(names)} are taken for instruments, as the model "
            "finds most of their pixels. That overlooks a class that it misses: name them with "
            "--instruments."
        )
        return mapping


def _mapping(
    data: MaskDataset, classes: MaskClasses, instruments: Sequence[str]
) -> list[int] | None:
    """Each true class's index among the model's: by `--instruments`, its name or its number."""
    keys = list(map(class_key, data.classes))
    numbers = list(map(str, data.values or keys))
    if instruments:
        if classes != INSTRUMENTS:
            raise UserError(
                "--instruments is for a pretrained model. This one has its own classes."
            )
        asked = set(map(class_key, instruments))
        if unknown := asked.difference(keys, numbers):
            raise UserError(f"--instruments names {min(unknown)}. Use {', '.join(data.classes)}.")
        return [int(not asked.isdisjoint(pair)) for pair in zip(keys, numbers, strict=True)]
    if classes == INSTRUMENTS and len(keys) == 2:
        return [0, 1]
    if classes == INSTRUMENTS:
        return [int(key == "instrument") for key in keys] if "instrument" in keys else None
    known = {class_key(name): index for index, name in enumerate(classes.names)}
    if has_background(classes.names):
        known |= dict.fromkeys(BACKGROUND_NAMES, 0)
    by_value = {str(value): index for index, value in enumerate(classes.values)}
    mapping = []
    for key, number, pixels in zip(keys, numbers, data.pixel_counts.sum(0), strict=True):
        # A number stands for a name only where one of the two sides has no names.
        index = known.get(key, by_value.get(key, known.get(number, UNKNOWN)))
        if pixels and index == UNKNOWN:
            raise UserError(
                f"The truth has the class {key}, and the model has {', '.join(classes.names)}. "
                "Give masks of the model's classes."
            )
        mapping.append(index)
    return mapping
