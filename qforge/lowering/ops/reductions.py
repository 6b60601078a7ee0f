"""Ops that fold or rank along axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from qforge.core.graph import shape_of
from qforge.core.limits import Limit
from qforge.lowering.fixed_point import Accumulator, Result, Term, centred, peak_of
from qforge.lowering.ops.indexing import take_along
from qforge.lowering.primitives import (
    Value,
    apply,
    concat,
    constant,
    cut,
    emit,
    expand,
    flip,
    integer_type,
    rank,
    reduce,
    with_size,
)
from qforge.lowering.rules import Method, Site, rule


def count_of(x: Value, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def total_of(x: Value, axes: Sequence[int]) -> Result:
    if x.grid is None:
        return reduce("add", x, axes)
    count = count_of(x, axes)
    total = reduce("add", x, axes, integer_type(count << x.grid.dtype.bits))
    return Accumulator([Term(total, float(x.grid.scale), count * peak_of(x), count * int(x.grid.zero_point))])


def mean_of(x: Value, axes: Sequence[int]) -> Result:
    total, count = total_of(x, axes), count_of(x, axes)
    if isinstance(total, Value):
        return total / count
    return replace(total, divisor=constant(count), divisor_peak=count)


def _axes(site: Site) -> Sequence[int]:
    dimensions = site[0].rank
    if site.node.op_type.startswith("Global"):
        return range(2, dimensions)
    return site.constant(1, [] if site.attribute("noop_with_empty_axes") else range(dimensions))


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    largest = apply("max", reduce("max", x, axes), float(np.finfo(np.float32).min))
    return apply("log", reduce("add", apply("exp", x - largest), axes)) + largest


Reduction = Callable[[Value, Sequence[int]], Result]
_ON_CODES: dict[str, Reduction] = {
    "ReduceSum": total_of,
    "ReduceMean": mean_of,
    "GlobalAveragePool": mean_of,
    "ReduceMax": lambda x, axes: reduce("max", x, axes),
    "GlobalMaxPool": lambda x, axes: reduce("max", x, axes),
    "ReduceMin": lambda x, axes: reduce("min", x, axes),
}
_ON_FLOATS: dict[str, Reduction] = {
    "ReduceProd": lambda x, axes: reduce("multiply", x, axes),
    "ReduceL1": lambda x, axes: reduce("add", apply("abs", x), axes),
    "ReduceL2": lambda x, axes: apply("sqrt", reduce("add", x * x, axes)),
    "ReduceSumSquare": lambda x, axes: reduce("add", x * x, axes),
    "ReduceLogSum": lambda x, axes: apply("log", reduce("add", x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


_NOT_EMPTY = Limit("not-empty", "its input has no elements", lambda node: 0 not in shape_of(node.inputs[0]))


@rule(" ".join(_ON_CODES), Method.INTEGER, constants=[1], limit=_NOT_EMPTY)
def reduce_codes(site: Site) -> Result:
    return _ON_CODES[site.node.op_type](site[0], _axes(site))


@rule(" ".join(_ON_FLOATS), Method.FLOAT, constants=[1], limit=_NOT_EMPTY)
def reduce_floats(site: Site) -> Result:
    return _ON_FLOATS[site.node.op_type](site.real(0), _axes(site))


@rule("CumSum", Method.INTEGER, constants=[1])
def cumulative_sum(site: Site) -> Result:
    x = site[0]
    axis = int(np.ravel(site.constant(1))[0]) % x.rank
    size = x.shape[axis]
    peak = size * peak_of(x) if x.grid else 0
    mirrored = [axis] if site.attribute("reverse") else []
    steps = flip(centred(x, peak) if x.grid else x, *mirrored)
    if site.attribute("exclusive"):
        nothing = expand(constant(0, steps.dtype), with_size(x.shape, axis, 1))
        steps = concat([nothing, cut(steps, {axis: range(size - 1)})], axis)
    total = flip(emit("scan", [steps], x.shape, steps.dtype, function="add", axis=axis), *mirrored)
    return Accumulator([Term(total, float(x.grid.scale), peak)]) if x.grid else total


@rule("ArgMax ArgMin", Method.INTEGER)
def position_of_extreme(site: Site) -> Result:
    x, axis, largest = site[0], site.attribute("axis", 0), site.node.op_type == "ArgMax"
    if site.attribute("select_last_index"):
        return (x.shape[axis] - 1) - rank(flip(x, axis), axis, 1, largest)
    return rank(x, axis, 1, largest)


@rule("TopK", Method.INTEGER, outputs=None)
def top_k(site: Site) -> list[Result]:
    x, axis = site[0], site.attribute("axis", -1)
    indices = rank(x, axis, site.shape[axis], bool(site.attribute("largest", 1)))
    return [take_along(x, indices, axis), indices]
