"""Layers with weights, and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qforge.core.graph import name_of
from qforge.core.pooling import divisors
from qforge.lowering.fixed_point import Accumulator, Result, Term, peak_of, real
from qforge.lowering.primitives import (
    Value,
    along,
    cast,
    constant,
    emit,
    flip,
    integer_type,
    transpose,
    view,
    with_size,
)
from qforge.lowering.rules import Method, Site, rule


@dataclass(frozen=True)
class _Filters:
    """Weights laid out [output channel, ...]. If they are codes, each channel has a scale and zero point."""

    weight: Value
    scale: np.ndarray | None
    zero: np.ndarray
    bias: Value | None

    def real(self) -> Value:
        if self.scale is None:
            return self.weight
        by_channel = along(0, self.weight.rank)
        centred = cast(self.weight, np.float32) - self.zero.reshape(by_channel)
        return centred * self.scale.reshape(by_channel)

    def weight_sums(self) -> np.ndarray:
        """For each channel, a limit on Σ |code − zero point|."""
        if self.weight.data is None:
            return np.array([peak_of(self.weight) * math.prod(self.weight.shape[1:])])
        centred = self.weight.data.reshape(self.weight.shape[0], -1) - self.zero.astype(np.int32)[:, None]
        return np.abs(centred, out=centred).sum(axis=1, dtype=np.int64)


def _filters(site: Site, channels: int) -> _Filters:
    planned = site.plan.weights.get(name_of(site.node))
    if planned is not None:
        scale, zero = (np.resize(each, channels) for each in (planned.scale, planned.zero_point))
        storage = planned.dtype.storage
        return _Filters(constant(planned.codes, storage), scale, zero.astype(storage), constant(planned.bias))
    weight, bias = site[1], site.real(2) if site.has(2) else None
    if weight.grid is None:
        return _Filters(weight, None, np.zeros(1, weight.dtype), bias)
    return _Filters(
        weight, np.array([weight.grid.scale]), np.array([weight.grid.zero_point], weight.dtype), bias
    )


def _layer(kind: str, x: Value, filters: _Filters, shape: Sequence[int], **attributes: Any) -> Result:
    """Accumulates in integers if the input and the weights both are. The output's channels are on axis 1."""
    by_channel = along(1, len(shape))
    bias = filters.bias and view(filters.bias, with_size(by_channel, 1, shape[1]))
    if x.grid is None or filters.scale is None:
        zero = constant(0, np.float32)
        total = emit(kind, [real(x), zero, filters.real(), zero], shape, np.float32, bound=None, **attributes)
        return total if bias is None else total + bias

    peak = filters.weight_sums() * peak_of(x)
    weight_zero = constant(filters.zero.reshape(along(0, filters.weight.rank)))
    inputs = [x, constant(x.grid.zero_point, x.dtype), filters.weight, weight_zero]
    total = emit(kind, inputs, shape, integer_type(peak), bound=int(peak.max()), **attributes)
    scale = filters.scale.astype(np.float64) * float(x.grid.scale)
    exact = Accumulator([Term(total, scale.reshape(by_channel), peak.reshape(by_channel))])
    if bias is None:
        return exact
    # The bias joins in 64 bits after the multiplication, so it need not lie on the accumulator's grid.
    return real(exact) + bias if bias.data is None else replace(exact, bias=bias.data)


def _geometry(site: Site) -> dict[str, list[int]]:
    """Only the leading pads are kept: the output's shape says how far the windows go."""
    rank = len(site.shape) - 2
    return {
        "strides": list(site.attribute("strides", [1] * rank)),
        "dilations": list(site.attribute("dilations", [1] * rank)),
        "pads": list(site.attribute("pads", [0] * rank))[:rank],
    }


@rule("FullyConnected", Method.INTEGER)
def fully_connected(site: Site) -> Result:
    x, channels = site[0], site.shape[-1]
    rows = math.prod(x.shape[:-1])
    return _layer("matmul", view(x, (rows, x.shape[-1])), _filters(site, channels), (rows, channels))


@rule("Conv", Method.INTEGER)
def conv(site: Site) -> Result:
    geometry = _geometry(site) | {"spacing": [1] * (len(site.shape) - 2)}
    filters = _filters(site, site.shape[1])
    return _layer("conv", site[0], filters, site.shape, groups=site.attribute("group", 1), **geometry)


@rule("ConvTranspose", Method.INTEGER)
def conv_transpose(site: Site) -> Result:
    """A convolution with the mirrored kernel, over an input that is spread out by the strides."""
    groups, filters = site.attribute("group", 1), _filters(site, site.shape[1])
    inputs, outputs, *kernel = filters.weight.shape
    spatial = range(3, 3 + len(kernel))
    weight = view(filters.weight, (groups, inputs // groups, outputs, *kernel))
    weight = transpose(flip(weight, *spatial), (0, 2, 1, *spatial))
    filters = replace(filters, weight=view(weight, (groups * outputs, inputs // groups, *kernel)))

    given = _geometry(site)
    pads = [(k - 1) * d - pad for k, d, pad in zip(kernel, given["dilations"], given["pads"], strict=True)]
    geometry = given | {"pads": pads, "strides": [1] * len(kernel), "spacing": given["strides"]}
    return _layer("conv", site[0], filters, site.shape, groups=groups, **geometry)


def _pool(site: Site, function: str, x: Value, fill: float, dtype: np.dtype) -> Value:
    window = _geometry(site) | {"kernel": list(site.attribute("kernel_shape"))}
    grid = x.grid if function == "max" else None
    return emit("pool", [x, constant(fill, x.dtype)], site.shape, dtype, grid, function=function, **window)


@rule("MaxPool", Method.INTEGER, "no Indices output")
def max_pool(site: Site) -> Result:
    x = site[0]
    if x.grid is not None:
        return _pool(site, "max", x, x.grid.dtype.qmin, x.dtype)
    return _pool(site, "max", x, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min, x.dtype)


@rule("AveragePool", Method.INTEGER)
def average_pool(site: Site) -> Result:
    x = site[0]
    counts = divisors(site.node)
    if counts.min() == counts.max():
        counts = np.asarray(counts.max())
    if x.grid is None:
        return _pool(site, "add", x, 0, x.dtype) / counts
    taps, zero = math.prod(site.attribute("kernel_shape")), int(x.grid.zero_point)
    total = _pool(site, "add", x, zero, integer_type(taps << x.grid.dtype.bits))
    term = Term(total, float(x.grid.scale), taps * peak_of(x), taps * zero)
    return Accumulator([term], divisor=constant(counts), divisor_peak=taps)
