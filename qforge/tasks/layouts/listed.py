"""Finished boxes, each with one score and one class: YOLOv10 and 26, and whatever ends in an NMS."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np

from qforge.core.graph import Sample, name_of
from qforge.tasks.boxes import Boxes
from qforge.tasks.layouts.layout import MOST_OUTPUTS, BoxForm, Layout, Size, are_shares, find_masks
from qforge.tasks.outlines import Keypoints
from qforge.tasks.task import Evidence


class Columns(NamedTuple):
    box: int
    score: int
    label: int
    image: int | None = None
    """Where one list serves the whole batch, the column that says whose box it is."""


_USUAL = Columns(box=0, score=4, label=5)
_AFTER_THE_IMAGE = (Columns(1, 6, 5, image=0), Columns(3, 2, 1, image=0))  # YOLOv7's order, and SSD's


@dataclass(frozen=True, kw_only=True)
class Listed(Layout):
    columns: Columns
    form: BoxForm

    def decode(self, results: Sample, image: int, least: float) -> Boxes:
        table, (box, score, label, whose) = _side_by_side(results, self.outputs), self.columns
        assert table is not None
        if whose is not None and len(table) == 1:
            rows = table[0, np.rint(table[0, :, whose]) == image]
        else:
            rows = table[image] if image < len(table) else table[0, :0]
        rows = rows[rows[:, score] >= least]
        classes, extras = np.rint(rows[:, label]).astype(int), rows[:, 6:] if self.outline else None
        return Boxes(self.form.corners(rows[:, box : box + 4]), rows[:, score], classes, extras)


def listed_boxes(evidence: Evidence, size: Size) -> Iterator[Layout]:
    """The columns may be those of one output, or spread over up to three."""
    outputs = [name_of(value) for value in evidence.graph.outputs][:MOST_OUTPUTS]
    masks = find_masks(evidence, size)
    for names in (names for count in (1, 2, 3) for names in permutations(outputs, count)):
        tables = [table for result in evidence.results if (table := _side_by_side(result, names)) is not None]
        if len(tables) < len(evidence.results) or len({table.shape[-1] for table in tables}) > 1:
            continue
        if (spare := tables[0].shape[-1] - 6) < 0 or not any(table.size for table in tables):
            continue
        rows = np.concatenate([table.reshape(-1, table.shape[-1]) for table in tables])
        outline = masks if masks and masks.width == spare else Keypoints.among(rows[:, 6:])
        for columns in (*(_AFTER_THE_IMAGE if spare == 1 else ()), _USUAL):
            if form := _form_in(rows, columns, size):
                yield Listed(name="listed boxes", outputs=names, outline=outline, columns=columns, form=form)


def _form_in(rows: np.ndarray, columns: Columns, size: Size) -> BoxForm | None:
    """None unless each column holds what it should."""
    whole = rows[:, [columns.label, columns.label if columns.image is None else columns.image]]
    scores = rows[:, columns.score]
    if not (are_shares(scores) and (np.rint(whole) == whole).all()):
        return None
    form = BoxForm.of(rows[:, columns.box : columns.box + 4], size)
    # Only RT-DETR lists centres, and normalised ones. Centres in pixels mean a table of class scores whose
    # second score happens to be 0 or 1.
    return form if form and (form.are_corners or (form.is_normalised and rows.shape[1] == 6)) else None


def _side_by_side(results: Sample, names: tuple[str, ...]) -> np.ndarray | None:
    """These outputs as [batch, boxes, columns], if all but the first have one value for each box."""
    first, *others = (results[name] for name in names)
    if first.ndim not in (2, 3) or any(other.size != np.prod(first.shape[:-1]) for other in others):
        return None
    columns = [first, *(other.reshape(*first.shape[:-1], 1) for other in others)]
    table = np.concatenate(columns, -1, dtype=np.float32, casting="unsafe")
    return table if table.ndim == 3 else table[None]
