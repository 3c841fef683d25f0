import csv
import shutil
from html.parser import HTMLParser

import pytest
import torch

import medosjepa
from medosjepa.pretraining.feature_views import similarity_across_videos
from medosjepa.reporting.page import Page

NAME = "a&b <i onload='x'>"


class Report(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.attributes = []
        self.texts = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)

    def check_stands_alone(self):
        assert not {"onload", "href"} & {name for name, _ in self.attributes}
        sources = [value for name, value in self.attributes if name == "src"]
        assert sources and all(source.startswith("data:image/") for source in sources)


@pytest.mark.whole_run
def test_a_pretraining_report_has_every_part_and_names_stay_text(videos, micro_preset, tmp_path):
    folder = shutil.copytree(videos, tmp_path / "videos")
    (folder / "case0.mp4").rename(folder / f"{NAME}.mp4")
    report = Report(medosjepa.pretrain(folder, preset=micro_preset, steps=2, device="cpu").report)
    report.check_stands_alone()
    headings = {"Loss", "Throughput", "Signs of collapse", "Flow", "Patch features"}
    assert headings | {"Nearest neighbours"} <= set(report.texts)
    assert any(f"{NAME}.mp4 at" in text for text in report.texts)


@pytest.mark.whole_run
def test_a_fine_tunes_report_has_ribbons_and_classes_stay_text(episodes, run, tmp_path):
    folder = shutil.copytree(episodes, tmp_path / "episodes")
    for table in folder.glob("*.csv"):
        table.write_text(f"time,step\n0,{NAME}\n4,$\\late$\n")
    result = medosjepa.finetune(folder, model=run, steps=2, test="op0")
    report = Report(result.report)
    report.check_stands_alone()
    assert {"Steps over time", "Loss"} <= set(report.texts) and ("alt", "op0") in report.attributes
    last = report.texts.index("$\\late$")
    rows = csv.DictReader((result.out / "predictions/op0.csv").read_text("utf-8-sig").splitlines())
    right = [row["true_step"] == row["step"] for row in rows if row["step"] != NAME]
    labelled, precision, recall = map(float, report.texts[last + 1 : last + 4])
    expected = [12, 100 * sum(right) / len(right), 100 * sum(right) / 12]
    assert [labelled, precision, recall] == pytest.approx(expected, abs=0.06)
    assert NAME in report.texts and f"1. {NAME}" in report.texts  # in the confusion matrix too
    assert any(text.startswith(f"Backbone: {run.name} (") for text in report.texts)


def test_a_page_cuts_paths_and_nothing_else(tmp_path):
    (tmp_path / "Jane Doe").mkdir()
    kept = "in/out, +/- 2, Clipping /cutting, a / b, runs/a/b and https://example.org/a/b"
    Page("", [f"{tmp_path}/Jane Doe/a.csv, row 2; '/gone/Roe/b.csv'; C:\\Poe\\c.csv", kept]).save(
        tmp_path
    )
    report = (tmp_path / "report.html").read_text()
    assert ">a.csv, row 2; &#x27;b.csv&#x27;; c.csv<" in report and kept in report


def test_neighbours_come_from_other_videos():
    embeddings = torch.tensor([[1.0, 0], [1, 0], [0.9, 0.2], [0, 1]])
    nearest = similarity_across_videos(embeddings, torch.tensor([0, 0, 1, 1])).argmax(1)
    assert nearest.tolist()[:3] == [2, 2, 0]
