"""Fine-tuning a segmenter on one fold of a dataset of masks, as a task for the training loop."""

import copy
import hashlib
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import torch

from medosjepa.compute.devices import uses_bfloat16
from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.model_card import WEIGHTS_FILE, MaskClasses, ModelCard, has_background
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.storage.files import file_hash
from medosjepa.core.text import counted
from medosjepa.datasets.segmentation import MaskDataset
from medosjepa.datasets.splits import Fold
from medosjepa.evaluation.leakage import marked_videos
from medosjepa.evaluation.scoring import ScoredVideo
from medosjepa.finetuning import score_sections
from medosjepa.finetuning.mask_testing import MaskTester
from medosjepa.finetuning.task import fit_or_resume, is_new_best, learning_rate_of
from medosjepa.mcjepa.backbone import Backbone, hash_with_weights
from medosjepa.reporting import sections
from medosjepa.reporting.page import Page
from medosjepa.segmenter.loss import class_weights, mask_losses
from medosjepa.segmenter.model import Segmenter
from medosjepa.segmenter.starting import start_decoder
from medosjepa.segmenter.views import Example, MaskBatch, Views
from medosjepa.training.run_folder import RunFolder
from medosjepa.training.run_record import TrainState
from medosjepa.training.saving import save_weights
from medosjepa.training.schedule import LRSchedule
from medosjepa.training.trainer import Task, Trainer
from medosjepa.video.fingerprint import fingerprint, public_id
from medosjepa.video.frames import resize_pixels
from medosjepa.video.images import read_image

_KEPT_EXAMPLES = 1000  # decoded pictures in memory, of about half a megabyte each


@dataclass(frozen=True)
class MaskInputs:
    """What the folds and seeds of one command share."""

    data: MaskDataset
    backbone: Backbone
    start: Segmenter | None  # the backbone's own segmenter
    load: Callable[[Path], Segmenter]  # opens the one in a run folder


class MaskTask:
    """One run: its segmenter, data, validation, test scores and report."""

    def __init__(
        self, inputs: MaskInputs, fold: Fold, config: FinetuneConfig, observer: WarningRecorder
    ) -> None:
        self._inputs = inputs
        self._data = data = inputs.data
        self._fold = fold
        self._observer = observer
        self._device = next(inputs.backbone.network.parameters()).device
        self._videos = data.as_videos()
        self._rows = _with_label_fraction(data.rows(fold.train), config)
        self._tester = MaskTester(data, self._rows, observer)
        self.config = config.with_length(len(self._rows), of_masks=True)

    def run(self, folder: RunFolder, model_input: str) -> tuple[TrainState, list[ScoredVideo]]:
        """As `FinetuneTask.run`. Each test patient counts as a video."""
        with folder.locked(self.config, [model_input, *self._input_hashes()]):
            train_state = fit_or_resume(folder, self.config, self._device, self._fit)
            if not current_dist_context().is_main:
                return train_state, []
            segmenter = self._inputs.load(folder.path).to(self._device)
            tested = self._tester.test(segmenter, self._fold.test)
            tested = marked_videos(tested, self._videos, self._fold, self._inputs.backbone.card)
            self._write_report(folder, train_state, tested)
            return train_state, tested

    def _fit(self, folder: RunFolder) -> TrainState:
        config = self.config
        data = self._data
        network = self._inputs.backbone.network
        torch.manual_seed(config.seed)
        encoder = copy.deepcopy(network.encoder).requires_grad_(not config.freeze)
        encoder.recompute = config.recompute
        model = Segmenter(network.config.without_heads(), encoder, _classes(data)).to(self._device)
        model.register_buffer("best_score", best_score := torch.tensor(-math.inf))

        @lru_cache(_KEPT_EXAMPLES)
        def example(index: int) -> Example:
            row = self._rows[index]
            size = model.size[::-1]
            mask = cv2.resize(data.mask(row), size, interpolation=cv2.INTER_NEAREST_EXACT)
            return resize_pixels(read_image(data.images[row]), size), mask

        bfloat16 = uses_bfloat16(self._device, config.precision)
        views = Views(model, example, len(self._rows), config.seed, bfloat16, config.freeze)
        start_decoder(views, self._inputs.start)
        weights = class_weights(torch.from_numpy(data.pixel_counts[self._rows].sum(0))).to(
            self._device
        )

        def batches(step: int) -> Generator[tuple[MaskBatch, float], None, None]:
            for batch in views.batches(config.batch_size, step, current_dist_context()):
                yield batch, 0.0

        def save(train_state: TrainState) -> None:
            modules = torch.nn.ModuleDict(dict(model.named_children()))
            save_weights(folder.path / WEIGHTS_FILE, modules, self._card(model, train_state.step))

        def validate(train_state: TrainState) -> dict[str, float]:
            miou = self._tester.miou(model, self._fold.val)
            if is_new_best(miou, train_state.step, best_score, folder):
                save(train_state)
            return {"miou": miou}

        task = Task(
            name=f"Fine-tuning {self._fold.name}",
            unit="pictures",
            model=model,
            schedule_of=lambda name: LRSchedule(learning_rate_of(name, config, model.config.depth)),
            batches=batches,
            losses=lambda batch, _: mask_losses(model, batch, weights),
            # If there are validation patients, `validate` alone decides which weights are saved.
            save_weights=(lambda _: None) if self._fold.val else save,
            write_report=lambda train_state: self._write_report(folder, train_state, []),
            evaluate=validate if self._fold.val else None,
            has_unused_parameters=not config.freeze,
        )
        return Trainer(task, config, folder, self._observer).train()

    def _card(self, model: Segmenter, steps: int) -> ModelCard:
        seen = {*self._fold.train, *self._fold.val}
        before = self._inputs.backbone.card.with_videos(
            (fingerprint(episode.source), public_id(episode.name))
            for episode in self._videos.episodes
            if episode.name in seen
        )
        return ModelCard(
            **before.model_dump(include=set(ModelCard.HISTORY)),
            kind="segmenter",
            model=model.config,
            masks=model.classes,
            mask_pictures=len(self._rows),
            steps=steps,
            unfinished=True,  # until the training has been seen to end
        )

    def _input_hashes(self) -> list[str]:
        """What a resumed run must match. Test masks may change, and are then scored again."""
        data = self._data
        start = self._inputs.start
        hashes = [f"start:{hash_with_weights('', start.mask_decoder) if start else ''}"]
        hashes.append(f"classes:{hashlib.sha256(ascii(_classes(data)).encode()).hexdigest()[:24]}")
        tested = (each for each in self._videos.episodes if each.name in self._fold.test)
        hashes += (f"test:{fingerprint(each.source)}" for each in tested)
        for role, rows in (("train", self._rows), ("val", data.rows(self._fold.val))):
            for row in rows:
                digest = hashlib.sha256(data.mask(row).tobytes()).hexdigest()[:12]
                hashes.append(f"{role}:{file_hash(data.images[row])[:24]}:{digest}")
        return hashes

    def _write_report(
        self, folder: RunFolder, train_state: TrainState, tested: Sequence[ScoredVideo]
    ) -> None:
        page = Page(f"Fine-tuning on masks: {self._fold.name}", self._observer.warnings)
        page.text(
            f"Backbone: {self._inputs.backbone.description}, "
            f"{'frozen' if self.config.freeze else 'trained too'}. "
            f"{counted(train_state.step, 'step')} on {counted(len(self._rows), 'picture')}, "
            f"with seed {self.config.seed}. Research use only."
        )
        if tested:
            score_sections.add_test_scores(page, tested)
            self._tester.add_worst_pictures(page)
        sections.add_curves(page, folder.log_rows())
        sections.add_settings(page, self.config)
        page.save(folder.path)


def _classes(data: MaskDataset) -> MaskClasses:
    """The classes keep the masks' numbers, if those fit in a PNG and have 0 for any background."""
    values = data.values
    if not values or max(values) > 255 or (has_background(data.classes) and values[0]):
        # Without a named background, as among colours, the commonest class is taken for it.
        first = 0 if has_background(data.classes) else int(data.pixel_counts.sum(0).argmax())
        values = list(range(1, len(data.classes)))
        values.insert(first, 0)
    return MaskClasses(names=tuple(data.classes), values=tuple(values))


def _with_label_fraction(rows: list[int], config: FinetuneConfig) -> list[int]:
    """A random `label_fraction` of the pictures, which includes those of any smaller fraction."""
    count = max(round(config.label_fraction * len(rows)), 1)
    return sorted(np.random.default_rng(config.seed).permutation(rows)[:count].tolist())
