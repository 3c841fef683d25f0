import csv
from functools import partial

import numpy as np

import medosjepa
from medosjepa.video.images import read_image


def test_the_demo_leaves_flow_embeddings_and_predictions(command, tmp_path, device, monkeypatch):
    monkeypatch.setattr("medosjepa.workflows.demo.EPISODES", 6)
    monkeypatch.setattr("medosjepa.workflows.demo.SECONDS", 4)
    monkeypatch.setattr("medosjepa.workflows.demo.flow", partial(medosjepa.flow, quality="fast"))
    result = command.json("demo", "--steps", 1, "--device", device)
    assert read_image(tmp_path / "runs/demo/flow.png").shape == (240, 320, 3)
    assert np.load("runs/demo/embeddings.npz")["embedding"].shape == (16, 192)
    assert result["predict"]["heads"] == [
        "step",
        "action",
        "risk",
        "heatmap",
        "waypoints",
        "next_step",
        "step_change",
        "remaining",
        "until",
        "surprise",
    ]

    def steps(**flags):
        medosjepa.labels("runs/demo/episodes", out="read.csv", **flags)
        with (tmp_path / "read.csv").open(newline="", encoding="utf-8-sig") as file:
            return [(row["video"], row["frame"], row["step"]) for row in csv.DictReader(file)]

    # The episodes' own files have robot poses, and so more samples.
    from_sheet = steps(labels="runs/demo/steps.csv")
    assert len(from_sheet) == 6 * 4 and set(from_sheet) < set(steps())


def test_the_demo_keeps_out_of_a_folder_of_the_users(command, tmp_path):
    (tmp_path / "a.png").write_text("mine")
    assert "not a demo's folder" in command.refusal("demo", "--out", ".")
