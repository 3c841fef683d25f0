"""`encode` on an archive whose files go out of reach, or change while it runs."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import medosjepa

from ..samples import Notes, panning, save_image, save_video, texture
from .test_encode_again import AtFrame


@pytest.fixture
def encode(run):
    for seed, name in enumerate("abc"):
        save_video(Path(f"archive/{name}.mp4"), panning(4, seed=seed))
    return partial(medosjepa.encode, "archive", model=run, device="cpu", observer=Notes())


def same_rows(one, other):
    names = ("embedding", "source", "frame", "time")
    return all(np.array_equal(getattr(one, name), getattr(other, name)) for name in names)


@pytest.mark.parametrize(
    "link, target", [("bb.mp4", "v.mp4"), ("bb", "."), ("y.png", "v.png"), ("mount", None)]
)
def test_the_rows_of_an_unplugged_disk_are_kept_until_it_is_removed(encode, link, target):
    disk = Path("disk" if target else "archive/mount").absolute()
    save_video(disk / "v.mp4", panning(4, seed=7))
    for seed, path in enumerate([disk / "v.png", Path("archive/x.png"), Path("archive/z.png")]):
        save_image(path, texture(32, 32, seed))
    link = Path("archive", link)
    if target:
        link.symlink_to(disk / target)
    before = encode()
    disk.rename("unplugged")
    if not target:
        link.mkdir()
    for _ in range(2):
        after = encode()
        assert sorted(after.source) == sorted(before.source)
        for name in before.source:
            rows = (each.embedding[each.source == name] for each in (after, before))
            np.testing.assert_allclose(*rows, atol=1e-5)
    with pytest.raises(medosjepa.UserError, match="other settings, and has rows of"):
        encode(features="patch-mean")
    link.unlink() if target else link.rmdir()
    assert encode().rows == 3 * 4 + 2


@pytest.mark.parametrize("frames_done", [1, 5])
def test_videos_that_swap_names_during_the_run_keep_their_own_rows(encode, frames_done):
    def swap():
        for old, new in ["bt", "cb", "tc"]:
            shutil.move(f"archive/{old}.mp4", f"archive/{new}.mp4")

    during = encode(observer=AtFrame(frames_done, swap))
    afresh = encode(out="afresh.npz")
    assert same_rows(during, afresh) and same_rows(encode(), afresh)


@pytest.mark.parametrize("other_series", [False, True])
def test_a_frame_folder_keeps_its_rows_while_some_frames_are_out_of_reach(run, other_series):
    for number in range(4):
        save_image(Path(f"{'disk' if number > 1 else 'case'}/a[1]_{number}.png"), texture(32, 32))
        if other_series:
            save_image(Path(f"case/b_{number}.png"), texture(32, 32, 1))
    links = [Path("case", frame.name) for frame in Path("disk").iterdir()]
    for link in links:
        link.symlink_to(Path("../disk", link.name))
    encode = partial(
        medosjepa.encode, "case", model=run, folder_fps=1, device="cpu", observer=Notes()
    )
    before = encode()
    Path("disk").rename("unplugged")
    assert same_rows(encode(), before) and same_rows(encode(), before)
    for link in links:
        link.unlink()
    assert encode().rows == before.rows - 2
