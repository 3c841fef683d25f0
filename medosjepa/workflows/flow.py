"""`flow`: optical flow between two images, or along a video."""

from contextlib import ExitStack, nullcontext
from functools import cache, partial
from pathlib import Path

from medosjepa.archive.concealing import concealer
from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.choices import choice
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.files import StrPath, check_writable, filling, sole_writer
from medosjepa.core.storage.outputs import check_outputs
from medosjepa.datasets.sources import one_source
from medosjepa.mcjepa.backbone import hash_with_weights
from medosjepa.motion.files import FLOW_SUFFIXES, flow_suffix
from medosjepa.motion.flow_pair import FlowResult, pair_flow
from medosjepa.motion.flow_video import MOTION_CSV, VideoFlow
from medosjepa.motion.views import FlowViews
from medosjepa.video.drawings import DRAWN_VIDEO
from medosjepa.video.frames import Source
from medosjepa.video.images import IMAGE_SUFFIXES, image_suffix
from medosjepa.video.viewing import Viewing
from medosjepa.weights.store import STARTER, model_path
from medosjepa.workflows.arguments import check_fps
from medosjepa.workflows.each_video import Work, each_video, is_folder_of_videos, require_bare_names
from medosjepa.workflows.flow_model import checked_quality, open_flow_model


@without_tf32()
def flow(
    first: StrPath,
    second: StrPath | None = None,
    *,
    model: StrPath = STARTER,
    quality: str = "standard",
    out: StrPath | None = None,
    save: StrPath | None = None,
    truth: StrPath | None = None,
    views: StrPath | None = None,
    fps: float | None = None,
    folder_fps: float | None = None,
    layout: str | None = "auto",
    tone: str | None = "auto",
    save_as: str = "flo",
    device: str | None = None,
    observer: Observer | None = None,
) -> FlowResult:
    """Draw the flow from image `first` to image `second`, or along a video or a frame folder.

    For a folder of videos, `out` is a folder, and the same call resumes.
    """
    recorder = WarningRecorder(observer)
    torch_device = choose_device(device, recorder.warn)
    quality = checked_quality(quality)
    viewing = Viewing.of(layout, tone)
    inputs = [Path(path) for path in (first, second) if path is not None]
    save = Path(save) if save else None
    truth = Path(truth) if truth else None
    views = Path(views) if views else None
    is_many = not second and is_folder_of_videos(inputs[0], Path(out) if out else None, folder_fps)
    name = "flow.png" if second else "" if is_many else "flow.mp4"
    out = Path(out or default_folder("flow", inputs) / name)
    open_model = cache(partial(open_flow_model, model, torch_device, recorder))
    protected = [*inputs, model_path(model), *([truth] if truth else [])]
    if second is not None:
        if fps is not None or save_as != "flo" or viewing != Viewing():
            raise UserError(
                "--fps, --save-as, --layout and --tone are for a video. Leave them out for two "
                "pictures."
            )
        outputs = [out, save, *(FlowViews.paths(views) if views else ())]
        check_outputs(outputs, protected, recorder.note, DRAWN_VIDEO, MOTION_CSV)
        image_suffix(out)  # these two refuse an unknown type of file
        if save:
            flow_suffix(save)
        with ExitStack() as stack:
            for path in filter(None, outputs):
                stack.enter_context(sole_writer(path))
            return pair_flow(
                open_model(), quality, inputs, out, save, truth, views, recorder.warnings
            )

    save_as = choice("--save-as", save_as)
    check_fps(fps)
    if inputs[0].suffix.lower() in IMAGE_SUFFIXES:
        raise UserError(f"{inputs[0]} is one picture. Give two pictures, or one video.")
    if truth or views:
        raise UserError(
            "--truth and --views are for a pair of pictures. Leave them out for a video."
        )

    def run(source: Source, out: Path, save: Path | None) -> FlowResult:
        table = _table_beside(out)
        check_outputs([out, table], protected, recorder.note, DRAWN_VIDEO, MOTION_CSV)
        if save:
            _check_flow_folder(save, out)
        with filling(save) if save else nullcontext() as flow_folder, sole_writer(out):
            video = VideoFlow(source, fps, open_model(), quality, recorder)
            video.write(out, table, flow_folder, save_as, concealer(source, recorder.note))
        facts = (*video.size, video.pairs, video.colour_scale, [*recorder.warnings])
        return FlowResult(out, *facts, save, motion=table)

    if not is_many:
        if out.suffix.lower() != ".mp4":
            raise UserError(f"The flow of a video is a video. End {out} in .mp4.")
        return run(one_source(inputs[0], folder_fps, viewing), out, save)

    def work_of(name: Path, source: Source) -> Work:
        drawing, flows = out / name / "flow.mp4", save and out / name / save
        outputs = [drawing, _table_beside(drawing), *filter(None, [flows])]
        return Work(partial(run, source, drawing, flows), [], outputs)

    require_bare_names({"--save": save})
    settings = hash_with_weights(f"{quality} {fps} {save_as}", open_model())
    videos, skipped = each_video(inputs[0], out, folder_fps, viewing, settings, work_of, recorder)
    pairs = sum(each["pairs"] for each in videos.values())
    return FlowResult(out, 0, 0, pairs, 0, recorder.warnings, videos=videos, skipped=skipped)


def _table_beside(drawing: Path) -> Path:
    return drawing.with_name(f"{drawing.stem}-motion.csv")


def _check_flow_folder(save: Path, out: Path) -> None:
    if save.suffix.lower() in FLOW_SUFFIXES:
        raise UserError(
            f"A video has a flow for each pair of frames, so --save names a folder. Give "
            f"--save {save.with_suffix('')} --save-as {save.suffix[1:].lower()}."
        )
    check_writable(save)
    if out.resolve().is_relative_to(save.resolve()):
        raise UserError(f"--save {save} is for the flows alone. Put --out somewhere else.")
