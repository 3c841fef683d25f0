"""A mistake that needs no model to be seen is reported before torch is imported."""

import json
import subprocess
import sys
from pathlib import Path

import medosjepa

MISTAKES = {
    "pretrain missing": "missing does not exist",
    "pretrain . --probe missing": "missing does not exist",
    "pretrain . --exclude missing.csv": "missing.csv does not exist",
    "pretrain . --init runs/missing": "The model runs/missing does not exist",
    "pretrain . --set lerning_rate=1": "Did you mean learning_rate?",
    "pretrain . --set model.depth=deep": "model.depth cannot be deep",
    "pretrain . --batch-size 1": "batch_size cannot be 1",
    "pretrain . --preset tinny": "Unknown preset",
    "pretrain . --mask 1,2": "--mask",
    "pretrain . --layout stereo": "--layout is stereo",
    "pretrain . --device gpu --devices 2": "Unknown device",
    "finetune missing --model starter": "missing does not exist",
    "finetune . --model starter --set freez=false": "Did you mean freeze?",
    "finetune . --model starter --set heads.design=1": "Only one design is trained",
    "finetune . --model starter --set heads.queries=0": "Patch attention is not trained",
    "finetune . --model starter --set reading.infer=false": "--columns or --time-unit",
    "finetune . --model starter --labels missing.csv": "--labels missing.csv does not exist",
    "finetune . --model starter --time-unit weeks": "time_unit cannot be weeks",
    "probe . --model starter --model missing.pth": "The model missing.pth does not exist",
    "predict missing.mp4 --model .": "missing.mp4 does not exist",
    "predict . --model unfinished:runs/missing": "The model runs/missing does not exist",
    "encode . missing": "missing does not exist",
    "encode . --features clss": "Unknown --features",
    "search case.mp4@1:00 --in missing.npz": "missing.npz does not exist",
    "search missing.png --in .": "missing.png does not exist",
    "flow . missing.png": "missing.png does not exist",
    "flow . --quality good": "Unknown --quality",
    "track . --points missing.csv": "missing.csv does not exist",
    "export starter --format tflite": "Unknown --format",
    "table missing": "missing does not exist",
    "verify --device gpu": "Unknown device",
}
PROGRAM = """
import json, sys
from typer.testing import CliRunner
from medosjepa.cli.app import app

for line in sys.argv[1:]:
    result = CliRunner().invoke(app, [*line.split(), "--json"])
    print(json.dumps([result.exit_code, result.stdout, "torch" in sys.modules]))
"""


def test_mistakes_are_reported_without_torch():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *MISTAKES], capture_output=True, check=True
    )
    for (line, cause), row in zip(MISTAKES.items(), done.stdout.splitlines(), strict=True):
        status, printed, has_torch = json.loads(row)
        assert status == 2 and not has_torch, line
        assert cause in json.loads(printed)["error"], line
    assert not list(Path().iterdir())


def test_what_only_a_model_can_settle_is_let_through(command, monkeypatch):
    def reached(*_, **__):
        raise medosjepa.UserError("Reached.")

    monkeypatch.setattr(medosjepa, "pretrain", reached)
    for flags in (
        "--init facebook/dinov2-small --set data.view_size=70",  # five of its patches
        "--init hf-hub:timm/vit_small_patch14_dinov2.lvd142m --teacher vit_base_patch16_224",
        "--init local-dir:. --teacher unfinished:.",
        "--init random",
    ):
        assert "Reached." in command.refusal("pretrain", ".", *flags.split())
