"""Elementwise work in one pass over memory, where torch takes four or more.

A kernel sees its tensors as flat memory. Rounding and counting give exactly the same bits as plain torch.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qforge.engine.compiled.kernel import Kernel
from qforge.engine.compiled.language import FLOAT, INDEX, INT32, Array, Code, Number

PART = 1 << 14
"""The elements that a thread takes at a time. Fewer are not worth compiling a kernel for."""
_RUN, _SPARE_COUNTERS, _SIDE = 1024, 8, 64


def is_plain(x: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether a kernel can read it. Under `vmap`, a tensor has no memory of its own."""
    return x.is_cpu and x.dtype == dtype and not torch._C._are_functorch_transforms_active()


def suits(x: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    return x.numel() >= PART and is_plain(x, dtype) and not (x.requires_grad and torch.is_grad_enabled())


def flat(x: Tensor, like: Tensor) -> Tensor:
    """`x`, in the order in which the dense `like` lies in memory. It is copied only if its own differs."""
    strides = zip(like.shape, like.stride(), x.stride(), strict=True)
    if not all(size == 1 or wanted == actual for size, wanted, actual in strides):
        x = torch.empty_like(like, dtype=x.dtype).copy_(x)
    return x.as_strided([x.numel()], [1])


def parts_of(x: Tensor) -> int:
    return math.ceil(x.numel() / PART)


def mapped(kernel: Kernel, x: Tensor, dtype: torch.dtype, *numbers: float) -> Tensor:
    """Applies an elementwise kernel to `x`."""
    y = torch.empty_like(x, dtype=dtype)
    kernel(parts_of(x), flat(x, y), flat(y, y), *map(float, numbers))
    return y


@Kernel
def encoding(code: Code, x: Array, codes: Array, scale: Number, offset: Number) -> None:
    for i in code.share(x.shape[0], PART):
        codes[i] = (x[i] / scale).round() - offset


@Kernel
def decoding(code: Code, codes: Array, y: Array, scale: Number, offset: Number) -> None:
    for i in code.share(codes.shape[0], PART):
        y[i] = (codes[i].to(FLOAT) + offset) * scale


def silu(x: Tensor) -> Tensor:
    return _Silu.apply(x) if x.numel() >= PART and is_plain(x) else torch.nn.functional.silu(x)


class _Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return mapped(_silu, x, x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        result = torch.empty_like(x := ctx.saved_tensors[0])
        _silu_backward(parts_of(x), *(flat(each, result) for each in (grad, x, result)))
        return result


@Kernel
def _silu(code: Code, x: Array, y: Array) -> None:
    for i in code.share(x.shape[0], PART):
        y[i] = x[i] / (1 + (0 - x[i]).exp())


@Kernel
def _silu_backward(code: Code, grad: Array, x: Array, result: Array) -> None:
    for i in code.share(x.shape[0], PART):
        gate = 1 / (1 + (0 - x[i]).exp())
        result[i] = grad[i] * gate * (1 + x[i] * (1 - gate))


def by_rows(matrices: Tensor) -> Tensor:
    """`contiguous` for one or more matrices on the CPU, where torch's is slow if they lie by columns."""
    if not matrices.is_cpu:
        return matrices
    if matrices.stride(-1) == 1 or not suits(matrices):
        return matrices.contiguous()
    given = matrices[None] if matrices.ndim == 2 else matrices
    copy = given.new_empty(given.shape)
    _copy_in_squares(len(copy) * math.ceil(copy.shape[2] / _SIDE), given, copy)
    return copy.view(matrices.shape)


@Kernel
def _copy_in_squares(code: Code, x: Array, y: Array) -> None:
    """A part is `_SIDE` columns. The spare one keeps a square from sharing a few sets of the cache."""
    matrices, rows, columns = y.shape
    p, left = code.part % matrices, code.part // matrices * _SIDE
    width, square = (columns - left).clamp(highest=_SIDE), code.scratch(_SIDE, _SIDE + 1)
    for top in code.range(0, rows, _SIDE):
        height = (rows - top).clamp(highest=_SIDE)
        for j in code.range(0, width):
            for i in code.range(0, height):
                square[i, j] = x[p, top + i, left + j]
        for i in code.range(0, height):
            for j in code.range(0, width):
                y[p, top + i, left + j] = square[i, j]


def histogram(values: Tensor, bins_per_unit: float, bins: int) -> Tensor:
    """The counts of `bins` bins on each side of zero, for a flat tensor."""
    counts = torch.zeros(torch.get_num_threads(), 2 * bins + _SPARE_COUNTERS, dtype=torch.int64)
    _count(len(counts), values.contiguous(), counts, bins_per_unit, float(bins))
    total = counts.sum(0)
    total[bins] = total[2 * bins :].sum()
    return total[: 2 * bins]


@Kernel
def _count(code: Code, values: Array, counts: Array, bins_per_unit: Number, bins: Number) -> None:
    """A Relu's zeros are spread over spare counters, as increments of one counter wait for each other."""
    places = code.scratch(_RUN, kind=INT32)
    for run in code.share(
        (values.shape[0] + _RUN - 1) // _RUN, values.shape[0] // (_RUN * counts.shape[0]) + 1
    ):
        length = (values.shape[0] - run * _RUN).clamp(highest=_RUN)
        for i in code.range(0, length):
            place = (values[run * _RUN + i] * bins_per_unit).floor()
            inside = (place > -1 - bins) & (place < bins)
            spare = (2 * bins).to(INT32) + i.to(INT32) % _SPARE_COUNTERS
            places[i] = (inside & (abs(place) > 0)).choose((place + bins).to(INT32), spare)
        for i in code.range(0, length):
            counts[code.part, places[i].to(INDEX)] += 1
