"""Probing several encoders on one dataset, and comparing them with each other and the baselines."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from medosjepa.core.observer import WarningRecorder
from medosjepa.core.scores import HEADLINE_SCORES, gain
from medosjepa.core.storage.default_paths import feature_cache_folder
from medosjepa.datasets.episode import Dataset
from medosjepa.datasets.patients import patient_numbers
from medosjepa.datasets.segmentation import MaskDataset
from medosjepa.datasets.splits import Fold
from medosjepa.evaluation.leakage import warn_of_leaks
from medosjepa.evaluation.scoring import Scores, average, spread
from medosjepa.evaluation.segmentation_metrics import compare_miou, iou_scores
from medosjepa.evaluation.significance import compare
from medosjepa.probing.candidates import Candidate, on_device, pairs_to_compare
from medosjepa.probing.frozen_probe import Probe
from medosjepa.probing.probe_report import (
    ProbedModel,
    ProbeResult,
    add_mask_examples,
    claim_folder,
    save_scores,
    scores_page,
)
from medosjepa.probing.segmentation_probe import SegmentationProbe


def compare_encoders(
    candidates: list[Candidate],
    data: Dataset,
    masks: MaskDataset | None,
    folds: list[Fold],
    max_frames: int,
    device: torch.device,
    out: Path | None,
    title: str,
    recorder: WarningRecorder,
) -> ProbeResult:
    """Probes each candidate's embeddings or, with `masks`, its patch tokens.

    Args:
        data: The labelled videos, or `masks.as_videos()`.
        out: The folder for the scores and the report, if they are to be saved.
        title: The report's.
    """
    leaks = warn_of_leaks(data, folds, {each.name: each.card for each in candidates}, recorder)
    if out:
        claim_folder(out, recorder.note)
    tested = [name for fold in folds for name in fold.test]
    encoders = on_device(candidates, device)
    pairs = pairs_to_compare(candidates)
    # By name: the scores of each test video, or the confusion matrix of each test patient.
    probed: dict[str, Any]
    trivial: dict[str, Any]
    if masks:
        mask_probe = SegmentationProbe(masks, folds, feature_cache_folder(), recorder)
        probed = {name: mask_probe.score(encoder, name) for name, encoder in encoders}
        trivial = mask_probe.baselines()
        comparisons = [compare_miou(a, probed[a], b, probed[b]) for a, b in pairs]
    else:
        probe = Probe(data, folds, max_frames, feature_cache_folder(), recorder)
        probed = {name: probe.score(encoder, name, keep=True) for name, encoder in encoders}
        trivial = probe.baselines(candidates[0].encoder.image_size)
        names = (episode.name for episode in data.episodes)
        patient_of = dict(zip(names, patient_numbers(data.episodes), strict=True))
        patients = [patient_of[name] for name in tested]
        comparisons = [c for a, b in pairs for c in compare(a, probed[a], b, probed[b], patients)]

    def pooled(results: Any) -> Scores:
        return iou_scores(np.sum(results, 0), masks.classes) if masks else average(results)

    models = []
    for each in candidates:
        own = probed[each.name]
        deviations = spread([pooled([one]) for one in own])
        models.append(ProbedModel(each.name, each.role, pooled(own), deviations, leaks[each.name]))
    baselines = {name: pooled(results) for name, results in trivial.items()}
    _warn_of_trivial_winners(models, baselines, recorder)
    result = ProbeResult(
        data.kind, tested, len(folds), models, baselines, comparisons, recorder.warnings, out
    )
    if out:
        save_scores(result, out)
        page = scores_page(result, title)
        if masks:
            add_mask_examples(page, masks, mask_probe.masks, mask_probe.examples)
        page.save(out)
    return result


def _warn_of_trivial_winners(
    models: list[ProbedModel], baselines: dict[str, Scores], recorder: WarningRecorder
) -> None:
    """Warns where a trivial baseline beats every encoder: a gain between them then means little."""
    for name, baseline in baselines.items():
        for key in HEADLINE_SCORES:
            scores = [model.metrics[key] for model in models if key in model.metrics]
            gaps = np.subtract(scores, baseline[key]) if key in baseline else []
            if len(gaps) and all(gain(key, gap) < 0 for gap in gaps):
                recorder.warn(f"No linear probe reaches the {name} baseline in {key}.")
