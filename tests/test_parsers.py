"""Seeded properties of the parsers: what was written is read back, and junk is refused cleanly."""

import csv
import io
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import yaml

from medosjepa import UserError
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.loading import build_config, flatten, parse_assignments
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.formats.settings import open_preset
from medosjepa.motion.files import read_flow, write_flow

from .datasets.test_annotation_tools import eaf
from .datasets.test_datasets import cholect50, frames, vector, write
from .datasets.test_public_sets import PHASES
from .label_samples import put, read_episode, video

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
arrays = pytest.importorskip("hypothesis.extra.numpy").arrays
given = hypothesis.given

seeded = hypothesis.settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
ODD_STRINGS = [
    *"\n\r\0\"',;:\t-.[]{}&*!#?²٣ ",
    "",
    "nan",
    "inf",
    "1e999",
    "-1",
    "null",
    "[]",
    "{}",
    "true",
]
ODD_STRINGS += ["9" * 20, "9" * 400, "9" * 5000, "[" * 5000, "x" * 140_000]
EDITS = st.lists(
    st.tuples(st.integers(0, 9999), st.integers(0, 6), st.sampled_from(ODD_STRINGS)),
    min_size=1,
    max_size=3,
)


def edited(content, edits):
    for position, length, text in edits:
        position %= len(content) + 1
        content = content[:position] + text.encode() + content[position + length :]
    return content


FLOWS = arrays(
    np.float32,
    st.tuples(st.integers(1, 5), st.integers(1, 5), st.just(2)),
    elements=st.floats(-500, 500, width=32) | st.just(np.nan),
)


@pytest.mark.parametrize("suffix", [".flo", ".png", ".npy"])
@seeded
@given(flow=FLOWS, edits=EDITS)
def test_flow_files(suffix, flow, edits):
    write_flow(path := Path(f"flow{suffix}"), flow)
    expected = np.where(np.isnan(flow).any(-1, keepdims=True), np.nan, flow)
    np.testing.assert_allclose(read_flow(path), expected, 0, 1 / 127 if suffix == ".png" else 0)
    path.write_bytes(edited(path.read_bytes(), edits))
    with suppress(UserError):
        assert read_flow(path).shape[2:] == (2,)


def episode_of(content):
    Path("case.csv").write_bytes(content)
    return read_episode(Path("case.csv"), lambda _: 0)


ROWS = st.dictionaries(
    st.integers(0, 10**6).map(lambda hundredths: hundredths / 100),
    st.tuples(st.from_regex(r'[a-cé術][a-c,;"|]{0,5}', fullmatch=True), st.integers(0, 100)),
    min_size=1,
    max_size=6,
)


@seeded
@given(ROWS, st.sampled_from(",;\t|"), st.sampled_from(".,"), st.sampled_from(["\n", "\r\n"]))
def test_an_episode_is_read_back_however_it_was_saved(rows, separator, decimal, newline):
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=newline)
    writer.writerow(["Step", "Time (s)", "risk"])
    for time, (step, risk) in rows.items():
        writer.writerow([step, *(f"{n:.2f}".replace(".", decimal) for n in (time, risk / 100))])
    episode = episode_of(text.getvalue().encode())
    times = np.array(list(rows))
    assert episode.step.at(times, None).tolist() == [step for step, _ in rows.values()]
    assert episode.risk.at(times, np.nan).tolist() == [risk / 100 for _, risk in rows.values()]


@hypothesis.settings(seeded, max_examples=200)
@given(st.sampled_from(["time", "frame"]), EDITS)
def test_a_damaged_episode_is_read_or_refused(axis, edits):
    rows = f"{axis},step,risk,vital_a,context_b,x,y,z\n0,a,0,7.5,c,1,2,3\n61,b,1,,,4,5,6\n"
    rows += "1:30,a,,8,,,,\n" * (axis == "time")
    with suppress(UserError):
        step = episode_of(edited(rows.encode(), edits)).step
        assert step is None or (np.isfinite(step.start).all() and (step.start < step.end).all())


def label_files():
    """A table of events, one without a header, and the exports of two tools."""
    return {
        "op1.csv": "video,time,step,tool,status\nop1,1,a,b,start\nop1,0:07,a,b,stop\n",
        "op1.txt": "phase\t\t1.5\t4.5\t3\ta\ntool\t\t2\t9\t7\tb | c\n",
        "op1.eaf": eaf(),
        "op1.json": json.dumps({"phases": PHASES, "steps": PHASES[:1]}),
    }


@pytest.mark.parametrize("name", label_files())
def test_damaged_labels_of_any_format_are_read_or_refused(name):
    video()

    @hypothesis.settings(seeded, max_examples=100)
    @given(EDITS)
    def check(edits):
        put(f"set/{name}", edited(label_files()[name].encode(), edits))
        try:
            episodes = read_dataset(Path("set"), lambda _: None).episodes
        except UserError as error:
            assert name in str(error)
            return
        for series in episodes[0].label_series().values():
            assert (series.start < series.end).all() and (series.end[:-1] <= series.start[1:]).all()

    check()


def cholect45(root):
    frames(root / "data/VID01", [0, 1])
    write(root / "triplet/VID01.txt", "\n".join(f"{n}{',0' * 99},1" for n in (0, 1)))
    write(root / "dict/triplet.txt", "0:a,b,c\n1:d,e,f")
    write(root / "dict/maps.txt", "\n".join(f"{k},{k % 6},0,0,0,0" for k in range(100)))


def cholec80(root):
    frames(root / "frames/video01", [1, 2])
    write(root / "phase_annotations/video01-phase.txt", "Frame\tPhase\n0\tPreparation\n")
    header = "Frame Hook Grasper Bipolar Scissors Clipper Irrigator SpecimenBag"
    write(root / "tool_annotations/video01-tool.txt", f"{header}\n0{' 1' * 7}\n25{' 0' * 7}")


def jigsaws(root):
    write(root / "video/Suturing_B001_capture1.avi", "")
    write(root / "transcriptions/Suturing_B001.txt", "1 20 G1\n21 40 G5\n")
    write(root / "kinematics/AllGestures/Suturing_B001.txt", f"{' 0.5' * 76}\n" * 2)


def labelled_cholect50(root):
    cholect50(root, {"2": [vector(1, 1, [0.1, 0.2, 0.3, 0.4])], "3": [vector(-1, 0)]})


@pytest.mark.parametrize("make", [labelled_cholect50, cholect45, cholec80, jigsaws])
def test_a_damaged_label_file_is_read_or_refused(make, tmp_path):
    make(tmp_path)
    read_dataset(tmp_path, pytest.fail)
    labels = sorted(path for path in tmp_path.rglob("*") if path.suffix in (".txt", ".json"))

    @hypothesis.settings(seeded, max_examples=150)
    @given(st.sampled_from(labels), EDITS)
    def check(path, edits):
        content = path.read_bytes()
        path.write_bytes(edited(content, edits))
        try:
            for episode in read_dataset(tmp_path, pytest.fail).episodes:
                for series in filter(None, (episode.step, episode.action, episode.boxes)):
                    assert np.isfinite(series.start).all() and (series.start < series.end).all()
        except UserError as error:
            assert str(tmp_path) in str(error)
        finally:
            path.write_bytes(content)

    check()


@seeded
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 15)), min_size=1, max_size=5))
def test_each_frame_of_a_gesture_has_its_label(tmp_path, spans):
    jigsaws(tmp_path)
    truth = []
    lines = []
    for length, gesture in spans:
        lines.append(f"{len(truth) + 1} {len(truth) + length} G{gesture} ")
        truth += [f"G{gesture}"] * length
    write(tmp_path / "transcriptions/Suturing_B001.txt", "\r\n".join(lines))
    step = read_dataset(tmp_path, pytest.fail).episodes[0].step
    assert step.at(np.arange(len(truth) + 1) / 30, None).tolist() == [*truth, None]


@seeded
@given(st.integers(0, 2**32 - 1), st.floats(1e-9, 10), st.floats(0, 1), st.booleans())
def test_settings_are_the_same_from_a_file_and_from_set(seed, rate, fraction, layer_scale):
    nested = {"seed": seed, "learning_rate": rate, "model": {"layer_scale": layer_scale}}
    nested["loss"] = {"occlusion_start": fraction}
    expected = PretrainConfig.model_validate(nested)
    assignments = [f"{key}={value}" for key, value in flatten(nested).items()]
    assert build_config(PretrainConfig, parse_assignments(assignments)) == expected
    for dump in (yaml.safe_dump, json.dumps):
        Path("preset.yaml").write_text(dump(nested))
        assert open_preset("preset.yaml", PretrainConfig).resolve(PretrainConfig) == expected


@hypothesis.settings(seeded, max_examples=200)
@given(st.sampled_from([PretrainConfig, FinetuneConfig]), st.data(), EDITS)
def test_damaged_settings_are_read_or_refused(kind, data, edits):
    key, value = data.draw(st.sampled_from(sorted(flatten(kind().model_dump(mode="json")).items())))
    edits = [(position, length, text[:500]) for position, length, text in edits]
    text = edited(str(value).encode(), edits).decode(errors="replace")
    with suppress(UserError):
        build_config(kind, parse_assignments([f"{key}={text}"]))
    Path("preset.yaml").write_bytes(edited(b"steps: 3\nmodel:\n  mean: [0, 0, 0]\n", edits))
    with suppress(UserError):
        open_preset("preset.yaml", PretrainConfig).resolve(PretrainConfig)
