"""YOLO's text files: a row for each object, with coordinates as shares of the photo's size."""

import re
from collections.abc import Sequence

import numpy as np

from qforge.core import events
from qforge.core.errors import UserError
from qforge.data.archive import Archive
from qforge.data.data_yaml import description_of
from qforge.data.objects.label_files import label_texts, listed_classes
from qforge.data.objects.truth import Annotations, Marked, Object

_OVERHANG = 0.05  # tools round, and some do not clip
_MOST_CLASSES = 10**6


def read_yolo(archive: Archive, members: Sequence[str]) -> Annotations | None:
    rows: dict[str, list[tuple[str, np.ndarray]]] = {member: [] for member in members}
    faults, files = [], 0
    for member, where, text in label_texts(archive, members, ".txt"):
        files += 1
        for number, line in enumerate(text.split("\n"), start=1):
            if row := line.partition("#")[0].strip(" \t,;\u00a0\x1a"):
                if (numbers := _numbers(row)) is None:
                    faults.append(f"{where}, line {number}: {row[:80]!r} is not `class x y width height`.")
                else:
                    rows[member].append((f"{where}, line {number}", numbers))
    if faults and any(rows.values()):
        raise UserError(faults[0])
    if faults:
        events.warn(f"The text files beside the images are not read as boxes. {faults[0]}")
    if faults or not files:
        return None
    description = description_of(archive)
    names = description.class_names or listed_classes(archive)
    shape = description.keypoint_shape or _evident_keypoints(
        [row for each in rows.values() for _, row in each]
    )
    return Annotations(
        {
            member: Marked([_object(row, shape, len(names), where) for where, row in found], (1, 1))
            for member, found in rows.items()
        },
        names,
    )


def _numbers(row: str) -> np.ndarray | None:
    cells = re.split(r"\s*;\s*|,?\s+", row)
    # Commas are decimal marks if something else separates the columns.
    cells = [cell.replace(",", ".") for cell in cells] if len(cells) >= 5 else re.split(r"[\s,]+", row)
    try:
        return np.array([float(cell.strip("\"'")) for cell in cells]) if len(cells) >= 5 else None
    except ValueError:
        return None


def _evident_keypoints(rows: list[np.ndarray]) -> tuple[int, int] | None:
    """Unlike a polygon's rows, a pose's are equally long, and every third number is a visibility."""
    lengths = {len(row) - 5 for row in rows}
    if len(lengths) != 1 or (length := lengths.pop()) < 3 or length % 3:
        return None
    return (length // 3, 3) if np.isin(np.array(rows)[:, 7::3], (0, 1, 2)).all() else None


def _object(row: np.ndarray, keypoint_shape: tuple[int, int] | None, classes: int, where: str) -> Object:
    label, values = row[0], row[1:]
    if not (0 <= label < (classes or _MOST_CLASSES) and label.is_integer()):
        known = f" The dataset names {classes} classes, numbered from 0." * bool(classes)
        raise UserError(f"{where}: {label:g} is not a class number.{known}")
    keypoints = None
    if keypoint_shape:
        count, size = keypoint_shape
        if len(values) != 4 + count * size:
            raise UserError(
                f"{where}: a box and {count} keypoints are {5 + count * size} numbers, not {len(row)}."
            )
        values, keypoints = values[:4], values[4:].reshape(count, size)
        if size == 2:
            keypoints = np.c_[keypoints, 2 * (keypoints > 0).any(1)]
    elif len(values) == 5:  # a detector's own output ends in its confidence
        values = values[:4]
    if not (np.isfinite(row).all() and (np.abs(values - 0.5) <= 0.5 + _OVERHANG).all()):
        raise UserError(f"{where}: coordinates must be shares of the image's width and height, from 0 to 1.")
    if len(values) % 2:
        raise UserError(f"{where}: {len(row)} numbers are neither a box nor a polygon.")
    if len(values) > 4:
        polygon = values.reshape(-1, 2)
        (left, top), (right, bottom) = polygon.min(0).tolist(), polygon.max(0).tolist()
        return Object(int(label), (left, top, right, bottom), polygons=[polygon])
    x, y, width, height = values.tolist()
    if min(width, height) < 0:
        raise UserError(f"{where}: a box cannot have a negative size.")
    return Object(
        int(label), (x - width / 2, y - height / 2, x + width / 2, y + height / 2), keypoints=keypoints
    )
