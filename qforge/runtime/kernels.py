"""The primitives of the integer graph. Each kernel here is the definition of its op, bit for bit.

A kernel takes the description of its output, then the op's inputs, then its attributes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from qforge.core.errors import UserError
from qforge.runtime.elementwise import FUNCTIONS, cast
from qforge.runtime.products import conv, matmul, windows
from qforge.runtime.program import Tensor

_FOLDS: dict[str, np.ufunc] = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}


def view(out: Tensor, x: np.ndarray) -> np.ndarray:
    """The same bytes in another shape."""
    return x.reshape(out.shape)


def strided(out: Tensor, x: np.ndarray, *, start: int, strides: Sequence[int]) -> np.ndarray:
    """out[i, j, ...] = x.flat[start + i · strides[0] + j · strides[1] + ...]"""
    if 0 in out.shape:
        return np.empty(out.shape, out.dtype)
    reaches = [(size - 1) * stride for size, stride in zip(out.shape, strides, strict=True)]
    if start + sum(r for r in reaches if r < 0) < 0 or start + sum(r for r in reaches if r > 0) >= x.size:
        raise UserError("a strided copy reaches outside its tensor")  # NumPy would not notice
    return as_strided(np.ravel(x)[start:], out.shape, [stride * x.itemsize for stride in strides]).copy()


def concat(out: Tensor, *parts: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate(parts, axis)


def take(out: Tensor, x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    """The slices of x at `indices`; a negative index counts from the end."""
    size = x.shape[axis]
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise UserError(f"the index {indices[outside].flat[0]} is outside an axis of {size}")
    return np.take(x, indices, axis)


def scatter(
    out: Tensor, x: np.ndarray, places: np.ndarray, updates: np.ndarray, *, function: str | None
) -> np.ndarray:
    """A copy of x in which, in order, each update replaces x.flat[place] or is folded into it."""
    result = x.flatten()
    if function is None:
        result[places] = updates
    else:
        _FOLDS[function].at(result, places, updates)
    return result.reshape(out.shape)


def lookup(out: Tensor, codes: np.ndarray, table: np.ndarray, *, first: int) -> np.ndarray:
    """table[code − first]"""
    return table[codes.astype(np.intp) - first]


def map_(out: Tensor, *operands: np.ndarray, function: str) -> np.ndarray:
    return FUNCTIONS[function](*operands)


def requantize(
    out: Tensor, offset: np.ndarray, divisor: np.ndarray, *terms: np.ndarray, low: int, high: int
) -> np.ndarray:
    """(offset + Σ x · multiplier) / divisor in int64, ties to even; plus the zero point; clamped.

    `terms` are pairs of x and multiplier. But for averages, the divisor is a stored power of two: a shift.
    """
    total = offset
    for x, multiplier in zip(terms[::2], terms[1::2], strict=True):
        total = np.multiply(x, multiplier, dtype=np.int64) + total
    quotient, rest = np.divmod(total, divisor)
    quotient += 2 * rest + (quotient & 1) > divisor
    return np.clip(quotient + out.zero_point, low, high)


def pool(
    out: Tensor, x: np.ndarray, fill: np.ndarray, *, function: str, **geometry: Sequence[int]
) -> np.ndarray:
    """Folds each window, in which padding reads as `fill`."""
    patches = windows(x, fill.item(), out.shape[2:], spacing=[1] * (x.ndim - 2), **geometry)
    first, *others = np.ndindex(*geometry["kernel"])
    total = patches[..., *first].astype(_folding_type(out))
    for tap in others:
        _FOLDS[function](total, patches[..., *tap], out=total)
    return total


def reduce(out: Tensor, x: np.ndarray, *, function: str, axis: int) -> np.ndarray:
    """Folds one axis, which stays with size 1."""
    if out.dtype.kind == "f" and function in ("add", "multiply"):  # NumPy's own order is not the index order
        return np.take(scan(out, x, function=function, axis=axis), [-1], axis)
    return _FOLDS[function].reduce(x, axis, out.dtype, keepdims=True)


def scan(out: Tensor, x: np.ndarray, *, function: str, axis: int) -> np.ndarray:
    """The running fold along an axis."""
    return _FOLDS[function].accumulate(x, axis, _folding_type(out))


def rank(out: Tensor, x: np.ndarray, *, axis: int, largest: bool) -> np.ndarray:
    """Where the largest or smallest elements along an axis are, in order. Of equals, the earlier wins."""
    if largest:
        x = -x if x.dtype.kind == "f" else ~x
    return np.take(np.argsort(x, axis, kind="stable"), range(out.shape[axis]), axis)


def _folding_type(out: Tensor) -> np.dtype:
    return np.dtype(np.float64) if out.dtype.kind == "f" else out.dtype


KERNELS: dict[str, Callable[..., np.ndarray]] = {
    "view": view,
    "strided": strided,
    "concat": concat,
    "take": take,
    "scatter": scatter,
    "lookup": lookup,
    "map": map_,
    "requantize": requantize,
    "conv": conv,
    "matmul": matmul,
    "pool": pool,
    "reduce": reduce,
    "scan": scan,
    "rank": rank,
}


def execute(
    kind: str, out: Tensor, inputs: Sequence[np.ndarray], attributes: Mapping[str, Any]
) -> np.ndarray:
    """Runs one primitive. Infinities and NaN are results like any other."""
    with np.errstate(all="ignore"):
        result = np.asarray(KERNELS[kind](out, *inputs, **attributes))
        # A matrix product's floats are exact integers that fit, so they need none of the care of `cast`.
        return cast(result, out.dtype) if kind == "map" else result.astype(out.dtype, copy=False)
