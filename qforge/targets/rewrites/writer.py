"""The notation in which rewrites are written: `op("Mul", x, -1)` adds a node and gives its result."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qforge.core.graph import OPSET, constant_of, name_of, shape_of
from qforge.export.builder import GraphBuilder

Operand = ir.Value | np.ndarray | float | list[int] | None
"""A number takes the type of the node's last tensor; a list is a shape, axes or indices."""

_LARGEST_SHAPE_OPERAND = 64


class Writer:
    def __init__(self, build: GraphBuilder, node: ir.Node) -> None:
        self._build, self._node = build, node
        build.move_before(node)

    def __call__(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, ir.Value))
        assert dtype is not None
        inputs = [self._value(operand, dtype) for operand in operands]
        result = self._build.add(op_type, inputs, f"{name_of(self._node)}_{op_type.lower()}", **attributes)
        _infer_type(result)
        return result

    def like(self, *operands: Operand, **changes: Any) -> ir.Value:
        """The node that is being rewritten, on other operands and with some attributes changed."""
        attributes = {name: found.value for name, found in self._node.attributes.items()}
        return self(self._node.op_type, *operands, **(attributes | changes))

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """Adds no node for a constant, or for a shape that is right already."""
        if shape_of(value) == tuple(shape):
            return value
        if (data := constant_of(value)) is not None:
            return self._build.constant(name_of(value), data.reshape(shape))
        return self("Reshape", value, list(shape))

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        """Adds no node for a constant, or for an order that is right already."""
        if list(perm) == sorted(perm):
            return value
        if (data := constant_of(value)) is not None:
            return self._build.constant(name_of(value), data.transpose(perm))
        return self("Transpose", value, perm=list(perm))

    def _value(self, operand: Operand, dtype: ir.DataType) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.int64 if isinstance(operand, list) else dtype.numpy())
        return self._build.constant(f"{name_of(self._node)}_constant", operand)


Rewrite = Callable[[Writer, ir.Node], ir.Value | None]
"""Gives the output of the last new node; or None, before writing anything, if it has no exact form."""


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the op's definition requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def _infer_type(result: ir.Value) -> None:
    node = result.producer()
    assert node is not None
    inputs = {name_of(value): value for value in node.inputs if value is not None}
    types = {name: ir.serde.serialize_value(value).type for name, value in inputs.items()}
    data = {
        name: onnx.numpy_helper.from_array(array, name)
        for name, value in inputs.items()
        if (array := constant_of(value)) is not None and array.size <= _LARGEST_SHAPE_OPERAND
    }
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
    result.type = ir.serde.deserialize_type_proto_for_type(found[name_of(result)])
    result.shape = ir.serde.deserialize_type_proto_for_shape(found[name_of(result)])
