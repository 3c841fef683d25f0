"""Inputs past a stated limit are refused before they are unpacked."""

import tracemalloc
from contextlib import contextmanager
from fractions import Fraction

import pytest
from PIL import Image

import medosjepa
from medosjepa.datasets.episode import read_label_text
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.datasets.tables.csv_table import read_csv
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.video.images import read_image

from .datasets.test_datasets import cholect50, vector
from .samples import save_image, save_numbered_video, texture


@contextmanager
def refused(cause):
    tracemalloc.start()
    try:
        with pytest.raises(medosjepa.UserError, match=cause):
            yield
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def grown(path, size):
    with path.open("ab") as file:
        file.truncate(size)  # sparse, so it takes no room
    return path


def test_images(tmp_path):
    Image.new("1", (8000, 8000)).save(tmp_path / "wide.png")
    heavy = grown(save_image(tmp_path / "heavy.png", texture(32, 32)), 501_000_000)
    with refused("8000x8000 is over the limit"):
        read_image(tmp_path / "wide.png")
    with refused("over the limit of 500 MB"):
        read_image(heavy)


def test_videos(tmp_path, monkeypatch):
    plain = save_numbered_video(tmp_path / "plain.mp4", 3)
    stretched = save_numbered_video(tmp_path / "stretched.mp4", 3, aspect=Fraction(50))
    monkeypatch.setattr("medosjepa.video.frames.MAX_PIXELS", 10_000)
    with refused("6400x64 is over the limit"):
        medosjepa.open_video(stretched)[0]
    monkeypatch.setattr("medosjepa.video.frames.MAX_PIXELS", 8000)
    with refused("128x64 is over the limit"):
        medosjepa.open_video(plain)


def test_label_files(tmp_path):
    with refused("over 200 MB"):
        read_label_text(grown(tmp_path / "heavy.csv", 201_000_000))
    (tmp_path / "long.csv").write_text("1\n" * 2_000_001)
    with refused("over 2,000,000 lines"):
        read_label_text(tmp_path / "long.csv")
    (tmp_path / "wide.csv").write_text("time" + "," * 9000 + "\n1" * 9000)
    with refused("over 50,000,000 cells"):
        read_csv(tmp_path / "wide.csv", lambda names: "time" in names, "time")
    root = cholect50(tmp_path / "set", {"2": [vector(1, 1)] * 101})
    with refused("frame 2: it has over 100 labels"):
        read_dataset(root, pytest.fail)
    (root / "labels/VID06.json").write_text("[" * 100_000)
    with refused("not in CholecT50's layout"):
        read_dataset(root, pytest.fail)


def test_a_runs_files(tmp_path):
    grown(tmp_path / "medosjepa-run.json", 201_000_000)
    table = medosjepa.table  # the import's memory does not count
    with refused("over 200 MB"):
        table(tmp_path)


def test_a_preset_whose_aliases_multiply(tmp_path):
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else 'x'] * 9)}]" for n in range(6)]
    (tmp_path / "preset.yaml").write_text("\n".join([*lines, "? *a5", ": 1"]))
    with refused("a key must be a name"):
        recipe_config(tmp_path / "preset.yaml")
