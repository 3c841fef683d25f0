"""What is known about a label table besides its cells, from its format or the user's flags."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from medosjepa.core.errors import UserError
from medosjepa.core.keys import column_name
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.episode import Warn
from medosjepa.datasets.tables.headings import is_own
from medosjepa.datasets.tables.table import Table

TIME_ROLES = ("time", "frame", "start", "end", "duration")
HEADS = ("step", "action")  # the roles whose cells are class names
OTHER_ROLES = ("video", "patient", "status", "tier")


@dataclass(frozen=True)
class Layout:
    """How to read a table. The defaults leave everything to its headings."""

    columns: Mapping[str, str] = field(default_factory=dict)  # a heading or position, by role
    headings: tuple[str, ...] = ()  # of the columns, if the table has no header that we know
    unit: str | None = None  # of times whose heading names none, as --time-unit spells it
    fps: float | None = None  # at which frames are counted; None is the video's rate
    first_frame: int = 0  # the number of the video's first frame
    inclusive: bool = False  # whether an interval's last frame is known to belong to it
    lists_changes: bool = False  # whether the last row is known to hold to the video's end
    is_exact: bool = False  # whether a tool wrote the times in a unit of its own
    is_multi_label: bool = False  # whether actions are known to hold several at once
    is_video: Callable[[str], bool] = lambda cell: False  # whether a cell is exactly a video's name
    prepare: Callable[[Table], None] = lambda table: None  # rewrites a format's cells as ours

    def overridden(self, reading: ReadingConfig) -> "Layout":
        """This layout with what the user's flags say."""
        asked = parse_columns(reading.columns)
        for heading in reading.signal_headings:
            name = column_name(heading)
            for role, own in asked.items():
                if name in map(column_name, own.split("+")):
                    raise UserError(
                        f"{heading} is both a signal and the {role}, which it would give away. "
                        "Leave it out of --signals or of --columns."
                    )
            asked[f"signal_{name}"] = heading
        if self.is_exact:  # a tool fixes its times, so --columns can only assign tiers or drop ends
            ends = {"end": ""} if asked.get("end") == "" else {}
            asked = {r: name for r, name in asked.items() if is_own(r) or r == "patient"} | ends
        kept = {
            role: heading for role, heading in self.columns.items() if heading not in asked.values()
        }
        return replace(
            self,
            columns=kept | asked,
            unit=self.unit or reading.time_unit,
            fps=reading.label_fps or self.fps,
        )

    def asked_names(self) -> set[str]:
        """The names of all columns that `columns` gives a role."""
        headings = self.columns.values()
        return {column_name(part) for each in headings for part in (each, *each.split("+")) if part}


def parse_columns(text: str | None) -> dict[str, str]:
    """The heading of each role in --columns. A role's several headings are joined by "+"."""
    roles = (*TIME_ROLES, *OTHER_ROLES, *HEADS)
    columns: dict[str, str] = {}
    for assignment in filter(str.strip, (text or "").split(",")):
        role, equals, heading = assignment.partition("=")
        role = column_name(role)
        role = "adverse_event" if role == "event" else role
        if not equals or not (role in roles or is_own(role)):
            raise UserError(
                f"--columns has '{assignment}'. Write ROLE=HEADING, as in step=Behavior. A role is "
                f"{', '.join(roles)}, or another column of an episode."
            )
        columns[role] = "+".join(filter(None, [columns.get(role), heading.strip()]))
    return columns


def warn_of_fixed_format(
    reading: ReadingConfig, flags: Sequence[str], kind: str, warn: Warn
) -> None:
    """Warns of those among the settings `flags` that were given, though the format fixes them."""
    for flag in flags:
        if getattr(reading, flag):
            warn(f"--{flag.replace('_', '-')} is not used: {kind} has one fixed format.")
