import csv
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import medosjepa
from medosjepa.compute.ops import pixel_grid
from medosjepa.mcjepa.encoder import SharedEncoder
from medosjepa.mcjepa.flow.own_motion import motion_summary
from medosjepa.motion.files import read_flow
from medosjepa.video.reader import VideoFile

from ..samples import panning, save_image, save_numbered_video, save_video


def rows_of(path):
    with Path(path).open(newline="") as file:
        return [{key: float(cell) for key, cell in row.items()} for row in csv.DictReader(file)]


def test_flow_of_a_video_is_a_video_of_frames_beside_their_flow(tmp_path, device):
    clip = save_video(tmp_path / "clip.mp4", panning(5))
    result = medosjepa.flow(clip, quality="fast", device=str(device))
    drawn = medosjepa.open_video(result.out)
    assert len(drawn) == result.pairs == 4 and drawn[0].shape == (96, 256, 3)
    assert np.abs(drawn[2][:, :128].astype(int) - panning(5)[2]).mean() < 8
    red, _, blue = np.median(drawn[2][:, 128:], (0, 1))
    assert red < 200 < blue


def test_flow_of_a_video_keeps_its_times(run, tmp_path):
    stamps = [0, 1, 2, 50, 51, 100, 101]
    clip = save_numbered_video(tmp_path / "clip.mkv", len(stamps), stamps=stamps)
    result = medosjepa.flow(clip, model=run, quality="fast")
    times = [frame.time for frame in VideoFile(result.out).frames(pytest.fail)]
    assert times == pytest.approx([pts / 25 for pts in stamps[:-1]])
    assert [row["seconds"] for row in rows_of(result.motion)] == pytest.approx(np.diff(stamps) / 25)


def test_a_frame_folder_gives_its_sampled_pairs_as_numbers(command, tmp_path, monkeypatch):
    for number, pixels in enumerate(panning(5), 10):
        save_image(tmp_path / "frames" / f"{number}.png", pixels)
    encoded = []
    forward = SharedEncoder.forward
    monkeypatch.setattr(SharedEncoder, "forward", lambda *a: encoded.append(a[1]) or forward(*a))
    monkeypatch.setattr("medosjepa.motion.flow_video._SCALE_SAMPLES", 0)
    options = ["--folder-fps", 2, "--fps", 1, "--save", "flows", "--save-as", "NPY"]
    result = command.json("flow", "frames", *options, "--quality", "fast")
    assert result["pairs"] == 2 and sum(map(len, encoded)) == 3
    saved = sorted((tmp_path / "flows").iterdir())
    assert [path.name for path in saved] == ["000010.npy", "000012.npy"]
    assert np.median(read_flow(saved[1]), (0, 1)) == pytest.approx([-4, 0], abs=0.1)
    row = rows_of(result["motion"])[1]
    expected = {"frame": 12, "time": 6, "seconds": 1, "camera_dx": -4, "camera_dy": 0}
    assert {key: row[key] for key in expected} == pytest.approx(expected, abs=0.1)


def test_the_camera_and_an_instrument_are_told_apart_inside_a_black_surround(device):
    from_centre = pixel_grid(180, 320, device) - torch.tensor([[[159.5]], [[89.5]]], device=device)
    x, y = from_centre[0]
    cos, sin = math.cos(math.radians(2)), math.sin(math.radians(2))
    flow = 1.05 * torch.stack([cos * x - sin * y, sin * x + cos * y])[None] - from_centre
    flow[:, 0] += 6
    flow[:, 1, 60:100, 140:180] -= 20
    is_scene = x.abs() < 60
    images = torch.full((1, 3, 180, 320), 0.5, device=device) * is_scene
    summary = {k: v.item() for k, v in motion_summary(images, flow * is_scene, 0.5).items()}
    camera = {"camera_dx": 6, "camera_dy": 0, "camera_zoom": 1.05, "camera_roll": 2}
    assert {key: summary[key] for key in camera} == pytest.approx(camera, rel=0.03, abs=0.1)
    own = {"own_share": 40 * 40 / (120 * 180), "own_dy": -20, "own_distance": 20}
    assert {key: summary[key] for key in own} == pytest.approx(own, rel=0.15)


def test_what_a_video_cannot_do_is_refused_and_nothing_is_lost(command, run, tmp_path, monkeypatch):
    save_video(tmp_path / "clip.mp4", panning(3))
    save_image(tmp_path / "full/mine.png", panning(1)[0])
    (tmp_path / "mine-motion.csv").write_text("a,b\n")
    for arguments, cause in [
        (["--save", "f.npy"], "--save f --save-as npy"),
        (["--save", "full"], "not an empty folder"),
        (["--save", "f", "--save-as", "exr"], "Use flo, png or npy"),
        (["--save", "f", "--out", "f/flow.mp4"], "for the flows alone"),
        (["--out", "mine.mp4"], "holds no motion"),
        (["--fps", 0], "above 0"),
        (["--fps", 1], "one frame at --fps 1"),
        (["--views", "v"], "for a pair of pictures"),
    ]:
        assert cause in command.refusal("flow", "clip.mp4", *arguments, "--model", run)
    monkeypatch.setattr("medosjepa.motion.flow_video._BYTES_PER_PIXEL", 10**15)
    assert "free. Give a lower --fps" in command.refusal(
        "flow", "clip.mp4", "--save", "f", "--model", run
    )
    assert (tmp_path / "mine-motion.csv").read_text() == "a,b\n" and not (tmp_path / "f").exists()


@pytest.mark.parametrize("folder", ["link", "disk"])
def test_flows_are_saved_into_a_link_or_beside_a_hidden_file(run, folder):
    save_video(Path("clip.mp4"), panning(3))
    Path("disk").mkdir()
    Path("disk/.DS_Store").touch()
    Path("link").symlink_to("disk")
    medosjepa.flow("clip.mp4", model=run, quality="fast", save=folder)
    names = sorted(path.name for path in Path("disk").iterdir())
    assert names == [".DS_Store", "000000.flo", "000001.flo"] and Path("link").is_symlink()


@pytest.mark.parametrize("shared", [{"save": "flows"}, {"out": "drawn/flow.mp4"}])
def test_a_second_flow_into_one_place_is_refused_at_once(run, shared):
    flow = partial(medosjepa.flow, model=run, quality="fast", **shared)
    short, long = (save_video(Path(f"{count}.mp4"), panning(count)) for count in (3, 5))

    class StartsAnother(medosjepa.Observer):
        def progress(self, *_):
            with pytest.raises(medosjepa.UserError, match="Another command is writing"):
                flow(long)

    result = flow(short, observer=StartsAnother())
    assert len(rows_of(result.motion)) == 2
    assert len(list(Path("flows").glob("*"))) == (2 if result.saved else 0)


@pytest.mark.parametrize("flag, name", [("--out", "gone/f.mp4"), ("--save", "gone")])
def test_a_place_that_cannot_be_written_is_refused_before_the_model_is_opened(command, flag, name):
    save_video(Path("clip.mp4"), panning(3))
    Path("gone").symlink_to("unplugged")
    Path("model").mkdir()
    assert "broken link" in command.refusal("flow", "clip.mp4", flag, name, "--model", "model")
