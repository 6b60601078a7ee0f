"""The ways in which detectors lay out their boxes, told apart by their shapes and values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from qforge.core.graph import Sample, attribute, name_of
from qforge.tasks.boxes import Boxes, candidates, corners_of, suppress
from qforge.tasks.decisions import softmax
from qforge.tasks.task import Evidence

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_FEWEST_PLACES = 10

Size = tuple[int, int]


@dataclass(frozen=True)
class Layout:
    name: str
    reads: list[str]
    decode: Callable[[Sample, int, float], Boxes]
    """The final boxes of one row of the batch, down to a least score."""


def find_layout(evidence: Evidence) -> Layout | None:
    if (size := evidence.image_size) is None:
        return None
    finders = (_listed, _boxes_beside_scores, _in_one_table, _before_nms)
    return next((layout for find in finders for layout in find(evidence, size)), None)


def _listed(evidence: Evidence, size: Size) -> Iterator[Layout]:
    """Finished boxes, each with one score and class: as columns of one output, or of up to three."""
    outputs = [name_of(value) for value in evidence.graph.outputs]
    for count in (1, 2, 3):
        for names in permutations(outputs[:6], count):
            tables = [_columns(result, names) for result in evidence.results]
            if any(table is None for table in tables):
                continue
            rows = np.concatenate(
                [table.reshape(-1, table.shape[-1]) for table in tables if table is not None]
            )
            for box, score, label in {6: [(0, 4, 5)], 7: [(1, 6, 5), (3, 2, 1)]}.get(rows.shape[1], ()):
                corners, labels = rows[:, box : box + 4], rows[:, label]
                if len(rows) and _are_corners(corners) and _are_shares(rows[:, score]) and _are_whole(labels):
                    yield Layout(
                        "listed boxes",
                        list(names),
                        _list_reader(names, box, score, label, _unit(corners, size)),
                    )


def _list_reader(
    names: tuple[str, ...], box: int, score: int, label: int, unit: np.ndarray
) -> Callable[[Sample, int, float], Boxes]:
    def decode(results: Sample, image: int, least: float) -> Boxes:
        table = _columns(results, names)
        assert table is not None
        rows = table[image] if image < len(table) else table[0, :0]
        found = Boxes(rows[:, box : box + 4] * unit, rows[:, score], np.rint(rows[:, label]).astype(int))
        return found.at(found.scores >= least)

    return decode


def _columns(results: Sample, names: tuple[str, ...]) -> np.ndarray | None:
    """These outputs side by side as [batch, boxes, columns], if they have a row for each box."""
    first, *others = (results[name].astype(np.float32) for name in names)
    if first.ndim not in (2, 3) or any(other.size != first[..., 0].size for other in others):
        return None
    table = np.concatenate([first, *(other.reshape(*first.shape[:-1], 1) for other in others)], -1)
    return table if table.ndim == 3 else table[None]


def _in_one_table(evidence: Evidence, size: Size) -> Iterator[Layout]:
    """A box and every class's score for each place: YOLOv5, v8 and 11, YOLOX and RT-DETR."""
    for name in filter(evidence.is_real, evidence.outputs):
        shape = evidence.shape(name)
        if len(shape) != 3 or min(shape[1:]) < 5 or max(shape[1:]) < _FEWEST_PLACES:
            continue
        for transposed in sorted((False, True), key=lambda flag: flag != (shape[1] < shape[2])):
            rows = _places(evidence.values(name), transposed)
            if layout := _table_layout(name, rows, transposed, size):
                yield layout


def _table_layout(name: str, rows: np.ndarray, transposed: bool, size: Size) -> Layout | None:
    is_share = (rows[..., 4:].min((0, 1)) >= 0) & (rows[..., 4:].max((0, 1)) <= 1)
    end = 4 + int(np.append(is_share, False).argmin())  # a mask's coefficients or keypoints may follow
    boxes, cells = rows[..., :4].reshape(-1, 4), _cells(size, rows.shape[1])
    if end == 4:
        return None
    is_raw = cells is not None and np.abs(boxes).max() < 20 and boxes.min() < 0
    is_normalised = not is_raw and boxes.max() <= 2
    if not is_raw and (boxes[:, 2:].min() < 0 or not (is_normalised or boxes[:, :2].max() > max(size) / 2)):
        return None
    if is_normalised and not np.median(boxes[:, :2]) > 0.2 > 2 * np.median(rows[..., 4:end]):
        return None  # just a table of probabilities
    # Without objectness to multiply them, nearly all class scores are close to zero.
    best_class = np.median(rows[..., 5:end].max(-1)) if end > 5 else 0
    gates_classes = best_class > max(0.02, 3 * np.median(rows[..., 4])) or np.all(rows[..., 4] == 1)
    has_objectness = end > 5 and not transposed and bool(is_raw or gates_classes)
    as_corners, unit = not is_raw and _are_corners(boxes), _unit(boxes, size)

    def decode(results: Sample, image: int, least: float) -> Boxes:
        table = _places(results[name], transposed)[image].astype(np.float32)
        box, scores = table[:, :4], table[:, 5:end] * table[:, 4:5] if has_objectness else table[:, 4:end]
        if is_raw and cells is not None:
            box = np.hstack([box[:, :2] + cells[:, :2], np.exp(box[:, 2:].clip(max=20))]) * cells[:, 2:]
        corners = (box if as_corners else corners_of(box)) * (1 if is_raw else unit)
        found = candidates(corners, scores, least)
        return found if is_normalised and rows.shape[1] <= 1000 else suppress(found)

    kind = "YOLOX" if is_raw else "YOLOv5" if has_objectness else "RT-DETR" if is_normalised else "YOLOv8"
    return Layout(kind, [name], decode)


def _boxes_beside_scores(evidence: Evidence, size: Size) -> Iterator[Layout]:
    """Two outputs with a row for each place: DETR, its kin, and a YOLO cut before its last Concat."""
    tables = [n for n in filter(evidence.is_real, evidence.outputs) if len(evidence.shape(n)) == 3]
    for box_name, score_name in permutations(tables[:6], 2):
        shape, other = evidence.shape(box_name), evidence.shape(score_name)
        places = shape[1] * shape[2] // 4
        if 4 not in shape[1:] or places < _FEWEST_PLACES or places not in other[1:]:
            continue
        boxes = _places(evidence.values(box_name), shape[2] != 4).reshape(-1, 4)
        scores = _places(evidence.values(score_name), other[1] != places)
        is_scores_too = other == shape and _are_shares(boxes) and np.median(boxes) < np.median(scores) < 1
        if (boxes[:, 2:].min() >= 0 or _are_corners(boxes)) and not is_scores_too:
            yield _paired_layout(
                box_name, score_name, boxes, scores, size, (shape[2] != 4, other[1] != places)
            )


def _paired_layout(
    box_name: str,
    score_name: str,
    boxes: np.ndarray,
    scores: np.ndarray,
    size: Size,
    turned: tuple[bool, bool],
) -> Layout:
    as_corners, unit, are_logits = _are_corners(boxes), _unit(boxes, size), not _are_shares(scores)
    shares = np.bincount(scores.argmax(-1).ravel(), minlength=scores.shape[-1]) / scores[..., 0].size
    usual = int(shares.argmax())
    is_sure = np.median((softmax(scores) if are_logits else scores)[..., usual]) > 0.5 and shares[usual] > 0.5
    is_sure &= (
        not are_logits or np.median(scores[..., usual]) > -1
    )  # with sigmoids, every logit is far below zero
    # DETR has a last class for "no object", and SSD a first one for the background.
    background = usual if usual in (0, len(shares) - 1) and len(shares) > 1 and is_sure else None

    def decode(results: Sample, image: int, least: float) -> Boxes:
        box = _places(results[box_name], turned[0])[image].astype(np.float32)
        odds = _places(results[score_name], turned[1])[image].astype(np.float32)
        if are_logits and background is None:
            odds = (1 + np.tanh(odds / 2)) / 2
        elif are_logits:
            odds = softmax(odds)
        if background is not None:
            odds[:, background] = 0
        found = candidates((box if as_corners else corners_of(box)) * unit, odds, least)
        return found if unit.max() > 1 and len(box) <= 1000 else suppress(found)

    return Layout("DETR" if unit.max() > 1 else "boxes and scores", [box_name, score_name], decode)


def _before_nms(evidence: Evidence, size: Size) -> Iterator[Layout]:
    """What a NonMaxSuppression reads, if the outputs after it are in no known form."""
    for node in evidence.graph:
        if node.op_type == "NonMaxSuppression" and name_of(node.inputs[0]) in evidence.results[0]:
            boxes, scores = map(name_of, node.inputs[:2])
            reader = _nms_reader(boxes, scores, attribute(node, "center_point_box", 0))
            yield Layout("NMS in the graph", [boxes, scores], reader)


def _nms_reader(boxes: str, scores: str, centred: bool) -> Callable[[Sample, int, float], Boxes]:
    def decode(results: Sample, image: int, least: float) -> Boxes:
        box = results[boxes][image]
        return suppress(candidates(corners_of(box) if centred else box, results[scores][image].T, least))

    return decode


def _places(table: np.ndarray, transposed: bool) -> np.ndarray:
    return table.swapaxes(1, 2) if transposed else table


def _cells(size: Size, count: int) -> np.ndarray | None:
    """The column, row and stride of each of `count` places, if a usual set of strides gives that many."""
    for strides in _STRIDES:
        levels = [np.indices((-(-size[0] // s), -(-size[1] // s)))[::-1].reshape(2, -1).T for s in strides]
        if sum(map(len, levels)) == count:
            each = [np.c_[cells, np.full(len(cells), s)] for cells, s in zip(levels, strides, strict=True)]
            return np.concatenate(each).astype(np.float32)
    return None


def _unit(boxes: np.ndarray, size: Size) -> np.ndarray:
    """What turns these coordinates into pixels."""
    return np.array(size[::-1] * 2 if np.abs(boxes).max() <= 2 else (1,) * 4, np.float32)


def _are_corners(boxes: np.ndarray) -> bool:
    return bool(np.mean((boxes[:, 2:] >= boxes[:, :2]).all(1)) > 0.98)


def _are_shares(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _are_whole(values: np.ndarray) -> bool:
    return bool((np.rint(values) == values).all())
