"""What the commands draw is not footage, wherever it is left."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import medosjepa
from medosjepa.prediction.segments import Segment
from medosjepa.prediction.timeline import timeline
from medosjepa.video.discovery import discover
from medosjepa.video.drawings import is_drawn, marked_as_drawn
from medosjepa.video.writer import write_drawn_video

from ..samples import panning, save_image, save_video, texture


def names(sources):
    return [source.name for source in sources]


def test_results_under_the_archive_are_neither_footage_nor_stills(run):
    video = save_video(Path("archive/case.mp4"), panning(3, 32, 48))
    frames = [save_image(Path(f"archive/frames/{n}.png"), texture(32, 48, n)) for n in (1, 2)]
    options = {"model": run, "quality": "fast"}
    # A video among numbered pictures would make them count as its thumbnails.
    drawing = "archive/frames/flow.mp4"
    medosjepa.flow(video, out=drawing, save="archive/flows", save_as="png", **options)
    medosjepa.track(video, overlay="archive/trails.mp4", **options)
    medosjepa.flow(*frames, out="archive/pairs/1.jpg", views="archive/views", **options)
    shutil.copy("archive/pairs/1.jpg", "archive/pairs/2.jpg")
    shutil.copy(drawing, "archive/renamed.MP4")
    Path("archive/timeline.png").write_bytes(timeline("case", [Segment(0, 1, "cut", 1)], ["cut"]))

    found = discover([Path("archive")])
    assert names(found.footage) == ["archive/case.mp4", "archive/frames"]
    assert not found.stills and not found.skipped
    assert len(list(Path("archive/flows").glob("*.png"))) == 2


def test_a_drawing_is_read_only_if_it_is_named_alone():
    video = save_video(Path("case.mp4"), panning(2, 32, 48))
    drawing = Path("overlay.mp4")
    write_drawn_video(drawing, enumerate(panning(2, 32, 48)), 1)
    assert names(discover([drawing]).footage) == ["overlay.mp4"]
    both = discover([video, drawing])  # as a shell gives them for *.mp4
    assert names(both.footage) == ["case.mp4"] and list(both.skipped) == ["overlay.mp4"]


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_the_mark_is_a_standard_comment_and_changes_no_pixel(suffix):
    plain = save_image(Path(f"plain{suffix}"), texture(20, 30))
    marked = Path(f"marked{suffix}")
    marked.write_bytes(marked_as_drawn(plain.read_bytes()))
    assert is_drawn(marked) and not is_drawn(plain)
    np.testing.assert_array_equal(cv2.imread(str(marked)), cv2.imread(str(plain)))
    with Image.open(marked) as image:
        assert (image.info.get("Comment") or image.info["comment"].decode()) == "Drawn by medosjepa"


@pytest.mark.parametrize("content", [b"", b"\0\0\0\1mdat" + b"\xff" * 8, b"\0\0\1\0moov", b"text"])
def test_a_broken_video_is_left_for_its_reader_to_report(content):
    Path("broken.mp4").write_bytes(content)
    assert names(discover([Path()]).footage) == ["broken.mp4"]
