"""Cross-validation inside the training videos, which calibrates a run and teaches its System 2."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import torch

from medosjepa.compute.devices import uses_bfloat16
from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.medos import Head, Vocabulary
from medosjepa.datasets.patients import patient_numbers
from medosjepa.features.labelled_video import LabelledVideo
from medosjepa.finetuning.data.training_set import TrainingSet
from medosjepa.finetuning.held_out.calibrating import calibrate
from medosjepa.finetuning.held_out.passes import HeldOut, hold_out, stretches_of
from medosjepa.finetuning.held_out.teaching import Teacher
from medosjepa.finetuning.module import FinetuneModule
from medosjepa.finetuning.statistics import fit_statistics
from medosjepa.medos.course.learned import corrected_widths
from medosjepa.medos.model import MedOS
from medosjepa.training.optimiser import Optimiser
from medosjepa.training.schedule import LRSchedule
from medosjepa.training.steps.step import TrainStep

_FOLDS = 3
_MIN_STEPS = 100  # of an inner fold. A shorter run than this has nothing to calibrate
_TIMED_STEPS = 150  # of an inner fold, if the run's length is in minutes


def _inner_steps(config: FinetuneConfig) -> int:
    """The steps of each inner fold, so that together they take about as long as the run."""
    if config.steps is None:
        return _TIMED_STEPS
    return max(config.steps // _FOLDS, _MIN_STEPS) if config.steps >= _MIN_STEPS else 0


def fit_on_inner_folds(
    model: MedOS,
    videos: list[LabelledVideo],
    config: FinetuneConfig,
    progress: Callable[[str, float], None],
) -> bool:
    """Calibrate the model and train its System 2, if it can be. Every rank must run this."""
    passes = list(_held_out(model, videos, config, partial(progress, "Calibrating")))
    if not passes:
        return False
    # The folds take turns, as only so many passes are used.
    in_turns = sorted(passes, key=lambda pair: pair[0])
    calibrate(model.calibration, [(patient, each) for patient, each in in_turns if each.is_whole])
    heads = corrected_widths(model.config.vocabulary)
    passes = [pair for pair in passes if corrected_widths(pair[1].model.config.vocabulary) == heads]
    for inner in {each.model for _, each in passes}:
        inner.calibration.load_state_dict(model.calibration.state_dict())
    if passes and heads:
        Teacher(model, passes, config.seed).teach(partial(progress, "Training System 2"))
    return True


def _held_out(
    model: MedOS,
    videos: list[LabelledVideo],
    config: FinetuneConfig,
    progress: Callable[[float], None],
) -> Iterator[tuple[int, HeldOut]]:
    """For each inner fold, train heads like `model`'s and run them on the held-out patients.

    They learn from the cached features, also if the run itself trains the backbone.
    """
    steps = _inner_steps(config)
    patients = patient_numbers([video.episode for video in videos])
    folds = min(_FOLDS, len(set(patients)))
    if folds < 2 or not steps or not model.readouts:
        return
    config = config.model_copy(update={"freeze": True})
    device = model.device
    for fold in range(folds):
        train = [video for n, video in zip(patients, videos, strict=True) if n % folds != fold]
        test = [(n, video) for n, video in zip(patients, videos, strict=True) if n % folds == fold]
        vocabulary = _inner_vocabulary(model.config.vocabulary, train)
        if not {*vocabulary.heads} - {"world"}:
            continue
        torch.manual_seed(config.seed)
        heads = model.config.heads.model_copy(update={"memory": False})
        inner = MedOS(
            model.config.model_copy(update={"vocabulary": vocabulary, "heads": heads}),
            model.backbone,
        )
        data = TrainingSet(train, vocabulary, device)
        fit_statistics(inner.to(device), data)
        module = FinetuneModule(inner, data, config).to(device)
        optimiser = Optimiser(module, config, lambda _: LRSchedule(config.head_learning_rate))
        bfloat16 = uses_bfloat16(device, config.precision)
        train_step = TrainStep(module, module.losses, current_dist_context(), bfloat16=bfloat16)
        with closing(data.batches(config, 0)) as batches:
            for step, (batch, _) in enumerate(itertools.islice(batches, steps)):
                optimiser.step(train_step(batch, step / steps)["loss"], step / steps)
                progress((fold + (step + 1) / steps) / folds)
        module.eval()
        for patient, video in test:
            wholes = hold_out(inner, video, video.features.chunks(device))
            for each in (*wholes, *stretches_of(wholes[0], video, config.seed)):
                yield patient, each


def _inner_vocabulary(vocabulary: Vocabulary, train: list[LabelledVideo]) -> Vocabulary:
    """Without the heads that these videos have no label for, or that read every patch token."""

    def is_kept(head: Head) -> bool:
        if head == "world":
            return not vocabulary.tools
        return head != "heatmap" and any(video.labels.known(head).any() for video in train)

    heads = tuple(filter(is_kept, vocabulary.heads))
    forecasts = vocabulary.forecasts if ("step" in heads) == ("step" in vocabulary.heads) else ()
    return vocabulary.model_copy(update={"heads": heads, "forecasts": forecasts})
