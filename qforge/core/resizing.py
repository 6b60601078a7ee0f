"""Where a Resize reads, as the torch kernel, the lowering and the targets all need it.

Coordinates have the precision that ONNX Runtime gives them, since a last bit can decide which element
is the nearest.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qforge.core.graph import attribute, shape_of
from qforge.core.operands import constant_at

_HALF, _ONE = np.float32(0.5), np.float32(1)
_TIE = 1e-6  # a coordinate this close to halfway counts as a tie
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
TRANSFORMATIONS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)


@dataclass(frozen=True, eq=False)
class Axis:
    index: int
    size: int
    """The input's size along the axis."""
    scale: np.float32
    sources: np.ndarray
    """Where each output position lies in the input."""

    @property
    def outside(self) -> np.ndarray:
        return (self.sources < 0) | (self.sources > self.size - 1)


def resized_axes(node: ir.Node) -> list[Axis]:
    """The axes along which the output differs from the input."""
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
            resized.append(Axis(axis, size, scale, sources))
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


def nearest(node: ir.Node, axis: Axis) -> np.ndarray:
    """The input position that each output position copies."""
    rounding = ROUNDINGS[attribute(node, "nearest_mode", "round_prefer_floor")]
    return np.clip(rounding(axis.sources.astype(np.float64)), 0, axis.size - 1).astype(np.int64)


def is_plain_nearest(node: ir.Node) -> bool:
    """Whether every result is an input value, at a place that is known beforehand."""
    return (
        attribute(node, "mode", "nearest") == "nearest"
        and attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
        and all(value is None or value.const_value is not None for value in node.inputs[1:])
    )


def only_repeats(node: ir.Node) -> bool:
    """Whether each axis repeats each of its values a whole number of times."""
    return is_plain_nearest(node) and all(
        np.array_equal(nearest(node, axis), np.arange(axis.size).repeat(len(axis.sources) // axis.size))
        for axis in resized_axes(node)
    )


def filter_taps(node: ir.Node, axis: Axis) -> tuple[np.ndarray, np.ndarray]:
    """The input positions that each output position blends, and their weights; both [tap, position].

    The filter is cubic or triangular, and antialiasing widens it when shrinking.
    """
    cubic = attribute(node, "mode") == "cubic"
    narrowing = min(float(axis.scale), 1.0) if attribute(node, "antialias") else 1.0
    reach = math.ceil((2 if cubic else 1) / narrowing)
    indices = np.floor(axis.sources) + np.arange(1 - reach, reach + 1)[:, None]
    distances = np.abs(indices - axis.sources) * narrowing
    if cubic:
        weights = _cubic_weights(distances, attribute(node, "cubic_coeff_a", -0.75))
    else:
        weights = np.maximum(1 - distances, 0)
    if attribute(node, "exclude_outside"):
        weights = weights * ((indices >= 0) & (indices < axis.size))
    weights = weights / np.where(weights.any(axis=0), weights.sum(axis=0), 1)
    return np.clip(indices, 0, axis.size - 1).astype(np.int64), weights


def _cubic_weights(d: np.ndarray, a: float) -> np.ndarray:
    """Keys' kernel at the distances `d`."""
    return np.select(
        [d <= 1, d < 2], [((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a]
    )
