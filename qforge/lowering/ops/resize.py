"""Resize: indices and weights are worked out at build time.

Interpolation is a float island. Its output shares its input's grid and its weights are fractions
such as 1/4, so many results are exact ties, which the Q/DQ model settles by its FP32 rounding errors.
"""

from functools import reduce
from itertools import product
from operator import add

import numpy as np
import onnx_ir as ir

from qforge.core.graph import attribute
from qforge.core.limits import Limit
from qforge.core.resizing import Axis, filter_taps, nearest, resized_axes
from qforge.lowering.fixed_point import Result, real
from qforge.lowering.ops.movement import with_filler
from qforge.lowering.primitives import Value, along, constant, take, where
from qforge.lowering.rules import Method, Site, rule

_HALF = np.float32(0.5)
Tap = tuple[np.ndarray, np.ndarray]
"""An input index and its weight, for each output position."""


_BLENDS_FLOATS = Limit(
    "blends-floats",
    "only mode=nearest takes integers",
    lambda node: (
        attribute(node, "mode", "nearest") == "nearest" or node.outputs[0].dtype == ir.DataType.FLOAT
    ),
)


@rule("Resize", Method.MOVEMENT, "linear and cubic in float", constants=[1, 2, 3], limit=_BLENDS_FLOATS)
def resize(site: Site) -> Result:
    x, mode, axes = site[0], site.attribute("mode", "nearest"), resized_axes(site.node)
    if mode == "nearest":
        for axis in axes:
            x = take(x, nearest(site.node, axis), axis.index)
    elif mode == "linear" and not site.attribute("antialias"):
        x = _blend(real(x), axes, [_linear_taps(axis) for axis in axes]) if axes else x
    else:
        for axis in reversed(axes):
            x = _blend(real(x), [axis], [list(zip(*filter_taps(site.node, axis), strict=True))])

    if site.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        x, outside = with_filler(x, site.attribute("extrapolation_value", 0.0), site)
        for axis in axes:
            x = where(constant(~axis.outside.reshape(along(axis.index, x.rank))), x, outside)
    return x


def _linear_taps(axis: Axis) -> list[Tap]:
    sources = np.clip(axis.sources, 0, axis.size - 1)
    before = np.floor(sources)
    after = np.minimum(before + 1, axis.size - 1)
    at_end = before == after
    return [
        (before, np.where(at_end, _HALF, after - sources)),
        (after, np.where(at_end, _HALF, sources - before)),
    ]


def _blend(x: Value, axes: list[Axis], taps: list[list[Tap]]) -> Value:
    """The weighted sum over every combination of one tap for each axis."""
    corners = []
    for combination in product(*taps):
        corner, weight = x, np.ones((), np.float32)
        for axis, (indices, weights) in reversed(list(zip(axes, combination, strict=True))):
            corner = take(corner, indices, axis.index)
            weight = weight * weights.astype(np.float32).reshape(along(axis.index, x.rank))
        corners.append(corner * weight)
    return reduce(add, corners)
