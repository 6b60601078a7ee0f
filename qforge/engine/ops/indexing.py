"""Ops that read or write at positions which a tensor gives. Negative positions count from the end."""

import math

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qforge.core.graph import attribute
from qforge.engine.ops.registry import Kernel, register_op
from qforge.engine.ops.static import Table, choice, static_shape

_TORCH_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


@register_op("Gather")
def gather(node: ir.Node) -> Kernel:
    leading_axes = (slice(None),) * _axis(node)
    shape = static_shape(node.outputs[0])
    # Flattened, because torch reads an index of rank 0 on the host.
    return lambda x, indices: x[(*leading_axes, indices.reshape(-1).long())].reshape(shape)


@register_op("GatherElements")
def gather_elements(node: ir.Node) -> Kernel:
    axis = _axis(node)
    return lambda x, indices: x.gather(axis, _from_start(indices, x.shape[axis]))


@register_op("GatherND")
def gather_nd(node: ir.Node) -> Kernel:
    batch_axes = attribute(node, "batch_dims", 0)
    data_shape, shape = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    batch, depth = math.prod(data_shape[:batch_axes]), static_shape(node.inputs[1])[-1]
    rows = Table(np.arange(batch)[:, None])

    def gathered(x: Tensor, indices: Tensor) -> Tensor:
        coordinates = indices.reshape(batch, -1, depth).unbind(-1)
        return x.reshape(batch, *data_shape[batch_axes:])[(rows.beside(x), *coordinates)].reshape(shape)

    return gathered


@register_op("ScatterElements")
def scatter_elements(node: ir.Node) -> Kernel:
    axis, scatter = _axis(node), _scatter(node)
    return lambda x, indices, updates: scatter(x, axis, _from_start(indices, x.shape[axis]), updates)


@register_op("ScatterND")
def scatter_nd(node: ir.Node) -> Kernel:
    shape, depth = static_shape(node.inputs[0]), static_shape(node.inputs[1])[-1]
    width, scatter = math.prod(shape[depth:]), _scatter(node)
    sizes = Table(np.array(shape[:depth], np.int64))
    strides = Table(np.array([math.prod(shape[axis + 1 : depth]) for axis in range(depth)], np.int64))

    def scattered(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        rows = (_from_start(indices, sizes.beside(x)) * strides.beside(x)).sum(-1)
        cells = rows.reshape(-1, 1).expand(-1, width)
        return scatter(x.reshape(-1, width), 0, cells, updates.reshape(-1, width)).reshape(shape)

    return scattered


@register_op("OneHot")
def one_hot(node: ir.Node) -> Kernel:
    shape = static_shape(node.outputs[0])
    axis = attribute(node, "axis", -1) % len(shape)
    classes = Table(np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1)))

    def encode(indices: Tensor, _depth: Tensor, values: Tensor) -> Tensor:
        hot = _from_start(indices.long(), shape[axis]).unsqueeze(axis) == classes.beside(indices)
        return torch.where(hot, values[1], values[0])

    return encode


@register_op("Hardmax")
def hardmax(node: ir.Node) -> Kernel:
    axis = attribute(node, "axis", -1)
    return lambda x: torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def _axis(node: ir.Node) -> int:
    return attribute(node, "axis", 0) % len(static_shape(node.inputs[0]))


def _from_start(indices: Tensor, size: int | Tensor) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


def _scatter(node: ir.Node) -> Kernel:
    reduction = _TORCH_REDUCTIONS[choice(node, "reduction", "none", _TORCH_REDUCTIONS)]
    if reduction is None:
        return torch.scatter
    return lambda x, axis, indices, updates: x.scatter_reduce(axis, indices, updates, reduction)
