"""The overlay video's graphics: the heatmap's outlines on a frame, and a panel below it."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw

from medosjepa.core.constants import STEP_CHANGE_CAP
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.core.text import clock_text, printable
from medosjepa.datasets.forecasts import END
from medosjepa.datasets.predictions import Predictions, active_actions
from medosjepa.prediction.segments import Segment
from medosjepa.video.fonts import caption_font
from medosjepa.video.frames import Pixels, Size

_MIN_HEIGHT = 540  # pixels, so that the text can be read
_MAX_HEIGHT = 1080
_HEAT_LEVELS = (0.3, 0.5, 0.7)  # the probabilities that are outlined, each bolder than the last
# Colours are RGB. Green stands out against red and yellow tissue.
_HEAT = (60, 255, 120)
_BACKGROUND = (18, 20, 24)
_TRACK = (58, 62, 70)  # of a bar, where it is empty
_FAINT = (175, 182, 192)
_WHITE = (255, 255, 255)
_BLACK = (0, 0, 0)
_FUTURE_OPACITY = 0.45  # of the timeline, beyond the present


def overlay_size(size: Size) -> Size:
    """The (width, height) at which a frame of this size is shown. H.264 needs even sides."""
    height = min(max(size[1], _MIN_HEIGHT), _MAX_HEIGHT)
    return max(round(size[0] * height / size[1] / 2), 1) * 2, height // 2 * 2


class Overlay:
    """Draws one video's frames. All text is in the panel, so none of it hides the scene.

    The panel has a line for the step and the time, one for actions and risk, one for the forecasts,
    and the timeline.

    Args:
        size: The frames' (width, height), from `overlay_size`.
        segments: The whole video's steps, which are none for a model without that head.
        colours: A hex colour for each of the vocabulary's steps.
        span: The timeline's first and last second.
    """

    def __init__(
        self,
        size: Size,
        vocabulary: Vocabulary,
        segments: Sequence[Segment],
        colours: Sequence[str],
        span: tuple[float, float],
    ) -> None:
        self._size = size
        self._vocabulary = vocabulary
        self._colours = dict(zip(vocabulary.steps, colours, strict=True))
        self._span = span
        # Every length is a multiple of this line height, in pixels.
        self._line = line = max(round(min(size) / 16), 8)
        self._margin = line // 2
        has_second_line = "action" in vocabulary.heads or "risk" in vocabulary.heads
        self._bar_top = round(line * (2.3 if has_second_line else 1.4))
        self._forecast_baseline = self._bar_top + round(0.45 * line)
        if vocabulary.forecasts:
            self._bar_top += round(0.85 * line)
        self._bar = self._timeline(segments, round(0.6 * line))
        self._faded_bar = cv2.addWeighted(
            self._bar, _FUTURE_OPACITY, np.full_like(self._bar, _BACKGROUND), 1 - _FUTURE_OPACITY, 0
        )
        self._height = (self._bar_top + line) // 2 * 2
        self._without_clock = Image.new("RGB", (size[0], self._height), _BACKGROUND)
        self._panel = np.asarray(self._without_clock)
        self._clock = ""  # the text that `_panel` has; it changes only once a second
        self._legend = ""
        self._outlines: list[list[np.ndarray]] = []
        self._peak: np.ndarray | None = None

    def show(self, predictions: Predictions, row: int) -> None:
        """Take one sample's predictions, which the frames show until the next sample."""
        panel = Image.new("RGB", (self._size[0], self._height), _BACKGROUND)
        draw = ImageDraw.Draw(panel)
        self._draw_step(draw, predictions, row)
        self._draw_actions_and_risk(draw, predictions, row)
        forecast = _forecast_text(predictions, row, self._vocabulary)
        room = self._size[0] - 2 * self._margin
        origin = (self._margin, self._forecast_baseline)
        _draw_fitted(draw, origin, forecast, round(0.5 * self._line), room)
        self._without_clock = panel
        self._clock = ""
        if (heat := predictions.get("heatmap", predictions.get("salience"))) is not None:
            self._outlines = _outlines(heat[row], self._size)
            self._peak = (predictions["peak"][row] * self._size).round().astype(int)

    def on(self, frame: Pixels, time: float) -> Pixels:
        """`frame`, (H, W, 3) uint8 RGB at the overlay's size, with the panel joined below it."""
        self._set_clock(time)
        picture = np.vstack([frame, self._panel])
        height = self._size[1]
        scene = picture[:height]
        stroke = max(self._line // 24, 1)
        for rank, outlines in enumerate(self._outlines):
            cv2.polylines(scene, outlines, True, _HEAT, stroke + rank * stroke // 2, cv2.LINE_AA)
        if self._peak is not None:
            for colour, width in ((_BLACK, stroke + 2), (_WHITE, stroke)):
                cv2.circle(scene, self._peak.tolist(), self._line // 4, colour, width, cv2.LINE_AA)
        top = height + self._bar_top
        bottom = top + len(self._bar)
        now = self._column(time)
        bar = picture[top:bottom, self._margin : -self._margin]
        bar[:] = self._faded_bar
        bar[:, :now] = self._bar[:, :now]
        x = self._margin + now
        reach = self._line // 8
        picture[top - reach : bottom + reach, x - stroke : x + stroke] = _WHITE
        return picture

    def _set_clock(self, time: float) -> None:
        clock = f"{self._legend}{clock_text(time)} / {clock_text(self._span[1])}"
        if clock != self._clock:
            panel = self._without_clock.copy()
            origin = (self._size[0] - self._margin, self._line)
            font = caption_font(round(0.5 * self._line))
            ImageDraw.Draw(panel).text(origin, clock, _FAINT, font, "rs")
            self._panel = np.asarray(panel)
            self._clock = clock

    def _column(self, time: float) -> int:
        """The timeline's pixel at a time in seconds."""
        return round(np.interp(time, self._span, (0, self._size[0] - 2 * self._margin)).item())

    def _timeline(self, segments: Sequence[Segment], height: int) -> Pixels:
        """The bar of all steps, each with its name where that fits."""
        bar = Image.new("RGB", (max(self._size[0] - 2 * self._margin, 0), height), _TRACK)
        draw = ImageDraw.Draw(bar)
        font = caption_font(round(0.6 * height))
        for segment in segments:
            left = self._column(segment.start)
            right = self._column(segment.end)
            draw.rectangle([left, 0, right, height], self._colours[segment.step])
            name = printable(segment.step)
            if font.getlength(name) + height / 2 < right - left:
                draw.text(((left + right) / 2, height / 2), name, _WHITE, font, "mm")
        return np.asarray(bar)

    def _draw_step(self, draw: ImageDraw.ImageDraw, predictions: Predictions, row: int) -> None:
        line = self._line
        left = self._margin
        right = self._size[0] - self._margin
        baseline = line
        small = caption_font(round(0.5 * line))
        end = clock_text(self._span[1])
        self._legend = "outlines: salience   " if "salience" in predictions else ""
        if "step" not in predictions:
            return
        probs = predictions["step"][row]
        step = self._vocabulary.steps[probs.argmax()]
        draw.rectangle([left, 0.45 * line, left + 0.55 * line, line], self._colours[step])
        left += round(0.85 * line)
        room = right - left - small.getlength(f"  100%   {self._legend}{end} / {end}")
        name_width = _draw_fitted(draw, (left, baseline), step, round(0.72 * line), room)
        draw.text((left + name_width, baseline), f"  {probs.max():.0%}", _FAINT, small, "ls")

    def _draw_actions_and_risk(
        self, draw: ImageDraw.ImageDraw, predictions: Predictions, row: int
    ) -> None:
        line = self._line
        right: float = self._size[0] - self._margin
        baseline = round(1.9 * line)
        size = round(0.5 * line)
        if "risk" in predictions:
            risk = float(np.nan_to_num(predictions["risk"][row]))
            left = right - 2.5 * line
            top = baseline - 0.36 * line
            colour = (230, 50, 40) if risk >= 0.5 else (240, 200, 60)
            draw.rectangle([left, top, right, baseline], _TRACK)
            draw.rectangle([left, top, left + risk * (right - left), baseline], colour)
            caption = f"   risk {risk:.2f} "
            draw.text((left, baseline), caption, _FAINT, caption_font(size), "rs")
            right = left - caption_font(size).getlength(caption)
        if "action" in predictions:
            actions = " | ".join(active_actions(predictions["action"][row], self._vocabulary))
            _draw_fitted(draw, (self._margin, baseline), actions, size, right - self._margin)


def _forecast_text(predictions: Predictions, row: int, vocabulary: Vocabulary) -> str:
    parts = []
    if "next_step" in predictions:
        name = (*vocabulary.steps, END)[predictions["next_step"][row].argmax()]
        minutes = predictions["step_change"][row]
        ends_sooner = (
            "remaining" in predictions and predictions["remaining"][row] <= STEP_CHANGE_CAP
        )
        is_capped = minutes > 0.99 * STEP_CHANGE_CAP and not ends_sooner
        wait = f"over {STEP_CHANGE_CAP:g} minutes" if is_capped else clock_text(60 * minutes)
        parts.append(f"next: {name} in {wait}")
    if "remaining" in predictions:
        parts.append(f"{clock_text(60 * predictions['remaining'][row])} remain")
    return "   ".join(parts)


def _draw_fitted(
    draw: ImageDraw.ImageDraw, origin: tuple[int, int], text: str, size: int, room: float
) -> float:
    """Draw text from the left end of its baseline, and return its width.

    To fit into `room` pixels, it first shrinks by up to a third, and is then cut short.
    """
    text = printable(text[:200])
    scale = room / max(caption_font(size).getlength(text), 1)
    font = caption_font(int(size * np.clip(scale, 2 / 3, 1)))
    while len(text) > 1 and font.getlength(text) > room:
        text = f"{text[:-2]}…"
    draw.text(origin, text, _WHITE, font, "ls")
    return font.getlength(text)


def _outlines(heatmap: np.ndarray, size: Size) -> list[list[np.ndarray]]:
    """For each of _HEAT_LEVELS, the contours of an (h, w) heatmap, as (points, 1, 2) pixels."""
    # The padding moves the part of a contour that follows the frame's edge out of sight.
    pad = 8
    heat = np.pad(cv2.resize(heatmap, size, interpolation=cv2.INTER_CUBIC), pad, "edge")
    masks = ((heat >= level).astype(np.uint8) for level in _HEAT_LEVELS)
    return [
        list(cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(-pad, -pad))[0])
        for mask in masks
    ]
