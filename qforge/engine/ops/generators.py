"""Ops that make a tensor from a shape. The frontend folds nearly all of them into constants."""

import numpy as np
import onnx_ir as ir
import torch

from qforge.core.graph import attribute
from qforge.engine.ops.registry import TORCH_TYPES, Kernel, register_op
from qforge.engine.ops.static import Table, static_shape


@register_op("Shape")
def shape(node: ir.Node) -> Kernel:
    sizes = static_shape(node.inputs[0])[attribute(node, "start") : attribute(node, "end")]
    return Table(np.array(sizes, np.int64)).beside


@register_op("Size")
def size(node: ir.Node) -> Kernel:
    return Table(np.array(np.prod(static_shape(node.inputs[0])), np.int64)).beside


@register_op("ConstantOfShape")
def constant_of_shape(node: ir.Node) -> Kernel:
    sizes, value = static_shape(node.outputs[0]), attribute(node, "value")
    number, dtype = (0, torch.float32) if value is None else (value.numpy().item(), TORCH_TYPES[value.dtype])
    return lambda shape: torch.full(sizes, number, dtype=dtype, device=shape.device)


@register_op("EyeLike")
def eye_like(node: ir.Node) -> Kernel:
    (output,) = node.outputs
    assert output.dtype is not None
    rows, columns = static_shape(output)
    eye, dtype = Table(np.eye(rows, columns, attribute(node, "k", 0), bool)), TORCH_TYPES[output.dtype]
    return lambda x: eye.beside(x).to(dtype)


@register_op("Range")
def range_(node: ir.Node) -> Kernel:
    (count,) = static_shape(node.outputs[0])
    return lambda start, _, step: start + step * torch.arange(count, dtype=start.dtype, device=start.device)
