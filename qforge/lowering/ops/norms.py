"""Softmax and the normalizations: a statistic of each row, then one rounding division by it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qforge.lowering.fixed_point import Accumulator, Result, Term, centred, peak_of, real
from qforge.lowering.ops.reductions import count_of
from qforge.lowering.primitives import Value, apply, cast, constant, emit, equal, lookup, reduce, view, where
from qforge.lowering.rules import Method, Site, rule

_EXP_ONE = 1 << 30  # exp(0) in Softmax's table
_SQUARES_BITS = 61


@rule("Softmax", Method.INTEGER)
def softmax(site: Site) -> Result:
    x, axis = site[0], site.attribute("axis", -1)
    largest = reduce("max", x, [axis])
    if x.grid is None:
        powers = apply("exp", x - largest)
        return powers / reduce("add", powers, [axis])
    gaps = constant(np.arange(1 << x.grid.dtype.bits), np.float32)
    table = cast(apply("round", apply("exp", gaps * -x.grid.scale) * _EXP_ONE), np.int32)
    powers = lookup(cast(largest, np.int32) - cast(x, np.int32), table, first=0)
    total = reduce("add", powers, [axis], np.int64)
    return Accumulator([Term(powers, 1.0, _EXP_ONE)], divisor=total, divisor_peak=x.shape[axis] * _EXP_ONE)


@rule("LogSoftmax", Method.FLOAT)
def log_softmax(site: Site) -> Result:
    x, axes = site.real(0), [site.attribute("axis", -1)]
    x = x - reduce("max", x, axes)
    return x - apply("log", reduce("add", apply("exp", x), axes))


@rule("LpNormalization", Method.FLOAT)
def lp_normalization(site: Site) -> Result:
    x, axes = site.real(0), [site.attribute("axis", -1)]
    if site.attribute("p", 2) == 1:
        length = reduce("add", apply("abs", x), axes)
    else:
        length = apply("sqrt", reduce("add", x * x, axes))
    return where(equal(length, 0), 0, x / length)


@rule("LRN", Method.FLOAT)
def local_response_normalization(site: Site) -> Result:
    x, size = site.real(0), site.attribute("size")
    squares = view(x * x, (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    window: dict[str, Any] = {"kernel": [size, 1], "pads": [(size - 1) // 2, 0]}
    window |= {"strides": [1, 1], "dilations": [1, 1]}
    total = emit("pool", [squares, constant(0, x.dtype)], squares.shape, x.dtype, function="add", **window)
    energy = view(total, x.shape) * (site.attribute("alpha", 1e-4) / size) + site.attribute("bias", 1.0)
    return x / apply("power", energy, site.attribute("beta", 0.75))


@rule("LayerNormalization RMSNormalization", Method.INTEGER, outputs=None)
def layer_normalization(site: Site) -> list[Result]:
    x = site[0]
    axes = range(site.attribute("axis", -1) % x.rank, x.rank)
    shift = site.real(2) if site.has(2) else constant(0, np.float32)
    centre = site.node.op_type == "LayerNormalization"
    epsilon = site.attribute("epsilon", 1e-5)
    mean, deviation = _moments(real(x), axes, epsilon, centre)
    return [_normalize(x, axes, site.real(1), shift, epsilon, centre), mean, 1 / deviation]


@rule("GroupNormalization InstanceNormalization", Method.INTEGER)
def group_normalization(site: Site) -> Result:
    batch, channels, *image = site.shape
    groups = site.attribute("num_groups", channels)
    x = view(site[0], (batch, groups, channels // groups, math.prod(image)))
    gain, shift = (view(site.real(index), (groups, channels // groups, 1)) for index in (1, 2))
    return _normalize(x, (2, 3), gain, shift, site.attribute("epsilon", 1e-5), centre=True)


def _normalize(
    x: Value, axes: Sequence[int], gain: Value, shift: Value, epsilon: float, centre: bool
) -> Result:
    """gain · (x − mean) / √(variance + epsilon) + shift"""
    count = count_of(x, axes)
    if x.grid is not None and gain.data is not None and shift.data is not None:
        # With sums in place of means, deviations are `count` times too large, and whole.
        peak = count * peak_of(x)
        floor = epsilon * (count / float(x.grid.scale)) ** 2
        spare_bits = math.floor((_SQUARES_BITS - math.log2(peak**2 + floor)) / 2)
        if spare_bits >= 0:  # else the sum of squares could overflow
            # A mean takes any offset out again. From the middle, even a 16-bit code's square fits in 32 bits.
            is_wide = centre and x.grid.dtype.bits > 8 and not x.grid.dtype.signed
            codes = replace(x, grid=replace(x.grid, zero_point=x.grid.dtype.qmax // 2)) if is_wide else x
            from_zero = centred(codes, max(2 * peak, peak_of(codes) ** 2))
            squares = reduce("add", from_zero * from_zero, axes, np.int64) * count
            deviations = from_zero * count
            if centre:
                total = reduce("add", from_zero, axes)
                deviations = deviations - total
                squares = squares - cast(total, np.int64) * cast(total, np.int64)
            spread = apply("sqrt", squares * 4**spare_bits + max(1, round(floor * 4**spare_bits)))
            spread_peak = 2 ** (_SQUARES_BITS / 2)
            terms = [
                Term(deviations, gain.data.astype(np.float64) * 2**spare_bits, 2 * peak),
                Term(spread, shift.data, spread_peak),
            ]
            return Accumulator(terms, divisor=spread, divisor_peak=spread_peak)

    x = real(x)
    mean, deviation = _moments(x, axes, epsilon, centre)
    return (x - mean) / deviation * gain + shift


def _moments(x: Value, axes: Sequence[int], epsilon: float, centre: bool) -> tuple[Value, Value]:
    """In float: the mean, or 0 if x is not to be centred, and the root mean square around it."""
    count = count_of(x, axes)
    mean = reduce("add", x, axes) / count if centre else constant(0, x.dtype)
    x = x - mean
    return mean, apply("sqrt", reduce("add", x * x, axes) / count + epsilon)
