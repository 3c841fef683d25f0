"""Tone mapping of HDR video (ITU-R BT.2100) to the standard range, with FFmpeg's `tonemap`.

That filter takes linear light, so the transfer function and the primaries are undone here first.
FFmpeg's `scale` can do all of it, but takes seconds for each video to build its table.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from medosjepa.video.frames import Pixels

if TYPE_CHECKING:
    import av
    import av.filter

HDR_TRANSFERS = {16: "pq", 18: "hlg"}  # by FFmpeg's AVColorTransferCharacteristic
_WHITE_NITS = 203  # HDR's reference white (ITU-R BT.2408), which stands for 1 in linear light
_PEAK_NITS = 1000  # HLG's nominal peak, and the usual one of PQ; brighter light is clipped
_KNEE = 0.5  # in linear light: the curve leaves what is darker as it is
_DISPLAY_GAMMA = 2.4  # of standard video (ITU-R BT.1886)
_BT709_PRIMARIES = 1  # FFmpeg's AVCOL_PRI_BT709
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


@functools.cache
def _linear_light(transfer: str) -> NDArray[np.float32]:
    """(65536,): the light that each 16-bit code stands for, with reference white at 1."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == "pq":
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        nits = 10_000 * ratio ** (1 / 0.1593017578125)
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        # The system gamma is applied to each channel, not to the luminance, so that a table serves.
        nits = _PEAK_NITS * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    return (nits / _WHITE_NITS).astype(np.float32)


class ToneMapper:
    """Maps the frames of one video. It keeps FFmpeg's filter graph for the latest frame size."""

    def __init__(self) -> None:
        self._graph: av.filter.Graph | None = None
        self._shape: tuple[int, ...] = ()

    def __call__(self, codes: np.ndarray, transfer: str, primaries: int) -> Pixels:
        """Standard-range RGB, (H, W, 3) uint8, from HDR.

        Args:
            codes: (H, W, 3), uint16 RGB.
            transfer: "pq" or "hlg".
            primaries: FFmpeg's AVColorPrimaries. All but BT.709 are taken for BT.2020.
        """
        import av

        light = _linear_light(transfer)[codes]
        if primaries != _BT709_PRIMARIES:
            light = np.maximum(cv2.transform(light, _BT2020_TO_BT709), 0)
        frame = av.VideoFrame.from_ndarray(light, format="gbrpf32le")
        frame.color_trc = 8  # FFmpeg's AVCOL_TRC_LINEAR
        if self._graph is None or self._shape != codes.shape:
            self._graph = _filter_graph(frame)
            self._shape = codes.shape
        self._graph.vpush(frame)
        mapped = self._graph.vpull().to_ndarray()
        return np.asarray(cv2.convertScaleAbs(mapped ** (1 / _DISPLAY_GAMMA), alpha=255), np.uint8)


def _filter_graph(frame: av.VideoFrame) -> av.filter.Graph:
    import av.filter

    graph = av.filter.Graph()
    source = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/25"
    curve = f"mobius:param={_KNEE}:desat=0:peak={_PEAK_NITS / _WHITE_NITS}"
    nodes = (graph.add("buffer", source), graph.add("tonemap", curve), graph.add("buffersink"))
    graph.link_nodes(*nodes).configure()
    return graph
