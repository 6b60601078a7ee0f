"""Boxes with classes and scores."""

from typing import Self

import numpy as np

from qforge.core.graph import Sample
from qforge.tasks.boxes import CONFIDENT, Boxes, overlaps
from qforge.tasks.layouts import find_layout
from qforge.tasks.layouts.layout import Layout
from qforge.tasks.task import Evidence, Limits, Tally, Task
from qforge.tasks.views import BoxView

_LEAST_MATCH = 0.05
_UNMOVED = 0.85
"""From this IoU up, the report does not mark a box as moved."""


class Detection(Task):
    name = "detection"
    needs = "a picture as input, and boxes laid out as YOLO's or DETR's are, or an NMS in the graph"
    fewest = 5
    limits = Limits(6.5, 9, 50)

    def __init__(self, layout: Layout, batch: int) -> None:
        self.layout, self.reads, self._batch = layout, layout.reads, batch
        self.weighs = layout.outputs if layout.has_weights else ()

    @classmethod
    def recognise(cls, evidence: Evidence, told: bool = False) -> Self | None:
        layout = find_layout(evidence)
        return None if layout is None else cls(layout, evidence.images)

    def decode(self, results: Sample, least: float) -> list[Boxes]:
        """The boxes of each picture of the batch."""
        return [self.layout.decode(results, image, least) for image in range(self._batch)]

    def compare(self, exact: Sample, found: Sample) -> Tally:
        """A new box costs as much as a lost one, so each model's boxes are looked up in the other."""
        tally = Tally()
        for ours, theirs in zip(
            self.decode(exact, _LEAST_MATCH), self.decode(found, _LEAST_MATCH), strict=True
        ):
            kept = likeness(ours.at(ours.scores >= CONFIDENT), theirs)
            new = int((likeness(theirs.at(theirs.scores >= CONFIDENT), ours) == 0).sum())
            count = len(kept) + new
            tally += Tally(count, float(kept.sum()), count - float(kept.sum()))
        return tally

    def weights(self, exact: Sample) -> Sample:
        pictures = [self.layout.weights(exact, image) for image in range(self._batch)]
        return {name: np.stack([each[name] for each in pictures]) for name in self.weighs}

    def describe(self, tally: Tally) -> str:
        return f"the boxes ({self.layout.name}) agree to {tally.agreement:.1f}% in place, class and score"

    def compare_outlines(self, exact: Sample, found: Sample) -> Tally:
        """Compares the masks or keypoints of the boxes that both models found, with the credit of an IoU."""
        tally, outline = Tally(), self.layout.outline
        if outline is None:
            return tally
        both = zip(self.decode(exact, CONFIDENT), self.decode(found, _LEAST_MATCH), strict=True)
        for image, (ours, theirs) in enumerate(both):
            partners = _partners(ours, theirs)
            pairs = ours.at(partners >= 0), theirs.at(partners[partners >= 0])
            agreed = float(_credit(outline.similarity(exact, found, image, *pairs)).sum())
            tally += Tally(count := len(pairs[0].scores), agreed, count - agreed)
        return tally

    def views(self, exact: Sample, found: Sample) -> list[BoxView]:
        both = zip(self.decode(exact, _LEAST_MATCH), self.decode(found, _LEAST_MATCH), strict=True)
        return [_view(ours, theirs) for ours, theirs in both]


def likeness(boxes: Boxes, others: Boxes) -> np.ndarray:
    """For each box, how well the best of `others` of its class stands in for it, from 0 to 1.

    As in mAP50-95, an IoU of 0.5 earns nothing and 0.95 all. That is scaled by the ratio of the scores.
    """
    placed = _credit(overlaps(boxes.corners, others.corners))
    ratio = np.minimum(boxes.scores[:, None], others.scores) / np.maximum(
        boxes.scores[:, None], others.scores
    )
    return (placed * ratio * (boxes.classes[:, None] == others.classes)).max(1, initial=0)


def _credit(overlap: np.ndarray) -> np.ndarray:
    return ((overlap - 0.5) / 0.45).clip(0, 1)


def _partners(boxes: Boxes, others: Boxes) -> np.ndarray:
    """For each box, which of `others` of its class overlaps it most; -1 if none does by half."""
    overlap = overlaps(boxes.corners, others.corners) * (boxes.classes[:, None] == others.classes)
    return np.c_[np.full(len(overlap), 0.5), overlap].argmax(1) - 1


def _view(exact: Boxes, found: Boxes) -> BoxView:
    """A box whose score has only just crossed `CONFIDENT` counts as neither lost nor new."""
    scores = exact.scores, found.scores
    exact, found = (boxes.at(boxes.scores >= CONFIDENT / 2) for boxes in (exact, found))
    ours, theirs = exact.at(exact.scores >= CONFIDENT), found.at(found.scores >= CONFIDENT)
    partners = _partners(ours, found)
    kept, counterparts = ours.at(partners >= 0), found.at(partners[partners >= 0])
    has_moved = overlaps(kept.corners, counterparts.corners).diagonal() < _UNMOVED
    new = theirs.at(_partners(theirs, exact) < 0)
    return BoxView(
        harm=float((1 - likeness(ours, found)).sum()) + len(new.scores),
        kept=(kept.at(~has_moved), counterparts.at(~has_moved)),
        moved=(kept.at(has_moved), counterparts.at(has_moved)),
        lost=ours.at(partners < 0),
        new=new,
        scores=scores,
    )
