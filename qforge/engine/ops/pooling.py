"""Pools over windows and over whole feature maps."""

import math

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from qforge.core.graph import attribute
from qforge.core.pooling import Windows, divisors, windows_of
from qforge.engine.ops import layout
from qforge.engine.ops.registry import Kernel, Unsupported, register_function, register_op
from qforge.engine.ops.static import Table, explicit_pads, static_shape


@register_op("MaxPool")
def max_pool(node: ir.Node) -> Kernel:
    if len(node.outputs) > 1 and (node.outputs[1].uses() or node.outputs[1].is_graph_output()):
        raise Unsupported("its second output, `Indices`, is used")
    axes = _windows(node)
    pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[len(axes) - 1]
    kernel, strides, dilations = zip(*((a.kernel, a.stride, a.dilation) for a in axes), strict=True)
    begins, ceil_mode = [a.begin for a in axes], axes[0].ceil_mode
    pads = None if all(map(_torch_can_pad, axes)) else _pads_that_fit(axes)

    def pooled(x: Tensor) -> Tensor:
        if not x.is_floating_point():  # CUDA cannot pool integers, and ONNX allows only 8-bit ones here
            return pooled(x.float()).to(x.dtype)
        if pads is None:
            return pool(x, kernel, strides, begins, dilations, ceil_mode)
        return pool(layout.pad(x, *pads, -math.inf), kernel, strides, 0, dilations)

    return pooled


@register_op("AveragePool")
def average_pool(node: ir.Node) -> Kernel:
    axes = _windows(node)
    with_padding = bool(attribute(node, "count_include_pad", 0))

    if all(_torch_can_pad(a) and a.dilation == 1 for a in axes):
        pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(axes) - 1]
        kernel, strides, begins = zip(*((a.kernel, a.stride, a.begin) for a in axes), strict=True)
        ceil_mode = axes[0].ceil_mode
        return lambda x: pool(x, kernel, strides, begins, ceil_mode, with_padding)

    cells = Table(divisors(node).astype(np.float64))
    return lambda x: _window_sums(x, axes) / cells.beside(x)


@register_op("LpPool")
def lp_pool(node: ir.Node) -> Kernel:
    axes, p = _windows(node), attribute(node, "p", 2)
    return lambda x: _root(_window_sums(x.abs().pow(p), axes), p)


@register_op("GlobalLpPool")
def global_lp_pool(node: ir.Node) -> Kernel:
    p = attribute(node, "p", 2)
    return lambda x: torch.linalg.vector_norm(x, p, _spatial_axes(x), keepdim=True)


register_function("GlobalAveragePool", lambda x: x.mean(_spatial_axes(x), keepdim=True))
register_function("GlobalMaxPool", lambda x: x.amax(_spatial_axes(x), keepdim=True))


def _spatial_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def _windows(node: ir.Node) -> list[Windows]:
    rank = len(static_shape(node.inputs[0])) - 2
    if not 1 <= rank <= 3:
        raise Unsupported(f"it has {rank} spatial axes, and kernels exist for 1 to 3")
    explicit_pads(node, rank)  # refuses auto_pad
    return windows_of(node)


def _torch_can_pad(a: Windows) -> bool:
    return a.begin == a.end <= a.kernel // 2 and a.size >= a.span


def _pads_that_fit(axes: list[Windows]) -> tuple[list[int], list[int]]:
    """Padding after which the windows cover the tensor exactly, so that ceil_mode has no part left."""
    return [a.begin for a in axes], [a.overhang for a in axes]


def _window_sums(x: Tensor, axes: list[Windows]) -> Tensor:
    x = layout.pad(x, *_pads_that_fit(axes))
    for dim, a in enumerate(axes, start=2):
        x = x.unfold(dim, a.span, a.stride)[..., :: a.dilation].sum(-1)
    return x


def _root(x: Tensor, p: int) -> Tensor:
    """With a gradient of 0, not NaN, at 0: windows of zeros are common after a Relu."""
    zero = x == 0
    return x.masked_fill(zero, 1).pow(1 / p).masked_fill(zero, 0)
