"""Boxes as arrays, their overlaps, and non-maximum suppression."""

from typing import NamedTuple

import numpy as np

_MOST_CANDIDATES = 1500
_MOST_KEPT = 100
_SUPPRESSED_OVERLAP = 0.6


class Boxes(NamedTuple):
    corners: np.ndarray
    """[n, 4]: left, top, right and bottom, in the pixels of the model's input."""
    scores: np.ndarray
    classes: np.ndarray

    def at(self, which: np.ndarray) -> "Boxes":
        return Boxes(self.corners[which], self.scores[which], self.classes[which])


def corners_of(centred: np.ndarray) -> np.ndarray:
    """From rows of centre x, centre y, width and height."""
    return np.hstack([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2])


def candidates(corners: np.ndarray, scores: np.ndarray, least: float) -> Boxes:
    """From a score for each place and class, the best pairs of the two."""
    rows, classes = np.nonzero(scores >= least)
    best = np.argsort(-scores[rows, classes], kind="stable")[:_MOST_CANDIDATES]
    return Boxes(corners[rows], scores[rows, classes], classes).at(best)


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The IoU of each box of `a` with each of `b`."""
    common = (np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])).clip(0).prod(-1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).clip(0).prod(-1) for boxes in (a, b)]
    return np.nan_to_num(common / np.maximum(areas[0][:, None] + areas[1] - common, 1e-12))


def suppress(boxes: Boxes) -> Boxes:
    """Drops each box that overlaps a better one of its class."""
    kept, left = [], np.argsort(-boxes.scores, kind="stable")
    while len(left) and len(kept) < _MOST_KEPT:
        best, left = left[0], left[1:]
        kept.append(best)
        apart = overlaps(boxes.corners[[best]], boxes.corners[left])[0] <= _SUPPRESSED_OVERLAP
        left = left[apart | (boxes.classes[left] != boxes.classes[best])]
    return boxes.at(np.array(kept, int))
