"""`instruments` over all its inputs: one table, one report and one score."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.skipping import Skipped
from medosjepa.core.storage.outputs import write_editable
from medosjepa.core.text import printable
from medosjepa.measuring.drawing import video_figure
from medosjepa.measuring.inputs import Recording
from medosjepa.measuring.job import Follower, InstrumentsResult, rows_csv
from medosjepa.measuring.labels import Phases, Truth
from medosjepa.measuring.report import MAX_FIGURES, add_introduction, add_measures
from medosjepa.measuring.scores import BoxScorer
from medosjepa.measuring.tables import (
    HAND_COLUMNS,
    INSTRUMENT_COLUMNS,
    WHOLE_VIDEO,
    Measured,
    measure,
)
from medosjepa.measuring.tracks import Tracks
from medosjepa.reporting.page import REPORT_FILE, Page
from medosjepa.segmenter.masks import MAX_GAP


def measure_recordings(
    follower: Follower,
    recordings: Sequence[Recording],
    out: Path,
    overlay: bool,
    phases: Mapping[Path, Phases],
    truths: Mapping[Path, Truth],
    skipped: Skipped,
) -> InstrumentsResult:
    """One recording's files go into `out`. Several get a folder each."""
    observer = follower.observer
    follower.ledger.has(out / REPORT_FILE)
    is_alone = len(recordings) == 1
    scorer = BoxScorer()
    videos, instruments, hands = [], [], []
    figures: list[tuple[str, bytes, Measured]] = []
    for number, recording in enumerate(recordings, 1):
        name = printable(recording.name.as_posix())
        with skipped.if_it_fails(recording.source.name, is_alone):
            folder = out if is_alone else out / recording.name
            task = f"Following {number} of {len(recordings)}"
            tracks, followed = follower.follow(recording, folder, overlay, task)
            measured = measure(name, tracks, phases.get(recording.name))
            if problem := what_is_missing(name, tracks):
                observer.warn(problem)
            if recording.name in truths:
                scorer.add(tracks, truths[recording.name])
            if len(tracks.seen) and len(figures) < MAX_FIGURES:
                figures.append((name, video_figure(tracks, measured), measured))
            videos.append(followed)
            instruments += measured.instruments
            hands += measured.hands
    if not videos:
        raise UserError("Every video was skipped. The warnings give each one's reason.")
    write_editable(out / "metrics.csv", rows_csv(instruments, INSTRUMENT_COLUMNS), observer.warn)
    write_editable(out / "hands.csv", rows_csv(hands, HAND_COLUMNS), observer.warn)
    metrics, baselines = scorer.percents() if truths else ({}, {})

    page = Page("Instruments", observer.warnings)
    add_introduction(page)
    add_measures(page, [row for row in hands if row["phase"] == WHOLE_VIDEO], ["video", "hand"])
    if truths:
        page.section("Against the true boxes", "In percent.")
        page.scores({"model": metrics, **baselines})
    for name, figure, measured in figures:
        page.section(name, "Trails and the heat map are in the picture, as the camera saw them.")
        page.image(figure, "The tips' trails, their heat map, and each hand's speed over time")
        add_measures(
            page, [r for r in measured.hands if r["phase"] != WHOLE_VIDEO], ["phase", "hand"]
        )
        whole = [row for row in measured.instruments if row["phase"] == WHOLE_VIDEO]
        add_measures(page, whole, ["instrument", "hand"], "Each instrument")
    follower.ledger.write(out / REPORT_FILE, page.content())
    return InstrumentsResult(
        out,
        instruments,
        hands,
        videos,
        out / REPORT_FILE,
        metrics,
        baselines,
        skipped.reasons,
        observer.warnings,
    )


def what_is_missing(name: str, tracks: Tracks) -> str:
    """Why a video has no measures, or "" if it has, or is only one picture."""
    frames = tracks.frames
    if not len(tracks.seen):
        return f"No instrument was found in {name}."
    if len(frames) > 1 and not frames["follows"].any():
        reason = (
            f"are over {MAX_GAP} s apart" if np.isfinite(frames["time"]).all() else "have no rate"
        )
        return f"The frames of {name} {reason}, so they get tips, but no links and no measures."
    return ""
