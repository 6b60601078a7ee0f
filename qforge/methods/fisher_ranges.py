"""The calibration method that clips each tensor where that costs the model's outputs least.

With g the gradient of a probe of the outputs, rounding to a scale s costs Σg²·s²/12, and clipping at t costs
(Σ g·(x − t))² over the values beyond t, for each sample. So a large value that decides a box is kept, and one
that nothing depends on is given up.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from qforge.core.plan import IntType
from qforge.engine.compiled import passes
from qforge.engine.compiled.kernel import Kernel
from qforge.engine.compiled.language import INDEX, INT32, Array, Code
from qforge.engine.device import upload
from qforge.quant.observers import HistogramObserver, register_observer

_DROPPED_BITS = 19  # low bits dropped from an FP32 number, which leaves 16 bins for each power of two
_BINS = 1 << (31 - _DROPPED_BITS)
_EDGES = (np.arange(_BINS, dtype=np.int32) << _DROPPED_BITS).view(np.float32)
_EDGES = _EDGES[np.isfinite(_EDGES)].astype(np.float64)
_RUN = 1024  # values whose bins the kernel finds at a time
_CAUTION = 4
"""The factor on the cost of clipping, since other samples will have larger values than these few."""
_BLIND_SHARE = 0.003
"""The weight of plain squared error, for values whose gradient is zero only while they are not clipped."""


@register_observer("Fisher")
class Fisher(HistogramObserver):
    reads = "observer.gradient_samples observer.candidates"
    weighs = True

    _weighed = False
    _squares: Tensor
    """Σg², over the values that are not exactly zero."""
    _clipping: Tensor
    """The cost of clipping at each of `_EDGES`: [the negative side and the positive, bins]."""

    def weigh(self, values: Tensor, gradient: Tensor) -> None:
        order = [0, *sorted(range(1, values.ndim), key=values.stride, reverse=True)]
        values, gradient = (each.permute(order).reshape(len(each), -1) for each in (values, gradient))
        sums, squares = _sum_gradients(values, gradient)
        sums = sums.view(-1, 2, _BINS)[..., : len(_EDGES) - 1].flip(-1).double()  # the outermost bin first
        # Σ g·(x − t) grows, as t moves inwards, by the bin's width for each gradient further out.
        rises = sums.cumsum(-1).sub_(sums, alpha=0.5) * _bin_widths(sums.device)
        clipping = rises.cumsum(-1).square_().sum(0).flip(-1)
        self._squares = self._squares + squares if self._weighed else squares
        self._clipping = self._clipping + clipping if self._weighed else clipping
        self._weighed = True

    def search(self, centres: np.ndarray, counts: np.ndarray, dtype: IntType) -> tuple[float, float]:
        shrinks = np.linspace(1, 0, self.settings.observer.candidates, endpoint=False)
        ends = np.outer([-self.low, self.high], shrinks)
        values, shares = centres[counts > 0].clip(self.low, self.high), counts[counts > 0] / counts.sum()
        costs = np.stack(
            [_squared_excess(-values, shares, ends[0]), _squared_excess(values, shares, ends[1])]
        )
        # Where no gradient arrives, as before an ArgMax, plain squared error decides.
        if self._weighed and 0 < (squares := float(self._squares)) < np.inf:
            sides = zip(ends, self._clipping.cpu().numpy() / squares, strict=True)
            measured = np.stack([np.interp(limits, _EDGES[:-1], side) for limits, side in sides])
            # Clipping more never costs less, and what the whole range clips cannot be helped.
            measured = np.maximum.accumulate((measured - measured[:, :1]).clip(0), 1)
            costs = _CAUTION * measured + _BLIND_SHARE * costs
        below, above = ends[0][:, None], ends[1]
        scales = (np.maximum(below, above) if dtype.signed else below + above) / dtype.qmax
        total = costs[0][:, None] + costs[1] + scales**2 / 12
        low, high = np.unravel_index(total.argmin(), total.shape)
        return -float(ends[0][low]), float(ends[1][high])


def _sum_gradients(values: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """For each sample, Σg over the values in each bin; and Σg² over all. Neither counts the zeros.

    Each zero adds nothing to a bin of its own, as a Relu's would otherwise all queue for one sum.
    """
    sums = gradient.new_zeros(len(values), 2 * _BINS)
    if passes.suits(values):
        squares = gradient.new_empty(len(values))
        _sum_one_sample(len(values), values, gradient, sums, squares)
        return sums, squares.sum()
    is_zero, apart = values == 0, torch.arange(values.shape[1], device=values.device) % _BINS
    bins = torch.where(is_zero, apart, (values.view(torch.int32) >> _DROPPED_BITS).add_(_BINS))
    gradient = gradient.masked_fill(is_zero, 0)
    return sums.scatter_add_(1, bins, gradient), gradient.square_().sum()


@Kernel
def _sum_one_sample(code: Code, values: Array, gradient: Array, sums: Array, squares: Array) -> None:
    bins, terms, total = code.scratch(_RUN, kind=INT32), code.scratch(_RUN), code.sum(code.zero)
    for first in code.range(0, values.shape[1], _RUN):
        length, own = (values.shape[1] - first).clamp(highest=_RUN), code.sum(code.zero)
        for i in code.range(0, length):
            value = values[code.part, first + i]
            place = (value.bits_as(INT32) // 2**_DROPPED_BITS + _BINS) % (2 * _BINS)
            bins[i] = value.equals(0).choose(i.to(INT32), place)
            terms[i] = term = value.equals(0).choose(0, gradient[code.part, first + i])
            own.add(term * term)
        total.add(own.total)
        for i in code.range(0, length):
            sums[code.part, bins[i].to(INDEX)] += terms[i]
    squares[code.part] = total.total


@cache
def _bin_widths(device: torch.device) -> Tensor:
    return upload(np.diff(_EDGES)[::-1].copy(), device)


def _squared_excess(values: np.ndarray, shares: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """For each limit, the mean square of what clipping there cuts off."""
    order = values.argsort()[::-1]
    values, shares = values[order], shares[order]
    beyond = np.searchsorted(-values, -limits)
    count, total, squares = (np.append(0, (shares * values**n).cumsum())[beyond] for n in range(3))
    return (squares - 2 * limits * total + limits**2 * count).clip(0)
