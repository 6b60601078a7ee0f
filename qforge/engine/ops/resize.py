"""Resize, as one weighted sum of input elements per axis, with the weights worked out in advance.

Coordinates have the precision that ONNX Runtime gives them, since a last bit can decide which element
is the nearest.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch.nn.functional as F
from torch import Tensor

from qforge.core.graph import attribute
from qforge.engine.ops.registry import Kernel, Unsupported, register_op
from qforge.engine.ops.static import Table, choice, constant_input, static_shape


@dataclass(frozen=True)
class Axis:
    index: int
    old: int
    new: int
    scale: np.float32
    start: np.float32  # the region of interest, as fractions of the axis
    end: np.float32


def _half_pixel(x: np.ndarray, a: Axis) -> np.ndarray:
    return (x + 0.5) / a.scale - 0.5


def _half_pixel_symmetric(x: np.ndarray, a: Axis) -> np.ndarray:
    centring = a.old / 2 * (1 - a.new / (a.scale * a.old))
    return (_half_pixel(x.astype(np.float64), a) + centring).astype(np.float32)


def _crop(x: np.ndarray, a: Axis) -> np.ndarray:
    if a.new == 1:
        return x + (a.start + a.end) * (a.old - 1) / 2
    return a.start * (a.old - 1) + x * (a.end - a.start) * (a.old - 1) / (a.new - 1)


_SOURCE_OF: dict[str, Callable[[np.ndarray, Axis], np.ndarray]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _half_pixel_symmetric,
    "pytorch_half_pixel": lambda x, a: _half_pixel(x, a) if a.new > 1 else x,
    "align_corners": lambda x, a: x * (a.old - 1) / max(a.new - 1, 1),
    "asymmetric": lambda x, a: x / a.scale,
    "tf_half_pixel_for_nn": lambda x, a: (x + 0.5) / a.scale,
    "tf_crop_and_resize": _crop,
}
_TIE = 1e-6  # this close to halfway is halfway, but for rounding error
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@register_op("Resize")
def resize(node: ir.Node) -> Kernel:
    mode = choice(node, "mode", "nearest", ("nearest", "linear", "cubic"))
    transform = choice(node, "coordinate_transformation_mode", "half_pixel", _SOURCE_OF)
    axes = _axes(node)
    sources = {a: _SOURCE_OF[transform](np.arange(a.new, dtype=np.float32), a) for a in axes}
    moved = [a for a in axes if not np.array_equal(sources[a], np.arange(a.old))]

    if mode == "nearest":
        rounding = _ROUNDINGS[choice(node, "nearest_mode", "round_prefer_floor", _ROUNDINGS)]
        picks = {a: rounding(sources[a].astype(np.float64)).clip(0, a.old - 1).astype(np.int64) for a in axes}
        native = _native_nearest(node, picks)
        steps = [_pick(a, picks[a]) for a in moved]
    else:
        if node.outputs[0].dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
            raise Unsupported(f"mode={mode} needs a float tensor")
        native = _native_linear(node, sources) if mode == "linear" else None
        steps = [_blend(a, *_taps(node, a, sources[a]), rank=len(axes)) for a in moved]

    if transform == "tf_crop_and_resize":
        filler = attribute(node, "extrapolation_value", 0.0)
        steps += [_fill_outside(a, sources[a], filler, rank=len(axes)) for a in moved]
    elif native is not None:
        return native

    def axis_by_axis(x: Tensor, *_: Tensor | None) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return axis_by_axis


def _axes(node: ir.Node) -> list[Axis]:
    old, new = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    named = list(attribute(node, "axes") or range(len(old)))
    scales, starts, ends = np.ones(len(old), "f4"), np.zeros(len(old), "f4"), np.ones(len(old), "f4")

    if sizes := constant_input(node, 3, "sizes"):
        ratios = np.array(sizes, "f4") / np.array(old, "f4")[named]
        policies = {"stretch": ratios, "not_larger": ratios.min(), "not_smaller": ratios.max()}
        scales[named] = policies[choice(node, "keep_aspect_ratio_policy", "stretch", policies)]
    elif given := constant_input(node, 2, "scales"):
        scales[named] = given
    else:
        raise Unsupported("it has neither `scales` nor `sizes`")

    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops and (region := constant_input(node, 1, "roi")):
        starts[named], ends[named] = region[: len(named)], region[len(named) :]
    return list(map(Axis, range(len(old)), old, new, scales, starts, ends))


def _taps(node: ir.Node, a: Axis, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The input positions that each output element blends, and their weights; both [tap, a.new]."""
    cubic = attribute(node, "mode") == "cubic"
    narrowing = min(float(a.scale), 1.0) if attribute(node, "antialias", 0) else 1.0
    reach = math.ceil((2 if cubic else 1) / narrowing)
    positions = np.floor(sources).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(positions - sources.astype(np.float64)) * narrowing
    weights = _keys(distance, attribute(node, "cubic_coeff_a", -0.75)) if cubic else (1 - distance).clip(0)
    inside = positions.clip(0, a.old - 1)
    if attribute(node, "exclude_outside", 0):
        weights = weights * (positions == inside)
    total = weights.sum(axis=0)
    return inside, weights / np.where(total == 0, 1, total)


def _keys(d: np.ndarray, a: float) -> np.ndarray:
    """Keys' cubic convolution kernel."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.select([d <= 1, d < 2], [near, far])


def _pick(a: Axis, positions: np.ndarray) -> Kernel:
    table = Table(positions)
    return lambda x: x.index_select(a.index, table.beside(x))


def _blend(a: Axis, positions: np.ndarray, weights: np.ndarray, rank: int) -> Kernel:
    pick = _pick(a, positions.reshape(-1))
    table = Table(weights.reshape(*weights.shape, *[1] * (rank - a.index - 1)))
    return lambda x: (pick(x).unflatten(a.index, positions.shape) * table.beside(x)).sum(a.index)


def _fill_outside(a: Axis, sources: np.ndarray, filler: float, rank: int) -> Kernel:
    outside = Table(((sources < 0) | (sources > a.old - 1)).reshape(-1, *[1] * (rank - a.index - 1)))
    return lambda x: x.masked_fill(outside.beside(x), filler)


# F.interpolate is faster and keeps channels_last, but its modes are not ONNX's. So rather than match
# modes by name, use it wherever it would read the same input positions.


def _native_nearest(node: ir.Node, picks: dict[Axis, np.ndarray]) -> Kernel | None:
    def torch_picks(a: Axis) -> np.ndarray:
        return np.floor(np.arange(a.new, dtype=np.float32) * np.float32(a.old / a.new))

    size = _spatial_size(node)
    if size and all(a.new % a.old == 0 and np.array_equal(picks[a], torch_picks(a)) for a in picks):
        return lambda x, *_: F.interpolate(x, size, mode="nearest")
    return None


def _native_linear(node: ir.Node, sources: dict[Axis, np.ndarray]) -> Kernel | None:
    def agrees(a: Axis, corners: bool) -> bool:
        x = np.arange(a.new)
        in_torch = x * (a.old - 1) / max(a.new - 1, 1) if corners else (x + 0.5) * a.old / a.new - 0.5
        return np.allclose(sources[a].clip(0, a.old - 1), in_torch.clip(0, a.old - 1), rtol=1e-6, atol=1e-6)

    size = _spatial_size(node)
    matches = [corners for corners in (False, True) if all(agrees(a, corners) for a in sources)]
    if not size or not matches or attribute(node, "antialias", 0):
        return None
    mode = ("linear", "bilinear", "trilinear")[len(size) - 1]
    return lambda x, *_: F.interpolate(x, size, mode=mode, align_corners=matches[0])


def _spatial_size(node: ir.Node) -> tuple[int, ...] | None:
    """The output size as F.interpolate takes it; None if the resize is not of a kind that it does."""
    old, new = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    fits = 3 <= len(old) <= 5 and old[:2] == new[:2] and node.outputs[0].dtype == ir.DataType.FLOAT
    return new[2:] if fits and 0 not in new else None
