"""Score a pretrained run's segmenter: with no labels, with a few masks, and with all of them.

Settings were chosen on the patients of Endoscapes up to 120. Every score here is on the other ten,
or on the colorectal operations. IoU is pooled over pixels, at the pictures' size.

The ablations are on 115 pictures of the first 30 patients, with one seed:

- The clustered patches alone have an IoU of 75, and 81 after the guided filter.
- A decoder of 600 steps has 82.7. Without drawn instruments it has 82.1, and without the filter at
  its output 81.2.
- A second round of labels and drawn smoke gain nothing. Nor does leaving doubtful patches unknown,
  or adding each frame's own motion, though both find more of one hook in smoke.
- Weighting rare classes adds 0.9 to `miou`.
- With a linear classifier over 24 splits, eight frames of `--pick` beat random ones by 1.1 ± 0.4
  in `miou`, and 2.2 ± 0.5 on instruments. Twenty do so by 0.0 and 0.9. Its rule was chosen there.

After 40 more steps on `jigsaws/` and the robotic clips, both of JIGSAWS's tools are found and its
bench is not, but a black shaft is lost against black. The robotic clips' masks look right, but for
SurgToolLoc's at 1 fps, where held tissue and interface text count as instruments.
"""

import argparse
import shutil
import time
from pathlib import Path

import cv2
import numpy as np
from measuring import Silent, data_folder, report, run_command

import medosjepa

LAST_TRAINING_PATIENT = 120
INSTRUMENT = 6  # in Endoscapes' masks
UNKNOWN = 255
FEW = 8  # masks
CLIPS = ("video15_1911", "video43_0147", "video47_1131")
CLIP_FRAMES = slice(200, 260)


def patient_of(path: Path) -> int:
    return int(path.name.partition("_")[0])


def instruments_only(pictures: list[Path], out: Path) -> Path:
    """A dataset of these pictures of Endoscapes, with 1 on instruments and 0 on all else."""
    shutil.rmtree(out, ignore_errors=True)
    (out / "images").mkdir(parents=True)
    (out / "masks").mkdir()
    for picture in pictures:
        shutil.copy(picture, out / "images")
        mask = cv2.imread(str(picture.parents[1] / "masks" / f"{picture.stem}.png"), 0)
        binary = np.where(mask == UNKNOWN, UNKNOWN, mask == INSTRUMENT).astype(np.uint8)
        cv2.imwrite(str(out / "masks" / f"{picture.stem}.png"), binary)
    return out


def rounded(metrics: dict, *keys: str) -> dict[str, float]:
    return {key: round(metrics[key], 1) for key in keys}


def no_labels(model: Path, datasets: dict[str, Path], out: Path) -> None:
    for name, root in datasets.items():
        result = medosjepa.segment(root / "images", model=model, truth=root, out=out / name)
        report(f"no labels, {name}", rounded(result.metrics, "iou_instrument", "surface_dice"))


def empty_frames(model: Path, pictures: list[Path]) -> None:
    """How many of the pictures that have no instrument get an empty mask. Black ones are easy."""
    areas = []
    for picture in pictures:
        frame = cv2.imread(str(picture), cv2.IMREAD_COLOR_RGB)
        mask = cv2.imread(str(picture.parents[1] / "masks" / f"{picture.stem}.png"), 0)
        if INSTRUMENT not in mask and frame.max() > 20:
            areas.append(round(100 * medosjepa.segment(frame, model=model).masks.mean(), 2))
    report("no instrument", {"pictures": len(areas), "percents": [a for a in areas if a]})


def steadiness(model: Path) -> None:
    """The pixels that change from frame to frame against DIS's flow, over the masks' area."""
    dis = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_MEDIUM)
    clips = []
    for name in CLIPS:
        with medosjepa.open_video(data_folder() / "archive" / f"{name}.mp4") as video:
            clips.append(np.stack([video[number] for number in range(len(video))[CLIP_FRAMES]]))
    masks = {}
    for name, fps in (("alone", None), ("steadied", 25)):
        masks[name] = np.stack([medosjepa.segment(c, model=model, fps=fps).masks for c in clips])
        changed = 0
        for clip, own in zip(clips, masks[name], strict=True):
            greys = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in clip]
            for number in range(1, len(clip)):
                flow = dis.calc(greys[number], greys[number - 1], None)
                mode = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
                before = own[number - 1].astype(np.float32)
                before = cv2.remap(before, flow, None, mode, borderMode=cv2.BORDER_REPLICATE)
                changed += np.sum((before > 0.5) != own[number])
        report(name, {"changed_percent": round(100 * changed / masks[name][:, 1:].sum(), 1)})
    alone, steadied = masks.values()
    report("both", {"iou": round(100 * (alone & steadied).sum() / (alone | steadied).sum(), 1)})


def speed(model: Path, out: Path) -> None:
    """The whole command, on clips of 640x360 whose motion differs."""
    for name in ("video18_0166", "video26_0692"):
        shutil.rmtree(out / name, ignore_errors=True)
        video = data_folder() / "archive" / f"{name}.mp4"
        started = time.monotonic()
        result = run_command("segment", video, "--model", model, "--out", out / name)
        rate = round(result["frames"] / (time.monotonic() - started), 1)
        report(name, {"frames_a_second": rate, "peak_gb": result["peak_gb"]})


def main() -> None:
    stages = ("no-labels", "few", "all", "steadiness", "speed")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A run of adapting.py.")
    parser.add_argument("--only", nargs="+", choices=stages, default=stages)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-segmenting"))
    options = parser.parse_args()
    model, out = options.model, options.out
    endoscapes = data_folder() / "endoscapes"
    pictures = sorted((endoscapes / "images").iterdir())
    tested = [each for each in pictures if patient_of(each) > LAST_TRAINING_PATIENT]
    test = sorted({str(patient_of(each)) for each in tested})
    common = {"model": model, "test": test, "observer": Silent()}
    if "no-labels" in options.only:
        datasets = {"endoscapes": instruments_only(tested, out / "tested")}
        no_labels(model, datasets | {"colorectal": data_folder() / "colorectal"}, out)
        empty_frames(model, pictures)
    if "few" in options.only:
        share = FEW / (len(pictures) - len(tested))
        binary = instruments_only(pictures, out / "binary")
        result = medosjepa.finetune(
            binary, label_fraction=share, seeds=2, out=out / "few", **common
        )
        for fold in result.folds:
            report(f"{FEW} masks, seed {fold.seed}", rounded(fold.metrics, "iou_1", "surface_dice"))
    if "all" in options.only:
        metrics = medosjepa.finetune(endoscapes, out=out / "all", **common).metrics
        report("seven classes", rounded(metrics, *metrics))
    if "steadiness" in options.only:
        steadiness(model)
    if "speed" in options.only:
        speed(model, out)


if __name__ == "__main__":
    main()
