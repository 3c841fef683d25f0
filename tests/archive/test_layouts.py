"""Recordings that are not one plain picture."""

import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest

import medosjepa
from medosjepa.archive import transcode
from medosjepa.archive.edits import parse_edits

from ..samples import numbered_frame, panning, save_video, scene_frames, texture


def prepare(path, **flags):
    """The one video, and all warnings as one text."""
    with warnings.catch_warnings(action="ignore"):
        result = medosjepa.prepare(path, **flags)
    return result.videos[0], " ".join(result.warnings)


def stereo(frames, axis):
    return [
        np.concatenate([left, np.roll(left, 5, 1) * np.float32(0.9)], axis).astype(np.uint8)
        for left in frames
    ]


def error(video, frames, index=3):
    return np.abs(video.copy.read(0, [index])[0].astype(int) - frames[index]).mean()


@pytest.mark.parametrize("squeezed", [False, True])
@pytest.mark.parametrize(("layout", "axis"), [("side-by-side", 1), ("top-bottom", 0)])
def test_stereo_gives_its_left_eye_in_its_true_shape(layout, axis, squeezed):
    left = panning(6)
    frames = stereo(left, axis)
    if squeezed:
        frames = [cv2.resize(frame, (128, 96), interpolation=cv2.INTER_AREA) for frame in frames]
    video, warned = prepare(save_video(Path("a.mp4"), frames))
    assert video.layout == layout and f"taken for {layout} stereo" in warned
    assert error(video, left) < 7
    height, width = frames[0].shape[:2]
    assert video.crop == [0, 0, width // (1 + axis), height // (2 - axis)]


def test_a_flag_overrides_the_guess_and_a_mask_is_of_the_whole_picture():
    frames = stereo(panning(6), 1)
    path = save_video(Path("a.mp4"), frames)
    video, warned = prepare(path, layout="plain")
    assert error(video, frames) < 5 and not warned
    video, warned = prepare(path, layout="Side-by-Side", mask="0.25,0.4,0.1,0.2")
    picture = video.copy.read(0, [0])[0]
    assert picture[40:56, 64:89].max() < 16 < picture[40:56, 30:55].max(-1).min() and not warned
    with pytest.raises(medosjepa.UserError, match="Give one of auto, plain"):
        prepare(path, layout="3d")


def test_stereo_is_found_after_a_plain_start_and_a_little_of_it_is_named(monkeypatch):
    monkeypatch.setattr(transcode, "PART_FRAMES", 4)
    plain = panning(8, width=256, seed=1)
    both = stereo(panning(12), 1)
    video, _ = prepare(save_video(Path("late.mp4"), plain[:4] + both))
    assert (video.layout, video.frames) == ("side-by-side", 16)
    video, warned = prepare(save_video(Path("brief.mp4"), both[:4] + plain))
    assert video.layout == "plain" and "side-by-side stereo in 33% of its frames" in warned


def test_scopes_colour_bars_and_blur_are_plain():
    from medosjepa.video.stereo import guess_layout

    bars = np.repeat(texture(1, 8), 16, 1).repeat(96, 0)
    blurred = ([cv2.resize(texture(24, 32, seed), (456, 256))] for seed in range(20))
    for frames in (scene_frames(0, 3), [bars], [numbered_frame(0b01010101)], *blurred):
        assert guess_layout(frames) == "plain"


def test_a_picture_in_the_picture_is_named_with_a_mask_that_hides_it():
    frames = [cv2.GaussianBlur(frame, (0, 0), 2) for frame in panning(24, 144, 192)]
    for frame, inset in zip(frames, panning(24, 44, 60, seed=1), strict=True):
        frame[90:134, 122:182] = inset // 2
    path = save_video(Path("a.mp4"), frames)
    _, warned = prepare(path)
    mask = warned.partition("--mask ")[2].split()[0]
    box = parse_edits(mask, "auto", "auto").masks[0]
    assert box == pytest.approx((122 / 192, 90 / 144, 60 / 192, 44 / 144), abs=0.04)
    assert box.left <= 122 / 192 and box.left + box.width >= 182 / 192
    assert not prepare(path, layout="plain")[1] and not prepare(path, mask=mask)[1]


def test_very_dark_video_is_named_each_time():
    path = save_video(Path("a.mp4"), [frame // 5 for frame in panning(6)])
    for _ in ("copied", "cached"):
        assert "a.mp4 is very dark in 100% of its frames" in prepare(path)[1]


def as_hdr(pixels, transfer):
    """Standard video as ITU-R BT.2408 places it in HDR, with its white at 203 nits."""
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = 203 * (pixels / 255) ** 2.4 @ np.transpose(to_bt2020)
    if transfer == "pq":
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    luminance = (nits @ [0.2627, 0.6780, 0.0593] / 1000)[..., None]
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    logarithm = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithm)


def save_hdr(path, frames, transfer, marked=True):
    import av

    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "8"}, width=128, height=96)
        stream.codec_context.pix_fmt = "yuv420p10le"
        stream.codec_context.colorspace = 9
        if marked:
            stream.codec_context.color_primaries = 9
            stream.codec_context.color_trc = {"pq": 16, "hlg": 18}[transfer]
        for pixels in frames:
            codes = (65535 * as_hdr(pixels, transfer)).astype(np.uint16)
            frame = av.VideoFrame.from_ndarray(codes, format="rgb48le")
            frame = frame.reformat(format="yuv420p10le", dst_colorspace=9, dst_color_range=1)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return Path(path)


@pytest.mark.parametrize("transfer", ["pq", "hlg"])
def test_hdr_is_tone_mapped_in_its_copy(transfer):
    frames = panning(5)
    path = save_hdr("a.mp4", frames, transfer)
    video, warned = prepare(path)
    assert video.hdr == transfer and "tone-mapped" in warned and error(video, frames) < 6
    untouched, _ = prepare(path, tone="sdr")
    assert untouched.hdr is None and error(untouched, frames) > 8
    video, warned = prepare(save_hdr("bare.mp4", frames, transfer, marked=False), tone=transfer)
    assert error(video, frames) < 6 and not warned


def test_highlights_are_compressed_and_not_clipped():
    from medosjepa.video.decoding.tone_mapping import ToneMapper

    greys = 255 * (np.array([20, 203, 400, 700, 1000]) / 203) ** (1 / 2.4)
    codes = (65535 * as_hdr(greys[None, :, None].repeat(3, 2), "pq")).astype(np.uint16)
    levels = ToneMapper()(codes, "pq", 9)[0, :, 1].astype(int)
    assert levels[0] == round(greys[0]) and levels[-1] == 255 and (np.diff(levels) > 0).all()


def test_real_videos_are_plain(real_data):
    names = ["endonerf_cutting.mp4", "surgtoolloc_1fps.mp4", "cholec/video01_295.mp4"]
    result = medosjepa.prepare([real_data / "videos" / name for name in names])
    assert not result.warnings
