"""What a user stores, kept very small, with the answers that its own release gave.

`python -m tests.stored tests/format-N.zip` makes the archive of a new format. One that has been
released is never made again.
"""

import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
from safetensors.torch import save_file

import medosjepa
from medosjepa.archive.store import open_prepared_folder
from medosjepa.synthetic.episodes import GeneratedEpisode

PRETRAINING = {
    "batch_size": 2,
    "workers": 0,
    "model": {"image_size": 32, "width": 8, "depth": 1, "heads": 2, "patch_size": 8}
    | {"flow_width": 4, "refiner_width": 8, "projector_width": 8},
    "data": {"view_size": 32, "content_frames_per_pair": 2, "clip_frames": 4},
}
FINETUNING = {
    "batch_size": 8,
    "heads": {"fast_width": 8, "slow_width": 8, "world_width": 8, "state_width": 4},
}


@torch.no_grad()
def answers(images):
    """The outputs of the two models in the working folder, for two images."""
    pretrained = medosjepa.load("pretrained")
    tuned = medosjepa.load("tuned")
    # `flow` is left out, because a later release may get better flow from the same weights.
    motion = pretrained.motion(images, torch.tensor([1]), 1)
    outputs = tuned(images)
    state = tuned.belief_state(images)
    heads = ("step_logits", "action_logits", "risk_score", "robot_waypoints", "heatmap")
    salience = {"salience": pretrained.salience(images)} if pretrained.config.salience else {}
    return {
        **salience,
        "embedding": pretrained.encode(images),
        "patch_flow": motion.patch_flows[-1],
        "flow": motion.refined_flows[-1],
        "rollout": tuned.rollout(state, torch.ones(2, 2, 7)),
        **{name: getattr(outputs, name) for name in heads},
    }


def first_frames():
    frames = open_prepared_folder(Path("prepared"))[0].read(0, [0, 1])
    return torch.from_numpy(frames).permute(0, 3, 1, 2)


def make(archive):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for seed in range(3):
            GeneratedEpisode(seed, seconds=6).save(Path(f"episodes/case{seed}.mp4"))
        medosjepa.prepare("episodes/case0.mp4", out="prepared")
        length = {"steps": 6, "device": "cpu"}
        medosjepa.pretrain("prepared", out="pretrained", settings=PRETRAINING, **length)
        medosjepa.finetune(
            "episodes", model="pretrained", out="tuned", test="case2", settings=FINETUNING, **length
        )
        medosjepa.encode("episodes", model="pretrained", out="embeddings.npz", fps=1, device="cpu")
        frames = first_frames()
        stored = {"frames": frames, **answers(frames[..., 48:80, 64:96] / 255)}
        save_file({name: t.contiguous() for name, t in stored.items()}, "answers.safetensors")
        for spare in (
            "runs",
            "prepared/.seen",
            "pretrained/previews",
            *Path().glob("*/tensorboard"),
        ):
            shutil.rmtree(spare, ignore_errors=True)
        for pattern in ("report.html", "step-000000000.pt", ".*lock"):
            for path in Path().rglob(pattern):
                path.unlink()
        shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
