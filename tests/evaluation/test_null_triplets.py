"""CholecT50's challenge scores AP_IVT on the 94 real triplets, and its other splits on all 100."""

import json

import pytest

import medosjepa
from medosjepa.core.scores import SCORES

from ..samples import panning, save_image

pytestmark = pytest.mark.filterwarnings("ignore:(Only . of the official|No linear probe)")


@pytest.fixture(scope="module")
def cholect50(tmp_path_factory):
    """Triplet 93 is in every frame, so its AP is always 100. The null 94 is in every other one."""
    root = tmp_path_factory.mktemp("cholect50")
    (root / "labels").mkdir()
    categories = {"phase": {"0": "prepare"}, "triplet": {str(n): f"t{n}" for n in range(100)}}
    annotations = {
        str(frame): [[triplet, *[-1] * 14] for triplet in (93, 94)[: 1 + frame % 2]]
        for frame in range(6)
    }
    for number in (1, 2, 92):
        name = f"VID{number:02d}"
        image = panning(1, 32, 32, seed=number)[0]
        for frame in annotations:
            save_image(root / "videos" / name / f"{frame}.png", image)
        labels = {"categories": categories, "annotations": annotations}
        (root / "labels" / f"{name}.json").write_text(json.dumps(labels))
    rows = (f"{n},{n // 94},{n // 94},0,0,0\n" for n in range(100))
    (root / "label_mapping.txt").write_text("".join(rows))
    return root


@pytest.mark.parametrize(
    ("choice", "expected"), [({"split": "Challenge"}, 100), ({"test": "VID92"}, 75)]
)
def test_only_the_challenge_leaves_the_null_triplets_out(cholect50, run, choice, expected):
    options = {"model": run, "device": "cpu", **choice}
    tuned = medosjepa.finetune(cholect50, steps=0, **options)
    probed = medosjepa.probe(cholect50, **options)
    assert tuned.metrics.keys() <= SCORES.keys()
    for result in (tuned, probed):
        assert result.baselines["majority"]["ap_ivt"] == pytest.approx(expected)
        assert result.baselines["majority"]["ap_v"] == pytest.approx(75)
    assert tuned.classes["ap_ivt"]["t93"] == pytest.approx(100)
    assert ("t94" in tuned.classes["ap_ivt"]) == (expected != 100)
    probe_scores = probed.models[0].metrics
    for score in (tuned.metrics["ap_ivt"], probe_scores["ap_ivt"], probe_scores["knn_ap_ivt"]):
        assert (score == pytest.approx(100)) == (expected == 100)
