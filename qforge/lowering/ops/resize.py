"""Resize: indices and weights are worked out at build time, in FP32 as ONNX Runtime does.

Interpolation is a float island. Its output shares its input's grid and its weights are fractions
such as 1/4, so many results are exact ties, which the Q/DQ model settles by its FP32 rounding errors.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import add

import numpy as np
import onnx_ir as ir

from qforge.core.graph import attribute, shape_of
from qforge.core.limits import Limit
from qforge.lowering.fixed_point import Result, real
from qforge.lowering.ops.movement import with_filler
from qforge.lowering.primitives import Value, along, constant, take, where
from qforge.lowering.rules import Method, Site, constant_at, rule

_HALF, _ONE = np.float32(0.5), np.float32(1)
_TIE = 1e-6  # this close to halfway is halfway
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
Tap = tuple[np.ndarray, np.ndarray]
"""An input index and its weight, for each output position."""


@dataclass(frozen=True)
class _Axis:
    index: int
    size: int
    scale: np.float32
    sources: np.ndarray
    """Where each output position lies in the input."""


_BLENDS_FLOATS = Limit(
    "blends-floats",
    "only mode=nearest takes integers",
    lambda node: (
        attribute(node, "mode", "nearest") == "nearest" or node.outputs[0].dtype == ir.DataType.FLOAT
    ),
)


@rule("Resize", Method.MOVEMENT, "linear and cubic in float", constants=[1, 2, 3], limit=_BLENDS_FLOATS)
def resize(site: Site) -> Result:
    x, mode, axes = site[0], site.attribute("mode", "nearest"), _resized_axes(site.node)
    if mode == "nearest":
        for index, nearest in nearest_indices(site.node).items():
            x = take(x, nearest, index)
    elif mode == "linear" and not site.attribute("antialias"):
        x = _blend(real(x), axes, [_linear_taps(axis) for axis in axes]) if axes else x
    else:
        for axis in reversed(axes):
            x = _blend(real(x), [axis], [_filter_taps(axis, site)])

    if site.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        x, outside = with_filler(x, site.attribute("extrapolation_value", 0.0), site)
        for axis in axes:
            inside = (axis.sources >= 0) & (axis.sources <= axis.size - 1)
            x = where(constant(inside.reshape(along(axis.index, x.rank))), x, outside)
    return x


def nearest_indices(node: ir.Node) -> dict[int, np.ndarray]:
    """For each axis that changes, the input position that each output position copies."""
    rounding = _ROUNDINGS[attribute(node, "nearest_mode", "round_prefer_floor")]
    return {
        axis.index: np.clip(rounding(axis.sources.astype(np.float64)), 0, axis.size - 1).astype(np.int64)
        for axis in _resized_axes(node)
    }


def _resized_axes(node: ir.Node) -> list[_Axis]:
    shape = shape_of(node.inputs[0])
    axes = [axis % len(shape) for axis in attribute(node, "axes", range(len(shape)))]
    scales = constant_at(node, 2)
    if scales is None:
        scales = [
            np.float32(size) / np.float32(shape[a])
            for a, size in zip(axes, constant_at(node, 3), strict=True)
        ]
        policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
    region = np.reshape(np.float32(constant_at(node, 1, [0] * len(axes) + [1] * len(axes))), (2, -1))
    mode = attribute(node, "coordinate_transformation_mode", "half_pixel")
    resized = []
    for position, axis in enumerate(axes):
        scale, size = np.float32(scales[position]), shape[axis]
        crop = region[:, position] if mode == "tf_crop_and_resize" else np.array([0, 1], np.float32)
        sources = _sources(mode, size, shape_of(node.outputs[0])[axis], scale, *crop)
        if not np.array_equal(sources, np.arange(size)):
            resized.append(_Axis(axis, size, scale, sources))
    return sorted(resized, key=lambda axis: axis.index)


def _sources(
    mode: str, size: int, length: int, scale: np.float32, start: np.float32, end: np.float32
) -> np.ndarray:
    positions, last = np.arange(length, dtype=np.float32), np.float32(size - 1)
    if length == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return positions
    if mode == "asymmetric":
        return positions / scale
    if mode in ("align_corners", "tf_crop_and_resize"):
        if length == 1:
            return positions + _HALF * (start + end) * last
        return start * last + positions * (end - start) * last / np.float32(length - 1)
    if mode == "half_pixel_symmetric":
        offset = np.float32(size / 2) * (_ONE - np.float32(length) / (scale * np.float32(size)))
        return (offset + (positions.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
    if mode == "tf_half_pixel_for_nn":
        return (positions + _HALF) / scale
    return (positions + _HALF) / scale - _HALF


def _linear_taps(axis: _Axis) -> list[Tap]:
    sources = np.clip(axis.sources, 0, axis.size - 1)
    before = np.floor(sources)
    after = np.minimum(before + 1, axis.size - 1)
    at_end = before == after
    return [
        (before, np.where(at_end, _HALF, after - sources)),
        (after, np.where(at_end, _HALF, sources - before)),
    ]


def _filter_taps(axis: _Axis, site: Site) -> list[Tap]:
    """Of the cubic or the triangular filter, which antialiasing widens when shrinking."""
    cubic = site.attribute("mode") == "cubic"
    narrowing = min(float(axis.scale), 1.0) if site.attribute("antialias") else 1.0
    reach = math.ceil((2 if cubic else 1) / narrowing)
    indices = np.floor(axis.sources) + np.arange(1 - reach, reach + 1)[:, None]
    distances = np.abs(indices - axis.sources) * narrowing
    if cubic:
        weights = _cubic_weights(distances, site.attribute("cubic_coeff_a", -0.75))
    else:
        weights = np.maximum(1 - distances, 0)
    if site.attribute("exclude_outside"):
        weights = weights * ((indices >= 0) & (indices < axis.size))
    weights = weights / np.where(weights.any(axis=0), weights.sum(axis=0), 1)
    return list(zip(np.clip(indices, 0, axis.size - 1), weights, strict=True))


def _cubic_weights(d: np.ndarray, a: float) -> np.ndarray:
    """Keys' kernel at the distances `d`."""
    return np.select(
        [d <= 1, d < 2], [((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a]
    )


def _blend(x: Value, axes: list[_Axis], taps: list[list[Tap]]) -> Value:
    """The weighted sum over every combination of one tap for each axis."""
    corners = []
    for combination in product(*taps):
        corner, weight = x, np.ones((), np.float32)
        for axis, (indices, weights) in reversed(list(zip(axes, combination, strict=True))):
            corner = take(corner, indices, axis.index)
            weight = weight * weights.astype(np.float32).reshape(along(axis.index, x.rank))
        corners.append(corner * weight)
    return reduce(add, corners)
