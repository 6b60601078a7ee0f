"""One output with a box and every class's score for each place: YOLOv5, v8 and 11, YOLOX and RT-DETR."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qforge.core.graph import Sample
from qforge.tasks.boxes import Boxes, candidates, suppress
from qforge.tasks.layouts.layout import (
    FEWEST_PLACES,
    MOST_QUERIES,
    BoxForm,
    Layout,
    Size,
    around_cells,
    by_place,
    cells_of,
    find_masks,
    pyramid_with,
)
from qforge.tasks.layouts.weights import (
    PER_SIDE,
    class_weights,
    place_weights,
    relative_to,
    weights_around_cells,
    weights_of_extras,
)
from qforge.tasks.outlines import Keypoints, Masks
from qforge.tasks.task import Evidence

_ANCHORS = 3
_LARGEST_OFFSET = 20


@dataclass(frozen=True, kw_only=True)
class Table(Layout):
    """Its columns are the box, perhaps an objectness, the classes, and perhaps the extras."""

    transposed: bool
    form: BoxForm | np.ndarray
    """For YOLOX, the cells that its boxes are relative to."""
    has_objectness: bool
    end: int
    """The column after the last class."""
    needs_nms: bool

    def decode(self, results: Sample, image: int, least: float) -> Boxes:
        table = by_place(results[self.outputs[0]], self.transposed)[image]
        # Few places have a useful score, so the others are dropped first.
        places = np.flatnonzero(table[:, 4 : 5 if self.has_objectness else self.end].max(1) >= least)
        rows = table[places].astype(np.float32)
        scores = self._scores(rows)
        if isinstance(self.form, BoxForm):
            corners = self.form.corners(rows[:, :4])
        else:
            corners = around_cells(rows[:, :4], self.form[places])
        found = candidates(corners, scores, least, rows[:, self.end :] if self.outline else None)
        return suppress(found) if self.needs_nms else found

    def weights(self, results: Sample, image: int) -> Sample:
        rows = by_place(results[self.outputs[0]], self.transposed)[image].astype(np.float32)
        scores, extras = self._scores(rows), rows[:, self.end :]
        places = place_weights(scores)
        if isinstance(self.form, BoxForm):
            box = self.form.weights(rows[:, :4])
        else:
            box = weights_around_cells(rows[:, :4])
        chances = np.hstack([places] * self.has_objectness + [class_weights(scores)])
        chances *= relative_to(rows[:, 4 : self.end], are_logits=False)
        table = np.hstack([places * box * PER_SIDE, chances, places * weights_of_extras(extras)])
        return {self.outputs[0]: table.T if self.transposed else table}

    def _scores(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, 5 : self.end] * rows[:, 4:5] if self.has_objectness else rows[:, 4 : self.end]


def one_table(evidence: Evidence, size: Size) -> Iterator[Layout]:
    for name in filter(evidence.is_real, evidence.outputs):
        shape = evidence.shape(name)
        if len(shape) == 3 and min(shape[1:]) >= 5 and max(shape[1:]) >= FEWEST_PLACES:
            likelier = shape[1] < shape[2]  # there are usually more places than columns
            tables = (_as_table(evidence, size, name, transposed) for transposed in (likelier, not likelier))
            yield from filter(None, tables)


def _as_table(evidence: Evidence, size: Size, name: str, transposed: bool) -> Table | None:
    table = by_place(evidence.values(name), transposed)
    places, width = table.shape[1:]
    rows, masks = table.reshape(-1, width), find_masks(evidence, size)
    masks = masks if masks and masks.width < width - 4 else None
    end = _end_of_scores(rows, masks)
    if end == 4 or (form := _form_of(rows[:, :4], rows[:, 4:end], places, size)) is None:
        return None
    if not masks and 0 < width - end <= 2 and np.abs(rows[:, -1]).max() <= np.pi:
        return None  # rotated boxes, which end in their angle
    is_yolox = not isinstance(form, BoxForm)
    has_queries = isinstance(form, BoxForm) and form.is_normalised and places <= MOST_QUERIES
    if end == 5 or has_queries:
        has_objectness = False
    elif is_yolox or pyramid_with(places / _ANCHORS, size):
        has_objectness = True
    elif evidence.class_count in (end - 4, end - 5):
        has_objectness = evidence.class_count == end - 5
    else:
        has_objectness = not transposed and _gates_the_others(rows[:, 4], rows[:, 5:end])
    return Table(
        name="YOLOX" if is_yolox else "YOLOv5" if has_objectness else "RT-DETR" if has_queries else "YOLOv8",
        outputs=(name,),
        classes=end - 4 - has_objectness,
        outline=masks if masks and end + masks.width == width else Keypoints.among(rows[:, end:]),
        transposed=transposed,
        form=form,
        has_objectness=has_objectness,
        end=end,
        needs_nms=not has_queries,
    )


def _end_of_scores(rows: np.ndarray, masks: Masks | None) -> int:
    """Scores lie between 0 and 1, and the extras after them do not."""
    rest = rows[:, 4 : rows.shape[1] - (masks.width if masks else 0)]
    return 4 + int(np.append((rest.min(0) >= 0) & (rest.max(0) <= 1), False).argmin())


def _form_of(boxes: np.ndarray, scores: np.ndarray, places: int, size: Size) -> BoxForm | np.ndarray | None:
    strides = pyramid_with(places, size)
    if strides and np.abs(boxes).max() < _LARGEST_OFFSET and boxes.min() < 0:
        return cells_of(size, strides)
    if (form := BoxForm.of(boxes, size)) is None:
        return None
    if form.is_normalised:  # else it is just a table of probabilities
        return form if np.median(boxes[:, :2]) > 0.2 > 2 * np.median(scores) else None
    return form if boxes[:, :2].max() > max(size) / 2 else None  # the places cover the picture


def _gates_the_others(first: np.ndarray, others: np.ndarray) -> bool:
    """Whether the first score is an objectness. Without one, nearly all class scores are close to zero.

    YOLOv6 has an objectness that is always 1.
    """
    return bool(np.median(others.max(-1)) > max(0.02, 3 * np.median(first)) or (first == 1).all())
