"""Every command sees the same picture: one eye, the standard range, and the default track."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import medosjepa
from medosjepa.core.observer import Observer
from medosjepa.datasets.episode import Episode, Signals
from medosjepa.features.feature_cache import FeatureCache
from medosjepa.video.decoding.seeking import frame_at
from medosjepa.video.frames import resize_pixels
from medosjepa.video.reader import VideoFile
from medosjepa.video.writer import write_video

from ..archive.test_layouts import save_hdr, stereo
from ..samples import panning, save_image, save_numbered_video, save_video

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PLAIN = panning(4)


def distance(one, other):
    assert one.shape == other.shape
    return np.abs(one.astype(int) - other).mean()


def save_two_tracks(path):
    import av

    with av.open(path, "w") as container:
        streams = [container.add_stream("libx264", 20, width=128, height=96) for _ in range(2)]
        streams[0].disposition = 0
        streams[1].disposition = av.stream.Disposition.default.value
        for stream, frames in zip(streams, (panning(4, seed=1), PLAIN), strict=True):
            for pixels in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            container.mux(stream.encode(None))
    return Path(path)


def save_squeezed():
    return save_video(Path("a.mp4"), [resize_pixels(f, (128, 96)) for f in stereo(PLAIN, 1)])


ODD_VIDEOS = {
    "side-by-side": lambda: save_video(Path("a.mp4"), stereo(PLAIN, 1)),
    "top-bottom": lambda: save_video(Path("a.mp4"), stereo(PLAIN, 0)),
    "squeezed": save_squeezed,
    "pq": lambda: save_hdr("a.mp4", PLAIN, "pq"),
    "hlg": lambda: save_hdr("a.mp4", PLAIN, "hlg"),
    "second track": lambda: save_two_tracks("a.mkv"),
}


def cached_pixels(source):
    cache = FeatureCache(Path("cache"), 32, None, Observer())
    return cache.of(Episode("a", source, Signals()), 1, "pixels", lambda _: None)


@pytest.mark.parametrize("kind", ODD_VIDEOS)
def test_every_way_of_reading_gives_the_plain_picture(kind):
    path = ODD_VIDEOS[kind]()
    source = VideoFile(path)
    with medosjepa.open_video(path) as video:
        assert distance(video[2], PLAIN[2]) < 7
    assert distance(frame_at(source, 0).pixels(None), PLAIN[0]) < 7
    small = resize_pixels(PLAIN[0], (32, 32))
    assert distance(next(source.sampled(1, lambda _: None)).pixels((32, 32)), small) < 7
    assert distance(cached_pixels(source).array("pixels")[0], small) < 7
    assert distance(medosjepa.prepare(path).videos[0].copy.read(0, [2])[0], PLAIN[2]) < 7


def test_a_wrong_guess_is_named_and_undone_and_its_rows_are_not_reused(run):
    save_video(Path("data/plain.mp4"), PLAIN)
    save_video(Path("data/both.mp4"), stereo(PLAIN, 1))
    for number, pixels in enumerate(stereo(PLAIN, 0)):
        save_image(Path(f"data/frames/{number}.png"), pixels)
    options = {"model": run, "out": "rows.npz", "folder_fps": 20, "device": "cpu"}

    def errors(result):
        rows = np.array(result.embedding).reshape(3, 4, -1)  # both, frames, plain
        return np.abs(rows[:2] - rows[2]).mean((1, 2))

    guessed = medosjepa.encode("data", **options)
    assert sum("--layout plain keeps" in text for text in guessed.warnings) == 2
    close = errors(guessed)
    whole = medosjepa.encode("data", layout="plain", **options)
    assert (whole.encoded, whole.reused) == (2, 1) and not any(
        "stereo" in w for w in whole.warnings
    )
    assert (errors(whole) > 3 * close).all()
    assert medosjepa.open_video("data/both.mp4", layout="plain")[0].shape == (96, 256, 3)


def test_cached_features_are_shared_only_by_the_same_picture():
    from medosjepa.video.viewing import Viewing

    untouched = Viewing("plain", "sdr")
    for kind, make in {"plain": lambda: save_video(Path("a.mp4"), PLAIN), **ODD_VIDEOS}.items():
        source = VideoFile(make())
        assert (source.picture.key == "") == (kind == "plain")
        is_shared = cached_pixels(source).folder == cached_pixels(source.viewed(untouched)).folder
        assert is_shared == (kind in ("plain", "second track"))


def test_flow_and_track_follow_the_left_eye_and_points_keep_the_files_pixels(command):
    path = save_squeezed()
    result = medosjepa.flow(path, quality="fast", save="flows", save_as="npy", device="cpu")
    flow = np.load(result.saved / "000000.npy")
    assert flow.shape == (96, 128, 2) and np.median(flow[..., 0]) == pytest.approx(-2, abs=0.4)
    Path("left.csv").write_text("x,y\n40,50\n")
    out = medosjepa.track(path, points="left.csv", quality="fast", device="cpu").out
    *_, last = csv.DictReader(out.read_text("utf-8-sig").splitlines())
    assert (float(last["x"]), float(last["y"])) == pytest.approx((37, 50), abs=0.7)
    Path("right.csv").write_text("x,y\n100,50\n")
    assert "--layout plain" in command.refusal("track", path, "--points", "right.csv")


def test_boxes_become_shares_of_the_eye():
    from medosjepa.video.stereo import boxes_in_eye

    boxes = np.array([[0.1, 0.2, 0.2, 0.4], [0.6, 0.2, 0.2, 0.4]])
    np.testing.assert_allclose(
        boxes_in_eye(boxes, "side-by-side"), [[0.2, 0.2, 0.4, 0.4], [np.nan] * 4]
    )


@pytest.mark.parametrize("matrix", ["YCgCo", "bt2020c", "ICtCp"])
def test_a_rare_colour_matrix_is_that_videos_fault_alone(matrix):
    save_video(Path("data/plain.mp4"), PLAIN)
    options = {"x264-params": f"colormatrix={matrix}"}
    rare = save_numbered_video(Path("data/rare.mp4"), 3, options=options)
    result = medosjepa.prepare("data")
    assert len(result.videos) == 1 and "colour matrix" in result.skipped[str(rare)]
    with pytest.raises(medosjepa.UserError, match="cannot be converted"):
        medosjepa.open_video(rare)[0]


def test_written_video_is_bt709_and_says_so():
    import av

    write_video(Path("red.mp4"), [np.full((32, 32, 3), (255, 0, 0), np.uint8)], 25)
    with av.open("red.mp4") as container:
        frame = next(container.decode(video=0))
    assert (frame.colorspace, frame.color_primaries, frame.color_trc) == (1, 1, 1)
    assert frame.to_ndarray()[8, 8] == pytest.approx(16 + 219 * 0.2126, abs=1)


def test_search_draws_no_frame_for_older_rows_of_the_first_track(run):
    result = medosjepa.encode(save_two_tracks("a.mkv"), model=run, device="cpu")
    save_image(Path("query.png"), PLAIN[0])
    assert not medosjepa.search("query.png", result.out, device="cpu").warnings
    arrays = dict(np.load(result.out))
    record = json.loads(arrays["record"].item())
    record["parts"][0].pop("fingerprints", None)  # as older files have it
    np.savez("older.npz", **arrays | {"record": json.dumps(record)})
    assert "another track" in medosjepa.search("query.png", "older.npz", device="cpu").warnings[0]
