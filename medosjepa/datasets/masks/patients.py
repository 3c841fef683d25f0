"""Telling a picture's patient from its folder, or else from its name."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from medosjepa.datasets.episode import Warn
from medosjepa.datasets.masks.listing import Sample
from medosjepa.datasets.masks.tree import Tree, telling_folders

# As in 12_0450, or in 12-0450 and case12frame450 if a number ends the patient's name.
_PATIENT_FRAME = re.compile(r"(.+(?=_)|.*[0-9])(?:[-_. ]|[-_. ]?frame[-. ]?)[0-9]+", re.IGNORECASE)
_CLIP = re.compile(r"(.*[0-9])_(?:clip)?[0-9]+(?:_frame)?", re.IGNORECASE)  # as in video01_00080
_NUMBERED = re.compile(r"([^0-9]*)[0-9]+[^0-9]*")
_PATIENT_WORD = re.compile(r"(?:p|pat|patient|case|subject)[-. ]?", re.IGNORECASE)
_PART = re.compile(r"(?:clip|part|cam|camera|seq|scene)[-_. ]?[0-9]+", re.IGNORECASE)
_ROBOFLOW_ENDING = re.compile(r"(?:_(?:png|jpe?g|bmp|webp|tiff?))?\.rf\.[0-9a-z]+", re.IGNORECASE)


def by_patient(
    tree: Tree, samples: Sequence[Sample], warn: Warn
) -> tuple[dict[str, list[Sample]], str]:
    """Each patient's samples. Letter case makes no other patient, nor does another clip.

    Returns:
        Those, and the reason for which no split may trust them, or "".
    """
    stems = {each.image: _ROBOFLOW_ENDING.sub("", each.image.stem) for each in samples}
    named = {
        image: match[1]
        for image, stem in stems.items()
        if (match := _PATIENT_FRAME.fullmatch(stem))
    }
    # Within a patient's folder, names such as frame_1 and clip2_1 are no other patient's.
    cases = {
        image: name
        for image, name in named.items()
        if re.search("[0-9]", name) and not _PART.fullmatch(name)
    }
    folders = {
        each.image: folder
        for each in samples
        if (folder := each.patient or next(iter(telling_folders(tree.folders(each.image))), ""))
    }
    if len(set(folders.values())) == 1 and len(set(cases.values())) > 1:
        folders = {image: folder for image, folder in folders.items() if image not in cases}
    patients = _joined(stems | named | folders)
    groups: dict[str, list[Sample]] = {}
    for each in samples:
        groups.setdefault(patients[each.image], []).append(each)

    unnamed = {
        image: stem for image, stem in stems.items() if image not in named and image not in folders
    }
    refusal = _numbered_series(unnamed) or _scattered_case(cases, patients)
    if unnamed and not refusal:
        warn(
            f"{len(unnamed)} image(s), such as {next(iter(unnamed)).name}, are not named "
            "PATIENT_FRAME, so each counts as a patient. If some share a patient, the scores are "
            "too good: rename them like 12_0450.png."
        )
    return groups, refusal


def _joined(names: dict[Path, str]) -> dict[Path, str]:
    """Each image's patient in one spelling, with the clips of one video as that video."""
    clips = {name: match[1] for name in names.values() if (match := _CLIP.fullmatch(name))}
    counts = Counter(map(str.casefold, clips.values()))
    spellings: dict[str, str] = {}
    patients = {}
    for image, name in names.items():
        patient = clips[name] if counts[clips.get(name, "").casefold()] > 1 else name
        patients[image] = spellings.setdefault(patient.casefold(), patient)
    return patients


def _numbered_series(stems: dict[Path, str]) -> str:
    """Names such as 1.png and 2.png are mostly one video's frames, which no split may part."""
    series: dict[str, Path] = {}
    for image, stem in stems.items():
        if (match := _NUMBERED.fullmatch(stem)) and not _PATIENT_WORD.fullmatch(match[1]):
            first = series.setdefault(match[1].casefold(), image)
            if first != image:
                return (
                    f"{first.name} and {image.name} do not show whether they are of one patient, "
                    "who must not be both trained and tested on. Name the files PATIENT_FRAME, "
                    "such as 12_0450.png, or patient12.png if each has only one."
                )
    return ""


def _scattered_case(cases: dict[Path, str], patients: dict[Path, str]) -> str:
    """Folders such as batch1 and batch2 are no patients, which the names in them may show."""
    firsts: dict[str, Path] = {}
    for image, case in cases.items():
        first = firsts.setdefault(case.casefold(), image)
        if patients[first] != patients[image]:
            return (
                f"{first} and {image} are named like one patient's frames, but their folders "
                "count as two patients. Put all pictures in one folder, or give each patient a "
                "folder and names of their own."
            )
    return ""
