"""`demo`: the whole pipeline, from pretraining to prediction, on synthetic episodes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medosjepa.compute.devices import choose_device
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer
from medosjepa.core.storage.csv_files import csv_file
from medosjepa.core.storage.files import StrPath, is_occupied, write_atomically
from medosjepa.embeddings.encode_job import EncodeResult
from medosjepa.finetuning.results import FinetuneResult
from medosjepa.motion.files import write_flow
from medosjepa.motion.flow_pair import FlowResult
from medosjepa.prediction.predict_video import PredictResult
from medosjepa.pretraining.run import PretrainResult
from medosjepa.synthetic.episodes import GeneratedEpisode
from medosjepa.synthetic.scenes import Scene
from medosjepa.video.images import write_image
from medosjepa.workflows.encode import encode
from medosjepa.workflows.finetune import finetune
from medosjepa.workflows.flow import flow
from medosjepa.workflows.predict import predict
from medosjepa.workflows.prepare import prepare
from medosjepa.workflows.pretrain import pretrain

EPISODES = 24
HELD_OUT = 4  # the last episodes, which neither phase trains on
SECONDS = 24  # length of an episode
_PRETRAINING_STEPS = 120
_FINETUNING_STEPS = 800
_MARKER = ".medosjepa-demo"  # marks a folder that a later demo may write to again


@dataclass(frozen=True)
class DemoResult:
    out: Path
    pretrain: PretrainResult
    flow: FlowResult
    encode: EncodeResult
    finetune: FinetuneResult
    predict: PredictResult


def demo(
    *,
    out: StrPath = "runs/demo",
    steps: int | None = None,
    device: str | None = None,
    observer: Observer | None = None,
) -> DemoResult:
    """Generate labelled episodes, and run pretrain, flow, encode, finetune and predict on them."""
    out = Path(out)
    observer = observer or Observer()
    choose_device(device)  # refuse a bad device before anything is written
    if is_occupied(out) and not (out / _MARKER).exists():
        raise UserError(f"{out} exists and is not a demo's folder. Choose another with --out.")
    write_atomically(out / _MARKER, b"")
    common: dict[str, Any] = {"device": device, "observer": observer}
    videos = _generate_episodes(out / "episodes", observer)
    _write_intervals(out / "steps.csv", videos)
    train_videos = videos[:-HELD_OUT]
    test_videos = videos[-HELD_OUT:]

    prepared = prepare(train_videos, out=out / "prepared", observer=observer)
    pretrained = pretrain(
        prepared.out,
        out=out / "pretrain",
        preset="mini",
        steps=_PRETRAINING_STEPS if steps is None else steps,
        **common,
    )
    first, second, truth = _generate_pair(out)
    flow_result = flow(
        first, second, model=pretrained.out, out=out / "flow.png", truth=truth, **common
    )
    encoded = encode(test_videos, model=pretrained.out, out=out / "embeddings.npz", fps=1, **common)
    tuned = finetune(
        out / "episodes",
        model=pretrained.out,
        out=out / "finetune",
        preset="mini",
        test=[video.stem for video in test_videos],
        steps=_FINETUNING_STEPS if steps is None else max(steps, 1),
        **common,
    )
    predicted = predict(
        test_videos[0],
        model=tuned.out,
        episode=test_videos[0].with_suffix(".csv"),
        out=out / "predictions.csv",
        overlay=out / "overlay.mp4",
        **common,
    )
    return DemoResult(out, pretrained, flow_result, encoded, tuned, predicted)


def _generate_episodes(folder: Path, observer: Observer) -> list[Path]:
    videos = [folder / f"case{seed:02d}.mp4" for seed in range(EPISODES)]
    for seed, video in enumerate(videos):
        observer.progress("Generating", seed, EPISODES, f"{seed} of {EPISODES} episodes")
        if not video.exists():
            GeneratedEpisode(seed, SECONDS).save(video)
    return videos


def _write_intervals(path: Path, videos: list[Path]) -> None:
    """One sheet with the steps of all episodes, for trying `--labels`."""
    with csv_file(path) as add_rows:
        for seed, video in enumerate(videos):
            intervals = GeneratedEpisode(seed, SECONDS).intervals()
            add_rows({"case": [video.stem] * len(intervals["step"]), **intervals})


def _generate_pair(folder: Path) -> tuple[Path, Path, Path]:
    """Write two images of a scene that no episode shows, and their exact flow."""
    scene = Scene(seed=EPISODES)
    first_seconds = 1.0
    second_seconds = 1.2
    first = folder / "a.png"
    second = folder / "b.png"
    truth = folder / "truth.flo"
    write_image(first, scene.image(first_seconds))
    write_image(second, scene.image(second_seconds))
    write_flow(truth, scene.flow(first_seconds, second_seconds))
    return first, second, truth
