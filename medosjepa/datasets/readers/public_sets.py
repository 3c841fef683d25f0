"""What AutoLaparo and Cataract-101 keep outside their label tables: step names and surgeons."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from medosjepa.datasets.episode import Episode, class_key, read_label_text
from medosjepa.datasets.tables.csv_table import lookup


def _name_steps(episodes: list[Episode], names: dict[str, str]) -> None:
    """Replaces the steps' numbers by their names."""
    names = {class_key(number): name for number, name in names.items() if name}
    for episode in episodes:
        if episode.step:
            named = [names.get(class_key(number), number) for number in episode.step.values]
            episode.step = replace(episode.step, values=np.array(named, object))


def complete_autolaparo(folder: Path, episodes: list[Episode]) -> None:
    """The README lists the phases, each as its number and its name on a line."""
    for path in filter(Path.is_file, [folder.parent / "README.txt", folder / "README.txt"]):
        names = dict(re.findall(r"(?m)^([1-7])[ \t]+(\w[\w ]*\w)[ \t]*$", read_label_text(path)))
        if len(names) == 7:
            _name_steps(episodes, names)


def complete_cataract101(folder: Path, episodes: list[Episode]) -> None:
    """phases.csv names the phases, and videos.csv gives each video's surgeon."""
    _name_steps(episodes, lookup(folder / "phases.csv", "phase", "meaning"))
    surgeons = lookup(folder / "videos.csv", "videoid", "surgeon")
    for episode in episodes:
        episode.surgeon = surgeons.get(episode.name.rpartition("_")[2]) or None
