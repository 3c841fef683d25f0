"""Phase 2, supervised fine-tuning of MedOS on one fold, as a task for the training loop."""

import copy
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.keys import class_key
from medosjepa.core.model_card import MCJEPA_HEADS, WEIGHTS_FILE, ModelCard
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.medos import Head, MedOSConfig, Vocabulary
from medosjepa.core.text import counted
from medosjepa.datasets.episode import Dataset, class_indices, row_error
from medosjepa.datasets.forecasts import closing_steps, forecast_targets, possible_forecasts
from medosjepa.datasets.inputs import signals_at, warn_of_unmatched_inputs
from medosjepa.datasets.labels import make_vocabulary
from medosjepa.datasets.patients import patient_numbers
from medosjepa.datasets.splits import Fold
from medosjepa.evaluation.by_class import class_names
from medosjepa.evaluation.leakage import marked_videos
from medosjepa.evaluation.scoring import (
    MODEL,
    ScoredVideo,
    scores_of,
    selection_score,
    single_label_classes,
)
from medosjepa.features.extraction import Chunk, extract_features, feature_precision
from medosjepa.features.labelled_video import LabelledVideo
from medosjepa.finetuning import score_sections
from medosjepa.finetuning.appearance import needs_absolute_appearance
from medosjepa.finetuning.data.training_set import TrainingSet
from medosjepa.finetuning.held_out.calibrating import calibrate, describe_blend
from medosjepa.finetuning.held_out.inner_folds import fit_on_inner_folds
from medosjepa.finetuning.held_out.passes import hold_out
from medosjepa.finetuning.module import FinetuneModule
from medosjepa.finetuning.rivals import Rival
from medosjepa.finetuning.statistics import fit_statistics
from medosjepa.finetuning.testing import Tester
from medosjepa.mcjepa.backbone import Backbone
from medosjepa.medos.course.learned import corrected_widths
from medosjepa.medos.model import MedOS
from medosjepa.reporting import sections
from medosjepa.reporting.page import Page
from medosjepa.training.out_of_memory import explain_out_of_memory
from medosjepa.training.run_folder import RunFolder
from medosjepa.training.run_record import TrainState
from medosjepa.training.saving import is_our_file, mark_finished, read_header, save_weights
from medosjepa.training.schedule import LRSchedule, layerwise_decay
from medosjepa.training.tensorboard import TensorBoardLog
from medosjepa.training.trainer import Task, Trainer
from medosjepa.video.fingerprint import public_id
from medosjepa.video.frames import are_adjacent

_PREVIEWS = 4  # test videos whose steps are drawn for TensorBoard
_MAX_ANTICIPATED = 64  # steps, instruments and switches. With more, none has a forecast of its own
_UNKNOWN_CLASS = -2  # what `class_indices` gives for a name that is not among the classes


class FinetuneTask:
    """One fine-tuning run: its model, data, validation, test scores and report."""

    def __init__(
        self,
        dataset: Dataset,
        videos: dict[str, LabelledVideo],
        backbone: Backbone,
        load_model: Callable[[Path], object],
        rivals: Sequence[str],
        fold: Fold,
        config: FinetuneConfig,
        observer: WarningRecorder,
    ) -> None:
        """`load_model` opens the model in a run folder. `rivals` are keys of RIVALS."""
        self._rivals = rivals
        self._dataset = dataset
        self._load_model = load_model
        self._fold = fold
        self._backbone = backbone
        self._observer = observer
        self._device = next(backbone.network.parameters()).device
        self._train = train = [_with_label_fraction(videos[name], config) for name in fold.train]
        self._val = [videos[name] for name in fold.val]
        self._test = [videos[name] for name in fold.test]
        episodes = [video.episode for video in train]
        labels = [video.labels for video in train]
        vocabulary = make_vocabulary(dataset, episodes, labels, config)
        self._vocabulary = _with_anticipation(vocabulary, train, config)
        self._data = TrainingSet(train, self._vocabulary, self._device)
        self._tester = Tester(train, self._vocabulary)
        self.config = config.with_length(self._data.size)

    def run(self, folder: RunFolder, model_input: str) -> tuple[TrainState, list[ScoredVideo]]:
        """Train or resume, then score the test videos and write the report.

        Args:
            model_input: the backbone's entry among the run's inputs, which holds its hash.

        Returns:
            The last train state, and the scored test videos. Only rank 0 scores, so on the other
            ranks that list is empty.
        """
        self._warn_of_unknown_classes()
        for video in self._val + self._test:
            episode = video.episode
            remedy = f"Add that for {episode.name}, which is scored"
            warn_of_unmatched_inputs(episode.signals, self._vocabulary, remedy, self._observer.warn)
        with folder.locked(self.config, [model_input, *self._input_hashes()]):
            train_state = fit_or_resume(folder, self.config, self._device, self._fit)
            if not current_dist_context().is_main:
                return train_state, []
            # Validation may have chosen an earlier step's weights, so the saved ones are scored.
            model = self._load_model(folder.path)
            assert isinstance(model, MedOS)
            model.to(self._device)
            for name in self._rivals if self._test and corrected_widths(self._vocabulary) else ():
                progress = partial(self._observer.progress, f"Training the {name.upper()}", total=1)
                seed = self.config.seed
                self._tester.rivals[name] = Rival(
                    name, self._train, self._vocabulary, seed, progress
                )
            csvs = folder.path / "predictions"
            tested = [self._score(model, v, csvs / f"{v.episode.name}.csv") for v in self._test]
            tested = self._as_reported(tested)
            tested = marked_videos(tested, self._dataset, self._fold, self._backbone.card)
            self._write_report(folder, train_state, tested, blend := describe_blend(model))
            if blend:
                self._observer.note(blend)
            _log_test(folder, train_state.step, tested)
            return train_state, tested

    def _write_report(
        self, folder: RunFolder, train_state: TrainState, tested: list[ScoredVideo], blend: str = ""
    ) -> None:
        title = f"Fine-tuning on {self._dataset.kind}: {self._fold.name}"
        page = Page(title, self._observer.warnings)
        page.text(
            f"Backbone: {self._backbone.description}, "
            f"{'frozen' if self.config.freeze else 'trained too'}. "
            f"{counted(train_state.step, 'step')} on {len(self._train)} video(s), "
            f"with seed {self.config.seed}. Research use only. {blend}"
        )
        if tested:
            score_sections.add_test_scores(page, tested)
        sections.add_curves(page, folder.log_rows())
        sections.add_settings(page, self.config)
        page.save(folder.path)

    def _build_model(self) -> MedOS:
        """A MedOS with new heads, on a copy of the pretrained backbone without its projector."""
        network = copy.deepcopy(self._backbone.network)
        network.drop_projector()
        heads = self.config.heads
        if heads.relative_appearance is None:
            has_steps = "step" in self._vocabulary.heads
            relative = has_steps and not needs_absolute_appearance(self._data, network.config.width)
            heads = heads.model_copy(update={"relative_appearance": relative})
        config = MedOSConfig(backbone=network.config, heads=heads, vocabulary=self._vocabulary)
        return MedOS(config, network).to(self._device)

    def _fit(self, folder: RunFolder) -> TrainState:
        config = self.config
        torch.manual_seed(config.seed)
        model = self._build_model()
        depth = model.config.backbone.depth
        fit_statistics(model, self._data)
        # Inner folds see only frozen features, so with a trained backbone validation knows better.
        is_settled = (
            self._is_calibrated(folder) or self._fit_on_inner_folds(model)
        ) and config.freeze
        module = FinetuneModule(model, self._data, config).to(self._device)

        def save(train_state: TrainState) -> None:
            card = self._model_card(model, train_state.step)
            save_weights(folder.path / WEIGHTS_FILE, model, card)

        def validate(train_state: TrainState) -> dict[str, float]:
            if train_state.step and not (is_settled and len(self._train) > 1):
                patients = patient_numbers([video.episode for video in self._val])
                held_out = [
                    (patient, each)
                    for patient, video in zip(patients, self._val, strict=True)
                    for each in hold_out(model, video, self._feature_chunks(model, video))
                ]
                calibrate(model.calibration, held_out)
            videos = [self._score(model, video) for video in self._val]
            selection = selection_score(scores_of(MODEL, videos), scores_of("hold_still", videos))
            if is_new_best(selection, train_state.step, module.best_score, folder):
                save(train_state)
            scores = scores_of(MODEL, self._as_reported(videos))
            return {key: float(np.mean(score)) for key, score in scores.items()}

        task = Task(
            name=f"Fine-tuning {self._fold.name}",
            unit="samples",
            model=module,
            schedule_of=lambda name: LRSchedule(learning_rate_of(name, config, depth)),
            batches=lambda step: self._data.batches(config, step),
            losses=module.losses,
            # If there are validation videos, `validate` alone decides which weights are saved.
            save_weights=(lambda _: None) if self._val else save,
            write_report=lambda train_state: self._write_report(folder, train_state, []),
            evaluate=validate if self._val else None,
        )
        return Trainer(task, config, folder, self._observer).train()

    def _score(self, model: MedOS, video: LabelledVideo, csv: Path | None = None) -> ScoredVideo:
        """With `csv` this is the test, whose predictions are saved there."""
        return self._tester.score(model, video, self._feature_chunks(model, video), csv)

    def _is_calibrated(self, folder: RunFolder) -> bool:
        """Whether the checkpoint holds a calibration, so that the inner folds are not repeated."""
        dist_ctx = current_dist_context()
        checkpoint = folder.load_checkpoint(self._observer) if dist_ctx.is_main else None
        is_fitted = checkpoint is not None and checkpoint[0]["model"]["calibration.is_fitted"]
        return dist_ctx.broadcast(bool(is_fitted))

    def _fit_on_inner_folds(self, model: MedOS) -> bool:
        def progress(task: str, done: float) -> None:
            self._observer.progress(f"{task} {self._fold.name}", done, 1, "on inner folds")

        if not fit_on_inner_folds(model, self._train, self.config, progress):
            return False
        # A run that began too short for this has the defaults in its checkpoint.
        for name in ("calibration", "anticipation", "system2"):
            if part := getattr(model, name):
                fitted = copy.deepcopy(part.state_dict(prefix=f"{name}."))
                part.register_load_state_dict_pre_hook(
                    lambda _, state, *__, fitted=fitted: state.update(fitted)
                )
        return True

    def _as_reported(self, videos: list[ScoredVideo]) -> list[ScoredVideo]:
        """The scores without the null triplets, if the split's protocol leaves those out."""
        return [video.ignoring_null() for video in videos] if self._fold.ignore_null else videos

    def _feature_chunks(self, model: MedOS, video: LabelledVideo) -> Iterator[Chunk]:
        """A video's features: cached ones for a frozen backbone, and otherwise new ones."""
        if self.config.freeze:
            return video.features.chunks(self._device)
        samples = video.features.samples()
        precision = feature_precision(self._device, self.config.precision, is_tested=True)
        return extract_features(model.backbone, samples, self._vocabulary.sample_rate, precision)

    def _model_card(self, model: MedOS, steps: int) -> ModelCard:
        """The weights' metadata after `steps` steps. It includes the backbone's history."""
        before = self._backbone.card.with_videos(
            (video.features.video_hash, public_id(video.episode.name))
            for video in self._train + self._val
        )
        inherited = [head for head in before.trained_heads if head in MCJEPA_HEADS]
        changes = {
            "kind": "medos",
            "model": model.config.backbone,
            "heads": model.config.heads,
            "vocabulary": self._vocabulary,
            "masks": None,
            "mask_pictures": 0,
            "steps": steps,
            "unfinished": True,  # until `run` has seen the training end
            "trained_heads": [*inherited, *(self._vocabulary.heads if steps else ())],
        }
        return before.model_copy(update=changes)

    def _input_hashes(self) -> list[str]:
        """A hash of each video with its role, which a resumed run must match.

        A test video's leaves out its labels and signals, so a finished run can be scored again
        after those change.
        """
        hashes = [f"test:{video.features.video_hash}" for video in self._test]
        for role, videos in (("train", self._train), ("val", self._val)):
            for video in videos:
                arrays = [*vars(video.labels).values()]
                arrays += signals_at(video.episode.signals, self._vocabulary, video.clock)
                digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays))
                hashes.append(f"{role}:{video.features.video_hash}:{digest.hexdigest()[:12]}")
        return hashes

    def _warn_of_unknown_classes(self) -> None:
        """Warn of the first label of each head, in each scored video, that training lacks."""
        # Among a few drawn videos, a missing class is to be expected.
        drawn = self.config.train_videos is not None
        remedy = " with this draw of --train-videos." if drawn else ". Check its spelling."
        for video in self._val + self._test:
            for head, classes in single_label_classes(self._vocabulary).items():
                series = getattr(video.episode, head)
                if not classes or series is None:
                    continue
                keys = np.array([class_key(name or "") for name in series.values])
                unknown = np.flatnonzero(class_indices(keys, classes) == _UNKNOWN_CLASS)
                if unknown.size:
                    index = unknown[0]
                    problem = (
                        f"the {head} '{series.values[index]}' is unknown: no training video has "
                        f"it, so it is always scored as wrong{remedy}"
                    )
                    self._observer.warn(str(row_error(series.file, series.rows[index], problem)))


def _log_test(folder: RunFolder, step: int, tested: list[ScoredVideo]) -> None:
    """Give TensorBoard the test scores, and the first test videos' steps over time."""
    group = "test_leaked" if any(video.leak for video in tested) else "test"
    scores = {f"{group}/{key}": np.mean(score) for key, score in scores_of(MODEL, tested).items()}
    names = list(class_names("step", tested).values())
    # The plots are numbered, since a video's name may be a patient's.
    plots = (
        (f"test/steps_{number}", score_sections.ribbon_plot(video, "step", names))
        for number, video in enumerate(tested[:_PREVIEWS] if names else [], 1)
    )
    with closing(TensorBoardLog(folder.path)) as tensorboard:
        tensorboard.add({"step": step, **scores}, plots)


def is_new_best(score: float, step: int, best_score: torch.Tensor, folder: RunFolder) -> bool:
    """Whether weights of this validation score replace the run's. If so, `best_score` takes it."""
    # The weights of step 0 are only a placeholder, which any trained ones replace.
    if not step or math.isnan(score):
        score = -math.inf
    path = folder.path / WEIGHTS_FILE
    if score < best_score and is_our_file(path) and read_header(path)["steps"] > 0:
        return False
    best_score.fill_(score)
    return True


def _with_label_fraction(video: LabelledVideo, config: FinetuneConfig) -> LabelledVideo:
    """The video with a random `label_fraction` of its labels, which is the same in every fold."""
    rng = np.random.default_rng([config.seed, int(video.features.video_hash, 16)])
    return replace(video, labels=video.labels.thinned(config.label_fraction, rng))


def _with_anticipation(
    vocabulary: Vocabulary, train: list[LabelledVideo], config: FinetuneConfig
) -> Vocabulary:
    """The vocabulary with the forecasts and the world model that these videos can teach."""
    closing = closing_steps([video.labels.step for video in train])
    vocabulary = vocabulary.model_copy(update={"closing_steps": closing})
    targets = [forecast_targets(v.features.times, v.labels.step, vocabulary) for v in train]
    heads: list[Head] = [head for head in vocabulary.heads if head != "world"]
    gaps = np.concatenate([np.diff(video.features.times) for video in train])
    has_pairs = are_adjacent(gaps, vocabulary.sample_rate).any()
    can_learn = "world" in vocabulary.heads if vocabulary.tools else has_pairs
    if can_learn and config.heads.world_model and "picture" not in config.without:
        heads.append("world")
    forecasts = possible_forecasts(targets)
    vocabulary = vocabulary.model_copy(
        update={"heads": tuple(heads), "forecasts": (*forecasts, "until")}
    )
    waits = (video.minutes_until(vocabulary) for video in train)
    is_seen = len(vocabulary.anticipated) <= _MAX_ANTICIPATED and any(
        ((each > 0) & np.isfinite(each)).any() for each in waits
    )
    return vocabulary if is_seen else vocabulary.model_copy(update={"forecasts": forecasts})


def fit_or_resume(
    folder: RunFolder,
    config: FinetuneConfig,
    device: torch.device,
    fit: Callable[[RunFolder], TrainState],
) -> TrainState:
    """The last train state of the run in a locked folder. `fit` trains an unfinished one."""
    dist_ctx = current_dist_context()
    # Training seeds torch's global generator, and the caller's must stay as it was.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        train_state = dist_ctx.broadcast(folder.finished_state(config))
        if train_state is None:
            train_state = explain_out_of_memory(lambda: fit(folder), config, device)
    if dist_ctx.is_main:
        mark_finished(folder.path / WEIGHTS_FILE)
    return train_state


def learning_rate_of(name: str, config: FinetuneConfig, depth: int) -> float:
    """The peak learning rate of the parameter `name`, with layer-wise decay in the backbone."""
    if not name.startswith(("backbone.", "encoder.")):
        return config.head_learning_rate
    return config.learning_rate * layerwise_decay(name, depth, config.layer_decay)
