"""Flow files: Middlebury .flo, KITTI .png and NumPy .npy. In memory, unknown flow is NaN."""

import struct
from pathlib import Path
from tokenize import TokenError

import cv2
import numpy as np
from numpy.typing import NDArray

from medosjepa.core.errors import UserError
from medosjepa.core.indices import row_strips
from medosjepa.core.storage.files import atomic_path, require_file
from medosjepa.video.drawings import marked_as_drawn
from medosjepa.video.frames import refuse_oversize
from medosjepa.video.images import decode_image

FlowField = NDArray[np.float32]  # (H, W, 2): dx, dy in pixels
FLOW_SUFFIXES = (".flo", ".png", ".npy")

_FLO_HEADER = struct.Struct("<4sii")  # magic bytes, width, height
_FLO_MAGIC = b"PIEH"
_FLO_UNKNOWN = 1e9  # pixels; a component of this magnitude or more marks the flow as unknown
_KITTI_SCALE = 64  # stored steps per pixel of flow
_KITTI_ZERO = 32768  # the stored value of zero flow


def flow_suffix(path: Path) -> str:
    """The suffix in lower case. Raises `UserError` unless it names a flow format."""
    if path.suffix.lower() not in FLOW_SUFFIXES:
        raise UserError(f"{path} is not the name of a flow file. Use .flo, .png (KITTI) or .npy.")
    return path.suffix.lower()


def read_flow(path: Path) -> FlowField:
    """Read a flow file, in the format that its suffix names.

    Returns:
        (H, W, 2), as (dx, dy) in pixels, and NaN where the flow is unknown.
    """
    require_file(path, "a flow file")
    reader = {".flo": _read_flo, ".png": _read_kitti, ".npy": _read_npy}[flow_suffix(path)]
    flow = np.array(reader(path), np.float32)
    for rows in row_strips(*flow.shape[:2]):
        strip = flow[rows]
        strip[~(np.abs(strip) < _FLO_UNKNOWN).all(-1)] = np.nan
    return flow


def write_flow(path: Path, flow: FlowField) -> None:
    """Write a flow file atomically.

    Args:
        path: Its suffix chooses the format.
        flow: (H, W, 2), as (dx, dy) in pixels, and NaN where the flow is unknown.
    """
    suffix = flow_suffix(path)
    strips = (flow[rows] for rows in row_strips(*flow.shape[:2]))
    with atomic_path(path) as partial, partial.open("wb") as file:
        if suffix == ".flo":
            file.write(_FLO_HEADER.pack(_FLO_MAGIC, flow.shape[1], flow.shape[0]))
            for strip in strips:
                known = np.isfinite(strip).all(-1, keepdims=True)
                file.write(np.where(known, strip, 10 * _FLO_UNKNOWN).astype("<f4").tobytes())
        elif suffix == ".png":
            bgr = np.vstack([_kitti_pixels(strip) for strip in strips])
            file.write(marked_as_drawn(cv2.imencode(".png", bgr)[1].tobytes()))
        else:
            np.save(file, flow)


def _kitti_pixels(flow: FlowField) -> np.ndarray:
    """(H, W, 3), uint16 in OpenCV's order: whether the flow is known, dy and dx."""
    stored = np.rint(np.nan_to_num(flow) * _KITTI_SCALE + _KITTI_ZERO)
    # KITTI holds at most 512 px. Longer flow is marked unknown, since clipping falsifies it.
    known = (np.isfinite(flow) & (stored >= 0) & (stored <= 65535)).all(-1, keepdims=True)
    return np.concatenate([known, stored[..., ::-1].clip(0, 65535)], -1).astype(np.uint16)


def _read_flo(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        header = file.read(_FLO_HEADER.size).ljust(_FLO_HEADER.size, b"\0")
        magic, width, height = _FLO_HEADER.unpack(header)
        expected_bytes = _FLO_HEADER.size + 8 * width * height
        complete = min(width, height) > 0 and path.stat().st_size == expected_bytes
        if magic != _FLO_MAGIC or not complete:
            raise UserError(f"{path} is not a whole Middlebury .flo file. Export it again.")
        refuse_oversize(path, width, height)
        return np.frombuffer(file.read(), "<f4").reshape(height, width, 2)


def _read_kitti(path: Path) -> np.ndarray:
    bgr = decode_image(path, cv2.IMREAD_UNCHANGED)
    if bgr.dtype != np.uint16 or bgr.shape[2:] != (3,) or len(np.unique(bgr[..., 0])) > 2:
        raise UserError(
            f"{path} is not KITTI flow, which has three 16-bit channels: x, y, and a flag for "
            "known pixels. Give the flow's values, not a picture of them."
        )
    # Red holds dx, green holds dy, and blue flags the known pixels.
    flow = (bgr[..., :0:-1].astype(np.float32) - _KITTI_ZERO) / _KITTI_SCALE
    return np.where(bgr[..., :1] > 0, flow, np.nan)


def _read_npy(path: Path) -> np.ndarray:
    try:
        flow = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, OverflowError, SyntaxError, TokenError, TypeError) as error:
        raise UserError(f"{path} is not a whole NumPy array. Save it with numpy.save.") from error
    if flow.ndim != 3 or flow.shape[2] != 2 or not flow.size or flow.dtype.kind not in "fi":
        raise UserError(f"{path} holds {flow.dtype} {flow.shape}. Flow is (height, width, 2).")
    refuse_oversize(path, flow.shape[1], flow.shape[0])
    return flow
