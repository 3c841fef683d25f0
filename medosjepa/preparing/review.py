"""The review page of `prepare`: what the copies hold, and where to look for what is private."""

import base64
import itertools
import json
import math
import os
from pathlib import Path

from medosjepa.archive.edits import Box, Exclusion
from medosjepa.archive.sketch import STRIP_FRAMES, sketch_of, thumbnail
from medosjepa.archive.store import PreparedCopy, part_path
from medosjepa.core.constants import RUN_MARKER
from medosjepa.core.errors import UserError
from medosjepa.core.indices import evenly_spaced
from medosjepa.core.observer import Observer
from medosjepa.core.storage.csv_files import csv_bytes
from medosjepa.core.storage.default_paths import default_folder, folder_name
from medosjepa.core.storage.files import (
    StrPath,
    cannot_write,
    file_lock,
    is_occupied,
    make_folder,
    write_atomically,
)
from medosjepa.core.storage.shared_cache import cache_root
from medosjepa.datasets.readers.exclusions import SourceNames
from medosjepa.preparing.footage import Footage, PreparedVideo, PrepareResult, findings
from medosjepa.preparing.plan import Plan
from medosjepa.preparing.remembering import EXCLUDED_BEFORE
from medosjepa.preparing.unusual import Stretch, unusual_stretches
from medosjepa.reporting.page import Page
from medosjepa.video.decoding.random_access import open_video
from medosjepa.video.frames import Pixels

REVIEW_FILE = "review.html"
VIDEOS_A_PAGE = 100
_SHOWN_STRETCHES = 36
# With a run's marker, the folder is passed over by searches for footage and for labels.
_MARKER = json.dumps({"format_version": 2, "command": "review", "settings": {}, "inputs": []})
_CAUTION = (
    "This page is an aid to your own review. It does not de-identify: it shows a few frames of "
    "each video, and it misses text that moves or shows briefly, and faces in usual colours."
)


def review_folder(paths: list[Path], out: StrPath | None, root: Path, no_pictures: bool) -> Path:
    """The review page's folder. The page has file names, which a prepared folder must not hold."""
    suffix = "-no-pictures" if no_pictures else ""
    if out:
        return Path(f"{os.path.abspath(out)}-review{suffix}")  # noqa: PTH100
    if cache_root():
        return default_folder("review", paths, name=folder_name("review", paths) + suffix)
    return root.with_name(root.name.replace("prepare", "review", 1) + suffix)


def write_review(
    folder: Path,
    footage: Footage,
    plan: Plan,
    result: PrepareResult,
    no_pictures: bool,
    observer: Observer,
) -> Path:
    """Write the pages and the exclude file, and return the first page.

    With `no_pictures`, they hold no frame and no file name.
    """
    marker = folder / RUN_MARKER
    if is_occupied(folder) and not (marker.is_file() and marker.read_bytes() == _MARKER.encode()):
        raise UserError(f"{folder} holds something else. Move it away.")
    make_folder(folder)
    try:
        with file_lock(folder / ".lock"):  # the tasks of a Slurm array all end at once
            write_atomically(marker, _MARKER.encode())
            # An earlier page may show what has been excluded since.
            for page in folder.glob("review*.html"):
                page.unlink()
            _Review(folder, footage, plan, result, no_pictures).write(observer)
    except OSError as error:
        raise cannot_write(folder, error) from error
    return folder / REVIEW_FILE


class _Review:
    def __init__(
        self, folder: Path, footage: Footage, plan: Plan, result: PrepareResult, no_pictures: bool
    ) -> None:
        self._folder = folder
        self._jobs = {job.source.name: job for job in (*plan.excluded, *plan.jobs)}
        self._names = SourceNames(footage.discovered.footage, footage.paths)
        self._has_untimed = bool(footage.discovered.untimed)  # whose seconds are only a guess
        self._result = result
        self._videos = result.videos
        self._no_pictures = no_pictures

    def write(self, observer: Observer) -> None:
        first_page = self._summary()
        total = len(self._videos)
        links = {}
        for start in range(VIDEOS_A_PAGE, total, VIDEOS_A_PAGE):
            observer.progress("Writing the review", start, total)
            title = f"Videos {start + 1} to {min(start + VIDEOS_A_PAGE, total)}"
            links[title] = f"review-{start + 1}.html"
            page = Page(f"Review: {title}", [_CAUTION])
            self._add_videos(page, start)
            page.save(self._folder, links[title])
        self._add_videos(first_page, 0)
        first_page.links(links)
        first_page.save(self._folder, REVIEW_FILE)

    def _name(self, video: PreparedVideo) -> str:
        if self._no_pictures:
            return f"Copy {video.copy.folder.name[:6]}"
        job = self._jobs.get(video.source)
        # A page shows only the last name of an absolute path, which two videos may share.
        is_absolute = Path(video.source).is_absolute()
        return self._names.name_of(job.source) if job and is_absolute else video.source

    def _summary(self) -> Page:
        result = self._result
        page = Page("Review of the training copies", [_CAUTION])
        page.text(
            f"{len(self._videos)} video(s), with {_clock(3600 * result.hours)} of footage in their "
            f"copies. {len(result.excluded)} are excluded, {len(result.skipped)} are skipped and "
            f"{len(result.duplicates)} are duplicates."
        )
        if result.warnings and not self._no_pictures:
            rows = ([warning] for warning in result.warnings)
            page.table(["warning"], rows, folded_as=f"{len(result.warnings)} warning(s)")
        self._add_stretches(page, unusual_stretches([video.copy for video in self._videos]))
        return page

    def _add_stretches(self, page: Page, stretches: list[Stretch]) -> None:
        seconds = sum(stretch.end - stretch.start for stretch in stretches)
        page.section(
            "Least like the rest",
            f"{len(stretches)} stretch(es), {_clock(seconds)} in all, have colours that are rare "
            "in this archive. Footage from outside the body is usually among them. So are smoke, "
            "gauze, a soiled lens, and a tower that few videos come from.",
        )
        shown = stretches[:_SHOWN_STRETCHES]
        captions = [
            f"{self._name(self._videos[each.video])}, {_clock(each.start)} to {_clock(each.end)}"
            for each in shown
        ]
        if self._no_pictures:
            page.table(["the most unusual"], ([caption] for caption in captions))
            return
        self._list_exclusions(page, stretches)
        pictures = [_picture(self._videos[each.video].copy, each.row) for each in shown]
        captioned = list(zip(pictures, captions, strict=True))
        for start in range(0, len(shown), STRIP_FRAMES):
            page.frames(captioned[start : start + STRIP_FRAMES])

    def _list_exclusions(self, page: Page, stretches: list[Stretch]) -> None:
        """Write the present exclusions and the unusual stretches, for the user to choose from."""
        before = [
            (name, each, EXCLUDED_BEFORE)
            for name, job in self._jobs.items()
            for each in job.edits.exclusions
        ]
        # Frames cannot be turned into times exactly, so a file keeps the user's kind.
        kinds = {each.in_frames for _, each, _ in before if not each.is_whole}
        in_frames = kinds == {True} if kinds else self._has_untimed
        rows = [row for row in before if row[1].is_whole or row[1].in_frames == in_frames]
        for stretch in sorted(stretches, key=lambda each: (each.video, each.start)):
            name = self._videos[stretch.video].source
            if name in self._jobs:  # a copy from a prepared folder has no source to leave it out of
                bounds = stretch.frames if in_frames else (stretch.start, stretch.end)
                rows.append((name, Exclusion(*bounds), "unusual colours"))
        page.text(
            f"{self._write_exclusions(rows, in_frames).name}, beside this page, lists them all "
            "after your own exclusions. Delete the rows that are surgery, and give it to --exclude."
        )
        if len(kinds) > 1:
            rows = [row for row in before if row[1].in_frames and not row[1].is_whole]
            page.text(
                f"Your exclusions in frames are in {self._write_exclusions(rows, True).name}."
            )

    def _write_exclusions(self, rows: list[tuple[str, Exclusion, str]], in_frames: bool) -> Path:
        """Write an exclude file. None is ever replaced, since it may be edited or in use.

        Args:
            rows: each a source's name, a stretch of it and a note.
        """

        def cell(value: float) -> str:
            return f"{value:.0f}" if in_frames else _clock(value, 3)

        names = (self._names.name_of(self._jobs[name].source) for name, _, _ in rows)
        start, end = ("start_frame", "end_frame") if in_frames else ("start", "end")
        content = csv_bytes(
            {
                # A byte of a name that is not UTF-8 becomes a question mark.
                "video": [name.encode(errors="replace").decode() for name in names],
                start: ["" if each.is_whole else cell(each.start) for _, each, _ in rows],
                end: ["" if each.end == math.inf else cell(each.end) for _, each, _ in rows],
                "note": [note for _, _, note in rows],
            }
        )
        numbered = (self._folder / f"exclude-{number}.csv" for number in itertools.count(2))
        paths = itertools.chain([self._folder / "exclude.csv"], numbered)
        path = next(path for path in paths if not path.exists() or path.read_bytes() == content)
        write_atomically(path, content)
        return path

    def _add_videos(self, page: Page, start: int) -> None:
        for video in self._videos[start : start + VIDEOS_A_PAGE]:
            facts = [f"{_clock(video.seconds)} at {video.fps:.4g} fps"]
            facts.append(f"{video.width}x{video.height}")
            if video.layout != "plain":
                facts.append(f"the left eye of {video.layout} stereo")
            if video.hdr:
                facts.append(f"tone-mapped from {video.hdr.upper()}")
            page.section(
                self._name(video),
                f"{', '.join(facts)}. Frames left out: {video.excluded_frames} excluded, "
                f"{video.blank_frames} blank and {video.repeated_frames} frozen.",
            )
            if (job := self._jobs.get(video.source)) and job.edits.masks:
                page.text(f"Masked: {' and '.join(map(str, job.edits.masks))}")
            for finding in findings(video):
                page.warning(f"It {finding}")
            self._add_sketch(page, video.copy)

    def _add_sketch(self, page: Page, copy: PreparedCopy) -> None:
        sketch = sketch_of(copy)
        if sketch is None:
            page.warning(
                "Its copy is from an earlier release, so it was not searched for text, unusual "
                f"stretches, stereo or HDR. To have that done, delete {copy.folder.name} from the "
                "prepared folder."
            )
            if not self._no_pictures:
                rows = evenly_spaced(copy.summary.frames, STRIP_FRAMES)
                page.frames(
                    (_picture(copy, row), _clock(copy.table()["time"][row])) for row in rows
                )
            return
        masks = [f"--mask {Box(*box)}" for _, _, box in sketch.texts]
        if not self._no_pictures:
            page.frames((base64.b64decode(jpeg), _clock(time)) for time, jpeg in sketch.strip)
        if masks and self._no_pictures:
            page.text(f"Text or graphics seem to be burnt in: {' '.join(masks)}")
        elif masks:
            page.text("These stand still, as burnt-in text does. Each has a flag to hide it.")
            page.frames(
                (base64.b64decode(jpeg), f"{mask} at {_clock(time)}")
                for (time, jpeg, _), mask in zip(sketch.texts, masks, strict=True)
            )


def _picture(copy: PreparedCopy, row: int) -> Pixels:
    """A thumbnail of one frame. decord would do, but must not be imported before CUDA starts."""
    part, offset = copy.table()[["part", "offset"]][row].tolist()
    with open_video(part_path(copy.folder, part)) as video:
        return thumbnail(video[offset])


def _clock(seconds: float, decimals: int = 0) -> str:
    """h:mm:ss, which no spreadsheet takes for another time."""
    minutes, rest = divmod(round(float(seconds), decimals), 60)
    fraction = f"{rest % 1:.{decimals}f}".rstrip("0").rstrip(".")[1:]
    return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{int(rest):02d}{fraction}"
