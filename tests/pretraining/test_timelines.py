"""Patients, timelines and whole operations: what is found, what is drawn, and what is held out."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import medosjepa
from medosjepa.archive.store import open_prepared_folder
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.preparing import thinning
from medosjepa.preparing.cases import CASES_FILE, cases_of, stored_cases
from medosjepa.pretraining.data.loader import _Buffers
from medosjepa.pretraining.data.sampler import ClipSampler
from medosjepa.pretraining.data.timelines import Timelines, operations, spread_places
from medosjepa.video.reader import VideoFile

from ..samples import MICRO, Notes, panning, save_image, save_operation, save_video

CONFIG = build_config(PretrainConfig, MICRO)


def timelines_of(prepared):
    return Timelines.of(open_prepared_folder(Path(prepared)), stored_cases(Path(prepared)))


def prepared_timelines(**options):
    return timelines_of(medosjepa.prepare("in", out="prepared", observer=Notes(), **options).out)


def moments_drawn(timelines, reads=40):
    sampler = ClipSampler(timelines, CONFIG)
    return torch.cat([sampler[number].moments for number in range(reads)]).T


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("smith_part2 smith_part10 smith_part1", [["smith_part1", "smith_part2", "smith_part10"]]),
        ("Smith Smith-Part_2", [["Smith", "Smith-Part_2"]]),
        ("case07_b case07_a case08_a", [["case07_a", "case07_b"]]),
        ("case1/V002 case1/V001 case2/V001", [["case1/V001", "case1/V002"]]),
        ("case1/ch1_01 case1/ch1_02 case1/ch2_01 case2/a", [["case1/ch1_01", "case1/ch1_02"]]),
        ("part2 part1", [["part1", "part2"]]),
        ("lap07_part2 lap07 lap08", [["lap07", "lap07_part2"]]),
        ("x_part2of2_anon x_part1of2_anon", [["x_part1of2_anon", "x_part2of2_anon"]]),
        ("smith_2 smith_1 jones_1 lee_1", [["smith_1", "smith_2"]]),
        ("mon/VID001 mon/VID002 tue/VID001 wed/VID001", [["mon/VID001", "mon/VID002"]]),
        ("chole_1 chole_2 hernia_1 hernia_2", []),
        ("case1_cam1 case1_cam2 case2_L case2_R", []),
        ("patient1_op1 patient1_op2", []),
        ("case01 case02 video01 video02 pt01 pt02", []),
        ("surgery2024/video01 surgery2024/video02", []),
    ],
)
def test_names_join_the_parts_of_a_case_in_order_and_nothing_else(names, expected):
    cases = cases_of({name: VideoFile(Path(f"{name}.mp4")) for name in names.split()})
    timelines = {}
    for name in sorted(cases, key=lambda name: cases[name].part):
        timelines.setdefault(cases[name].timeline, []).append(name)
    assert [parts for parts in timelines.values() if len(parts) > 1] == expected


def test_a_case_in_parts_is_one_timeline_also_in_a_prepared_folder_that_holds_no_name():
    # Neither part is long enough to be an operation by itself.
    save_operation(Path("in/Jane_part2.mp4"), 1, (0.5, 1), frames=21)
    save_operation(Path("in/Jane_part1.mp4"), 0, (0, 0.5), frames=26)
    timelines = prepared_timelines()
    assert b"jane" not in Path("prepared", CASES_FILE).read_bytes().lower()
    ((first, second),) = operations(timelines.training_tracks)
    assert (first.copy.summary.frames, first.offset, second.offset) == (26, 0, 500)
    _, seconds, progress = moments_drawn(timelines)
    assert torch.allclose(progress, seconds / 900) and progress.min() < 0.1 < 0.9 < progress.max()
    Path("prepared", CASES_FILE).write_text("[")
    with pytest.raises(medosjepa.UserError, match="is damaged"):
        medosjepa.pretrain("prepared", preset="mini", steps=0)


@pytest.mark.parametrize(
    ("frames_by_name", "whole"),
    [
        ({"a": 31, "clip": 30}, [31]),
        ({"a": 200, "b": 180, "clip": 35}, [180, 200]),
        ({"a_part2": 40, "b": 41}, [41]),
        ({"case07_b": 40, "video02": 41}, [41]),
        ({"a_part1": 40, "a_part3": 42, "b": 41}, [41]),
        ({"case1_morning": 40, "case1_noon": 42, "case2": 41}, [41]),
    ],
)
def test_a_clip_or_a_case_that_lacks_a_part_is_not_a_whole_operation(frames_by_name, whole):
    for seed, (name, frames) in enumerate(frames_by_name.items()):
        save_operation(Path(f"in/{name}.mp4"), seed, frames=frames)
    timelines = prepared_timelines()
    tracks = timelines.training_tracks
    assert sorted(track.copy.summary.frames for track in tracks if track.length) == whole
    timeline, _, progress = moments_drawn(timelines, 10)
    numbers = torch.tensor([track.timeline for track in tracks if track.length])
    assert torch.equal(progress >= 0, torch.isin(timeline.long(), numbers))


def test_excluded_and_out_of_body_frames_are_not_drawn_and_do_not_stretch_the_timeline():
    save_operation(Path("in/a.mp4"), 0, frames=60, outside=[*range(10), 30, 31, *range(55, 60)])
    Path("exclude.csv").write_text("video,start,end\na,400,480")
    timelines = prepared_timelines(exclude="exclude.csv")
    (track,) = timelines.training_tracks
    assert (track.offset, track.length) == (-200, 880)
    numbers = set((moments_drawn(timelines, 100)[1] / 20 + 10).tolist())
    assert numbers == set(range(10, 53)) - {*range(20, 25), 30, 31}  # 53 and 54 are held out


def test_a_case_stays_one_when_a_part_is_prepared_again_and_parts_when_it_is_renamed():
    parts = [save_operation(Path(f"in/a_part{n}.mp4"), n, frames=35) for n in (1, 2)]
    assert len(prepared_timelines().training) == 1
    medosjepa.prepare(parts[1], out="prepared", observer=Notes())
    assert len(operations(timelines_of("prepared").training_tracks)) == 1
    for part, name in zip(parts, ("in/alpha.mp4", "in/beta.mp4"), strict=True):
        part.rename(name)
    assert len(prepared_timelines().training) == 2


def test_a_case_whose_last_part_is_unreadable_is_not_whole_but_one_that_ends_outside_is():
    save_operation(Path("in/a_part1.mp4"), 0)
    Path("in/a_part2.mp4").write_bytes(b"junk")
    assert not operations(prepared_timelines().training_tracks)
    save_operation(Path("in/a_part2.mp4"), 1, outside=range(48))
    Path("prepared", CASES_FILE).unlink()
    (track,) = prepared_timelines().training_tracks
    assert track.length == 940


def test_footage_that_shows_no_tissue_at_all_is_kept():
    save_operation(Path("in/bench.mp4"), 0, outside=range(48))
    timelines = prepared_timelines()
    assert sum(track.frames for track in (*timelines.training_tracks, *timelines.held_out)) == 48


def test_whole_patients_are_held_out_and_the_others_train_to_their_last_frame():
    for seed, frames in enumerate([40, 50, 60]):
        save_operation(Path(f"in/video0{seed}.mp4"), seed, frames=frames)
    save_operation(Path("in/video00_clip.mp4"), 9, frames=5)
    timelines = prepared_timelines()
    assert sorted(track.frames for track in timelines.held_out) == [5, 40]
    assert sorted(track.frames for track in timelines.training_tracks) == [50, 60]
    drawn = set(moments_drawn(timelines)[0].tolist())
    assert drawn == {track.timeline for track in timelines.training_tracks}
    assert len(spread_places(timelines.held_out, 96)) == 45


def test_a_patient_counts_by_seconds_with_a_frame_and_not_by_clips_or_frame_rate():
    for number in range(4):
        save_video(Path(f"in/video01_{number}.mp4"), panning(40, 48, 48, number))  # 8 s in all
    for number, frame in enumerate(panning(25, 48, 48, 9)):
        save_image(Path(f"in/sparse/{4 * number:06d}.png"), frame)
    timelines = prepared_timelines()
    assert sorted(timelines.worth()) == pytest.approx([7.6, 23])
    sparse = next(patient for patient in timelines.training if len(patient) == 1)[0]
    assert (moments_drawn(timelines, 100)[0] == sparse.timeline).float().mean() > 0.6


def test_a_long_recording_is_worth_less_than_several_patients_of_that_length():
    save_operation(Path("in/a.mp4"), 0, frames=253)  # 240 are trained on
    assert prepared_timelines().worth() == pytest.approx([2 * 60])


def test_a_batch_has_runs_of_several_patients_from_all_through_their_operations(operations):
    settings = {"loss.flow": 0, "loss.order": 1, "data.content_frames_per_pair": 8}
    config = build_config(PretrainConfig, MICRO, settings)
    sampler = ClipSampler(timelines_of(operations), config)
    buffers = _Buffers(sampler[0], config, 1, None)
    for number in range(32):
        buffers.put(number, sampler[number])
    moments = buffers.draw(BatchRNG(torch.device("cpu"), 0)).frames.moments
    runs = moments.timeline.view(-1, 4)
    assert (runs == runs[:, :1]).all() and len(Counter(runs[:, 0].tolist())) >= 3
    assert np.ptp(moments.progress.view(-1, 4).numpy(), axis=1).mean() > 0.4


@pytest.mark.filterwarnings("ignore:.*apart")
def test_a_short_run_samples_whole_operations_from_end_to_end(micro_preset, monkeypatch):
    monkeypatch.setattr(thinning, "MIN_SECONDS", 1200)
    for seed in range(5):
        save_operation(Path(f"in/{seed}.mp4"), seed, frames=100)
    medosjepa.pretrain("in", out="run", preset=micro_preset, steps=1, device="cpu")
    tracks = timelines_of("runs/prepare-in").training_tracks
    assert len(tracks) == 2  # a few in enough detail, and not a glimpse of each
    for track in tracks:
        times = track.copy.table()["time"]
        assert len(times) < 40 and np.diff(times).max() < 0.15 * 2000 and track.length > 0.85 * 2000
