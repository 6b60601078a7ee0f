"""Boxes as arrays, their overlaps, and non-maximum suppression."""

from typing import NamedTuple

import numpy as np

CONFIDENT = 0.25
"""The score from which a box is shown to a user, by the usual convention."""
MOST_KEPT = 100
"""The most boxes that are kept for one picture, as in COCO's evaluation."""
_MOST_CANDIDATES = 1500
_SUPPRESSED_OVERLAP = 0.6


class Boxes(NamedTuple):
    corners: np.ndarray
    """[n, 4]: left, top, right and bottom, in the pixels of the model's input."""
    scores: np.ndarray
    classes: np.ndarray
    extras: np.ndarray | None = None
    """[n, ...]: what each box's mask or keypoints are made from."""

    def at(self, which: np.ndarray) -> "Boxes":
        extras = None if self.extras is None else self.extras[which]
        return Boxes(self.corners[which], self.scores[which], self.classes[which], extras)

    def best(self, count: int) -> "Boxes":
        return self.at(np.argsort(-self.scores, kind="stable")[:count])


def corners_of(centred: np.ndarray) -> np.ndarray:
    """Corners, from rows of centre x, centre y, width and height."""
    return np.hstack([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2])


def candidates(
    corners: np.ndarray, scores: np.ndarray, least: float, extras: np.ndarray | None = None
) -> Boxes:
    """The boxes of the best (place, class) pairs whose score is at least `least`."""
    places, classes = np.nonzero(scores >= least)
    best = np.argsort(-scores[places, classes], kind="stable")[:_MOST_CANDIDATES]
    places, classes = places[best], classes[best]
    return Boxes(
        corners[places], scores[places, classes], classes, None if extras is None else extras[places]
    )


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The IoU of each box of `a` with each of `b`."""
    common = (np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])).clip(0).prod(-1)
    return np.nan_to_num(common / np.maximum(areas(a)[:, None] + areas(b) - common, 1e-12))


def areas(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 2:] - corners[:, :2]).clip(0).prod(-1)


def suppress(boxes: Boxes) -> Boxes:
    """Drops each box that overlaps a better one of its class."""
    kept: list[int] = []
    left = np.argsort(-boxes.scores, kind="stable")
    while len(left) and len(kept) < MOST_KEPT:
        best, left = left[0], left[1:]
        kept.append(best)
        apart = overlaps(boxes.corners[[best]], boxes.corners[left])[0] <= _SUPPRESSED_OVERLAP
        left = left[apart | (boxes.classes[left] != boxes.classes[best])]
    return boxes.at(np.array(kept, int))
