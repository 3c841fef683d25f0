"""A linear probe of a frozen encoder's patch tokens, scored by IoU on held-out patients."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.runtime import CHUNK_SIZE
from medosjepa.core.errors import UserError
from medosjepa.core.indices import evenly_spaced
from medosjepa.core.observer import Observer
from medosjepa.core.storage.files import cannot_write, make_folder
from medosjepa.datasets.segmentation import UNKNOWN, MaskDataset
from medosjepa.datasets.splits import Fold
from medosjepa.evaluation.classifiers import fit_linear
from medosjepa.evaluation.segmentation_metrics import confusion_matrix
from medosjepa.features.extraction import embed_in_batches
from medosjepa.mcjepa.frozen import FrozenEncoder
from medosjepa.medos.layers import Standardise
from medosjepa.video.frames import resize_pixels
from medosjepa.video.images import read_image

MASK_SIZE = 64  # pixels a side at which masks are kept and scored
_MAX_TRAINING_PATCHES = 131_072  # a larger training set is sampled, which bounds time and memory
_CLASS_WEIGHT_POWER = -0.5  # of a class's frequency
_EXAMPLES = 8  # test images whose predictions are kept for the report

# From indices of images to their predicted classes, (n, MASK_SIZE, MASK_SIZE).
_Predictor = Callable[[list[int]], np.ndarray]


class SegmentationProbe:
    """Probes any number of encoders on one dataset of masks, all with the same folds.

    Scores are confusion matrices in pixels: (test patients, true class, predicted class).

    Args:
        data: The images and masks.
        folds: They name patients.
        scratch: A folder for the patch tokens, which may not fit in memory.
        observer: Receives progress and warnings.
    """

    def __init__(
        self, data: MaskDataset, folds: list[Fold], scratch: Path, observer: Observer
    ) -> None:
        if np.count_nonzero(data.pixel_counts.any(0)) < 2:
            raise UserError("The masks show fewer than two classes. Check their export.")
        self._data = data
        # (N, MASK_SIZE, MASK_SIZE) class indices.
        self.masks = np.stack([shrunk(data.mask(row)) for row in range(len(data.images))])
        self._folds = folds
        self._scratch = scratch
        self._observer = observer
        # For the report: each scored model's predicted classes of a few images, by image index.
        self.examples: dict[str, dict[int, np.ndarray]] = {}
        tested = data.rows([patient for fold in folds for patient in fold.test])
        self._example_rows = {tested[index] for index in evenly_spaced(len(tested), _EXAMPLES)}
        for fold in folds:
            trained = self._pixel_counts(fold.train).any((1, 2))
            for index in np.flatnonzero(self._pixel_counts(fold.test).any((1, 2)) & ~trained):
                observer.warn(
                    f"Class {data.classes[index]} is tested where no training patient has it, so "
                    "it is scored as wrong there."
                )

    def score(self, encoder: FrozenEncoder, name: str) -> np.ndarray:
        """Fits the probe on each fold and tests it. Messages call the model `name`."""
        tokens = self._patch_tokens(encoder, name)
        predictors: list[_Predictor] = []
        for fold in self._folds:
            self._observer.progress(f"Fitting {name}", len(predictors), len(self._folds))
            predictors.append(self._fit(tokens, self._data.rows(fold.train), encoder.device))
        self._observer.progress(f"Fitting {name}", 1, 1)
        return self._test(predictors, self.examples.setdefault(name, {}))

    def baselines(self) -> dict[str, np.ndarray]:
        """The commonest training class: over all pixels, and at each position in the image."""
        counts = [self._pixel_counts(fold.train) for fold in self._folds]
        return {
            "majority": self._test([_constant(each.sum((1, 2)).argmax()) for each in counts], {}),
            "position": self._test([_constant(each.argmax(0)) for each in counts], {}),
        }

    def _pixel_counts(self, patients: Sequence[str]) -> np.ndarray:
        """(classes, MASK_SIZE, MASK_SIZE): how many of their images have each class at a pixel."""
        masks = self.masks[self._data.rows(patients)]
        return np.stack([(masks == index).sum(0) for index in range(len(self._data.classes))])

    def _patch_tokens(self, encoder: FrozenEncoder, name: str) -> np.ndarray:
        """(N, h, w, width) tokens of the images resized to squares, in a temporary file."""
        size = encoder.image_size
        images = self._data.images
        pixels = (resize_pixels(read_image(path), (size, size)) for path in images)
        done = 0
        make_folder(self._scratch)
        try:
            with tempfile.TemporaryFile(dir=self._scratch) as spool:
                for tokens in embed_in_batches(encoder, "patches", pixels):
                    if not np.isfinite(tokens).all():
                        raise UserError(
                            f"The features of {name} are not finite. Its run has diverged."
                        )
                    spool.write(tokens.tobytes())
                    done += len(tokens)
                    self._observer.progress(f"Probing {name}", done, len(images))
                spool.flush()
                return np.memmap(spool, np.float32, "r", shape=(len(images), *tokens.shape[1:]))
        except OSError as error:
            raise cannot_write(self._scratch, error) from error

    def _fit(self, tokens: np.ndarray, rows: list[int], device: torch.device) -> _Predictor:
        """Logistic regression from a patch's token to each class's share of that patch."""
        features, shares = self._training_patches(tokens, rows)
        features = features.to(device)
        standardise = Standardise(features.shape[1]).to(device)
        standardise.fit(features)
        features = standardise(features)
        logits_of, occurs = fit_linear(features, balanced(shares).to(device), exclusive=True)
        classes = np.flatnonzero(occurs.cpu().numpy()).astype(np.uint8)

        def predict(test_rows: list[int]) -> np.ndarray:
            logits = logits_of(standardise(torch.from_numpy(tokens[test_rows]).to(device)))
            logits = F.interpolate(logits.permute(0, 3, 1, 2), MASK_SIZE, mode="bilinear")
            return classes[logits.argmax(1).cpu().numpy()]

        return predict

    def _training_patches(self, tokens: np.ndarray, rows: list[int]) -> tuple[Tensor, Tensor]:
        """The (P, width) tokens and (P, classes) shares of these images' labelled patches."""
        quota = max(_MAX_TRAINING_PATCHES // len(rows), 1)  # patches of one image
        rng = np.random.default_rng(0)
        features = []
        targets = []
        for row in rows:
            shares = class_shares(self.masks[row], len(self._data.classes), tokens.shape[1:3])
            patches = np.flatnonzero(shares.any(1))
            if len(patches) > quota:
                patches = rng.choice(patches, quota, replace=False)
            features.append(tokens[row].reshape(len(shares), -1)[patches])
            targets.append(shares[patches])
        return torch.from_numpy(np.concatenate(features)), torch.from_numpy(np.concatenate(targets))

    def _test(
        self, predictors: Sequence[_Predictor], examples: dict[int, np.ndarray]
    ) -> np.ndarray:
        """Scores each fold's predictor on that fold's test patients, and fills in `examples`."""
        count = len(self._data.classes)
        confusions = []
        for fold, predict in zip(self._folds, predictors, strict=True):
            for patient in fold.test:
                rows = self._data.patients[patient]
                confusion = np.zeros((count, count), np.int64)
                for start in range(0, len(rows), CHUNK_SIZE):
                    chunk = rows[start : start + CHUNK_SIZE]
                    predicted = predict(chunk)
                    truth = self.masks[chunk]
                    known = truth != UNKNOWN
                    confusion += confusion_matrix(truth[known], predicted[known], count)
                    for row in self._example_rows.intersection(chunk):
                        examples[row] = predicted[chunk.index(row)].copy()
                confusions.append(confusion)
        return np.stack(confusions)


def shrunk(mask: np.ndarray) -> np.ndarray:
    """An (H, W) mask at (MASK_SIZE, MASK_SIZE), by taking the nearest pixel."""
    rows, columns = ((np.arange(MASK_SIZE) + 0.5) * side / MASK_SIZE for side in mask.shape)
    return mask[np.ix_(rows.astype(int), columns.astype(int))]


def class_shares(mask: np.ndarray, count: int, grid: Sequence[int]) -> np.ndarray:
    """The share of each patch that each class covers.

    Args:
        mask: (H, W) class indices. UNKNOWN pixels count for no class.
        count: The number of classes.
        grid: The patches' rows and columns, (h, w).

    Returns:
        (h * w, count), float32.
    """
    one_hot = torch.from_numpy(mask == np.arange(count)[:, None, None]).float()
    return F.adaptive_avg_pool2d(one_hot, (grid[0], grid[1])).flatten(1).T.numpy()


def balanced(shares: Tensor) -> Tensor:
    """(P, classes) soft targets, weighted so that the background does not outweigh small classes.

    Their sum is kept, so the weights do not change the strength of the probe's penalty.
    """
    totals = shares.sum(0)
    weighted = shares * torch.where(totals > 0, totals**_CLASS_WEIGHT_POWER, 0)
    return weighted * (totals.sum() / weighted.sum())


def _constant(classes: np.ndarray | np.integer) -> _Predictor:
    """A predictor that gives every image the same class, or the same map of classes."""
    return lambda rows: np.broadcast_to(classes, (len(rows), MASK_SIZE, MASK_SIZE))
