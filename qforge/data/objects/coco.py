"""COCO's JSON file, which holds all of a dataset's images, categories and objects."""

import math
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from qforge.core import events
from qforge.core.errors import UserError
from qforge.data.archive import Archive
from qforge.data.datasets import coco_document
from qforge.data.label_table import Spellings
from qforge.data.members import CALIBRATION_SPLITS
from qforge.data.names import words
from qforge.data.objects.truth import Annotations, Marked, Object

_MOST_TRIED = 4
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, OverflowError)


def read_coco(archive: Archive, members: Sequence[str]) -> Annotations | None:
    files = [name for name in archive.names if name.lower().endswith(".json")]
    for file in sorted(files, key=_unlikeliness)[:_MOST_TRIED]:
        where, text = archive.describe(file), archive.text(file)
        if '"categories"' in text and '"annotations"' in text:
            if found := _annotations(coco_document(text, where), where, members):
                return found
            events.warn(f"{where} is not used: it names none of the images.")
    return None


def _unlikeliness(file: str) -> tuple[bool, bool, bool]:
    """COCO itself keeps captions, keypoints and the training set's objects in the same folder."""
    said = set(words(file))
    named = set(words(posixpath.basename(file)))
    return (
        bool(said & set(CALIBRATION_SPLITS)),
        "instances" not in named,
        not said & {"annotations", "coco", "val"},
    )


def _annotations(document: dict[str, Any], where: str, members: Sequence[str]) -> Annotations | None:
    spellings, place = Spellings(members), "categories"
    try:
        categories = {int(each["id"]): str(each["name"]) for each in document["categories"]}
        ids = sorted(categories)
        labels = {category: label for label, category in enumerate(ids)}
        marked: dict[str, Marked] = {}
        objects: dict[str, list[Object]] = {}
        for index, image in enumerate(document["images"]):
            place = f"images[{index}]"
            if member := spellings.find(image["file_name"]):
                size = float(image.get("width") or 0), float(image.get("height") or 0)
                frame = size if all(0 < side < math.inf for side in size) else None
                marked[member] = Marked(objects.setdefault(str(image["id"]), []), frame)
        place = "annotations"
        for index, annotation in enumerate(document["annotations"]):
            place = f"annotations[{index}]"
            if (own := objects.get(str(annotation["image_id"]))) is not None:
                own.append(_object(annotation, labels))
    except _MALFORMED as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{where}: {place} is not as COCO's format has it: {cause}.") from None
    if 0 < len(marked) < len(members):
        events.note(f"Evaluating on the {len(marked):,} of {len(members):,} images that {where} lists.")
    return Annotations(marked, [categories[category] for category in ids], ids) if marked else None


def _object(annotation: dict[str, Any], labels: dict[int, int]) -> Object:
    if (category := int(annotation["category_id"])) not in labels:
        raise ValueError(f"{category} is not among the categories")
    box = _finite(annotation["bbox"])
    if box.shape != (4,) or box[2:].min() < 0:
        raise ValueError("a bbox is [left, top, width, height]")
    left, top, width, height = box.tolist()
    mask, keypoints, area = (annotation.get(key) for key in ("segmentation", "keypoints", "area"))
    return Object(
        labels[category],
        (left, top, left + width, top + height),
        crowd=bool(int(annotation.get("iscrowd") or 0)),
        polygons=[_finite(part).reshape(-1, 2) for part in mask if part] if isinstance(mask, list) else (),
        keypoints=_finite(keypoints).reshape(-1, 3) if keypoints else None,
        run_lengths=mask if isinstance(mask, dict) else None,
        area=None if area is None else float(area),
    )


def _finite(values: object) -> np.ndarray:
    array = np.array(values, np.float64)
    if not np.isfinite(array).all():
        raise ValueError("a coordinate is not a number")
    return array
