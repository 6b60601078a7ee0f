"""A better basis within each attention head, for its queries and keys, and for its values.

The scores are sums of products q·k, so any invertible T cancels out: (T⁻ᵀq)·(Tk) = q·k. The same holds for
the values and the projection after them. The keys and values also lose their means, which use up codes and
carry no information: the Softmax ignores the keys' mean, and the projection's bias gives back the values'.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qforge.core.graph import shape_of
from qforge.methods.bases import balancing, random_rotation
from qforge.quant.equalize.heads import Pair, Side, find_heads
from qforge.quant.graph_pass import GraphProblem

_DAMPING = 1e-2  # these covariances come from few samples
_WIDE = 16
_ROWS = 1024
_FEWEST_SAMPLES = 4


class _Moments(NamedTuple):
    mean: np.ndarray
    """[heads, size]"""
    products: np.ndarray
    """[heads, size, size], about zero."""


def rotate_heads(problem: GraphProblem) -> None:
    attentions = list(find_heads(problem.network))
    sides = []
    for scores, context in attentions:  # wide tensors have nothing to gain
        if scores and problem.input_bits(scores.reader) < _WIDE:
            sides += [scores.first, scores.second]
        if context and problem.input_bits(context.reader) < _WIDE:
            sides.append(context.first)
    moments = _measure(sides, problem)
    for scores, context in attentions:
        variance = None
        if scores and scores.first in moments and scores.second in moments:
            variance = _rotate_scores(scores, moments[scores.first], moments[scores.second], problem)
        if context and context.first in moments:
            # The values share one grid with the keys if one layer writes both.
            shares_grid = scores is not None and scores.first.layer is context.first.layer
            _rotate_values(context, moments[context.first], variance if shares_grid else None, problem)


def _rotate_scores(pair: Pair, keys: _Moments, queries: _Moments, problem: GraphProblem) -> float | None:
    """Returns the mean square of the new keys."""
    made = _centre(pair, keys, problem)
    if (bases := _bases(pair, made, queries.products)) is None:
        return None
    _mix_outputs(pair.first, bases, problem)
    _mix_outputs(pair.second, np.linalg.inv(bases).swapaxes(1, 2), problem)
    return _mean_square(bases, made)


def _rotate_values(pair: Pair, values: _Moments, variance: float | None, problem: GraphProblem) -> None:
    projection, channels = pair.second.layer, pair.second.channels
    made = _centre(pair, values, problem)
    if pair.may_shift:
        means = np.zeros(channels.size)
        means[channels] = values.mean
        problem.add_to_input(projection, means)
    weight = problem.constant(projection, 1)
    columns = weight[:, channels].swapaxes(0, 1)
    if (bases := _bases(pair, made, columns.swapaxes(1, 2) @ columns)) is None:
        return
    bases *= math.sqrt((variance or made.diagonal(0, 1, 2).mean()) / _mean_square(bases, made))
    _mix_outputs(pair.first, bases, problem)
    weight[:, channels] = (columns @ np.linalg.inv(bases).astype(np.float32)).swapaxes(0, 1)


def _centre(pair: Pair, moments: _Moments, problem: GraphProblem) -> np.ndarray:
    """Takes the mean out of the pair's first side where that is exact. Returns its products afterwards."""
    if not pair.may_shift:
        return moments.products
    problem.changed_regions.add(pair)
    problem.bias(pair.first.layer)[pair.first.channels] -= moments.mean
    return moments.products - moments.mean[:, :, None] * moments.mean[:, None, :]


def _bases(pair: Pair, made: np.ndarray, read: np.ndarray) -> np.ndarray | None:
    """T for each head; the same for heads that share their first side. None if a side is all zeros."""
    made, read = made.astype(np.float64), read.astype(np.float64)
    if not all(np.all(gram.trace(0, 1, 2) > 1e-12 * gram.trace(0, 1, 2).max()) for gram in (made, read)):
        return None
    owners, rotation = pair.first.channels[:, 0], random_rotation(made.shape[1])
    return np.stack(
        [
            rotation @ balancing(own, read[owners == owner].mean(0), _DAMPING)
            for own, owner in zip(made, owners, strict=True)
        ]
    )


def _mix_outputs(side: Side, bases: np.ndarray, problem: GraphProblem) -> None:
    problem.changed_regions.add(side)
    for data in (problem.constant(side.layer, 1), problem.bias(side.layer)[:, None]):
        data[side.channels] = bases.astype(np.float32) @ data[side.channels]


def _mean_square(bases: np.ndarray, products: np.ndarray) -> float:
    return float((bases @ products * bases).sum(2).mean())


def _measure(sides: list[Side], problem: GraphProblem) -> dict[Side, _Moments]:
    """Only for the sides that have at least twice as many rows as a head has channels."""
    if not sides:
        return {}

    def sums(value: ir.Value, samples: Tensor) -> dict[Side, Tensor]:
        """With a column of ones beside each head, its products hold its sums and their count too."""
        own = [side for side in sides if side.layer is value.producer()]
        heads = (samples.flatten(0, 1)[:, side.channels].transpose(0, 1).double() for side in own)
        padded = (torch.nn.functional.pad(each, (0, 1), value=1) for each in heads)
        return {side: each.mT @ each for side, each in zip(own, padded, strict=True)}

    tensors = dict.fromkeys((side.layer.outputs[0] for side in sides), -1)
    rows = max(math.prod(shape_of(value)[:-1]) for value in tensors)
    batches = problem.observe(tensors, sums, max(_FEWEST_SAMPLES, _ROWS // rows))
    moments = {}
    for side in sides:
        total = torch.stack([batch[side] for batch in batches[side.layer.outputs[0]]]).sum(0).cpu().numpy()
        if (count := total[0, -1, -1]) >= 2 * side.channels.shape[1] and np.isfinite(total).all():
            moments[side] = _Moments(total[:, :-1, -1] / count, total[:, :-1, :-1] / count)
    return moments
