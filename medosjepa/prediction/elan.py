"""Predicted steps as an ELAN annotation file (EAF 2.8), in which a person can correct them."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from medosjepa.core.text import printable
from medosjepa.prediction.segments import Segment

_TIER = "step"  # also the name of its linguistic type and of its controlled vocabulary
_LANGUAGE = "und"  # ISO 639's code for an undetermined one
_SCHEMA = {
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv2.8.xsd",
}


def elan_document(
    segments: Sequence[Segment], steps: Sequence[str], video: Path | None, folder: Path
) -> bytes:
    """The segments on one time-aligned tier, with `steps` as the list that ELAN offers for them.

    Args:
        video: The file that ELAN plays, or None for a folder of frames.
        folder: Where the document will lie.
    """
    now = datetime.now(UTC).isoformat(timespec="seconds")
    about = {"AUTHOR": "medosjepa", "DATE": now, "FORMAT": "2.8", "VERSION": "2.8"}
    document = Element("ANNOTATION_DOCUMENT", about | _SCHEMA)
    header = SubElement(document, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    if video:
        SubElement(header, "MEDIA_DESCRIPTOR", _media(video, folder))
    SubElement(header, "PROPERTY", NAME="lastUsedAnnotationId").text = str(len(segments))
    slots = SubElement(document, "TIME_ORDER")
    tier = SubElement(
        document, "TIER", TIER_ID=_TIER, LINGUISTIC_TYPE_REF=_TIER, ANNOTATOR="medosjepa (a model)"
    )
    entry_ids = {step: f"step{number}" for number, step in enumerate(steps, 1)}
    for number, segment in enumerate(segments, 1):
        links = {"ANNOTATION_ID": f"a{number}", "CVE_REF": entry_ids[segment.step]}
        for side, seconds in ((1, segment.start), (2, segment.end)):
            slot = links[f"TIME_SLOT_REF{side}"] = f"ts{len(slots) + 1}"
            SubElement(slots, "TIME_SLOT", TIME_SLOT_ID=slot, TIME_VALUE=str(round(1000 * seconds)))
        annotation = SubElement(SubElement(tier, "ANNOTATION"), "ALIGNABLE_ANNOTATION", links)
        SubElement(annotation, "ANNOTATION_VALUE").text = printable(segment.step)
    SubElement(
        document,
        "LINGUISTIC_TYPE",
        LINGUISTIC_TYPE_ID=_TIER,
        CONTROLLED_VOCABULARY_REF=_TIER,
        TIME_ALIGNABLE="true",
        GRAPHIC_REFERENCES="false",
    )
    SubElement(document, "LANGUAGE", LANG_ID=_LANGUAGE, LANG_LABEL="undetermined (und)")
    vocabulary = SubElement(document, "CONTROLLED_VOCABULARY", CV_ID=_TIER)
    SubElement(vocabulary, "DESCRIPTION", LANG_REF=_LANGUAGE).text = "The model's steps"
    for step, entry_id in entry_ids.items():
        entry = SubElement(vocabulary, "CV_ENTRY_ML", CVE_ID=entry_id)
        SubElement(entry, "CVE_VALUE", LANG_REF=_LANGUAGE).text = printable(step)
    indent(document)
    return tostring(document, "UTF-8", xml_declaration=True)


def _media(video: Path, folder: Path) -> dict[str, str]:
    """The video's place. With the relative one, ELAN still finds it after both have moved."""
    media = {
        "MEDIA_URL": video.resolve().as_uri(),
        "MIME_TYPE": "video/mp4" if video.suffix.lower() == ".mp4" else "video/*",
    }
    with suppress(ValueError):  # Windows has no relative path to another drive
        relative = Path(os.path.relpath(video.resolve(), folder.resolve())).as_posix()
        start = "" if relative.startswith("../") else "./"
        # Only the characters that would make it an invalid URI are escaped.
        escaped = re.sub(r"[%#?\[\]]", lambda match: quote(match[0]), relative)
        media["RELATIVE_MEDIA_URL"] = printable(start + escaped)
    return media
