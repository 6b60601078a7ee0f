"""How much an error in each number of a detector's output counts. Most cells see nothing.

Each weight turns an error into a share of a box's size or of its score, as the agreement measures them.
"""

import numpy as np

from qforge.tasks.boxes import CONFIDENT

PER_SIDE = 2
"""A box whose side is off by 1% loses about 2% of its agreement."""
_LEAST_PLACES = 10
_LEAST_PROBABILITY = 0.1


def place_weights(scores: np.ndarray) -> np.ndarray:
    """Each place's weight, from scores [..., classes]. A crowded picture counts no more than another."""
    return _visibility(scores.max(-1, keepdims=True)) / _size_of(scores)


def class_weights(scores: np.ndarray) -> np.ndarray:
    """The same for each class, in the shape of `scores`."""
    return _visibility(scores) / _size_of(scores)


def relative_to(probabilities: np.ndarray, are_logits: bool) -> np.ndarray:
    """The share by which each probability changes when the model's output for it changes by 1."""
    return 1 - probabilities if are_logits else 1 / probabilities.clip(_LEAST_PROBABILITY)


def weights_around_cells(offsets: np.ndarray) -> np.ndarray:
    """For YOLOX's boxes, whose offsets are in strides and whose sizes are logarithms."""
    return np.hstack([np.exp(-offsets[:, 2:].clip(0)), np.ones_like(offsets[:, 2:])])


def weights_of_extras(extras: np.ndarray) -> np.ndarray:
    """A box's keypoints or mask coefficients count together as much as its score, each against its spread."""
    return 1 / (extras.std(0) * extras.shape[1] ** 0.5).clip(1e-6)


def _visibility(scores: np.ndarray) -> np.ndarray:
    return (scores / CONFIDENT).clip(0, 1)


def _size_of(scores: np.ndarray) -> float:
    return max(float(np.square(_visibility(scores.max(-1))).sum()), _LEAST_PLACES) ** 0.5
