"""Choosing the best of a row of scores, which classifiers and sequence models both do."""

import math
from dataclasses import dataclass

import numpy as np

from qforge.tasks.task import Tally

_LEAST_PROBABILITY = 1e-6
_PEAKED = 1.25


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2  # unlike exp, tanh cannot overflow


def are_probabilities(rows: np.ndarray) -> bool:
    return bool(rows.min() >= 0 and np.allclose(rows.sum(-1), 1, atol=0.02))


def are_scores(rows: np.ndarray) -> bool:
    """Whether the rows look like class scores, with one high peak. An embedding spreads to both sides."""
    if are_probabilities(rows) or are_probabilities(np.exp(rows.clip(max=1))):
        return True
    middle = np.median(rows, -1)
    has_both_sides = rows.min() < 0  # features after a Relu are lopsided too
    return bool(has_both_sides and (rows.max(-1) - middle).mean() > _PEAKED * (middle - rows.min(-1)).mean())


@dataclass(frozen=True)
class Decider:
    """Estimates how many decisions change, from far fewer samples than counting them would need.

    Only near ties ever change, so a count takes hundreds of samples. Instead, each decision gets a chance of
    changing: how far the winner's probability against its best rival has moved. Over many samples, the mean
    of those chances equals the share that changes.
    """

    takes_logarithm: bool
    temperature: float
    """The margin at which the winner has odds of e to 1."""

    @classmethod
    def of(cls, rows: np.ndarray) -> "Decider":
        if rows.min() >= 0 and rows.max() <= 1:
            return cls(takes_logarithm=True, temperature=1.0)
        margins = _margins(rows, rows.argmax(-1))[0]
        return cls(takes_logarithm=False, temperature=float(np.clip(margins.mean() / 2, 1e-6, 1)))

    def chances(self, exact: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the chance that its decision changes, and the class that would take over."""
        winners = exact.argmax(-1)
        (before, _), (after, rivals) = (_margins(self._logits(rows), winners) for rows in (exact, found))
        odds = [np.tanh(margins / self.temperature / 2) / 2 for margins in (before, after)]
        return np.nan_to_num(np.abs(odds[0] - odds[1]), nan=1), rivals

    def _logits(self, rows: np.ndarray) -> np.ndarray:
        rows = rows.astype(np.float32)
        return np.log(rows.clip(_LEAST_PROBABILITY)) if self.takes_logarithm else rows


def _margins(rows: np.ndarray, winners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lead of each row's winner over the best of the others, and which that is."""
    places, others = np.arange(len(rows)), rows.copy()
    others[places, winners] = -np.inf
    rivals = others.argmax(-1)
    return rows[places, winners] - others[places, rivals], rivals


def expected_loss(tally: Tally) -> float:
    """The estimated loss, or the counted one less two standard errors if that is higher."""
    changed = tally.count - tally.agreed
    return max(tally.loss, 100 * (changed - 2 * math.sqrt(changed)) / tally.count)
