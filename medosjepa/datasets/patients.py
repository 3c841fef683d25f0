"""Grouping episodes by their patient, who must never be on both sides of a split."""

from collections.abc import Sequence

from medosjepa.datasets.episode import Episode


def patient_numbers(episodes: Sequence[Episode]) -> list[int]:
    """Each episode's patient as 0, 1, 2 and so on, in the order of their first episodes."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(each.patient or each.name, len(numbers)) for each in episodes]


def videos_by_patient(episodes: Sequence[Episode]) -> list[list[str]]:
    """The names of each patient's episodes."""
    videos: dict[int, list[str]] = {}
    for episode, patient in zip(episodes, patient_numbers(episodes), strict=True):
        videos.setdefault(patient, []).append(episode.name)
    return list(videos.values())
