"""Resize, as one weighted sum of input elements per axis, with the weights worked out in advance."""

import numpy as np
import onnx_ir as ir
import torch.nn.functional as F
from torch import Tensor

from qforge.core.graph import attribute
from qforge.core.resizing import ROUNDINGS, TRANSFORMATIONS, Axis, filter_taps, nearest, resized_axes
from qforge.engine.ops.registry import Kernel, Unsupported, register_op
from qforge.engine.ops.static import Table, choice, constant_input, static_shape


@register_op("Resize")
def resize(node: ir.Node) -> Kernel:
    mode = choice(node, "mode", "nearest", ("nearest", "linear", "cubic"))
    transform = choice(node, "coordinate_transformation_mode", "half_pixel", TRANSFORMATIONS)
    choice(node, "keep_aspect_ratio_policy", "stretch", ("stretch", "not_larger", "not_smaller"))
    rank, size = len(static_shape(node.inputs[0])), _spatial_size(node)
    if not (constant_input(node, 3, "sizes") or constant_input(node, 2, "scales")):
        raise Unsupported("it has neither `scales` nor `sizes`")
    if crops := transform == "tf_crop_and_resize":
        constant_input(node, 1, "roi")
    axes = resized_axes(node)

    if mode == "nearest":
        choice(node, "nearest_mode", "round_prefer_floor", ROUNDINGS)
        native = _native_nearest(node, axes, size)
        steps = [_pick(a, nearest(node, a)) for a in axes]
    else:
        if node.outputs[0].dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
            raise Unsupported(f"mode={mode} needs a float tensor")
        native = _native_linear(axes, size) if mode == "linear" and not attribute(node, "antialias") else None
        steps = [_blend(a, *filter_taps(node, a), rank) for a in axes]

    if crops:
        steps += [_fill_outside(a, attribute(node, "extrapolation_value", 0.0), rank) for a in axes]
    elif native is not None:
        return native

    def axis_by_axis(x: Tensor, *_: Tensor | None) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return axis_by_axis


def _pick(a: Axis, positions: np.ndarray) -> Kernel:
    table = Table(positions)
    return lambda x: x.index_select(a.index, table.beside(x))


def _blend(a: Axis, positions: np.ndarray, weights: np.ndarray, rank: int) -> Kernel:
    pick = _pick(a, positions.reshape(-1))
    table = Table(weights.reshape(*weights.shape, *[1] * (rank - a.index - 1)))
    return lambda x: (pick(x).unflatten(a.index, positions.shape) * table.beside(x)).sum(a.index)


def _fill_outside(a: Axis, filler: float, rank: int) -> Kernel:
    outside = Table(a.outside.reshape(-1, *[1] * (rank - a.index - 1)))
    return lambda x: x.masked_fill(outside.beside(x), filler)


# F.interpolate is faster and keeps channels_last, but its modes are not ONNX's. So rather than match
# modes by name, use it wherever it would read the same input positions.


def _native_nearest(node: ir.Node, axes: list[Axis], size: tuple[int, ...] | None) -> Kernel | None:
    def agrees(a: Axis) -> bool:
        new = len(a.sources)
        in_torch = np.floor(np.arange(new, dtype=np.float32) * np.float32(a.size / new))
        return new % a.size == 0 and np.array_equal(nearest(node, a), in_torch)

    return (lambda x, *_: F.interpolate(x, size, mode="nearest")) if size and all(map(agrees, axes)) else None


def _native_linear(axes: list[Axis], size: tuple[int, ...] | None) -> Kernel | None:
    def agrees(a: Axis, corners: bool) -> bool:
        x, last = np.arange(len(a.sources)), a.size - 1
        in_torch = x * last / max(len(x) - 1, 1) if corners else (x + 0.5) * a.size / len(x) - 0.5
        return np.allclose(a.sources.clip(0, last), in_torch.clip(0, last), rtol=1e-6, atol=1e-6)

    if not size or not (matches := [c for c in (False, True) if all(agrees(a, c) for a in axes)]):
        return None
    mode = ("linear", "bilinear", "trilinear")[len(size) - 1]
    return lambda x, *_: F.interpolate(x, size, mode=mode, align_corners=matches[0])


def _spatial_size(node: ir.Node) -> tuple[int, ...] | None:
    """The output size as F.interpolate takes it; None if the resize is not of a kind that it does."""
    old, new = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    fits = 3 <= len(old) <= 5 and old[:2] == new[:2] and node.outputs[0].dtype == ir.DataType.FLOAT
    return new[2:] if fits and 0 not in new else None
