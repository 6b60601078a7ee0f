"""Which of a node's inputs carry data, and who reads its outputs."""

from typing import Any

import onnx_ir as ir

from qforge.core.graph import constant_of, has_weights, input_at
from qforge.core.op_traits import ONLY_FIRST_INPUT_IS_DATA, PRODUCTS


def is_float(value: ir.Value | None) -> bool:
    return value is not None and bool(value.name) and value.dtype == ir.DataType.FLOAT


def data_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The inputs that get a grid, by position: not weights, and not settings such as a Clip's bounds."""
    if has_weights(node) or node.op_type in ONLY_FIRST_INPUT_IS_DATA:
        count = 1
    else:
        count = 2 if multiplies_activations(node) else len(node.inputs)
    return {index: value for index, value in enumerate(node.inputs[:count]) if value and is_float(value)}


def multiplies_activations(node: ir.Node) -> bool:
    return node.op_type in PRODUCTS | {"GridSample"} and not has_weights(node)


def sole_reader(value: ir.Value) -> ir.Node | None:
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None


def constant_at(node: ir.Node, index: int, default: Any = None) -> Any:
    """A constant input as nested lists, or `default` if it is left out or empty."""
    data = constant_of(input_at(node, index))
    return default if data is None or not data.size else data.tolist()
