"""Drawing a figure for a paper into a file's bytes."""

import io
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from medosjepa.core.text import printable
from medosjepa.video.drawings import marked_as_drawn

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A name with dollar signs must not be read as a formula. Journals ask for TrueType fonts in a PDF.
_STYLE = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.size": 9}


def render_figure(
    draw: Callable[["Figure"], None], inches: tuple[float, float], kind: str
) -> bytes:
    """The figure that `draw` fills, as a file of this kind: "png" or "pdf"."""
    from matplotlib import rc_context  # slow to import, and most commands draw nothing
    from matplotlib.figure import Figure

    content = io.BytesIO()
    with rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(inches, dpi=150, layout="constrained")
        draw(figure)
        figure.savefig(content, format=kind)
    return marked_as_drawn(content.getvalue())


def shortened(name: str, length: int) -> str:
    name = printable(name)
    return name if len(name) <= length else f"{name[: length - 1]}…"
