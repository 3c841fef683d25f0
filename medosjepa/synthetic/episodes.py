"""Generated operations with every label, for the demo and for checking that each head learns."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from medosjepa.core.storage.csv_files import csv_file
from medosjepa.core.storage.files import atomic_path
from medosjepa.synthetic.scenes import Instrument, Scene, SmoothPath
from medosjepa.video.frames import Pixels
from medosjepa.video.writer import write_video

FPS = 6  # of the video, and of the rows of its CSV
_SIZE = (160, 128)  # width and height, in pixels
_HEIGHT_MM = 100  # the distance that the image's height spans
_TIP_BOX_SIDE = 0.26  # of the labelled box around the tool's tip, in image heights
# The steps in their order. The tool has its own colour in each, as RGB in [0, 1].
_STEP_COLOURS = {
    "expose": (0.75, 0.75, 0.78),
    "dissect": (0.15, 0.35, 0.85),
    "clip": (0.15, 0.7, 0.3),
    "irrigate": (0.2, 0.75, 0.8),
}


class GeneratedEpisode:
    """An operation in which a robot's tool works through four steps. Times are in seconds.

    The risk label depends on both the bleeding in the image and the heart rate in the vitals, so
    a model needs both inputs to predict it.

    Args:
        bleed_at: the field is dry until this time, and then floods within a second. By default the
            bleeding comes and goes.
    """

    def __init__(self, seed: int, seconds: float, bleed_at: float | None = None) -> None:
        rng = np.random.default_rng([seed, 1])
        self.seconds = seconds
        self._bleed_at = bleed_at
        self._scene = Scene(seed, _SIZE)
        self._tip_path = SmoothPath(rng, [0.28, 0.24], hertz=0.22)
        self._patient_state = SmoothPath(rng, [0.6, 0.6], hertz=0.12)
        self._jaws = SmoothPath(rng, [1.0], hertz=0.15)
        self._step_ends = seconds * rng.dirichlet([4] * len(_STEP_COLOURS)).cumsum()
        self._wound = complex(*rng.uniform(-0.15, 0.15, 2))
        self._age = int(rng.integers(30, 85))
        self._procedure = str(rng.choice(["elective", "urgent"]))

    def tip_mm(self, time: float) -> np.ndarray:
        """The true position of the tool's tip, (x, y) in mm from the image's centre."""
        return _HEIGHT_MM * self._tip_path(time)

    def image(self, time: float, tip_mm: np.ndarray | None = None) -> Pixels:
        """Render the frame at a time.

        Args:
            time: Seconds from the episode's start.
            tip_mm: (2,), a position for the tool's tip in place of its true one.

        Returns:
            (H, W, 3), RGB uint8.
        """
        scene = self._scene
        bleeding, _ = self._bleeding_and_pulse(time)
        blood_radius = 0.55 * bleeding**0.5
        blood_alpha = ((blood_radius - abs(scene.points - self._wound)) / 0.04).clip(0, 0.85)
        tissue = scene.tissue(time)
        tissue = tissue + blood_alpha[..., None] * (np.array([0.22, 0.0, 0.02]) - tissue)
        # A thinner, slower instrument that no label describes is also in view.
        assistant = replace(scene.instruments(time / 4)[1], radius=0.035)
        assistant = replace(assistant, tip=assistant.tip - 0.3)
        tool = self._tool(time, self.tip_mm(time) if tip_mm is None else tip_mm)
        return scene.render(tissue, [assistant, tool])

    def row(self, time: float) -> dict[str, str | float]:
        """The row of the episode's CSV at this time: labels, vitals, robot state and context."""
        bleeding, pulse = self._bleeding_and_pulse(time)
        x, y = self.tip_mm(time)
        opening = float(self._jaws(time)[0].clip(-0.5, 0.5)) + 0.5
        aspect = _SIZE[0] / _SIZE[1]
        return {
            "time": time,
            "step": self._step(time),
            "action": "release" if opening > 0.5 else "grasp",
            "risk": int(bleeding + pulse > 1.1),
            "box_left": max(0.5 + (x / _HEIGHT_MM - _TIP_BOX_SIDE / 2) / aspect, 0),
            "box_top": max(0.5 + y / _HEIGHT_MM - _TIP_BOX_SIDE / 2, 0),
            "box_width": _TIP_BOX_SIDE / aspect,
            "box_height": _TIP_BOX_SIDE,
            "vital_heart_rate": 60 + 70 * pulse,
            "x": x,
            "y": y,
            "z": 0,
            "gripper": opening,
            "context_age": self._age,
            "context_procedure": self._procedure,
        }

    def intervals(self) -> dict[str, list]:
        """The columns of a sheet of its steps, as a lab would keep it. Times are in seconds."""
        ends = (np.ceil(1000 * self._step_ends) / 1000).clip(max=self.seconds).tolist()
        return {"start": [0.0, *ends[:-1]], "end": ends, "step": list(_STEP_COLOURS)}

    def save(self, video: Path) -> None:
        """Write the video, and its CSV beside it."""
        times = np.arange(round(self.seconds * FPS)) / FPS
        with csv_file(video.with_suffix(".csv"), "utf-8") as add_rows:
            for time in times:
                row = self.row(time).items()
                add_rows({k: [v if isinstance(v, str) else np.round(v, 4).item()] for k, v in row})
        with atomic_path(video) as partial:
            write_video(partial, map(self.image, times), FPS)

    def _step(self, time: float) -> str:
        return list(_STEP_COLOURS)[int(np.searchsorted(self._step_ends[:-1], time))]

    def _bleeding_and_pulse(self, time: float) -> np.ndarray:
        """The amount of bleeding and the heart rate, each scaled to [0, 1]."""
        state = (0.5 + self._patient_state(time)).clip(0, 1)
        if self._bleed_at is not None:
            state[0] = np.clip(time - self._bleed_at, 0, 1)
        return state

    def _tool(self, time: float, tip_mm: np.ndarray) -> Instrument:
        tip = complex(*tip_mm) / _HEIGHT_MM
        towards_port = float(np.angle(1.4 + 0.7j - tip))
        return Instrument(tip, towards_port, 0.07, _STEP_COLOURS[self._step(time)])
