"""Ops that interpolate an image at coordinates computed by the model."""

import math
from functools import reduce as fold
from itertools import product
from operator import add, mul

import numpy as np

from qforge.core.graph import attribute
from qforge.core.limits import Limit
from qforge.lowering.fixed_point import Result
from qforge.lowering.primitives import (
    Value,
    apply,
    cast,
    clamp,
    constant,
    cut,
    reduce,
    strides_of,
    take,
    transpose,
    view,
    where,
)
from qforge.lowering.rules import Method, Site, rule

Tap = tuple[Value, Value]
"""A whole coordinate along one axis, still as a float, and its weight."""
_CUBIC_A = -0.75


@rule("GridSample", Method.FLOAT)
def grid_sample(site: Site) -> Result:
    x, grid = site.real(0), site.real(1)
    batch, _, *sizes = x.shape
    grid = view(grid, (batch, math.prod(grid.shape[1:-1]), len(sizes)))
    # The grid lists its coordinates from the last axis to the first.
    taps = [_grid_taps(_column(grid, len(sizes) - 1 - axis), size, site) for axis, size in enumerate(sizes)]
    corners = _weighted_corners(x, constant(np.arange(batch).reshape(-1, 1, 1)), taps)
    return transpose(fold(add, corners), (1, 0, 2, 3))


def _grid_taps(normalized: Value, size: int, site: Site) -> list[Tap]:
    mode, padding = site.attribute("mode", "linear"), site.attribute("padding_mode", "zeros")
    if site.attribute("align_corners"):
        position, low, high = (normalized + 1) / 2 * (size - 1), 0.0, size - 1.0
    else:
        position, low, high = ((normalized + 1) * size - 1) / 2, -0.5, size - 0.5

    if mode == "nearest":
        taps = [(apply("round", position), constant(1, np.float32))]
    else:
        taps = _linear_taps(position) if mode == "linear" else _cubic_taps(position)
    if padding == "zeros":
        taps = [(index, where((index > -1) & (index < size), weight, 0)) for index, weight in taps]
    elif padding == "reflection" and size > 1:
        taps = [(_reflected(index, low, high), weight) for index, weight in taps]
    return taps


def _reflected(index: Value, low: float, high: float) -> Value:
    span = high - low
    return high - apply("abs", apply("remainder", apply("abs", index - low), 2 * span) - span)


def _linear_taps(position: Value) -> list[Tap]:
    before = apply("floor", position)
    return [(before, before + 1 - position), (before + 1, position - before)]


def _cubic_taps(position: Value) -> list[Tap]:
    def near(d: Value) -> Value:
        return (d * (_CUBIC_A + 2) - (_CUBIC_A + 3)) * d * d + 1

    def far(d: Value) -> Value:
        return ((d - 5) * d + 8) * d * _CUBIC_A - 4 * _CUBIC_A

    before = apply("floor", position)
    t = position - before
    return [(before - 1, far(t + 1)), (before, near(t)), (before + 1, near(1 - t)), (before + 2, far(2 - t))]


_FIXED_SAMPLING = Limit(
    "fixed-sampling",
    "with sampling_ratio 0, its work depends on the data",
    lambda node: bool(attribute(node, "sampling_ratio")),
)


@rule("RoiAlign", Method.FLOAT, "sampling_ratio above 0", limit=_FIXED_SAMPLING)
def roi_align(site: Site) -> Result:
    x, samples = site.real(0), site.attribute("sampling_ratio")
    count, channels, *bins = site.shape
    boxes = site.real(1) * site.attribute("spatial_scale", 1.0)
    half_pixel = site.attribute("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    if half_pixel:
        boxes = boxes - 0.5

    taps = []
    for axis, size in enumerate(x.shape[2:]):
        start = _column(boxes, 1 - axis)
        length = _column(boxes, 3 - axis) - start
        pitch = (length if half_pixel else apply("max", length, 1)) / bins[axis]
        position = start + pitch * ((np.arange(bins[axis] * samples) + 0.5) / samples)
        position = view(
            position, (count, bins[0] * samples, 1) if axis == 0 else (count, 1, bins[1] * samples)
        )
        outside = (position < -1) | (position > size)
        taps.append([(i, where(outside, 0, w)) for i, w in _linear_taps(clamp(position, 0, size - 1))])

    images = take(constant(np.arange(x.shape[0])), view(site[2], (count, 1, 1)))  # refuses a wrong index
    corners = _weighted_corners(x, images, taps)
    shape = (channels, count, bins[0], samples, bins[1], samples)
    if site.attribute("mode", "avg") == "avg":
        pooled = reduce("add", view(fold(add, corners), shape), (3, 5)) / samples**2
    else:
        pooled = reduce("max", view(fold(lambda a, b: apply("max", a, b), corners), shape), (3, 5))
    return transpose(pooled, (1, 0, 2, 3, 4, 5))


def _column(x: Value, index: int) -> Value:
    return cut(x, {-1: range(index, index + 1)})


def _weighted_corners(x: Value, images: Value, taps: list[list[Tap]]) -> list[Value]:
    """[channel, ...] for each combination of taps. A coordinate beyond the image reads its border."""
    batch, channels, *sizes = x.shape
    pixels = view(transpose(x, (1, 0, *range(2, x.rank))), (channels, batch * math.prod(sizes)))
    placed = [
        [(cast(clamp(index, 0, size - 1), np.int64) * stride, weight) for index, weight in axis_taps]
        for axis_taps, size, stride in zip(taps, sizes, strides_of(sizes), strict=True)
    ]
    corners = []
    for combination in product(*placed):
        offsets, weights = zip(*combination, strict=True)
        corners.append(take(pixels, fold(add, offsets, images * math.prod(sizes)), 1) * fold(mul, weights))
    return corners
