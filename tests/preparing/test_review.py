"""The review page of `prepare`."""

import base64
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import medosjepa
from medosjepa.archive.edits import parse_edits
from medosjepa.archive.sketch import COLOURS_FILE, NOTES_FILE, SKETCH_FILE
from medosjepa.preparing import review

from ..samples import panning, save_video

NAME = "=<b>Doe & Co"
TISSUE = (1, 0.4, 0.35)
DRAPES = (0.3, 0.6, 1)


def tinted(count, tint, seed=0):
    return [(frame * np.array(tint)).astype(np.uint8) for frame in panning(count, seed=seed)]


def pictures(page):
    found = re.findall(r'src="data:image/jpeg;base64,([^"]*)"', page.read_text())
    return [cv2.imdecode(np.frombuffer(base64.b64decode(text), np.uint8), 1) for text in found]


def shows_drapes(page):
    return any(image[..., 0].mean() > image[..., 2].mean() for image in pictures(page))


@pytest.fixture
def archive():
    """Two operations at 2 fps. One leaves the body from 5 to 6.5 s, and the other has a caption."""
    frames = tinted(24, TISSUE)
    frames[10:14] = tinted(4, DRAPES, seed=2)
    save_video(Path(f"in/{NAME}.mp4"), frames, fps=2)
    frames = tinted(24, TISSUE, seed=1)
    for frame in frames:
        cv2.putText(frame, "DOE 1961", (8, 14), cv2.FONT_HERSHEY_SIMPLEX, 0.35, (255, 255, 255))
    save_video(Path("in/b.mp4"), frames, fps=2)
    return "in"


def test_the_page_shows_what_to_hide_and_its_own_advice_hides_it(archive, command):
    page = Path(command.json("prepare", archive, "--out", "out")["review"])
    text = page.read_text()
    assert page.parent == Path("out-review").absolute() and "does not de-identify" in text
    assert "=&lt;b&gt;Doe &amp; Co.mp4" in text and "<b>" not in text
    assert text.count("0:00:12 at 2 fps") == 2
    assert len(pictures(page)) == 1 + 2 * 6 + 1 and shows_drapes(page)
    (mask,) = set(re.findall(r"--mask ([0-9.,]+)", text))
    box = parse_edits(mask, "auto", "auto").masks[0]
    assert (
        box.left < 8 / 128 and 48 / 128 < box.left + box.width < 0.7 and box.top + box.height < 0.3
    )
    exclude = page.with_name("exclude.csv")
    ready = exclude.read_text()
    assert ready.splitlines()[1:] == [f"'{NAME}.mp4,0:00:04,0:00:07,unusual colours"]

    result = medosjepa.prepare(archive, out="out", exclude=exclude, mask=mask)
    assert result.videos[0].excluded_frames == 7
    assert not shows_drapes(page) and "--mask" not in page.read_text()
    # The file that is in use stays, and the next one keeps its rows.
    assert exclude.read_text() == ready and "exclude-2.csv" in page.read_text()
    again = medosjepa.prepare(
        archive, out="out", exclude=page.with_name("exclude-2.csv"), mask=mask
    )
    assert all(video.cached for video in again.videos)


def test_exclusions_in_frames_stay_in_frames(archive):
    Path("own.csv").write_text("video,start frame,end frame\nb,3,4\nb,20,")
    page = medosjepa.prepare(archive, exclude="own.csv").review
    rows = [row.split(",")[1:3] for row in page.with_name("exclude.csv").read_text().splitlines()]
    assert rows == [["start_frame", "end_frame"], ["3", "4"], ["20", ""], ["8", "14"]]


def test_no_pictures_leaves_no_frame_and_no_name(archive):
    medosjepa.prepare(archive, out="out")
    Path("in/Doe-broken.mp4").write_bytes(b"junk")
    with pytest.warns(match="Doe-broken"):
        page = medosjepa.prepare(archive, out="out", no_pictures=True).review
    content = b"".join(path.read_bytes() for path in page.parent.iterdir())
    assert not re.search(rb"Doe|b\.mp4|<img", content)
    assert b"0:00:04 to 0:00:07" in content and b"--mask" in content


def test_many_videos_get_linked_pages_and_none_is_left_over(archive, monkeypatch):
    monkeypatch.setattr(review, "VIDEOS_A_PAGE", 1)
    page = medosjepa.prepare(archive).review
    assert 'href="review-2.html"' in page.read_text()
    assert "in/b.mp4" in page.with_name("review-2.html").read_text()
    Path("whole.csv").write_text("video\nb")
    medosjepa.prepare(archive, exclude="whole.csv")
    assert list(page.parent.glob("*.html")) == [page]


def test_a_copy_from_an_earlier_release_is_shown_and_stays_as_it_is(archive):
    folder = medosjepa.prepare("in/b.mp4", out="out").videos[0].copy.folder
    for name in (COLOURS_FILE, NOTES_FILE, SKETCH_FILE):
        (folder / name).unlink()
    page = medosjepa.prepare("in/b.mp4", out="out").review
    assert len(pictures(page)) == 6 and "from an earlier release" in page.read_text()
    assert len(list(folder.iterdir())) == 4


def test_someone_elses_folder_is_not_written_in(archive):
    shutil.copytree(archive, "out-review")
    with pytest.warns(match="no review page.*holds something else"):
        assert medosjepa.prepare("in/b.mp4", out="out").review is None
    assert len(list(Path("out-review").iterdir())) == 2
