"""The annotations in ELAN's and Anvil's XML, and in Label Studio's and MultiBypass140's JSON."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from medosjepa.core.errors import UserError
from medosjepa.core.keys import column_name
from medosjepa.datasets.episode import Warn
from medosjepa.datasets.tables.headings import is_elan_time, is_label_heading
from medosjepa.datasets.tables.layout import Layout
from medosjepa.datasets.tables.table import Table
from medosjepa.datasets.tables.tiers import Annotation
from medosjepa.video.reader import VIDEO_SUFFIXES

# In MultiBypass140 these lie over the phases, and are no part of their sequence.
_NOT_PHASES = {"out_of_body": "", "severe_index": "adverse_event"}  # with the tier of each


def elan(path: Path, root: Element, layout: Layout, warn: Warn) -> Iterator[Annotation]:
    """The annotations of an .eaf file. One that refers to another has that one's times."""
    media = [each.attrib for each in root.iterfind("HEADER/MEDIA_DESCRIPTOR")]
    # A video may be linked with an offset: the time in it at which the annotations' clock starts.
    linked = next((each for each in media if "video" in each.get("MIME_TYPE", "")), None)
    linked = linked or next(iter(media), {})
    video = unquote(linked.get("MEDIA_URL", ""))
    origin = float(linked.get("TIME_ORIGIN", 0))
    slots = {
        slot.attrib["TIME_SLOT_ID"]: (origin + float(slot.attrib["TIME_VALUE"])) / 1000
        for slot in root.iterfind("TIME_ORDER/TIME_SLOT[@TIME_VALUE]")
    }
    by_id = {each.attrib["ANNOTATION_ID"]: each for each in root.iterfind("TIER/ANNOTATION/*")}
    # Annotations that divide one parent among them have an order, but no times.
    divided = {
        each.get("ANNOTATION_REF") for each in by_id.values() if each.get("PREVIOUS_ANNOTATION")
    }
    untimed = []
    for tier in root.iterfind("TIER"):
        for annotation in tier.iterfind("ANNOTATION/*"):
            place = f"annotation {annotation.get('ANNOTATION_ID')}"
            timed = annotation
            for _ in range(10):  # bounded, since a faulty file may refer in a circle
                if (parent := timed.get("ANNOTATION_REF")) and parent not in divided:
                    timed = by_id[parent]
            start = slots.get(timed.get("TIME_SLOT_REF1", ""))
            end = slots.get(timed.get("TIME_SLOT_REF2", ""))
            if start is None or end is None:
                untimed.append(place)
            else:
                label = annotation.findtext("ANNOTATION_VALUE", "")
                yield Annotation(place, video, start, end, {tier.attrib["TIER_ID"]: label})
    if untimed:
        warn(
            f"Left out {len(untimed)} annotation(s) of {path} without times, such as {untimed[0]}."
        )


def is_elan_table(table: Table) -> bool:
    """Whether a table is ELAN's text export, with headings such as "Begin Time - ss.msec"."""
    return any(is_elan_time(name) and " - " in table.headings[name] for name in table.columns)


def anvil(path: Path, root: Element, layout: Layout, warn: Warn) -> Iterator[Annotation]:
    """The elements of an Anvil file's tracks. Each attribute of a track is a tier."""
    video = next((each.get("src", "") for each in root.iterfind("head/video")), "")
    for track in root.iterfind("body/track"):
        name = track.attrib["name"]
        # The other kinds of track count their parent's elements, not seconds.
        if track.get("type", "primary") != "primary":
            warn(f"The track {name} of {path} is not read. Only primary tracks have times.")
            continue
        attributes = {each.attrib["name"] for each in track.iterfind("el/attribute")}
        tiers = {each: name if len(attributes) == 1 else f"{name} {each}" for each in attributes}
        if len(attributes) > 1 or not is_label_heading(column_name(name)):
            tiers |= {each: each for each in attributes if is_label_heading(column_name(each))}
        for element in track.iterfind("el"):
            cells = {tiers[a.attrib["name"]]: a.text or "" for a in element.iterfind("attribute")}
            place = f"element {element.get('index')} of {name}"
            start, end = (float(element.attrib[key]) for key in ("start", "end"))
            yield Annotation(place, video, start, end, cells)


def label_studio(path: Path, export: Any, layout: Layout, warn: Warn) -> Iterator[Annotation]:
    """The timeline labels of a JSON export, and the labels on a sound track, which count seconds.

    The project's frame rate is --label-fps, or else the one in a task's data.
    """
    for task in export if isinstance(export, list) else [export]:
        data = {key.casefold(): value for key, value in task["data"].items()}
        urls = [unquote(value) for value in data.values() if isinstance(value, str)]
        paths = (part for url in urls for part in re.split(r"\?d=|[?&]", url))
        video = next((each for each in paths if Path(each).suffix.lower() in VIDEO_SUFFIXES), "")
        video = re.sub(r"(/upload/(?:[0-9]+/)?)[0-9a-f]{8}-", r"\1", video)  # its random prefix
        rates = (data[key] for key in ("fps", "framerate", "frame_rate") if key in data)
        rate = layout.fps or next(rates, None)
        annotations = [each for each in task["annotations"] if not each.get("was_cancelled")]
        annotations = [each for each in annotations if each.get("ground_truth")] or annotations
        if len(annotations) > 1:
            warn(
                f"Task {task.get('id')} of {path} has {len(annotations)} annotations, and the "
                "first is read. Mark another as the ground truth to read that."
            )
        for result in annotations[0]["result"] if annotations else []:
            place = f"task {task.get('id')}, region {result.get('id')}"
            value = result.get("value", {})
            if "timelinelabels" in value:
                if not rate or not float(rate) > 0:
                    raise UserError(
                        f"{path} counts frames at the frameRate of the project's <Video> tag, and "
                        "does not say what that is. Give it with --label-fps: 24 if it is not set."
                    )
                # Frames count from 1, and the last belongs to the range.
                frames = [(each["start"] - 1, each["end"]) for each in value["ranges"]]
                spans = [(start / float(rate), end / float(rate)) for start, end in frames]
            elif {"labels", "start", "end"} <= value.keys():
                spans = [(float(value["start"]), float(value["end"]))]
            else:
                warn(f"The {result.get('type')} results of {path} are not read.")
                continue
            for label in value.get("timelinelabels") or value.get("labels", []):
                cells = {str(result["from_name"]): str(label)}
                yield from (Annotation(place, video, *span, cells) for span in spans)


def multibypass(path: Path, labels: Any, layout: Layout, warn: Warn) -> Iterator[Annotation]:
    """One video's phases as steps, and its finer steps as actions. The file counts milliseconds."""
    for key, tier in (("phases", "step"), ("steps", "action")):
        for number, entry in enumerate(labels[key], 1):
            name = str(entry["label_name"] or "")
            if own := _NOT_PHASES.get(name, tier):
                start, end = (float(entry[bound]) / 1000 for bound in ("start", "end"))
                yield Annotation(f"entry {number} of {key}", "", start, end, {own: name})
