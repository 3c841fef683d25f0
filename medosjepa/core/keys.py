"""The one spelling of a class or a heading, under which its others are found."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

HEADING_UNIT = re.compile(r"[(\[](.{0,100})[)\]]$")  # the brackets in a heading such as "Time (s)"


@lru_cache(4096)  # it is asked for every sample
def class_key(name: str) -> str:
    """A class name's canonical form. It ignores letter case and spacing, and reads 1.0 as 1."""
    key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", key)


def listed_keys(key: str) -> set[str]:
    """The classes in a key such as "grasper | hook"."""
    return set(filter(None, map(str.strip, re.split("[|;]", key))))


def category_flags(key: str, categories: Sequence[str]) -> list[bool]:
    """Which of a signal's categories a key lists. The last is on if no other is."""
    flags = [each in listed_keys(key) for each in categories[:-1]]
    return [*flags, not any(flags)]


def column_name(heading: str) -> str:
    """A heading in lower case, with underscores, and without a unit in brackets."""
    return re.sub(r"[\W_]+", "_", HEADING_UNIT.sub("", heading.strip()).casefold()).strip("_")
