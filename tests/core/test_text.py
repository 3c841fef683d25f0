"""Counts as messages show them."""

from medosjepa.core.text import counted


def test_only_a_count_of_one_is_singular():
    assert [counted(count, "step") for count in (0, 1, 2)] == ["0 steps", "1 step", "2 steps"]
