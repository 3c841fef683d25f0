"""`demo`: generated video through every stage."""

from dataclasses import dataclass
from pathlib import Path

from medosjepa.data.scenes import Scene
from medosjepa.data.video_writer import write_video
from medosjepa.devices import choose_device
from medosjepa.errors import UserError
from medosjepa.files import StrPath, atomic_path, holds_anything, write_atomically
from medosjepa.io.flow_files import write_flow
from medosjepa.io.flow_pictures import write_picture
from medosjepa.observer import Observer
from medosjepa.workflows.encode import EncodeResult, encode
from medosjepa.workflows.flow import FlowResult, flow
from medosjepa.workflows.prepare import prepare
from medosjepa.workflows.pretrain import PretrainResult, pretrain

_VIDEOS, _FRAMES, _FPS = 8, 100, 20
_STEPS = 300
_MARKER = ".medosjepa-demo"


@dataclass(frozen=True)
class DemoResult:
    out: Path
    pretrain: PretrainResult
    flow: FlowResult
    encode: EncodeResult


def demo(
    *,
    out: StrPath = "runs/demo",
    steps: int | None = None,
    device: str | None = None,
    observer: Observer | None = None,
) -> DemoResult:
    """Generate surgical-like video, pretrain on it, and leave a flow picture and embeddings."""
    out, observer = Path(out), observer or Observer()
    choose_device(device)
    if holds_anything(out) and not (out / _MARKER).exists():
        raise UserError(f"{out} exists and is not a demo's folder. Choose another with --out.")
    write_atomically(out / _MARKER, b"")
    _generate_videos(out / "videos", observer)
    prepared = prepare(out / "videos", out=out / "prepared", observer=observer)
    trained = pretrain(
        prepared.out,
        out=out / "pretrain",
        preset="mini",
        steps=_STEPS if steps is None else steps,
        device=device,
        observer=observer,
    )

    unseen, times = Scene(seed=_VIDEOS), (1.0, 1.2)
    first, second, truth = (out / name for name in ("a.png", "b.png", "truth.flo"))
    for path, time in zip((first, second), times, strict=True):
        write_picture(path, unseen.picture(time))
    write_flow(truth, unseen.flow(*times))
    model = trained.model
    moved = flow(
        first,
        second,
        model=model,
        out=out / "flow.png",
        truth=truth,
        device=device,
        observer=observer,
    )
    encoded = encode(
        out / "videos",
        model=model,
        out=out / "embeddings.npz",
        fps=4,
        device=device,
        observer=observer,
    )
    return DemoResult(out, trained, moved, encoded)


def _generate_videos(folder: Path, observer: Observer) -> None:
    for index in range(_VIDEOS):
        observer.progress("Generating", index, _VIDEOS, f"{index} of {_VIDEOS} videos")
        if not (path := folder / f"scene{index}.mp4").exists():
            scene = Scene(seed=index)
            with atomic_path(path) as partial:
                write_video(partial, (scene.picture(n / _FPS) for n in range(_FRAMES)), _FPS)
