"""A copy of a run's log and previews for TensorBoard, if the extra of that name is installed."""

import io
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from medosjepa.core.storage.files import cannot_write

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

INSTALLED = find_spec("tensorboard") is not None
Row = Mapping[str, Any]  # numbers by name, with the "step" that they belong to


class TensorBoardLog:
    """The event files in a run's `tensorboard/`. Nothing is written before the first row."""

    def __init__(self, run: Path) -> None:
        self._folder = run / "tensorboard"
        self._previews = run / "previews"
        self._writer: SummaryWriter | None = None
        self._purge_step: int | None = None

    def resume(self, step: int, rows: Sequence[Row]) -> None:
        """Go on after `step`. `rows` is the log so far, which a run without events gets now."""
        if self._folder.is_dir():
            self._purge_step = step + 1  # TensorBoard hides what a killed command logged from here
            return
        for row in rows:
            self.add(row)

    def add(self, row: Row, pictures: Iterable[tuple[str, bytes]] = ()) -> None:
        """Write a row's finite numbers, its step's files in `previews/`, and more PNGs by name."""
        if not INSTALLED:
            return
        from torch.utils.tensorboard import SummaryWriter

        step = row["step"]
        previews = (
            (f"previews/{path.stem.rpartition('-')[0]}", path.read_bytes())
            for path in self._previews.glob(f"[!.]*-{step:07d}.png")
        )
        try:
            if self._writer is None:
                self._writer = SummaryWriter(str(self._folder), purge_step=self._purge_step)
            for key, value in row.items():
                if key != "step" and value is not None and math.isfinite(value):
                    self._writer.add_scalar(key, value, step)
            for name, png in itertools.chain(previews, pictures):
                pixels = np.array(Image.open(io.BytesIO(png)).convert("RGB"))
                self._writer.add_image(name, pixels, step, dataformats="HWC")
            self._writer.flush()
        except OSError as error:
            raise cannot_write(self._folder, error) from error

    def close(self) -> None:
        if self._writer is not None:
            with suppress(OSError):  # every row was flushed, so `add` has reported any fault
                self._writer.close()
