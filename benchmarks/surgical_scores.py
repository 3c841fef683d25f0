"""The scores by which pretraining is judged on real surgery. Run it on any models or runs.

Settings are chosen on CholecT50 and on Endoscapes' first 30 patients. Only `--final` looks at the
other ten. The operations of `phases/` are pretrained on, so they score nothing here.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import torch
from measuring import Silent, data_folder, report
from sklearn.metrics import average_precision_score

import medosjepa
from medosjepa.video.frames import resize_pixels
from medosjepa.video.images import read_image
from medosjepa.video.tensors import to_tensor
from medosjepa.weights.backbones import open_backbone

_INSTRUMENT = 6  # its class in Endoscapes' masks
_LAST_TUNING_PATIENT = 120


def endoscapes_images(final: bool) -> list[Path]:
    paths = sorted((data_folder() / "endoscapes" / "images").iterdir())
    return [path for path in paths if (int(_patient(path)) > _LAST_TUNING_PATIENT) == final]


def _patient(image: Path) -> str:
    return image.name.split("_")[0]


@torch.no_grad()
def salience_ap(model: str, final: bool) -> dict[str, float]:
    """The AP of salience for patches that are mostly instrument, pooled over frames, in percent."""
    backbone = open_backbone(model, Silent())
    network = backbone.network
    if "salience" not in backbone.card.trained_heads:
        return {}
    scores = []
    truth = []
    for path in endoscapes_images(final):
        pixels = resize_pixels(read_image(path), (network.config.image_size,) * 2)
        salience = network.salience(to_tensor([pixels], torch.device("cpu")))[0].numpy()
        mask = cv2.imread(str(path.parents[1] / "masks" / f"{path.stem}.png"), cv2.IMREAD_GRAYSCALE)
        is_instrument = np.equal(mask, _INSTRUMENT).astype(np.float32)
        share = cv2.resize(is_instrument, salience.shape, interpolation=cv2.INTER_AREA)
        scores.append(salience)
        truth.append(share > 0.5)
    precision = average_precision_score(np.ravel(truth), np.ravel(scores))
    return {"salience_ap": 100 * float(precision), "salience_chance": 100 * float(np.mean(truth))}


def _probe(dataset: str, model: str, **split: object) -> dict[str, float]:
    result = medosjepa.probe(data_folder() / dataset, model=model, observer=Silent(), **split)
    return result.models[0].metrics


def surgical_scores(model: str, final: bool = False) -> dict[str, float]:
    """Every score of one model or run. With `final`, also those of the held-out data."""
    cholect50 = _probe("cholect50", model)
    scores = {"instrument_map": cholect50["ap_i"], "phase": cholect50["step_accuracy"]}
    scores |= salience_ap(model, final=False)
    if final:
        scores |= {f"held_out_{key}": ap for key, ap in salience_ap(model, final=True).items()}
        patients = sorted({_patient(path) for path in endoscapes_images(final=True)})
        scores["held_out_miou"] = _probe("endoscapes", model, test=patients)["miou"]
    return {key: round(score, 1) for key, score in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--final", action="store_true")
    options = parser.parse_args()
    for model in options.models:
        report(model, surgical_scores(model, options.final))


if __name__ == "__main__":
    main()
