"""How a recording is shown to a model: the user's flags, and the picture that results."""

from dataclasses import astuple, dataclass

from medosjepa.core.errors import UserError

LAYOUTS = ("auto", "plain", "side-by-side", "top-bottom")
TONES = ("auto", "sdr", "pq", "hlg")


@dataclass(frozen=True)
class Viewing:
    """The flags --layout and --tone."""

    layout: str = "auto"  # one of LAYOUTS
    tone: str = "auto"  # one of TONES

    @classmethod
    def of(cls, layout: str | None, tone: str | None) -> "Viewing":
        """The flags as a user gives them, in any letter case."""
        viewing = cls((layout or "auto").lower(), (tone or "auto").lower())
        if viewing.layout not in LAYOUTS:
            raise UserError(f"--layout is {layout}. Give one of {', '.join(LAYOUTS)}.")
        if viewing.tone not in TONES:
            raise UserError(f"--tone is {tone}. Give one of {', '.join(TONES)}.")
        return viewing


AUTOMATIC = Viewing()


@dataclass(frozen=True)
class Picture:
    """Which picture a source gives."""

    layout: str = "plain"  # any other is stereo, of which it gives the left or top eye
    hdr: str | None = None  # "pq" or "hlg", if it is tone-mapped
    track: int = 0  # its place among the file's video tracks
    is_retimed: bool = False  # whether its times may not be its timestamps minus the first one

    @property
    def key(self) -> str:
        """What to add to the key of stored results, which hold only for this picture."""
        return "" if self == Picture() else f" {astuple(self)}"
