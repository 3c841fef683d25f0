"""The font in which text is drawn on frames and contact sheets."""

from functools import cache
from pathlib import Path

from PIL import ImageFont


@cache
def caption_font(size: int) -> ImageFont.FreeTypeFont:
    """DejaVu Sans at `size` pixels. Pillow's own font has no accents."""
    import matplotlib  # slow to import, and only its font is needed

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
