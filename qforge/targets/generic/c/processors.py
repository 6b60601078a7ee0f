"""The steps of `qforge.runtime.processors` in terms of the primitives, so that C needs no more kernels."""

from typing import assert_never

import numpy as np

from qforge.lowering.primitives import (
    Value,
    along,
    apply,
    cast,
    clamp,
    concat,
    constant,
    cut,
    expand,
    take,
    transpose,
    view,
    where,
    with_size,
)
from qforge.runtime import processors
from qforge.runtime.processors import Chain, Step


def processed(x: Value, chain: Chain | None) -> Value:
    for step in chain.steps if chain else ():
        x = _apply(step, x)
    return x


def _apply(step: Step, x: Value) -> Value:
    match step:
        case processors.YuvToColor():
            y, u, v = (cast(plane, np.float32) for plane in _yuv_planes(x, step.packing))
            from_y, from_u, from_v, bias = np.array(step.matrix, np.float32).reshape(-1, 4).T
            color = apply("round", y * from_y + u * from_u + v * from_v + bias)
            return where(color < 0, 0, apply("min", color, 255))
        case processors.Demosaic():
            return _demosaic(x, step.bgr)
        case processors.Transpose():
            return transpose(x, step.perm)
        case processors.Trim():
            ends = zip(step.amounts[0::2], step.amounts[1::2], x.shape, strict=True)
            return cut(x, {axis: range(start, size - end) for axis, (start, end, size) in enumerate(ends)})
        case processors.Pad():
            fill = np.array(step.value).astype(x.dtype)
            for axis, amounts in enumerate(np.reshape(step.amounts, (-1, 2)).tolist()):
                before, after = (constant(np.full(with_size(x.shape, axis, n), fill)) for n in amounts)
                x = concat([before, x, after], axis)
            return x
        case processors.Dequantize():
            return cast(cast(x, np.int64) - step.zero_point, np.float32) * step.scale
        case processors.Normalize():
            mean, std = (np.reshape(values, along(step.axis, x.rank)) for values in (step.mean, step.std))
            return (cast(x, np.float32) - mean) / std
        case processors.Quantize():
            return apply("round", cast(x, np.float32) / step.scale) + step.zero_point
        case processors.Cast():
            return _saturated(x, np.dtype(step.dtype))
        case _:
            assert_never(step)


def _saturated(x: Value, dtype: np.dtype) -> Value:
    if dtype.kind not in "iu" or x.dtype.kind == "b" or x.dtype == dtype:
        return cast(x, dtype)
    limits = np.iinfo(dtype)
    if x.dtype.kind in "iu":
        own = np.iinfo(x.dtype)
        return cast(clamp(x, max(limits.min, own.min), min(limits.max, own.max)), dtype)
    if dtype.itemsize == 8:
        x = apply("min", cast(x, np.float64), np.nextafter(float(limits.max + 1), 0))
    return cast(apply("round", x), dtype)


def _yuv_planes(x: Value, packing: str) -> tuple[Value, Value, Value]:
    """Y, U and V, each [N, H, W, 1]."""
    if packing in ("YUV420SP", "YVU420SP"):
        height = x.shape[1] * 2 // 3
        luma, chroma = cut(x, {1: range(height)}), _doubled(cut(x, {1: range(height, x.shape[1])}), 1)
    else:
        luma, chroma = (cut(x, {3: range(i, i + 1)}) for i in ((0, 1) if packing == "YUYV422" else (1, 0)))
    first, second = (_doubled(cut(chroma, {2: range(start, x.shape[2], 2)}), 2) for start in (0, 1))
    return (luma, second, first) if packing == "YVU420SP" else (luma, first, second)


def _doubled(x: Value, axis: int) -> Value:
    """Each element along an axis twice."""
    single = (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :])
    pairs = expand(view(x, single), with_size(single, axis + 1, 2))
    return view(pairs, with_size(x.shape, axis, 2 * x.shape[axis]))


def _demosaic(x: Value, bgr: bool) -> Value:
    _, height, width, _ = x.shape

    def total(*moves: tuple[int, int]) -> Value:
        """The sum of these neighbours of each pixel that is not on the border."""
        parts = [
            cut(x, {1: range(1 + dy, height - 1 + dy), 2: range(1 + dx, width - 1 + dx)}) for dy, dx in moves
        ]
        first, *others = (cast(part, np.int32) for part in parts)
        return sum(others, first)

    own, row, column = total((0, 0)), total((0, -1), (0, 1)), total((-1, 0), (1, 0))
    beside, above, around = (row + 1) / 2, (column + 1) / 2, (row + column + 2) / 4
    diagonal = (total((-1, -1), (-1, 1), (1, -1), (1, 1)) + 2) / 4
    red_row = constant(np.arange(1, height - 1).reshape(-1, 1, 1) % 2, bool)
    red_column = constant(np.arange(1, width - 1).reshape(-1, 1) % 2, bool)

    def by_site(on_blue: Value, beside_blue: Value, beside_red: Value, on_red: Value) -> Value:
        lower, upper = where(red_column, on_red, beside_red), where(red_column, beside_blue, on_blue)
        return cast(where(red_row, lower, upper), x.dtype)

    blue, green = by_site(own, beside, above, diagonal), by_site(around, own, own, around)
    red = by_site(diagonal, above, beside, own)
    color = concat([blue, green, red] if bgr else [red, green, blue], 3)
    for axis, size in ((1, height), (2, width)):
        color = take(color, np.clip(np.arange(size) - 1, 0, size - 3), axis)
    return color
