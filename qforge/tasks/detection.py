"""Boxes with classes and scores."""

from typing import Self

import numpy as np

from qforge.core.graph import Sample
from qforge.tasks.box_layouts import Layout, find_layout
from qforge.tasks.boxes import Boxes, overlaps
from qforge.tasks.task import Evidence, Limits, Tally, Task

CONFIDENT = 0.25
"""The score from which a box is shown to a user, by the usual convention."""
_LEAST_MATCH = 0.05


class Detection(Task):
    name = "detection"
    needs = "a picture as input, and boxes laid out as YOLO's or DETR's are, or an NMS in the graph"
    fewest = 5
    limits = Limits(7.5, 9.5, 50)

    def __init__(self, layout: Layout, batch: int) -> None:
        self.layout, self.reads, self._batch = layout, layout.reads, batch

    @classmethod
    def recognise(cls, evidence: Evidence, told: bool = False) -> Self | None:
        layout = find_layout(evidence)
        if layout is None:
            return None
        shape = evidence.shape(layout.reads[0])
        return cls(layout, shape[0] if len(shape) == 3 else 1)

    def decode(self, results: Sample, least: float) -> list[Boxes]:
        """For each picture of the batch."""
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

    def describe(self, tally: Tally) -> str:
        return f"the boxes ({self.layout.name}) agree to {tally.agreement:.1f}% in place, class and score"


def likeness(boxes: Boxes, others: Boxes) -> np.ndarray:
    """For each box, how well the best of `others` of its class stands in for it, from 0 to 1.

    As in mAP50-95, an IoU of 0.5 earns nothing and 0.95 all. That is scaled by the ratio of the scores.
    """
    placed = ((overlaps(boxes.corners, others.corners) - 0.5) / 0.45).clip(0, 1)
    ratio = np.minimum(boxes.scores[:, None], others.scores) / np.maximum(
        boxes.scores[:, None], others.scores
    )
    return (placed * ratio * (boxes.classes[:, None] == others.classes)).max(1, initial=0)
