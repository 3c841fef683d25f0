"""Features follow `precision` on a GPU, and the cache keeps the precisions apart."""

import hashlib
import os
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import medosjepa
from medosjepa.core.observer import Silent, WarningRecorder
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.features import extraction, feature_cache
from medosjepa.mcjepa.backbone import weights_hash
from medosjepa.video.fingerprint import fingerprint
from medosjepa.video.images import ImageSequence

from ..samples import save_image, texture


@pytest.fixture
def episode(episodes):
    return read_dataset(episodes, pytest.fail).episodes[0]


@pytest.fixture
def cached(episode, run, tmp_path):
    def call(*how):
        cache = feature_cache.FeatureCache(tmp_path, 32, medosjepa.load(run), Silent(), *how)
        return cache.of(episode, 1, None, lambda _: None)

    return call


@pytest.mark.parametrize(
    ("device_type", "precision", "is_tested", "expected"),
    [
        ("cuda", "auto", True, "bfloat16"),
        ("cuda", "float32", False, "float32"),
        ("cpu", "bfloat16", False, "bfloat16"),
        ("cpu", "bfloat16", True, "float32"),
    ],
)
def test_a_cpu_tests_in_float32(monkeypatch, device_type, precision, is_tested, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    assert extraction.feature_precision(torch.device(device_type), precision, is_tested) == expected


def test_each_precision_has_its_own_features(cached, episode):
    rounded = cached("bfloat16")
    exact = cached("float32")
    assert cached("bfloat16", [episode.name]).folder == exact.folder != rounded.folder
    # Rounding can flip the refiner's choice in one cell, so the largest error says little.
    rounded, exact = rounded.array("visual"), exact.array("visual")
    assert 0 < np.abs(rounded - exact).mean() < 0.05 * np.abs(exact).mean()


def test_features_whose_key_names_no_precision_are_not_reused(cached, episode, run):
    key = f"2 {weights_hash(medosjepa.load(run))} {fingerprint(episode.source)} 1 None"
    assert cached("float32").folder.name != hashlib.sha256(key.encode()).hexdigest()[:24]


def test_an_entry_holds_no_file_open(cached):
    cached("float32")
    before = len(os.listdir("/dev/fd"))
    entries = [cached("float32") for _ in range(20)]
    assert all(len(entry.array("patches")) == 16 for entry in entries)
    assert len(os.listdir("/dev/fd")) <= before


def test_a_damaged_videos_warning_is_repeated_under_its_new_name(episode, tmp_path):
    folder = tmp_path / "smith"
    folder.mkdir()
    save_image(folder / "0.png", texture(32, 32))
    (folder / "1.png").write_bytes(b"damaged")
    recorder = WarningRecorder(Silent())
    cache = feature_cache.FeatureCache(tmp_path / "cache", 32, None, recorder)
    for name in ("smith", "jones"):
        folder = folder.rename(tmp_path / name)
        source = ImageSequence(str(folder), sorted(folder.iterdir()), [0, 1], 1)
        entry = cache.of(replace(episode, source=source), 1, "pixels", lambda _: None)
    first, second = recorder.warnings
    assert "1.png" in first and second == first.replace("smith", "jones") != first
    assert [path for path in (tmp_path / "cache").iterdir() if path.is_dir()] == [entry.folder]
    assert "smith" not in (entry.folder / "index.json").read_text()


def test_a_long_job_states_its_size_and_one_too_large_is_refused(
    episode, run, tmp_path, monkeypatch
):
    monkeypatch.setattr(feature_cache, "_MIN_SAMPLES_TO_ANNOUNCE", 1)
    notes = []
    observer = SimpleNamespace(note=notes.append, warn=pytest.fail)
    cache = feature_cache.FeatureCache(tmp_path / "cache", 32, medosjepa.load(run), observer)
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(medosjepa.UserError, match="The feature cache would take about"):
            cache.announce([(episode, 1)], "tokens")
    cache.announce([(episode, 1)], "tokens")
    folder = cache.of(episode, 1, "tokens", lambda _: None).folder
    cache.announce([(episode, 1)], "tokens")
    (note,) = notes
    stated = int(re.search(r"16 samples of 1 video\(s\) takes about (\d+) kB", note)[1])
    assert stated == pytest.approx(sum(f.stat().st_size for f in folder.iterdir()) / 1e3, rel=0.05)


@pytest.mark.filterwarnings("ignore:.*goes without", "ignore:.*counts as absent")
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_finetune_follows_the_setting_and_predict_and_encode_use_float32(
    episodes, run, monkeypatch, tmp_path, precision
):
    two = tmp_path / "two"
    shutil.copytree(episodes, two, ignore=shutil.ignore_patterns("op[2-9]*"))
    used = set()
    frame_features = extraction.frame_features

    def recording(*arguments):
        used.add("bfloat16" if torch.is_autocast_enabled("cpu") else "float32")
        return frame_features(*arguments)

    monkeypatch.setattr(extraction, "frame_features", recording)
    options = {"steps": 1, "batch_size": 2, "settings": {"precision": precision, "sample_rate": 1}}
    tuned = medosjepa.finetune(
        two, model=run, freeze=False, test="op1", device="cpu", **options
    ).out
    assert used == {precision, "float32"}  # for the training video, and the test video
    used.clear()
    medosjepa.predict(episodes / "op0.mp4", model=tuned, device="cpu")
    medosjepa.encode(episodes / "op0.mp4", model=tuned, features="fused", device="cpu")
    assert used == {"float32"}
