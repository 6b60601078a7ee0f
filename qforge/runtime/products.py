"""The kernels that multiply and accumulate, and the sliding window that they share with pooling.

Integer results are exact: `bound` is a proven limit on every partial sum, so BLAS may add in any
order in a float type that holds such integers. Float results are summed in float64, in index order.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qforge.runtime.program import Tensor

_ALL = slice(None)
_MOST_PATCH_ELEMENTS = 1 << 23  # a convolution unfolds its input in bands of this size
_MOST_PADDING = 4096


def windows(
    x: np.ndarray,
    fill: float,
    positions: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    spacing: Sequence[int],
) -> np.ndarray:
    """A view [N, C, *positions, *kernel] of x [N, C, ...], in which all that is not x reads as `fill`.

    On each axis, element i lies at pad + i · spacing, and tap k of window p at p · stride + k · dilation.
    """
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    extents = [(n - 1) * s + span for n, s, span in zip(positions, strides, spans, strict=True)]
    if min(*kernel, *strides, *dilations, *spacing) < 1:
        raise ValueError("a window's sizes and steps must be positive")
    if math.prod(extents) > _MOST_PADDING * max(math.prod(x.shape[2:]), 1024):
        raise ValueError(f"padding would make its input over {_MOST_PADDING} times larger")
    sources, targets = [_ALL, _ALL], [_ALL, _ALL]
    for size, extent, pad, step in zip(x.shape[2:], extents, pads, spacing, strict=True):
        first = max(0, -(pad // step))
        end = max(first, min(size, -((pad - extent) // step)))
        sources.append(slice(first, end))
        targets.append(slice(pad + first * step, pad + end * step, step))
    padded = np.full((*x.shape[:2], *extents), fill, x.dtype)
    padded[tuple(targets)] = x[tuple(sources)]
    view = sliding_window_view(padded, spans, axis=tuple(range(2, x.ndim)))  # type: ignore[call-overload]
    return view[tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))]


def conv(
    out: Tensor,
    x: np.ndarray,
    x_zero: np.ndarray,
    weight: np.ndarray,
    weight_zero: np.ndarray,
    *,
    bound: int | None,
    groups: int,
    **geometry: Sequence[int],
) -> np.ndarray:
    """Σ (x − x_zero)(weight − weight_zero) for weight [M, C / groups, *kernel]. Padding is `x_zero`."""
    rank = x.ndim - 2
    patches = windows(_centred(x, x_zero, bound), 0, out.shape[2:], weight.shape[2:], **geometry)
    patches = patches.transpose(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    depth = math.prod(weight.shape[1:])
    filters = _centred(weight, weight_zero, bound).reshape(groups, -1, depth)
    result = np.empty(out.shape, out.dtype)
    rows = max(1, _MOST_PATCH_ELEMENTS * out.shape[2] // patches.size)
    for start in range(0, out.shape[2], rows):
        band = slice(start, start + rows)
        columns = patches[(_ALL,) * (2 + rank) + (band,)].reshape(len(x), groups, depth, -1)
        result[:, :, band] = _product(filters, columns, bound).reshape(result[:, :, band].shape)
    return result


def matmul(
    out: Tensor, a: np.ndarray, a_zero: np.ndarray, b: np.ndarray, b_zero: np.ndarray, *, bound: int | None
) -> np.ndarray:
    """Σ (a − a_zero)(b − b_zero) for a [..., M, K] and b [..., N, K]."""
    return _product(_centred(a, a_zero, bound), _centred(b, b_zero, bound).swapaxes(-1, -2), bound)


def _centred(x: np.ndarray, zero: np.ndarray, bound: int | None) -> np.ndarray:
    """x − zero in the fastest type that holds the sums."""
    if bound is None:
        centred = x.astype(np.float64)
    else:
        centred = x.astype(np.float32 if bound <= 2**24 else np.float64 if bound <= 2**53 else np.int64)
    if zero.any():
        centred -= zero.astype(centred.dtype)
    return centred


def _product(a: np.ndarray, b: np.ndarray, bound: int | None) -> np.ndarray:
    if bound is not None:
        return a @ b
    b = np.ascontiguousarray(b)
    total = np.zeros(np.broadcast_shapes((*a.shape[:-1], 1), (*b.shape[:-2], 1, b.shape[-1])))
    for k in range(a.shape[-1]):
        total += a[..., k, None] * b[..., k, None, :]
    return total
