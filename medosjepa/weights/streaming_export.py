"""A fine-tuned MedOS as one ONNX graph: a sample and a state in, answers and the next state out."""

import math
from dataclasses import fields
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from medosjepa.core.errors import UserError
from medosjepa.core.model_card import ModelCard
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.storage.outputs import write_editable
from medosjepa.medos.course.learned import LearnedCourse
from medosjepa.medos.memory import LeakyMemory
from medosjepa.medos.model import MedOS
from medosjepa.medos.network import input_widths
from medosjepa.medos.stream import SampleStep, StreamOutput
from medosjepa.synthetic.scenes import Scene
from medosjepa.video.frames import resize_pixels
from medosjepa.weights.export_card import export_card
from medosjepa.weights.exporters import ExportResult, card_path
from medosjepa.weights.onnx_files import onnx_runner, write_onnx

_SQUARINGS = 24  # enough for 48 hours of steps that last a video frame
_CHECKED_SAMPLES = 24
_TOLERANCE = 2e-3  # of a probability


class StreamingModel(nn.Module):
    """`SampleStep`, with all that it keeps in one float64 vector, which starts as zeros.

    It takes the model over, which cannot be saved afterwards.
    """

    def __init__(self, model: MedOS) -> None:
        super().__init__()
        self.model = model
        # While it is traced, a buffer has no value, and the code branches on these.
        numbers = {name: float(value) for name, value in model.calibration.named_buffers()}
        del model.calibration
        model.calibration = numbers  # type: ignore[assignment]
        step = SampleStep(model, None)
        if not isinstance(step.operation.course, LearnedCourse):
            raise UserError(
                "This model is from an earlier release, whose heads cannot be exported. Fine-tune "
                "again into a new folder, or add --encoder-only."
            )
        self._step = [step]  # the list keeps nn.Module from looking into it
        self.inputs = self._example_inputs()
        with torch.no_grad():  # the means of the features take their shape from the first sample
            answers = self.answers(step, self.inputs)
        self.outputs = [*answers, "next_state"]
        self._layout = [[(k, v.shape, v.dtype) for k, v in each.items()] for each in _states(step)]
        size = sum(math.prod(shape) for part in self._layout for _, shape, _ in part)
        self.inputs["state"] = torch.zeros(size, dtype=torch.float64)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, inputs, strict=True))
        (step,) = self._step
        start = 0
        for state, part in zip(_states(step), self._layout, strict=True):
            for name, shape, dtype in part:
                state[name] = given["state"][start : start + math.prod(shape)].view(shape).to(dtype)
                start += math.prod(shape)
        course = step.operation.course
        assert isinstance(course, LearnedCourse)
        step.operation.start = course.start = given["starts_at"]
        if course.step_filter:
            course.step_filter.start = given["starts_at"]
            rates = course.step_filter.chain.rates
            course.step_filter.chain.transitions = lambda seconds: [
                _exponential(rates * seconds[0])
            ]
        answers = self.answers(step, given)
        kept = [values.double().flatten() for each in _states(step) for values in each.values()]
        return *answers.values(), torch.cat(kept)

    def answers(self, step: SampleStep, given: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = self.model.absent_inputs(1)
        inputs = inputs._replace(**{k: given[k][None] for k in inputs._fields if k in given})
        image = given["frame"].permute(2, 0, 1)[None] / 255 if "frame" in given else None
        answers = vars(step(image, given["time"][None], inputs))
        names = [each.name for each in fields(StreamOutput) if answers.get(each.name) is not None]
        return {name: answers[name][0] for name in names}

    def _example_inputs(self) -> dict[str, Tensor]:
        config = self.model.config
        side = config.backbone.image_size
        inputs = {"frame": torch.zeros(side, side, 3, dtype=torch.uint8)}
        inputs |= {name: torch.zeros((), dtype=torch.float64) for name in ("time", "starts_at")}
        widths = input_widths(config)
        inputs |= {k: torch.zeros(widths[k]) for k in ("signals", "vitals", "context") if widths[k]}
        hidden = ["frame" if each == "picture" else each for each in config.vocabulary.without]
        return {name: values for name, values in inputs.items() if name not in hidden}


def export_stream(
    model: MedOS, card: ModelCard, out: Path, recorder: WarningRecorder
) -> ExportResult:
    """Write the graph, and check it against the model over a generated clip."""
    streaming = StreamingModel(model)
    usage = _usage(streaming)
    if model.config.vocabulary.tools and "robot" not in model.config.vocabulary.without:
        recorder.warn("Like a stream, the exported model takes no robot state, and goes without.")
    recorder.note("Writing the graph, which can take a minute or two.")
    # oneDNN's LSTM is no operator of ONNX.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        write_onnx(out, streaming, streaming.inputs, {}, streaming.outputs, usage)
    difference = _largest_difference(streaming, out)
    if not difference <= _TOLERANCE:
        recorder.warn(f"The exported probabilities differ from ours by up to {difference:.1e}.")
    path = card_path(out, "onnx")
    write_editable(path, export_card(card, "MedOS, streaming", usage, True), recorder.warn)
    config = model.config.backbone
    facts = (config.image_size, config.width, difference, usage, recorder.warnings)
    return ExportResult(out, "onnx", *facts, path, "stream")


@torch.no_grad()
def _largest_difference(streaming: StreamingModel, path: Path) -> float:
    model, inputs = streaming.model, dict(streaming.inputs)
    step, run = SampleStep(model, 0), onnx_runner(path)
    scene, rng = Scene(0), np.random.default_rng(0)
    differences = [0.0]
    for time in np.arange(_CHECKED_SAMPLES) / model.config.vocabulary.sample_rate:
        inputs["time"] = torch.tensor(time)
        for name in inputs.keys() & {"signals", "vitals", "context"}:
            inputs[name] = model.scale(name).mean + model.scale(name).deviation * rng.normal()
        if "frame" in inputs:
            side = len(inputs["frame"])
            inputs["frame"] = torch.from_numpy(resize_pixels(scene.image(time), (side, side)))
        theirs = dict(zip(streaming.outputs, map(torch.from_numpy, run(inputs)), strict=True))
        inputs["state"] = theirs["next_state"]
        ours = streaming.answers(step, inputs)
        shared = ours.keys() & {"step", "action", "risk", "heatmap", "salience"}
        differences += [float((ours[name] - theirs[name]).abs().max()) for name in shared]
    return float(np.max(differences))


def _usage(streaming: StreamingModel) -> str:
    config = streaming.model.config
    side = config.backbone.image_size
    descriptions = {
        "frame": f"({side}, {side}, 3) RGB uint8, the whole frame resized by OpenCV's INTER_AREA",
        "time": "float64, the video's seconds",
        "starts_at": "float64, the operation's seconds at time 0, or NaN if unknown",
        "state": f"({len(streaming.inputs['state'])},) float64: zeros, and then 'next_state'",
    }
    inputs = (
        f"'{name}' is {descriptions.get(name, f'({values.numel()},) float32, NaN where absent')}"
        for name, values in streaming.inputs.items()
    )
    outputs = ", ".join(map(repr, streaming.outputs))
    return (
        f"Call it {config.vocabulary.sample_rate:g} time(s) a second. {'; '.join(inputs)}. "
        f"It gives {outputs}. A category has a column for each value, of 1 or 0. Classes have "
        "probabilities, as has 'risk', and waits are in minutes, with 5 for later or never in "
        "'until' and 'step_change'."
    )


def _states(step: SampleStep) -> list[dict[str, Tensor]]:
    memory, course = step.operation.memory, step.operation.course
    assert isinstance(memory, LeakyMemory) and isinstance(course, LearnedCourse)
    parts = (step, step.operation, memory, course, course.step_filter, course.memory)
    return [part.state for part in parts if part]


def _exponential(matrix: Tensor) -> Tensor:
    """ONNX has no matrix exponential. This one scales and squares, keeping the part beside 1."""
    scaled = matrix / 2**_SQUARINGS
    change = scaled + scaled @ scaled / 2
    for _ in range(_SQUARINGS):
        change = 2 * change + change @ change
    return (torch.eye(len(matrix), dtype=matrix.dtype) + change).clamp(min=0)
