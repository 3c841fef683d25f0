"""Phase 1, self-supervised pretraining of MC-JEPA, as a task for the training loop."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.json_values import json_value
from medosjepa.core.model_card import MCJEPA_HEADS, START_FILE, WEIGHTS_FILE, ModelCard
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.scores import score_info
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.core.text import counted
from medosjepa.mcjepa.backbone import Backbone
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.adaptation import Adaptation, starting_model
from medosjepa.pretraining.data.batches import PretrainBatch
from medosjepa.pretraining.data.loader import pretraining_batches, read_once
from medosjepa.pretraining.data.run_footage import RunFootage
from medosjepa.pretraining.data.sampler import SLOW_FPS, ClipSampler, TextureSampler
from medosjepa.pretraining.data.timelines import operations, spread_places
from medosjepa.pretraining.feature_views import add_feature_views
from medosjepa.pretraining.instruments import (
    add_instrument_masks,
    caption_of,
    segmenter_steps,
    training_frames,
)
from medosjepa.pretraining.keeping import Keeper, kept_step_and_scores
from medosjepa.pretraining.loss import branches_of, phase_of, pretraining_losses
from medosjepa.pretraining.objectives.heads import PRETEXT_HEADS, pretext_heads
from medosjepa.pretraining.ordering import FrameOrder
from medosjepa.pretraining.validation import HELD_OUT_FRAMES, Validator, diagnose
from medosjepa.reporting import sections
from medosjepa.reporting.page import Page
from medosjepa.segmenter.model import DECODER, Segmenter
from medosjepa.segmenter.self_taught import teach_itself
from medosjepa.training.run_folder import RunFolder
from medosjepa.training.run_record import TrainState
from medosjepa.training.saving import save_weights
from medosjepa.training.schedule import progress_of
from medosjepa.training.trainer import Task, Trainer

_MAX_TEACHER_FRAMES = 256  # on which a teacher's whitening is fitted
_WHITENING_BATCH = 4  # frames

NamedScores = dict[str, float | None]  # None stands for a score that was not finite


@dataclass(frozen=True)
class PretrainInputs:
    """What a run is given besides its settings."""

    footage: RunFootage
    start: Backbone | None  # the model that `--init` names
    teacher: Backbone | None  # the model that `--teacher` names
    probe: Callable[[MCJEPA, int], dict[str, float]] | None  # scores a model at a step
    take_starters_refiner: Callable[[MCJEPA], None]  # loads its weights into a model


def scores_and_baselines(
    train_state: TrainState, starts_trained: bool
) -> tuple[NamedScores, dict[str, NamedScores]]:
    """The model's scores, and those of its baselines: step 0 and zero flow.

    Args:
        starts_trained: whether step 0 is called `start`, and not `untrained`.
    """
    scores = dict(kept_step_and_scores(train_state)[1])
    first_scores = dict(train_state.first_scores)
    zero_flow_epe = scores.pop("epe_zero_flow", None)  # it is absent without a flow head
    first_scores.pop("epe_zero_flow", None)
    baselines = {"start" if starts_trained else "untrained": first_scores}
    if zero_flow_epe is not None:
        baselines["zero_flow"] = {"epe": zero_flow_epe, "epe_patch_grid": zero_flow_epe}
    return scores, baselines


def _without_idle_salience(config: PretrainConfig, inputs: PretrainInputs) -> PretrainConfig:
    """`config` without salience, if the footage is too slow to teach it and no model knows it."""
    origins = filter(None, (inputs.start, inputs.teacher))
    is_known = any("salience" in origin.card.trained_heads for origin in origins)
    if is_known or any(copy.summary.fps >= SLOW_FPS for copy in inputs.footage.copies):
        return config
    return config.model_copy(update={"loss": config.loss.model_copy(update={"salience": 0.0})})


class PretrainTask:
    """One pretraining run: its model, data, validation, weights file and report."""

    def __init__(
        self,
        pretrain_inputs: PretrainInputs,
        config: PretrainConfig,
        device: torch.device,
        run: RunFolder,
        observer: WarningRecorder,
    ) -> None:
        self._inputs = pretrain_inputs
        self._config = config = _without_idle_salience(config, pretrain_inputs)
        self._device = device
        self._run = run
        self._observer = observer
        timelines = pretrain_inputs.footage.timelines
        self._sampler = ClipSampler(timelines, config) if timelines else TextureSampler(config)
        start = pretrain_inputs.start.network if pretrain_inputs.start else None
        self._teacher = pretrain_inputs.teacher.network if pretrain_inputs.teacher else None
        self._model = starting_model(config, start, self._teacher).to(device)
        self._model.encoder.recompute = config.recompute
        if config.refiner.start == "starter":
            pretrain_inputs.take_starters_refiner(self._model)
        self._adaptation = Adaptation(self._model, config, self._teacher)
        # The averaged weights are the model: they are scored, shown and saved.
        self._averaged = self._adaptation.average.model
        self._held_out = read_once(self._sampler.held_out, HELD_OUT_FRAMES, config)
        self._no_pictures = pretrain_inputs.footage.record.no_pictures
        previews = None if self._no_pictures else run.path / "previews"
        self._validator = Validator(self._averaged, self._held_out, config, previews)
        held_out_operations = len(operations(timelines.held_out)) if timelines else 0
        self._keeper = Keeper(self._averaged, held_out_operations)
        self._segmenter: Segmenter | None = None
        self._frame_order = None
        if isinstance(self._sampler, ClipSampler) and held_out_operations:
            self._frame_order = FrameOrder(self._sampler, config)

    def train(self) -> TrainState:
        """Train or resume, and write the report."""
        model = self._model
        config = self._config
        adaptation = self._adaptation
        is_main = current_dist_context().is_main
        standing = self._run.record.standing if self._run.record else None
        if self._teacher:
            self._fit_whitening()
        if is_main and self._inputs.start and standing is None:
            # The run keeps its starting weights, so `probe` can compare with them on any machine.
            self._save_weights(START_FILE, model, steps=0)
        uses_every_head = (
            bool(config.loss.flow and config.loss.content)
            and config.learns_salience == config.model.salience
            and (config.learns_salience or not config.has_teacher)
        )
        task = Task[PretrainBatch](
            name="Pretraining",
            unit="pairs",
            model=model,
            schedule_of=adaptation.schedule_of,
            batches=lambda step: pretraining_batches(
                self._sampler, config, self._device, step, adaptation.teach
            ),
            losses=lambda batch, progress: pretraining_losses(
                model, batch, config, progress, adaptation
            ),
            save_weights=lambda train_state: self._save_weights(
                WEIGHTS_FILE, *self._keeper.model_and_step(train_state)
            ),
            write_report=self._write_report,
            evaluate=self._evaluate,
            phase=lambda progress: phase_of(config, progress),
            has_unused_parameters=not uses_every_head or config.adapt.frozen_share > 0,
            branches=branches_of(model, config),
            after_step=adaptation.average.update,
            companions={"average": self._averaged, "kept": self._keeper.earlier},
        )
        train_state = Trainer(task, config, self._run, self._observer).train()
        if is_main:
            self._write_report(train_state)
            if progress_of(config, train_state.step, train_state.seconds) >= 1:
                self._add_segmenter(train_state)
        return train_state

    def _add_segmenter(self, train_state: TrainState) -> None:
        """Train the instrument segmenter on the finished model, and store it with that."""
        model, step = self._keeper.model_and_step(train_state)
        timelines = self._inputs.footage.timelines
        steps = segmenter_steps(self._config, train_state.step)
        if timelines is None or self._config.segmenter_steps == 0:
            return
        if not steps:
            self._observer.note("This run is too short to train an instrument segmenter.")
            return
        if "salience" not in self._model_card(step).trained_heads:
            self._observer.note(
                "There is no instrument segmenter, since the model has learned no salience. That "
                "takes training steps on video of 4 fps or more."
            )
            return
        self._segmenter = teach_itself(
            model.to(self._device),
            partial(training_frames, timelines, steps),
            steps,
            self._config,
            lambda done: self._observer.progress("Learning instrument masks", done, 1),
        )
        self._save_weights(WEIGHTS_FILE, model, step)
        self._write_report(train_state)

    def _fit_whitening(self) -> None:
        """Find the principal components of the teacher's tokens on training frames."""
        sampler = self._sampler
        heads = pretext_heads(self._model)
        teach = self._adaptation.teach
        assert isinstance(sampler, ClipSampler)  # a teacher needs videos
        assert teach and heads.whitened and heads.teachers_salience
        count = min(2 * self._config.content_frames, _MAX_TEACHER_FRAMES)
        places = spread_places(sampler.timelines.training_tracks, count)
        frames = read_once(sampler.stills, places, self._config).frames[:, 0]
        heads.whitened.fit(map(teach, frames.split(_WHITENING_BATCH)), heads.teachers_salience)
        # Rounding can flip or swap components, and DDP sends rank 0's parameters but no buffer.
        fitted = {name: values.cpu() for name, values in heads.state_dict().items()}
        heads.load_state_dict(current_dist_context().broadcast(fitted))

    def _evaluate(self, train_state: TrainState) -> dict[str, float]:
        scores = self._validator(train_state)
        if self._frame_order:
            scores = {"frame_order": self._frame_order(self._averaged)} | scores
        if self._inputs.probe and np.isfinite(scores["effective_rank"]):
            scores |= self._inputs.probe(self._averaged, train_state.step)
        if train_state.step:
            problems = diagnose(json_value(scores), train_state.first_scores, self._config)
            for problem in problems:
                self._observer.warn(problem)
            # The scoring at a pause must not count, or a paused run would end on another model.
            is_last = progress_of(self._config, train_state.step, train_state.seconds) >= 1
            if is_last or train_state.step % self._config.evaluate_every == 0:
                self._keeper.consider(train_state, json_value(scores), is_sound=not problems)
        return scores

    def _save_weights(self, file_name: str, model: MCJEPA, steps: int) -> None:
        modules = {name: each for name, each in model.named_children() if name != PRETEXT_HEADS}
        if self._segmenter:
            modules[DECODER] = self._segmenter.mask_decoder
        # The mark is cleared once the run has ended in order.
        card = self._model_card(steps).model_copy(update={"unfinished": file_name == WEIGHTS_FILE})
        save_weights(self._run.path / file_name, nn.ModuleDict(modules), card)

    def _model_card(self, steps: int) -> ModelCard:
        """The weights' metadata after `steps` steps. It includes the starting model's history."""
        start = self._inputs.start
        config = self._config
        before = start.card if start else ModelCard(model=config.model)
        summaries = [copy.summary for copy in self._inputs.footage.copies]
        if steps or self._segmenter:
            before = before.with_videos((video.fingerprint, video.public_id) for video in summaries)
        taught_by = before.taught_by
        if steps and (teacher := self._inputs.teacher):
            # What a teacher has seen can reach its student, so it is no fair test of either.
            before = before.with_videos_of(teacher.card)
            is_public = teacher.card.started_from and not teacher.card.steps
            taught_by = teacher.card.started_from if is_public else "another run"
        trains = {"flow": config.loss.flow, "content": config.loss.content}
        trains["salience"] = config.learns_salience and any(
            video.fps >= SLOW_FPS for video in summaries
        )
        inherited_heads = set(before.trained_heads)
        if before.kind != "mcjepa":
            # A fine-tuned model's projector was dropped, so the one here is new.
            inherited_heads -= {"content"}
        if steps and not config.learns_salience and config.adapt.trained_blocks != 0:
            inherited_heads -= {"salience"}  # the ViT has moved away from under that head
        return ModelCard(
            model=config.model,
            masks=self._segmenter.classes if self._segmenter else None,
            steps=steps,
            started_from=(before.started_from or "another run") if start else None,
            taught_by=taught_by,
            trained_heads=[
                head for head in MCJEPA_HEADS if head in inherited_heads or (steps and trains[head])
            ],
            video_hashes=before.video_hashes,
            public_sets=before.public_sets,
            knows_timelines=before.knows_timelines or bool(steps and config.learns_timelines),
            # These are taken from file names.
            public_videos=[] if self._no_pictures else before.public_videos,
        )

    def _write_report(self, train_state: TrainState) -> None:
        videos = self._inputs.footage.copies
        model, kept_step = self._keeper.model_and_step(train_state)
        page = self._new_page(train_state)
        card = self._model_card(train_state.step)
        origin = card.started_from or "random weights"
        if self._teacher is not None and card.taught_by:
            origin += f", taught by {card.taught_by}"
        data = f"{len(videos)} video(s)" if videos else "generated scenes"
        if self._inputs.footage.record.excerpts:
            data = f"excerpts of {data}"
        page.text(
            f"{counted(train_state.step, 'step')} in {train_state.seconds / 60:.1f} minutes "
            f"on {data}, from {origin}."
        )
        if kept_step != train_state.step:
            page.text(f"The model is that of step {kept_step}, as later ones scored clearly worse.")
        held_out = "the held-out end of each video" if videos else "held-out scenes"
        meaning = "epe is the flow's error in pixels on known warps."
        if self._frame_order:
            held_out = "held-out operations"
            meaning += " frame_order is the percent of their frames in order, where chance is 50."
        page.section(
            "Scores",
            f"On {held_out}. {meaning} "
            "These show that the run learns; medosjepa probe shows whether that helps.",
        )
        scores, baselines = scores_and_baselines(train_state, self._inputs.start is not None)
        keys = [key for key in scores if not score_info(key).is_diagnostic]
        columns = {"model": scores, **baselines}
        page.scores({name: {k: row[k] for k in keys if k in row} for name, row in columns.items()})
        timelines = self._inputs.footage.timelines
        if self._segmenter and timelines and not self._no_pictures:
            add_instrument_masks(page, self._segmenter, timelines, videos)
        sections.add_curves(page, self._run.log_rows())
        if not self._no_pictures:
            self._add_pictures(page, model, "salience" in card.trained_heads)
        sections.add_settings(page, self._config)
        page.save(self._run.path)

    def _new_page(self, train_state: TrainState) -> Page:
        warnings = self._observer.warnings
        if not self._no_pictures:
            return Page(f"Pretraining: {self._run.path.resolve().name}", warnings)
        # Any other warning may quote a path, so only those about the scores are shown.
        shown = []
        if train_state.step and train_state.scores:
            shown = diagnose(train_state.scores, train_state.first_scores, self._config)
        if others := len(set(warnings) - set(shown)):
            shown.append(f"{others} more warning(s) were printed. They may name files.")
        return Page("Pretraining", shown)

    def _add_pictures(self, page: Page, model: MCJEPA, with_salience: bool) -> None:
        sections.add_flow_previews(page, self._run.path / "previews")
        frames = self._held_out.frames[:, 0] / 255
        video_numbers, captions = self._held_out_sources()
        add_feature_views(page, model, frames, video_numbers, captions, with_salience)

    def _held_out_sources(self) -> tuple[list[int], list[str]]:
        """For each held-out frame, the number of its video, and a caption."""
        if not isinstance(self._sampler, ClipSampler):
            return list(range(HELD_OUT_FRAMES)), [f"texture {n}" for n in range(HELD_OUT_FRAMES)]
        names = self._inputs.footage.copies
        places = spread_places(self._sampler.timelines.held_out, HELD_OUT_FRAMES)
        captions = [caption_of(place, names) for place in places]
        return [track.timeline for track, _ in places], captions
