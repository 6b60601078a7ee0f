"""Boxes in one tensor and scores in another: DETR, SSD, a YOLO without its Concat, an NMS's inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from qforge.core.graph import Sample, attribute, name_of
from qforge.tasks.boxes import Boxes, candidates, suppress
from qforge.tasks.decisions import sigmoid, softmax
from qforge.tasks.layouts.layout import (
    FEWEST_PLACES,
    MOST_OUTPUTS,
    MOST_QUERIES,
    BoxForm,
    Layout,
    Size,
    are_shares,
    by_place,
    unit_of,
)
from qforge.tasks.layouts.weights import PER_SIDE, class_weights, place_weights, relative_to
from qforge.tasks.task import Evidence


@dataclass(frozen=True, kw_only=True)
class Paired(Layout):
    transposed: tuple[bool, bool]
    """Whether the boxes, and the scores, have their places last."""
    form: BoxForm
    are_logits: bool = False
    background: int | None = None
    """The class that means "no object". Logits then go through a softmax, and else through sigmoids."""
    needs_nms: bool = True

    def decode(self, results: Sample, image: int, least: float) -> Boxes:
        boxes, scores = self._read(results, image)
        found = candidates(self.form.corners(boxes), scores, least)
        return suppress(found) if self.needs_nms else found

    def weights(self, results: Sample, image: int) -> Sample:
        boxes, scores = self._read(results, image)
        places, chances = place_weights(scores), class_weights(scores) * relative_to(scores, self.are_logits)
        if self.background is not None:  # it takes its share from the best class
            chances[:, self.background] = chances.max(1) * self.are_logits
        tables = places * self.form.weights(boxes) * PER_SIDE, chances
        both = zip(self.outputs, tables, self.transposed, strict=True)
        return {name: table.T if transposed else table for name, table, transposed in both}

    def _read(self, results: Sample, image: int) -> tuple[np.ndarray, np.ndarray]:
        """Each place's box, and its probability for each class."""
        boxes, scores = (
            by_place(results[name], transposed)[image].astype(np.float32)
            for name, transposed in zip(self.outputs, self.transposed, strict=True)
        )
        if self.are_logits:
            scores = sigmoid(scores) if self.background is None else softmax(scores)
        if self.background is not None:
            scores[:, self.background] = 0
        return boxes, scores


def boxes_beside_scores(evidence: Evidence, size: Size) -> Iterator[Layout]:
    tables = [name for name in filter(evidence.is_real, evidence.outputs) if len(evidence.shape(name)) == 3]
    for box_name, score_name in permutations(tables[:MOST_OUTPUTS], 2):
        shape, other = evidence.shape(box_name), evidence.shape(score_name)
        places = shape[1] * shape[2] // 4
        if 4 not in shape[1:] or places < FEWEST_PLACES or places not in other[1:]:
            continue
        transposed = shape[2] != 4, other[1] != places
        boxes = by_place(evidence.values(box_name), transposed[0]).reshape(-1, 4)
        scores = by_place(evidence.values(score_name), transposed[1]).reshape(len(boxes), -1)
        # With four classes the shapes are the same, but most scores are lower than most coordinates.
        are_swapped = other == shape and are_shares(boxes) and np.median(boxes) < np.median(scores)
        if are_swapped or (form := BoxForm.of(boxes, size)) is None:
            continue
        background, has_queries = _background(scores), form.is_normalised and places <= MOST_QUERIES
        yield Paired(
            name="DETR" if has_queries else "boxes and scores",
            outputs=(box_name, score_name),
            classes=scores.shape[1] - bool(background),
            transposed=transposed,
            form=form,
            are_logits=not are_shares(scores),
            background=background,
            needs_nms=not has_queries,
        )


def before_nms(evidence: Evidence, size: Size) -> Iterator[Layout]:
    """What a NonMaxSuppression reads, for when the outputs after it are in no known form."""
    for node in evidence.graph:
        if node.op_type != "NonMaxSuppression":
            continue
        boxes, scores = map(name_of, node.inputs[:2])
        if {boxes, scores} <= evidence.results[0].keys():
            unit = unit_of(evidence.values(boxes), size)
            form = BoxForm(not attribute(node, "center_point_box", 0), unit)
            yield Paired(
                name="NMS in the graph", outputs=(boxes, scores), transposed=(False, True), form=form
            )


def _background(scores: np.ndarray) -> int | None:
    """DETR's last class, or SSD's first: the one that most places are sure of."""
    wins = np.bincount(scores.argmax(-1), minlength=scores.shape[1]) / len(scores)
    usual = int(wins.argmax())
    if len(wins) == 1 or usual not in (0, len(wins) - 1) or wins[usual] <= 0.5:
        return None
    if are_shares(scores):
        return usual if np.median(scores[:, usual]) > 0.5 else None
    is_for_sigmoids = np.median(scores[:, usual]) <= -1  # logits for sigmoids are mostly far below zero
    return usual if np.median(softmax(scores)[:, usual]) > 0.5 and not is_for_sigmoids else None
