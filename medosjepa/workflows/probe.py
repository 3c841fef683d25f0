"""`probe`: compare encoders by linear and k-NN probes on their frozen features."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.model_card import START_FILE, WEIGHTS_FILE, ModelCard
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.scores import HEADLINE_SCORES
from medosjepa.core.settings.config import ModelConfig
from medosjepa.core.storage.default_paths import feature_cache_folder
from medosjepa.core.storage.files import StrPath
from medosjepa.datasets.episode import Dataset
from medosjepa.datasets.patients import videos_by_patient
from medosjepa.datasets.readers.detect import holds_masks, read_dataset
from medosjepa.datasets.readers.masks import read_masks
from medosjepa.datasets.segmentation import MASKS_KIND, MaskDataset
from medosjepa.datasets.splits import Fold
from medosjepa.evaluation.leakage import warn_of_leaks
from medosjepa.evaluation.scoring import average, spread
from medosjepa.evaluation.segmentation_metrics import compare_miou, iou_scores
from medosjepa.evaluation.significance import compare
from medosjepa.mcjepa.backbone import Backbone
from medosjepa.mcjepa.frozen import FrozenEncoder, FrozenViT
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.probing.frozen_probe import MAX_FRAMES, Probe, probe_folds
from medosjepa.probing.mask_views import add_mask_examples
from medosjepa.probing.probe_report import (
    ProbedModel,
    ProbeResult,
    Role,
    claim_folder,
    save_scores,
    scores_page,
)
from medosjepa.probing.segmentation_probe import SegmentationProbe, Segmented
from medosjepa.weights.backbones import locate, open_backbone
from medosjepa.weights.encoders import open_encoder
from medosjepa.weights.importing import surgical
from medosjepa.weights.store import model_path
from medosjepa.workflows.arguments import split_names
from medosjepa.workflows.reading_flags import Columns, reading_from_flags

UNTRAINED = "untrained"


@dataclass
class _Candidate:
    """An encoder to be probed."""

    name: str
    role: Role
    encoder: FrozenEncoder
    backbone: Backbone | None = None  # a timm baseline and the untrained encoder have none
    start: str | None = None  # the name of the candidate from which its run was initialised

    @property
    def card(self) -> ModelCard:
        """What it has seen. Of a timm baseline, only the name can tell."""
        if self.backbone:
            return self.backbone.card
        sets = surgical.recognise(locate(self.name)[0]).sets if self.role == "given" else ()
        return ModelCard(model=ModelConfig(), public_sets=list(sets))


@without_tf32()
def probe(
    dataset: StrPath,
    *,
    model: StrPath | Sequence[StrPath],
    split: str | None = None,
    test: str | Sequence[str] = (),
    max_frames: int = MAX_FRAMES,
    out: StrPath | None = None,
    device: str | None = None,
    labels: StrPath | None = None,
    columns: Columns = None,
    time_unit: str | None = None,
    label_fps: float | None = None,
    folder_fps: float | None = None,
    layout: str | None = None,
    tone: str | None = None,
    observer: Observer | None = None,
) -> ProbeResult:
    """Score the frozen features of one or more models, and save the scores in `out` if given.

    Labelled videos score each frame's embedding, and a folder of masks the patch tokens.
    """
    recorder = WarningRecorder(observer)
    torch_device = choose_device(device, recorder.warn)
    models = [model] if isinstance(model, str | os.PathLike) else list(model)
    if not models:
        raise UserError("No model was given. Name at least one with --model.")
    if max_frames < 1:
        raise UserError(f"--max-frames is {max_frames}. Give 1 or more.")
    root = Path(dataset)
    reading = reading_from_flags(labels, columns, time_unit, label_fps, folder_fps, layout, tone)
    masks = read_masks(root, max_frames, recorder) if not labels and holds_masks(root) else None
    data = masks.as_videos() if masks else read_dataset(root, recorder.warn, reading)
    if not masks:
        data.note_assumptions(recorder.note)
    folds = probe_folds(data, recorder, split, split_names(test))
    candidates = _candidates(models, recorder)
    leaks = warn_of_leaks(data, folds, {each.name: each.card for each in candidates}, recorder)
    folder = None if out is None else Path(out)
    if folder:
        claim_folder(folder, recorder.note)

    segmented: dict[str, Segmented] = {}
    if masks:
        result, segmented = _probe_masks(masks, folds, candidates, torch_device, recorder)
    else:
        result = _probe_videos(data, folds, candidates, max_frames, torch_device, recorder)
    _warn_of_trivial_winners(result, recorder)
    marked = [replace(each, leaks=leaks[each.name]) for each in result.models]
    result = replace(result, models=marked, warnings=recorder.warnings, out=folder)
    if folder:
        save_scores(result, folder)
        page = scores_page(result, root.resolve().name)
        if masks:
            add_mask_examples(page, masks, {name: s.examples for name, s in segmented.items()})
        page.save(folder)
    return result


def _on_device(
    candidates: list[_Candidate], device: torch.device
) -> Iterator[tuple[str, FrozenEncoder]]:
    """Each candidate's name and encoder. Only one encoder is on the device at a time."""
    for candidate in candidates:
        candidate.encoder.network.to(device)
        yield candidate.name, candidate.encoder
        candidate.encoder.network.cpu()


def _probe_masks(
    data: MaskDataset,
    folds: list[Fold],
    candidates: list[_Candidate],
    device: torch.device,
    observer: Observer,
) -> tuple[ProbeResult, dict[str, Segmented]]:
    """The result, without its warnings, and each candidate's predictions by its name."""
    prober = SegmentationProbe(data, folds, feature_cache_folder(), observer)
    segmented = {name: prober.score(each, name) for name, each in _on_device(candidates, device)}
    confusions = {name: each.confusions for name, each in segmented.items()}
    result = ProbeResult(
        dataset=MASKS_KIND,
        test_videos=[name for fold in folds for name in fold.test],
        folds=len(folds),
        models=[
            ProbedModel(
                each.name,
                each.role,
                iou_scores(confusions[each.name].sum(0), data.classes),
                spread([iou_scores(patient, data.classes) for patient in confusions[each.name]]),
            )
            for each in candidates
        ],
        baselines={
            name: iou_scores(baseline.confusions.sum(0), data.classes)
            for name, baseline in prober.baselines().items()
        },
        comparisons=[
            compare_miou(name, confusions[name], against, confusions[against])
            for name, against in _pairs_to_compare(candidates)
        ],
        warnings=[],
    )
    return result, segmented


def _probe_videos(
    data: Dataset,
    folds: list[Fold],
    candidates: list[_Candidate],
    max_frames: int,
    device: torch.device,
    observer: Observer,
) -> ProbeResult:
    """The result of the linear and k-NN probes of the embeddings, without its warnings."""
    prober = Probe(data, folds, max_frames, feature_cache_folder(), observer)
    scores = {
        name: prober.score(encoder, name, keep=True)
        for name, encoder in _on_device(candidates, device)
    }
    baseline_scores = prober.baselines(candidates[0].encoder.image_size)
    tested = [name for fold in folds for name in fold.test]
    by_name = {name: n for n, own in enumerate(videos_by_patient(data.episodes)) for name in own}
    patients = [by_name[name] for name in tested]
    return ProbeResult(
        dataset=data.kind,
        test_videos=tested,
        folds=len(folds),
        models=[
            ProbedModel(
                each.name,
                each.role,
                average(scores[each.name]),
                spread([average([video]) for video in scores[each.name]]),
            )
            for each in candidates
        ],
        baselines={name: average(videos) for name, videos in baseline_scores.items()},
        comparisons=[
            comparison
            for name, against in _pairs_to_compare(candidates)
            for comparison in compare(name, scores[name], against, scores[against], patients)
        ],
        warnings=[],
    )


def _warn_of_trivial_winners(result: ProbeResult, observer: Observer) -> None:
    """Warn where a trivial baseline beats every encoder: a gain between them then means little."""
    for name, baseline in result.baselines.items():
        for key in HEADLINE_SCORES:
            if key not in baseline:
                continue
            scores = np.array([m.metrics[key] for m in result.models if key in m.metrics])
            if scores.size and scores.max() < baseline[key]:
                observer.warn(f"No linear probe reaches the {name} baseline in {key}.")


def _candidates(models: Sequence[StrPath], observer: Observer) -> list[_Candidate]:
    """The user's models, then those that their runs started from, then an untrained encoder."""
    candidates = []
    for name, model in {str(model): model for model in models}.items():
        candidates.append(_Candidate(name, "given", *open_encoder(model, observer)))
    for candidate in list(candidates):
        path = model_path(Path(candidate.name))
        start_file = (path.parent if path.name == WEIGHTS_FILE else path) / START_FILE
        is_adapted = candidate.backbone and candidate.backbone.card.started_from
        if not is_adapted or not os.path.isfile(start_file):
            continue
        start = open_backbone(start_file, observer)
        # The initial model may be a candidate already, and then it is probed only once.
        twins = (
            c for c in candidates if c.backbone and _same_encoder(c.backbone.network, start.network)
        )
        twin = next(twins, None)
        if twin is None:
            twin = _Candidate(
                f"start of {candidate.name}", "start", FrozenViT(start.network), start
            )
            candidates.append(twin)
        candidate.start = twin.name
    name = f"{UNTRAINED} encoder" if UNTRAINED in map(str, models) else UNTRAINED
    return [*candidates, _Candidate(name, "untrained", _untrained_encoder(candidates))]


def _untrained_encoder(candidates: list[_Candidate]) -> FrozenEncoder:
    """The cheapest ViT with random weights, or the smallest timm baseline if there is no ViT.

    So adding a baseline never changes the control of the other models. The seed is fixed, and the
    caller's RNG state is kept.
    """
    vits = [each.backbone.network for each in candidates if each.backbone]
    template: FrozenEncoder
    if vits:
        template = FrozenViT(min(vits, key=lambda vit: _relative_flops(vit.config)))
    else:
        template = min((each.encoder for each in candidates), key=_parameter_count)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return template.untrained()


def _parameter_count(encoder: FrozenEncoder) -> int:
    return sum(parameter.numel() for parameter in encoder.network.parameters())


def _same_encoder(one: MCJEPA, other: MCJEPA) -> bool:
    """Whether two encoders have the same weights, preprocessing and number of attention heads."""
    weights = one.encoder.state_dict()
    other_weights = other.encoder.state_dict()
    same_settings = all(
        getattr(one.config, key) == getattr(other.config, key)
        for key in ("image_size", "mean", "std", "heads")
    )
    return (
        same_settings
        and weights.keys() == other_weights.keys()
        and all(torch.equal(weights[name], other_weights[name]) for name in weights)
    )


def _relative_flops(config: ModelConfig) -> float:
    """The cost of a ViT's linear layers, up to a constant: depth x width^2 x tokens."""
    return config.depth * (config.width * config.image_size / config.patch_size) ** 2


def _pairs_to_compare(candidates: list[_Candidate]) -> list[tuple[str, str]]:
    """Each of the user's models against its initial model, the first model and the untrained one.

    No pair is listed twice, in either order.
    """
    user_models = [candidate for candidate in candidates if candidate.role == "given"]
    untrained = candidates[-1]
    proposed = [(model.name, model.start) for model in user_models]
    for reference in (user_models[0], untrained):
        proposed += [(model.name, reference.name) for model in user_models]

    pairs: list[tuple[str, str]] = []
    for name, against in proposed:
        if not against or against == name:
            continue
        if (name, against) not in pairs and (against, name) not in pairs:
            pairs.append((name, against))
    return pairs
