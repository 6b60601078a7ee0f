"""Writes a canonical graph layer by layer, and lowers it without calibration. Only shapes matter here."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qforge.config.schema import QuantConfig
from qforge.core.graph import FUSED_DOMAIN, OPSET, name_of, shape_of
from qforge.core.plan import LayerWeights, QuantPlan
from qforge.core.scheme import Scheme
from qforge.quant.annotate import annotate

_FLOAT = ir.TensorType(ir.DataType.FLOAT)


def channels(x: ir.Value) -> int:
    return shape_of(x)[1]


class Builder:
    """Every convolution has a bias, as it has once its batch normalization is folded in."""

    def __init__(self, size: int, batch: int = 1, depth: int = 3) -> None:
        self.image = ir.Value(name="image", shape=ir.Shape((batch, depth, size, size)), type=_FLOAT)
        self.activation: str | None = "Relu"
        """What follows each `conv`."""
        self.parameters = self.macs = 0
        self._nodes: list[ir.Node] = []
        self._constants: list[ir.Value] = []

    def model(self, outputs: Sequence[ir.Value]) -> ir.Model:
        opsets = {"": OPSET, FUSED_DOMAIN: 1}
        graph = ir.Graph(
            [self.image], outputs, nodes=self._nodes, initializers=self._constants, opset_imports=opsets
        )
        return ir.Model(graph, ir_version=10)

    def op(
        self, op_type: str, *inputs: ir.Value | None, shape: Sequence[int] | None = None, **attributes: Any
    ) -> ir.Value:
        """The result has the first input's shape, unless told otherwise."""
        name = f"{op_type}_{len(self._nodes)}"
        output = ir.Value(name=f"{name}_out", shape=ir.Shape(shape or shape_of(inputs[0])), type=_FLOAT)
        domain = FUSED_DOMAIN if op_type in ("FullyConnected", "Silu") else ""
        self._nodes.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=[output], name=name))
        return output

    def constant(self, array: np.ndarray) -> ir.Value:
        name = f"constant_{len(self._constants)}"
        self._constants.append(ir.val(name, const_value=ir.Tensor(array, name=name)))
        return self._constants[-1]

    def ones(self, *shape: int) -> ir.Value:
        return self.constant(np.broadcast_to(np.float32(1), shape))

    def parameter(self, *shape: int) -> ir.Value:
        self.parameters += math.prod(shape)
        return self.ones(*shape)

    def linear_conv(
        self,
        x: ir.Value,
        width: int,
        kernel: int = 1,
        stride: int = 1,
        pad: int | None = None,
        group: int = 1,
    ) -> ir.Value:
        batch, depth, size, _ = shape_of(x)
        pad = kernel // 2 if pad is None else pad
        size = (size + 2 * pad - kernel) // stride + 1
        weight, bias = self.parameter(width, depth // group, kernel, kernel), self.parameter(width)
        self.macs += batch * size * size * math.prod(shape_of(weight))
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        return self.op("Conv", x, weight, bias, shape=(batch, width, size, size), group=group, **window)

    def conv(self, x: ir.Value, width: int, kernel: int = 1, stride: int = 1, **options: int) -> ir.Value:
        x = self.linear_conv(x, width, kernel, stride, **options)
        return self.op(self.activation, x) if self.activation else x

    def transposed_conv(self, x: ir.Value) -> ir.Value:
        """Doubles the size."""
        batch, depth, size, _ = shape_of(x)
        self.macs += batch * (2 * size * depth) ** 2
        inputs = x, self.parameter(depth, depth, 2, 2), self.parameter(depth)
        shape = batch, depth, 2 * size, 2 * size
        return self.op("ConvTranspose", *inputs, shape=shape, kernel_shape=[2, 2], strides=[2, 2])

    def dense(self, x: ir.Value, width: int) -> ir.Value:
        *rows, depth = shape_of(x)
        self.macs += math.prod(rows) * depth * width
        weight, bias = self.parameter(width, depth), self.parameter(width)
        return self.op("FullyConnected", x, weight, bias, shape=(*rows, width))

    def matmul(self, a: ir.Value, b: ir.Value) -> ir.Value:
        self.macs += math.prod(shape_of(a)) * shape_of(b)[-1]
        return self.op("MatMul", a, b, shape=(*shape_of(a)[:-1], shape_of(b)[-1]))

    def layer_norm(self, x: ir.Value) -> ir.Value:
        width = shape_of(x)[-1]
        return self.op("LayerNormalization", x, self.parameter(width), self.parameter(width), axis=-1)

    def max_pool(
        self, x: ir.Value, kernel: int, stride: int = 1, pad: int = 0, ceil: bool = False
    ) -> ir.Value:
        batch, depth, size, _ = shape_of(x)
        extra = -(size + 2 * pad - kernel) % stride if ceil else 0
        size = (size + 2 * pad + extra - kernel) // stride + 1
        window = {
            "kernel_shape": [kernel] * 2,
            "strides": [stride] * 2,
            "pads": [pad] * 2 + [pad + extra] * 2,
        }
        return self.op("MaxPool", x, shape=(batch, depth, size, size), **window)

    def global_pool(self, x: ir.Value) -> ir.Value:
        rows = shape_of(x)[:2]
        return self.reshape(self.op("GlobalAveragePool", x, shape=(*rows, 1, 1)), *rows)

    def upsample(self, x: ir.Value) -> ir.Value:
        batch, depth, size, _ = shape_of(x)
        scales = self.constant(np.array([1, 1, 2, 2], np.float32))
        modes = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return self.op("Resize", x, None, scales, shape=(batch, depth, 2 * size, 2 * size), **modes)

    def concat(self, *parts: ir.Value, axis: int = 1) -> ir.Value:
        shape = list(shape_of(parts[0]))
        shape[axis] = sum(shape_of(part)[axis] for part in parts)
        return self.op("Concat", *parts, shape=shape, axis=axis)

    def slice(self, x: ir.Value, axis: int, start: int, end: int, step: int = 1) -> ir.Value:
        shape = list(shape_of(x))
        shape[axis] = len(range(start, end, step))
        bounds = (self.constant(np.array([each], np.int64)) for each in (start, end, axis, step))
        return self.op("Slice", x, *bounds, shape=shape)

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        sizes = [size if size > 0 else math.prod(shape_of(x)) // -math.prod(shape) for size in shape]
        return self.op("Reshape", x, self.constant(np.array(sizes, np.int64)), shape=sizes)

    def transpose(self, x: ir.Value, *order: int) -> ir.Value:
        return self.op("Transpose", x, shape=[shape_of(x)[axis] for axis in order], perm=order)


def made_up_plan(model: ir.Model, scheme: Scheme, settings: QuantConfig | None = None) -> QuantPlan:
    """The quantizer's own placement of grids, with arbitrary scales and weights."""
    annotation = annotate(model.graph, settings or QuantConfig(), scheme)
    plan = annotation.plan
    for number, (name, grid) in enumerate(plan.groups.items()):
        middle = 0 if grid.dtype.signed else grid.dtype.qmax // 2
        plan.groups[name] = replace(grid, scale=(8 + number / 64) / grid.dtype.qmax, zero_point=middle)
    for node, dtype in annotation.weight_types.items():
        shape, axis = shape_of(node.inputs[1]), int(node.op_type == "ConvTranspose")
        # Codes that span the type, or they would be packed two to a byte.
        row = np.linspace(-dtype.qmax, dtype.qmax, math.prod(shape[1:])).astype(dtype.storage)
        codes, count = np.broadcast_to(row.reshape(shape[1:]), shape), shape[axis]
        scale, zero_point = np.full(count, 1e-3, np.float32), np.zeros(count, dtype.storage)
        bias = np.ones(count, np.float32)
        plan.weights[name_of(node)] = LayerWeights(dtype, codes, scale, zero_point, axis, bias, False)
    return plan
