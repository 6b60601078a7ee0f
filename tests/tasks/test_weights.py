"""A detector's weights, against what a small change in each number really does to the decoded boxes."""

import numpy as np
import pytest

from qforge.tasks.sequence import Sequence
from tests.tasks import test_detection, test_heads
from tests.tasks.evidence import task_for

TABLES = [name for name, outputs in test_detection.LAYOUTS.items() if task_for(outputs).weighs]


def change_in_boxes(task, exact, found):
    """The largest change of a side, as a share of the box's size, or of a score."""
    changes = [0.0]
    for ours, theirs in zip(task.decode(exact, 0.25), task.decode(found, 0.25), strict=True):
        sizes = np.tile(ours.corners[:, 2:] - ours.corners[:, :2], 2)
        changes += [
            *(abs(theirs.corners - ours.corners) / sizes).ravel(),
            *abs(theirs.scores / ours.scores - 1),
        ]
    return max(changes)


def check(task, outputs):
    outputs = {name: array.astype(np.float32) for name, array in outputs.items()}
    weights, rng = task.weights(outputs), np.random.default_rng(0)
    assert {name: w.shape for name, w in weights.items()} == {name: a.shape for name, a in outputs.items()}
    assert all(np.isfinite(w).all() and (w >= 0).all() for w in weights.values())
    # Errors that each have the same weighted size move the boxes by about that much, or by less.
    errors = {
        name: rng.choice([-1, 1], w.shape) * np.minimum(1e-3 / w.clip(1e-9), 0.02)
        for name, w in weights.items()
    }
    found = {name: outputs[name] + errors[name] for name in outputs}
    assert 2e-4 < change_in_boxes(task, outputs, found) < 2e-2
    shares = np.sort(np.concatenate([np.square(w).ravel() for w in weights.values()]))
    assert shares[-40:].sum() > 0.7 * shares.sum()


@pytest.mark.parametrize("name", TABLES)
def test_tables(name):
    outputs = test_detection.LAYOUTS[name]
    check(task_for(outputs), outputs)


@pytest.mark.parametrize("name", test_heads.CASES)
def test_heads_before_their_decoding(name):
    outputs, _ = test_heads.CASES[name](3)
    check(task_for(outputs, inputs=test_heads.IMAGE), outputs)


def test_a_sequences_rival_symbols_count_more_than_their_probabilities():
    logits = np.random.default_rng(0).normal(size=(1, 40, 30)).astype(np.float32) * 4
    chances = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    assert not Sequence("y", logits, time_first=False).weighs
    task = Sequence("y", chances, time_first=False)
    assert task.weighs == ["y"]
    # A change in a logit moves its probability in proportion to that probability.
    effects = task.weights({"y": chances})["y"] * chances
    winner, rival = (
        effects[(chances > low) & (chances < high)].mean() for low, high in ((0.5, 1), (0.01, 0.1))
    )
    assert 0.3 < rival / winner < 1
    assert effects[chances < 1e-7].max() < 1e-3 * winner
