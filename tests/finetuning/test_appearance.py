import numpy as np
import pytest

import medosjepa
from medosjepa.video.writer import write_video
from medosjepa.weights.store import read_card

from ..samples import texture

SMALL = {"fast_width": 16, "slow_width": 16}


@pytest.fixture
def tune(run, tmp_path):
    """Fine-tunes on videos given as (added red light, steps). Step 1 is a little redder than 0."""
    folder = tmp_path / "lit"
    folder.mkdir()
    scene = texture(32, 32)  # on a flat image the flow would be arbitrary

    def call(videos, out="tuned", **heads):
        for number, (light, steps) in enumerate(videos):
            frames = [(scene + np.array([light + 8 * s, 0, 0])).astype(np.uint8) for s in steps]
            write_video(folder / f"op{number}.mp4", frames, 3)
            rows = (f"{frame},s{step}\n" for frame, step in enumerate(steps))
            (folder / f"op{number}.csv").write_text("frame,step\n" + "".join(rows))
        settings = {"heads": SMALL | heads, "sample_rate": 3}
        options = {"model": run, "steps": 60, "test": "op0", "device": "cpu"}
        return medosjepa.finetune(folder, out=out, settings=settings, **options)

    return call


def test_steps_are_recognised_in_a_light_that_training_never_showed(tune):
    steps = np.random.default_rng(0).permuted(np.tile([0, 1], (4, 8)), axis=1).repeat(3, 1)
    videos = list(zip((-24, 0, 0, 0), steps, strict=True))
    assert tune(videos).metrics["step_accuracy"] > 80
    assert tune(videos, "absolute", relative_appearance=False).metrics["step_accuracy"] < 65


def test_videos_of_one_step_each_are_told_apart_by_their_appearance(tune):
    result = tune([(0, [step] * (12 + n)) for n, step in enumerate((1, 0, 1, 0, 1, 0, 0))])
    assert read_card(result.model).heads.relative_appearance is False
    assert result.metrics["step_accuracy"] > 90
