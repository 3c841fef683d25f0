import gc
import json
import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import yaml
from medosjepa.cli.app import app
from typer.testing import CliRunner

import medosjepa
from medosjepa.archive.store import PreparedCopy, part_path
from medosjepa.checks.pytest_runner import DEVICE_VARIABLE
from medosjepa.compute.devices import choose_device, release_memory
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining import validation
from medosjepa.reporting import charts
from medosjepa.synthetic.episodes import GeneratedEpisode
from medosjepa.training import tensorboard

from .pretend_gpu import PRETEND_VARIABLE, pretend_gpu
from .samples import MICRO, save_operation, save_video, scene_frames

_DEVICE = os.environ.get(DEVICE_VARIABLE, "cpu")
_PRETEND = os.environ.get(PRETEND_VARIABLE)
_DATA = os.environ.get("MEDOSJEPA_TEST_DATA") and Path(os.environ["MEDOSJEPA_TEST_DATA"]).resolve()
_WHOLE_RUN = {
    (charts, "curves"): charts.curves,
    (tensorboard, "INSTALLED"): tensorboard.INSTALLED,
    (validation, "_KNOWN_PAIRS"): validation._KNOWN_PAIRS,
    (validation, "_PREVIEW_ROWS"): validation._PREVIEW_ROWS,
}


def pytest_configure(config):
    config.addinivalue_line("markers", "whole_run: draw the curves and score in full, as users do")
    config.addinivalue_line("markers", "real_gpu(reason): skip where the GPU is a pretend one")


def pytest_runtest_setup(item):
    if _PRETEND and (marker := item.get_closest_marker("real_gpu")):
        pytest.skip(f"the pretend GPU cannot {marker.args[0]}")


@pytest.fixture(scope="session", autouse=True)
def _pretend_gpu_if_asked():
    with pretend_gpu(**json.loads(_PRETEND)) if _PRETEND else nullcontext():
        yield


def _decoding_once(read):
    """Hundreds of runs draw the same frames of the same copies."""
    decoded = {}

    def remembering(copy, part, offsets):
        path = part_path(copy.folder, part)
        if not path.is_file() or path.stat().st_size > 200_000:
            return read(copy, part, offsets)
        key = (hash(path.read_bytes()), *map(int, offsets))
        if key not in decoded:
            decoded[key] = read(copy, part, offsets)
        return decoded[key].copy()

    return remembering


@pytest.fixture(scope="module", autouse=True)
def _what_is_imported_stays():
    """The package collects garbage to free a GPU's memory, and would visit every module."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _less_overhead():
    """Drawing a run's curves and scoring its flow in full take longer than a test's training."""
    gc.freeze()  # later collections need not visit torch's modules
    gc.set_threshold(50_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PreparedCopy, "read", _decoding_once(PreparedCopy.read))
        patch.setattr(charts, "curves", lambda *_: None)
        patch.setattr(tensorboard, "INSTALLED", False)
        patch.setattr(validation, "_KNOWN_PAIRS", 2)
        patch.setattr(validation, "_PREVIEW_ROWS", 1)
        yield


@pytest.fixture(autouse=True)
def _whole_run_if_marked(request, monkeypatch):
    if request.node.get_closest_marker("whole_run"):
        for (module, name), value in _WHOLE_RUN.items():
            monkeypatch.setattr(module, name, value)


@pytest.fixture(scope="session", autouse=True)
def _exact_arithmetic():
    # The tolerances assume float32, and a GPU's convolutions default to fewer bits.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(scope="session", autouse=True)
def _state_outside_the_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEDOSJEPA_STATE", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Tests share videos, so a mask that one of them sets must not be remembered for the next.
    monkeypatch.setenv("MEDOSJEPA_STATE", str(tmp_path_factory.mktemp("state")))
    monkeypatch.delenv("MEDOSJEPA_CACHE", raising=False)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _gpu_memory_is_handed_back():
    """The suite's other workers, and other people's jobs, share the card."""
    yield
    if _DEVICE != "cpu" and not _PRETEND:
        release_memory()


@pytest.fixture
def shared_features(tmp_path_factory, monkeypatch):
    """One cache for the tests that ask for it. Its keys are hashes of the video and the weights."""
    monkeypatch.setenv("MEDOSJEPA_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def device(request):
    """The device that `verify` was given. It counts the tests that use this."""
    chosen = choose_device(_DEVICE)
    request.node.user_properties.append(("device", str(chosen)))
    return chosen


@pytest.fixture
def real_data():
    if not _DATA or not _DATA.is_dir():
        pytest.skip("MEDOSJEPA_TEST_DATA does not name a folder of real data")
    return _DATA


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for seed in range(4):
        save_video(folder / f"case{seed}.mp4", scene_frames(seed, 60))
    return folder


@pytest.fixture(scope="session")
def episodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("episodes")
    for seed in range(5):
        GeneratedEpisode(100 + seed, seconds=16).save(folder / f"op{seed}.mp4")
    return folder


@pytest.fixture(scope="session")
def prepared(videos, tmp_path_factory):
    return medosjepa.prepare(videos, out=tmp_path_factory.mktemp("prepared")).out


@pytest.fixture(scope="session")
def operations(tmp_path_factory):
    """A prepared folder of four whole operations."""
    folder = tmp_path_factory.mktemp("operations")
    for seed in range(4):
        save_operation(folder / f"case{seed}.mp4", seed)
    return medosjepa.prepare(folder, out=tmp_path_factory.mktemp("prepared")).out


@pytest.fixture(scope="session")
def micro_preset(tmp_path_factory):
    path = tmp_path_factory.mktemp("presets") / "micro.yaml"
    path.write_text(yaml.safe_dump(MICRO))
    return path


@pytest.fixture(scope="session")
def run(prepared, micro_preset, tmp_path_factory):
    """A finished run of six steps. Tests must not change it."""
    out = tmp_path_factory.mktemp("run")
    return medosjepa.pretrain(prepared, out=out, preset=micro_preset, steps=6, device=_DEVICE).out


@pytest.fixture
def small_checks(micro_preset, monkeypatch):
    """Gives `verify` the micro model to compare and to time, in place of `mini` and the default."""
    # So small a model's error in bfloat16 runs from 0.05 to 0.5 with the seed.
    checked = micro_preset.with_name("checked.yaml")
    checked.write_text(yaml.safe_dump(MICRO | {"seed": 2}))
    monkeypatch.setattr("medosjepa.checks.device_checks._CHECKED_PRESET", checked)
    monkeypatch.setattr("medosjepa.checks.device_checks._TIMED_SECONDS", 0)
    micro = build_config(PretrainConfig, MICRO, {"refiner.finest_stride": 8, "data.long_share": 0})
    monkeypatch.setattr("medosjepa.checks.device_checks.default_config", lambda _: micro)


class Command:
    def __call__(self, *arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    def json(self, *arguments):
        result = self(*arguments, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    def refusal(self, *arguments):
        result = self(*arguments)
        assert result.exit_code == 2
        assert result.stderr.count("Error:") == 1 and not result.stdout
        return result.stderr


@pytest.fixture
def command():
    return Command()
