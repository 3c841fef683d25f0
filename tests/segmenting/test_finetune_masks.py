import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import medosjepa
from medosjepa.core.model_card import MaskClasses
from medosjepa.evaluation.scoring import average
from medosjepa.evaluation.segmentation_metrics import mask_counts, mask_scores
from medosjepa.segmenter.loss import class_weights
from medosjepa.segmenter.model import Segmenter
from medosjepa.segmenter.starting import start_decoder
from medosjepa.segmenter.views import Views
from medosjepa.video.frames import resize_pixels
from medosjepa.weights.exporters import ExportResult
from medosjepa.weights.store import read_card

from ..samples import AtStep, Killed, kill, same_weights
from .conftest import TRAINING, iou, scene_with_mask


def square(left, size=100):
    mask = np.zeros((size, size), np.uint8)
    mask[20:60, left : left + 40] = 1
    return mask


def test_the_scores_of_known_masks():
    scores = mask_scores(mask_counts(square(10), square(30), 3), ["ground", "box", "absent"])
    assert scores["iou_box"] == pytest.approx(100 / 3) and scores["dice_box"] == 50
    assert scores["miou"] == pytest.approx((100 / 3 + 100 * 7600 / 9200) / 2)
    assert np.isnan(scores["iou_absent"]) and scores["surface_dice"] < 35
    assert mask_scores(mask_counts(square(10), square(11), 2), "ab")["surface_dice"] == 100


def test_unknown_pixels_are_not_scored_and_make_no_outline():
    truth = square(10)
    truth[:, 30:] = 255
    scores = mask_scores(mask_counts(truth, square(10) | square(40), 2), "ab")
    assert scores["miou"] == scores["surface_dice"] == 100


def test_patients_are_pooled_so_a_false_mask_counts_where_the_class_is_absent():
    right = mask_scores(mask_counts(square(10), square(10), 2), "ab")
    invented = mask_scores(mask_counts(0 * square(10), square(10), 2), "ab")
    assert average([right, invented])["iou_b"] == 50


def test_only_rare_classes_are_weighted():
    weights = class_weights(torch.tensor([875, 100, 25, 0])).flatten()
    assert weights.tolist() == pytest.approx([1, 1, 2, 10])


def test_it_learns_the_classes_and_segment_gives_the_same_score(tuned, dataset):
    assert tuned.metrics["iou_tool"] > 70 > 50 > tuned.baselines["position"]["iou_tool"]
    assert tuned.folds[0].train == ["p0", "p1", "p2"] and "p3_" in tuned.report.read_text()
    pictures = sorted(dataset.glob("images/p3_*"))
    result = medosjepa.segment(pictures, model=tuned.out, truth=dataset, device="cpu")
    assert result.metrics == pytest.approx(tuned.metrics) and not result.warnings
    assert np.unique(Image.open(result.inputs[0].masks)).tolist() == [0, 6]


def test_new_classes_begin_as_the_old_ones_that_lie_on_them(tuned):
    start = medosjepa.load_segmenter(tuned.out)
    picture, mask = scene_with_mask(0, 0)
    example = resize_pixels(picture, start.size[::-1]), 1 - resize_pixels(mask, start.size[::-1])
    swapped = MaskClasses(names=("steel", "tissue"), values=(9, 0))
    model = Segmenter(start.config, start.encoder, swapped)
    start_decoder(Views(model, lambda _: example, 1, 0, False), start)
    frames = torch.from_numpy(picture)[None]
    assert iou(model(frames), start(frames)) > 0.7


@pytest.mark.parametrize("freeze", [True, False])
def test_an_interrupted_run_equals_an_unbroken_one(dataset, run, freeze):
    options = TRAINING | {"model": run, "test": "p3", "steps": 6, "freeze": freeze}
    options["settings"] = options["settings"] | {"checkpoint_every": 2}
    whole = medosjepa.finetune(dataset, out="whole", **options)
    with pytest.raises(Killed):
        medosjepa.finetune(dataset, out="parts", observer=AtStep(3, kill), **options)
    assert same_weights(medosjepa.finetune(dataset, out="parts", **options).model, whole.model)
    before, after = (medosjepa.load(each).encoder.vit.blocks[0] for each in (run, whole.out))
    assert torch.equal(before.mlp.fc1.weight, after.mlp.fc1.weight) == freeze


def test_seeds_fewer_labels_and_the_table(command, dataset, run):
    flags = ["--model", run, "--split", "crossval", "--steps", 1, "--batch-size", 2]
    few = command.json("finetune", dataset, *flags, "--label-fraction", 0.2, "--out", "few")
    assert read_card("few/folds/fold1").mask_pictures == 2
    more = command.json("finetune", dataset, *flags, "--out", "more")
    rows = medosjepa.table(["few", "more"]).rows
    difference = rows[1].differences["miou"]
    assert difference.value == pytest.approx(more["metrics"]["miou"] - few["metrics"]["miou"])
    assert difference.over == "4 videos" and difference.low <= difference.value
    flags[2:4] = "--train-videos", 1
    folds = command.json("finetune", dataset, *flags, "--seeds", 2, "--val", "p0")["folds"]
    assert [(fold["seed"], len(fold["train"])) for fold in folds] == [(0, 1), (1, 1)]


@pytest.mark.filterwarnings("ignore:.*no training video has it")
@pytest.mark.parametrize("kind", ["dataset", "episodes"])
def test_split_all_trains_on_everything_and_scores_nothing(
    kind, request, command, run, shared_features
):
    data = request.getfixturevalue(kind)
    flags = ["--model", run, "--split", "all", "--steps", 1, "--out", "all"]
    result = command.json("finetune", data, *flags)
    (fold,) = result["folds"]
    assert len(fold["train"]) == {"dataset": 4, "episodes": 5}[kind]
    assert not (fold["test"] or result["metrics"]) and read_card("all").steps == 1
    assert "no test score" in command("finetune", data, *flags).stdout
    if kind == "dataset":
        assert Path(command.json("finetune", data, *flags[:-2], "--seeds", 2)["report"]).exists()
    assert "--split all" in command.refusal("table", "all")
    assert "nothing to score" in command.refusal("probe", data, *flags[:4])


def test_a_corrected_training_mask_is_another_run(command, dataset, run):
    shutil.copytree(dataset, "data")
    flags = ["--model", run, "--steps", 1, "--out", "run"]
    command.json("finetune", "data", *flags)
    Image.fromarray(np.fliplr(Image.open("data/masks/p0_0.png"))).save("data/masks/p0_0.png")
    assert "other inputs" in command.refusal("finetune", "data", *flags)


@pytest.mark.real_gpu("be traced by torch.export")
def test_onnx_gives_our_masks_at_any_size_with_a_card(command, tuned):
    onnxruntime, _ = map(pytest.importorskip, ("onnxruntime", "onnxscript"))
    assert "--format onnx" in command.refusal("export", tuned.out)
    result = medosjepa.export(tuned.out, format="onnx")
    session = onnxruntime.InferenceSession(result.out, providers=["CPUExecutionProvider"])
    frames = resize_pixels(scene_with_mask(5, 0)[0], (201, 131))[None]
    (masks,) = session.run(None, {"frames": frames})
    assert masks.dtype == np.uint8 and np.unique(masks).tolist() == [0, 6]
    assert iou(masks, medosjepa.segment(frames, model=tuned.out).masks) > 0.9
    assert result.kind == "segmenter" and result.largest_difference < 1e-3
    card = result.card.read_text()
    assert "6 tool" in card and "9 labelled pictures" in card and "Licence" in card


def test_a_pretrained_models_segmenter_goes_beside_its_encoder_and_replaces_nothing(
    self_taught, monkeypatch
):
    pytest.importorskip("onnxscript")
    written = []
    export = sys.modules[medosjepa.export.__module__]
    result = ExportResult(Path(), "onnx", 0, 0, 0, "", [], Path())
    monkeypatch.setattr(export, "export_encoder", lambda *_: result)  # tracing takes seconds
    monkeypatch.setattr(export, "export_segmenter", lambda _, card, out, __: written.append(out))
    medosjepa.export(self_taught.out, format="onnx", out="vit.onnx")
    Path("segmenter.onnx").write_text("a fine-tuned one")
    with pytest.warns(UserWarning, match="is not written"):
        medosjepa.export(self_taught.out, format="onnx", out="encoder.onnx")
    assert written == [Path("vit-segmenter.onnx")]
