"""A pool's geometry, as the torch kernels, the lowering and the targets all need it."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np
import onnx_ir as ir

from qforge.core.graph import attribute, shape_of


@dataclass(frozen=True)
class Windows:
    """Where a pool's windows lie along one axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    begin: int
    end: int
    ceil_mode: bool

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def count(self) -> int:
        travel = self.begin + self.size + self.end - self.span
        if not self.ceil_mode:
            return travel // self.stride + 1
        steps = math.ceil(travel / self.stride)
        starts_past_the_data = steps * self.stride >= self.begin + self.size
        return steps if starts_past_the_data else steps + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the data; negative if it stops short."""
        return (self.count - 1) * self.stride + self.span - self.begin - self.size

    @property
    def positions(self) -> np.ndarray:
        """The position of every cell of every window, in the unpadded input."""
        starts = np.arange(self.count) * self.stride - self.begin
        return starts[:, None] + np.arange(self.kernel) * self.dilation

    def cells(self, with_padding: bool) -> np.ndarray:
        """How many cells each window has. Those that ceil_mode adds beyond the padding never count."""
        low, high = (-self.begin, self.size + self.end) if with_padding else (0, self.size)
        return ((low <= self.positions) & (self.positions < high)).sum(axis=1)


def windows_of(pool: ir.Node) -> list[Windows]:
    sizes = shape_of(pool.inputs[0])[2:]
    rank = len(sizes)
    strides, dilations = (attribute(pool, name) or [1] * rank for name in ("strides", "dilations"))
    pads, ceil_modes = attribute(pool, "pads") or [0] * 2 * rank, [bool(attribute(pool, "ceil_mode"))] * rank
    kernel = attribute(pool, "kernel_shape")
    return list(map(Windows, sizes, kernel, strides, dilations, pads[:rank], pads[rank:], ceil_modes))


def divisors(pool: ir.Node, *, with_padding: bool = False) -> np.ndarray:
    """What each window's sum is divided by, as the node counts it or `with_padding`."""
    counted = with_padding or bool(attribute(pool, "count_include_pad"))
    return np.maximum(reduce(np.multiply.outer, [axis.cells(counted) for axis in windows_of(pool)]), 1)
