"""The headings under which labs and annotation tools keep times, labels and video names."""

import re
from typing import NamedTuple

_OWN = re.compile(
    r"step|action|risk|adverse_event|surgeon|box([2-9]|[1-9][0-9]|100)?_(left|top|width|height)"
    r"|(vital|context|signal)_.+|(r?[xyz]|gripper)2?"
)
# In each list, an earlier heading wins over a later one.
_LABEL_WORDS = {
    "step": "step phase stage gesture behavior behaviour label class annotation activity event",
    "action": "action tool instrument triplet verb",
}
VIDEO = (
    "video video_name video_file video_path video_id videoid videoname media_file_name "
    "media_file_path media_file recording case case_id caseid case_name file filename file_name "
    "file_path path observation_id trial operation patient patient_id"
).split()
ADVERSE_EVENT = "adverse_events intraoperative_adverse_event iae complication complications".split()
PICTURE = "picture image img image_name image_path frame_name file filename file_name path".split()
TIER = "tier tier_name tier_id track layer behavioral_category category type kind".split()
STATUS = "status behavior_type behaviour_type event_type type state event edge marker".split()
# What each word in such a column means. BORIS calls a row with both ends a state.
STATUSES = {
    **dict.fromkeys(["start", "begin", "on"], "start"),
    **dict.fromkeys(["stop", "end", "off"], "stop"),
    **{word: word for word in ("point", "state")},
}
PLAIN_EDGES = {
    **dict.fromkeys("start starts started begin begins began beginning onset".split(), "start"),
    **dict.fromkeys("stop stops stopped end ends ended finish finishes finished".split(), "stop"),
    **dict.fromkeys("offset done complete completed".split(), "stop"),
}
# These further words often mean other things, so the rows must show that they start and stop.
EDGES = {
    **STATUSES,
    **PLAIN_EDGES,
    **dict.fromkeys("in enter inserted 1 1.0 true yes".split(), "start"),
    **dict.fromkeys("out exit removed 0 0.0 false no".split(), "stop"),
}
SWITCH = [*STATUS, *"active present visible value in_out on_off".split()]
# What tools write beside the labels. It is of no use to us, so no warning names it.
METADATA = re.compile(
    r"(observation|media|comment|modifier|image|unnamed)s?(_.*)?|description|source|subject|fps"
    r"|(total|coding)_(length|duration)|time_offset|confidence|notes?|annotator|participant|index"
    r"|box_class|behavioral_category"
)

_BOUNDS = {
    "start": "start|begin|beginning|onset|from|first",
    "end": "end|stop|finish|offset|until|to|last",
    "duration": "duration",
}
# The spellings of each unit, without their punctuation. A clock in seconds may be ELAN's.
_UNITS = {
    "s": "s|secs?|seconds?|ssmsec|h?hmmss(?:ms|0+|s+|f{3})?|minsec",
    "mm:ss": "m?mss(?:ms|0+|s+|f{3})?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "min": "mins?|minutes?",
    "h": "h|hrs?|hours?",
    "h:mm": "h?hmm",
    "days": "days?",
    "frames": "frames?(?:id|idx|index|no|nr|num|number)?",
}
_ANY_BOUND = "|".join(_BOUNDS.values())
_ANY_UNIT = "|".join(_UNITS.values())
_TIME = re.compile(
    rf"(?:(?:phase|step)(?={_ANY_BOUND})|video(?=time))?({_ANY_BOUND})?"
    rf"(timestamp|timecode|time|t(?={_ANY_BOUND}|$))?(?:in)?({_ANY_UNIT})?({_ANY_BOUND})?"
    rf"({_ANY_UNIT})?"
)
_ELAN_TIME = re.compile(r"(.+?)_(hh_mm_ss_ms|ss_msec|msec)")


class TimeHeading(NamedTuple):
    """What a heading such as "endFrame" says."""

    bound: str  # "start", "end" or "duration", or "" for a point in time
    unit: str  # as --time-unit spells it, or "" if the heading names none


def is_own(name: str) -> bool:
    """Whether this is one of our own format's columns, besides time and frame."""
    return bool(_OWN.fullmatch(name))


def unit_named(text: str) -> str:
    """The unit of time that a word such as "secs" stands for, or ""."""
    return _key_of(_UNITS, re.sub(r"[\W_]", "", text))


def time_heading(name: str) -> TimeHeading | None:
    """What a column's name says about the times in it, or None if it holds no times."""
    match = _TIME.fullmatch(name.replace("_", ""))
    if not match:
        return None
    bound = match[1] or match[4] or ""
    spelling = match[3] or match[5] or ""
    # On their own, words such as "hr", "day" and "last" mean other things.
    if name in ("first", "last"):
        return None
    if not (bound or match[2] or spelling.startswith(("frame", "sec", "min", "ms", "milli"))):
        return None
    return TimeHeading(_key_of(_BOUNDS, bound), _key_of(_UNITS, spelling))


def time_headings(names: list[str]) -> dict[str, TimeHeading]:
    """The columns of times among `names`, in their order."""
    found = {name: heading for name in names if (heading := time_heading(name))}
    if not any("onset" in name for name in found):  # an offset is then a shift, not an end
        found = {name: heading for name, heading in found.items() if "offset" not in name}
    if found:
        return found
    # ELAN translates "Begin Time - ss.msec", but neither the unit nor the order of the columns.
    elan = [match for name in names if not is_own(name) and (match := _ELAN_TIME.fullmatch(name))]
    bounds = dict(zip(dict.fromkeys(match[1] for match in elan), _BOUNDS, strict=False))
    return {m[0]: TimeHeading(bounds[m[1]], unit_named(m[2])) for m in elan if m[1] in bounds}


def worded_end(name: str) -> TimeHeading | None:
    """What a name says if it gives an end in other words, as "time_finished" and "time_out" do."""
    words = [w for w in name.split("_") if w != "at"]
    ends = ["end" if w.isalpha() and EDGES.get(w) == "stop" and w != "no" else w for w in words]
    heading = time_heading("_".join(ends))
    return heading if heading and heading.bound == "end" and "offset" not in name else None


def is_elan_time(name: str) -> bool:
    """Whether a column's name ends in one of ELAN's ways to write a time."""
    return bool(_ELAN_TIME.fullmatch(name))


def label_headings(names: list[str], head: str) -> list[str]:
    """The columns that are named like `head`, which is "step" or "action". The best is first."""
    words = _LABEL_WORDS[head].split()
    pattern = rf"(?:surgical|operative)?({'|'.join(words)})(?:e?s)?(?:name|label|(id|number|no))?"
    ranks = {}
    for name in names:
        if match := re.fullmatch(pattern, name.replace("_", "")):
            ranks[name] = (name != head, words.index(match[1]), bool(match[2]))
    return sorted(ranks, key=ranks.__getitem__)


def is_label_heading(name: str) -> bool:
    return name in ("risk", "adverse_event", *ADVERSE_EVENT) or any(
        label_headings([name], head) for head in _LABEL_WORDS
    )


def _key_of(spellings: dict[str, str], word: str) -> str:
    return next((key for key, pattern in spellings.items() if re.fullmatch(pattern, word)), "")
