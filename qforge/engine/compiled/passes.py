"""Elementwise work in one pass over memory, where torch takes four or more.

A kernel sees its tensors as flat memory. Rounding and counting give the very bits of plain torch.
"""

import math

import torch
from torch import Tensor

from qforge.engine.compiled.kernel import Kernel
from qforge.engine.compiled.language import FLOAT, INDEX, INT32, Array, Code, Number

PART = 1 << 14
"""The elements that a thread takes at a time. Fewer are not worth compiling a kernel for."""
_RUN, _SPARE_COUNTERS = 1024, 8


def suits(x: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    is_mapped = torch._C._are_functorch_transforms_active()  # under `vmap`, a tensor has no memory of its own
    return x.is_cpu and x.numel() >= PART and x.dtype == dtype and not (needs_gradient or is_mapped)


def flat(x: Tensor, like: Tensor) -> Tensor:
    """`x`, in the order in which the dense `like` lies in memory. It is copied only if its own differs."""
    strides = zip(like.shape, like.stride(), x.stride(), strict=True)
    if not all(size == 1 or wanted == actual for size, wanted, actual in strides):
        x = torch.empty_like(like, dtype=x.dtype).copy_(x)
    return x.as_strided([x.numel()], [1])


def parts_of(x: Tensor) -> int:
    return math.ceil(x.numel() / PART)


def mapped(kernel: Kernel, x: Tensor, dtype: torch.dtype, *numbers: float) -> Tensor:
    """What an elementwise kernel makes of `x`."""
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


@Kernel
def silu(code: Code, x: Array, y: Array) -> None:
    for i in code.share(x.shape[0], PART):
        y[i] = x[i] / (1 + (0 - x[i]).exp())


def histogram(values: Tensor, bins_per_unit: float, bins: int) -> Tensor:
    """The counts of `bins` bins on each side of zero, for a flat tensor."""
    counts = torch.zeros(torch.get_num_threads(), 2 * bins + _SPARE_COUNTERS, dtype=torch.int64)
    _count(len(counts), values.contiguous(), counts, bins_per_unit, float(bins))
    total = counts.sum(0)
    total[bins] = total[2 * bins :].sum()
    return total[: 2 * bins]


@Kernel
def _count(code: Code, values: Array, counts: Array, bins_per_unit: Number, bins: Number) -> None:
    """A Relu's zeros take turns on spare counters, as each would wait for the one before it."""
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
