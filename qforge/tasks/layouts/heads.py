"""YOLOs that end before their decoding, as a vendor's compiler is often given them.

Each level of the pyramid has one map or several, with its channels first or last. They are laid out as one
table, with a row for each cell, and the meaning of its columns is then inferred from their number and their
values.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from qforge.core import events
from qforge.core.graph import Sample
from qforge.tasks.boxes import Boxes, candidates, corners_of, suppress
from qforge.tasks.decisions import sigmoid, softmax
from qforge.tasks.layouts.layout import (
    Layout,
    Size,
    are_shares,
    around_cells,
    cells_of,
    find_masks,
    grid_of,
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

_STRIDES = (4, 8, 16, 32, 64)
_BINS = 16
"""YOLOv8 gives each of a box's four distances as a distribution over this many strides."""
_RARE = 0.12
"""Most cells see no object, so the median of any score is below this."""
_ANCHORS = {  # the widths and heights that YOLOv5 is published with, for each level
    (8, 16, 32): [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]],
    (8, 16, 32, 64): [
        [19, 27, 44, 40, 38, 94],
        [96, 68, 86, 152, 180, 137],
        [140, 301, 303, 264, 238, 542],
        [436, 615, 739, 380, 925, 792],
    ],
    (16, 32): [[10, 14, 23, 27, 37, 58], [81, 82, 135, 169, 344, 319]],
}


class _Map(NamedTuple):
    output: str
    cell_axes: tuple[int, ...]
    """The axes of one picture's array that index the cells. The other axes are its channels."""
    channels: int

    def rows(self, results: Sample, image: int) -> np.ndarray:
        array = np.moveaxis(results[self.output][image], self.cell_axes, range(len(self.cell_axes)))
        return array.reshape(-1, self.channels).astype(np.float32)


@dataclass(frozen=True)
class _Pyramid:
    size: Size
    strides: tuple[int, ...]
    levels: list[list[_Map]]
    """Each has the same branches, such as boxes and classes. One may also hold the cells of all strides."""

    @cached_property
    def cells(self) -> np.ndarray:
        return cells_of(self.size, self.strides)

    def table(self, results: Sample, image: int) -> np.ndarray:
        return np.vstack([np.hstack([each.rows(results, image) for each in maps]) for maps in self.levels])

    def maps_of(self, table: np.ndarray, results: Sample) -> Sample:
        """The reverse of `table`: for one picture, an array in the shape of each output."""
        arrays, first = {}, 0
        for maps in self.levels:
            for each, columns in zip(maps, self.branches, strict=True):
                arrays[each.output] = array = np.empty(results[each.output].shape[1:], np.float32)
                cells = np.moveaxis(array, each.cell_axes, range(len(each.cell_axes)))
                count = array.size // each.channels
                cells[...] = table[first : first + count, columns].reshape(cells.shape)
            first += count
        return arrays

    @property
    def branches(self) -> list[range]:
        """The table's columns that each branch fills."""
        ends = np.cumsum([each.channels for each in self.levels[0]]).tolist()
        return [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]


@dataclass(frozen=True, kw_only=True)
class AnchoredHeads(Layout):
    """YOLOv5's. A cell has three anchors, each with a box, an objectness, the classes and any extras."""

    pyramid: _Pyramid
    anchors: np.ndarray
    """[levels, 3, 2]: widths and heights."""
    are_logits: bool

    def decode(self, results: Sample, image: int, least: float) -> Boxes:
        assert self.classes
        table, strides = self.pyramid.table(results, image), self.pyramid.strides
        table, end = table.reshape(len(table), 3, -1), 5 + self.classes
        squash = sigmoid if self.are_logits else np.asarray
        places, anchors = np.nonzero(squash(table[..., 4]) >= least)
        rows, cells = squash(table[places, anchors, :end]), self.pyramid.cells[places]
        sizes = self.anchors[np.searchsorted(strides, cells[:, 2]), anchors]
        centres = (2 * rows[:, :2] - 0.5 + cells[:, :2]) * cells[:, 2:]
        corners = corners_of(np.hstack([centres, (2 * rows[:, 2:4]) ** 2 * sizes]))
        extras = table[places, anchors, end:] if self.outline else None
        return suppress(candidates(corners, rows[:, 5:] * rows[:, 4:5], least, extras))

    def weights(self, results: Sample, image: int) -> Sample:
        assert self.classes
        table, end = self.pyramid.table(results, image), 5 + self.classes
        rows = table.reshape(3 * len(table), -1)
        chances = sigmoid(rows[:, :end]) if self.are_logits else rows[:, :end]
        scores = chances[:, 5:] * chances[:, 4:5]
        places = place_weights(scores)
        # A box's side is the square of a probability, and its centre is taken to matter as much.
        weights = np.hstack([np.tile(places * 2 * PER_SIDE, 4), places, class_weights(scores)])
        weights *= relative_to(chances, self.are_logits)
        weights = np.hstack([weights, places * weights_of_extras(rows[:, end:])])
        return self.pyramid.maps_of(weights.reshape(table.shape), results)


@dataclass(frozen=True, kw_only=True)
class FreeHeads(Layout):
    """One box for each cell: YOLOX's around it, or the distances to its four sides since YOLOv6."""

    pyramid: _Pyramid
    box: range
    objectness: int | None
    """Only YOLOX has one."""
    scores: range
    extras: range
    are_logits: bool

    def decode(self, results: Sample, image: int, least: float) -> Boxes:
        table, squash = self.pyramid.table(results, image), sigmoid if self.are_logits else np.asarray
        places = np.flatnonzero(squash(table[:, self.scores].max(1)) >= least)
        rows, cells = table[places], self.pyramid.cells[places]
        box, scores = rows[:, self.box], squash(rows[:, self.scores])
        if self.objectness is not None:
            corners, scores = around_cells(box, cells), scores * squash(rows[:, [self.objectness]])
        else:
            sides = box if len(self.box) == 4 else softmax(box.reshape(-1, 4, _BINS)) @ np.arange(_BINS)
            corners = (np.tile(cells[:, :2] + 0.5, 2) + sides * (-1, -1, 1, 1)) * cells[:, 2:]
        return suppress(candidates(corners, scores, least, self._extras(rows, cells)))

    def weights(self, results: Sample, image: int) -> Sample:
        table, squash = self.pyramid.table(results, image), sigmoid if self.are_logits else np.asarray
        box, chances, weights = table[:, self.box], squash(table[:, self.scores]), np.zeros_like(table)
        objectness = np.ones((1, 1)) if self.objectness is None else squash(table[:, [self.objectness]])
        places = place_weights(chances * objectness)
        weights[:, self.scores] = class_weights(chances * objectness) * relative_to(chances, self.are_logits)
        weights[:, self.extras] = places * weights_of_extras(table[:, self.extras])
        if self.objectness is None:
            weights[:, self.box] = places * _weights_of_distances(box) * PER_SIDE
        else:
            weights[:, self.box] = places * weights_around_cells(box) * PER_SIDE
            weights[:, [self.objectness]] = places * relative_to(objectness, self.are_logits)
        return self.pyramid.maps_of(weights, results)

    def _extras(self, rows: np.ndarray, cells: np.ndarray) -> np.ndarray | None:
        if not isinstance(outline := self.outline, Keypoints):
            return rows[:, self.extras] if outline else None
        points = rows[:, self.extras].reshape(len(rows), outline.count, outline.width // outline.count)
        offsets = 2 * points[..., :2] if len(self.box) > 4 else points[..., :2] + 0.5  # YOLOv8's, or 26's
        placed = (offsets + cells[:, None, :2]) * cells[:, None, 2:]
        return np.concatenate([placed, sigmoid(points[..., 2:])], -1).reshape(len(rows), outline.width)


def _weights_of_distances(box: np.ndarray) -> np.ndarray:
    """Each column is the distance to one side of the box, or the logit of one bin of that distance."""
    slopes, distances = np.ones_like(box)[..., None], box
    if box.shape[1] > 4:
        bins = softmax(box.reshape(-1, 4, _BINS))
        distances = bins @ np.arange(_BINS)
        slopes = bins * np.abs(np.arange(_BINS) - distances[..., None])
    sides = np.tile(distances[:, :2] + distances[:, 2:], 2).clip(1)
    return (slopes / sides[..., None]).reshape(box.shape)


def raw_heads(evidence: Evidence, size: Size) -> Iterator[Layout]:
    masks = find_masks(evidence, size)
    for prototypes in dict.fromkeys([None, masks]):  # the map at stride 4 may be a level too
        if (pyramid := _find_pyramid(evidence, size, prototypes)) is None:
            continue
        table = np.vstack([pyramid.table(results, 0) for results in evidence.results])
        outputs = tuple(each.output for maps in pyramid.levels for each in maps)
        shared = {"outputs": outputs, "pyramid": pyramid}
        if layout := _anchored(table, prototypes, evidence.anchors, shared) or _free(
            table, prototypes, shared
        ):
            yield layout


def _find_pyramid(evidence: Evidence, size: Size, masks: Masks | None) -> _Pyramid | None:
    levels: dict[tuple[int, ...], list[_Map]] = defaultdict(list)
    for name in filter(evidence.is_real, evidence.outputs):
        if not (masks and name == masks.prototypes) and (found := _as_map(name, evidence.shape(name), size)):
            levels[found[0]].append(found[1])
    ordered = [sorted(levels[strides], key=lambda each: each.channels) for strides in sorted(levels)]
    strides = sum(sorted(levels), ())
    are_alike = len({tuple(each.channels for each in maps) for maps in ordered}) == 1
    return _Pyramid(size, strides, ordered) if len(strides) > 1 and are_alike else None


def _as_map(name: str, shape: tuple[int, ...], size: Size) -> tuple[tuple[int, ...], _Map] | None:
    """The output as a map, if it is one, with the strides whose cells it holds."""
    shape = shape[1:]
    # A map of 80 by 80 by 80 is taken to have its channels first, as ONNX's convolutions give them.
    for first in reversed(range(len(shape) - 1)) if len(shape) in (3, 4) else ():
        for stride in _STRIDES:
            if shape[first : first + 2] == grid_of(size, stride):
                channels = int(np.prod(shape[:first] + shape[first + 2 :]))
                return (stride,), _Map(name, (first, first + 1), channels)
    for axis in (1, 0) if len(shape) == 2 else ():
        if strides := pyramid_with(shape[axis], size):
            return strides, _Map(name, (axis,), shape[1 - axis])
    return None


def _usual(columns: np.ndarray) -> np.ndarray:
    """The median of each column, as a probability."""
    medians = np.median(columns[:: max(1, len(columns) // 2000)], 0)
    return medians if are_shares(columns) else sigmoid(medians)


def _anchored(
    table: np.ndarray, masks: Masks | None, given: Sequence[float], shared: dict[str, Any]
) -> Layout | None:
    pyramid, classes = shared["pyramid"], table.shape[1] // 3 - 5 - (masks.width if masks else 0)
    are_known = len(given) == (needed := 6 * len(pyramid.strides))
    sizes = given if are_known else _ANCHORS.get(pyramid.strides)
    if len(pyramid.branches) > 1 or sizes is None or table.shape[1] % 3 or classes < 1:
        return None
    anchors = table.reshape(len(table), 3, -1)[..., :5]
    usual = _usual(anchors)
    if (usual[:, 4] > _RARE).any() or (usual[:, :4] < _RARE).any():
        return None
    if given and not are_known:
        events.warn(f"eval.anchors is not used: it has {len(given)} numbers, and the heads need {needed}.")
    return AnchoredHeads(
        name="YOLOv5's heads" + ", with the standard anchors" * (not are_known),
        anchors=np.reshape(sizes, (-1, 3, 2)),
        guesses_anchors=not are_known,
        classes=classes,
        outline=masks,
        are_logits=not are_shares(anchors),
        **shared,
    )


def _free(table: np.ndarray, masks: Masks | None, shared: dict[str, Any]) -> Layout | None:
    pyramid = shared["pyramid"]
    parts = [part for branch in pyramid.branches for part in _split(table, branch)]
    rated = [part for part in parts if _are_scores(table[:, part])]
    others = [part for part in parts if part not in rated]
    # Four columns for the cells of all strides at once are decoded boxes, which other layouts read.
    widths = (4 * _BINS, 4) if len(pyramid.levels) > 1 else (4 * _BINS,)
    box = next((part for width in widths for part in others if len(part) == width), None)
    if box is None or not rated:
        return None
    others.remove(box)
    name, objectness, scores = "YOLOv8" if len(box) > 4 else "YOLO26", None, max(rated, key=len)
    # Offsets can be negative, but distances cannot.
    if len(box) == 4 and np.mean(table[:, box[:2]] < 0) > 0.02:
        name, objectness = "YOLOX", min(rated, key=len)[0]
        scores = max([part for part in (*rated, *others) if objectness not in part] or [scores[1:]], key=len)
    if not scores:
        return None
    extras = next((part for part in others if part != scores), range(0))
    if len(extras) == 1:  # the angle of a rotated box
        return None
    return FreeHeads(
        name=f"{name}'s heads",
        classes=len(scores),
        outline=masks if masks and masks.width == len(extras) else Keypoints.among(table[:, extras], True),
        box=box,
        objectness=objectness,
        scores=scores,
        extras=extras,
        are_logits=not are_shares(table[:, scores]),
        **shared,
    )


def _split(table: np.ndarray, branch: range) -> list[range]:
    """A branch may hold the box and then the scores."""
    columns, bins = table[:, branch], 4 * _BINS
    if len(branch) <= 4 or _are_scores(columns):
        return [branch]
    if are_shares(columns[:, 4:]):
        return [branch[:4], branch[4:]]
    usual = _usual(columns)
    if len(branch) >= bins and (usual[:bins].reshape(4, -1).max(1) > 0.5).all():  # each side has a likely bin
        has_scores = len(branch) > bins and _are_scores(columns[:, bins:])
        return [branch[:bins], branch[bins:]] if has_scores else [branch]
    if usual[:4].min() > _RARE > usual[4] and np.median(usual[4:]) < _RARE:
        return [branch[:4], branch[4:5], branch[5:]] if columns[:, :2].min() < 0 else [branch[:4], branch[4:]]
    return [branch]


def _are_scores(columns: np.ndarray) -> bool:
    """Whether these are scores. With an objectness, class scores may be high even where no object is."""
    return bool(columns.size and (are_shares(columns) or (_usual(columns) < _RARE).all()))
