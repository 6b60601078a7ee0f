"""Pascal VOC's XML files, one for each photo."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from xml.etree import ElementTree

from qforge.core import events
from qforge.core.errors import UserError
from qforge.data.archive import Archive
from qforge.data.objects.label_files import label_texts, listed_classes, spelled
from qforge.data.objects.truth import Annotations, Marked, Object

_VOC_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable"),
    *("dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_SPLITS = ("imagesets/main/val.txt", "imagesets/main/test.txt")

_Named = list[tuple[str, Object]]


def read_voc(archive: Archive, members: Sequence[str]) -> Annotations | None:
    found: dict[str, tuple[_Named, tuple[float, float] | None]] = {}
    for member, where, text in label_texts(archive, members, ".xml"):
        if (root := _parse(text, where)).tag.lower() == "annotation":
            size = _number(root, "size/width"), _number(root, "size/height")
            objects = [
                _object(each, f"{where}, object {n}") for n, each in enumerate(root.findall("object"), 1)
            ]
            found[member] = objects, size if size[0] > 0 and size[1] > 0 else None
    if not found:
        return None
    used = {spelled(name): name for objects, _ in found.values() for name, _ in objects}
    names = listed_classes(archive)
    if not names and len(used) > len(_VOC_CLASSES) // 2 and set(used) <= set(_VOC_CLASSES):
        names = list(_VOC_CLASSES)
    names += sorted(used[key] for key in used.keys() - set(map(spelled, names)))
    labels = {spelled(name): label for label, name in enumerate(names)}
    marked = {
        member: Marked([replace(each, label=labels[spelled(name)]) for name, each in objects], frame)
        for member, (objects, frame) in found.items()
    }
    return Annotations(
        {member: marked.get(member, Marked()) for member in _of_split(archive, members)}, names
    )


def _parse(text: str, where: str) -> ElementTree.Element:
    if "<!ENTITY" in text:
        raise UserError(f"{where} defines XML entities, which are not read.")
    try:
        return ElementTree.fromstring(text.strip())
    except ElementTree.ParseError as error:
        raise UserError(f"{where} is not well-formed XML: {error}.") from None


def _object(element: ElementTree.Element, where: str) -> tuple[str, Object]:
    name = (element.findtext("name") or "").strip()
    left, top, right, bottom = (_number(element, f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax"))
    if not name or not (left <= right and top <= bottom):
        raise UserError(f"{where}: expected a name, and a bndbox with xmin, ymin, xmax and ymax in order.")
    if "\ufffd" in name:
        raise UserError(f"{where}: its name is not readable text. Save the file as UTF-8.")
    difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    return name, Object(0, (left, top, right, bottom), crowd=difficult)


def _number(element: ElementTree.Element, path: str) -> float:
    """NaN if there is none."""
    try:
        value = float((element.findtext(path) or "").replace(",", "."))
    except ValueError:
        return math.nan
    return value if math.isfinite(value) else math.nan


def _of_split(archive: Archive, members: Sequence[str]) -> Sequence[str]:
    for file in (name for split in _SPLITS for name in archive.names if name.lower().endswith(split)):
        stems = {line.strip() for line in archive.text(file).split("\n")}
        if listed := [member for member in members if re.sub(r".*/|\.[^.]*$", "", member) in stems]:
            events.note(f"Evaluating on the {len(listed):,} images that {archive.describe(file)} lists.")
            return listed
    return members
