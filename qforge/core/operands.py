"""Which of a node's inputs carry data, and who reads its outputs."""

import string
from typing import Any

import onnx_ir as ir

from qforge.core.graph import attribute, constant_of, has_weights, input_at, name_of, shape_of
from qforge.core.op_traits import ONLY_FIRST_INPUT_IS_DATA, PRODUCTS

_TINY = 1e-3


def is_float(value: ir.Value | None) -> bool:
    return value is not None and bool(value.name) and value.dtype == ir.DataType.FLOAT


def is_any_float(value: ir.Value | None) -> bool:
    """Whether it is a float of any width. `is_float` means FP32."""
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


def data_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The inputs that get a grid, by position: not weights, and not settings such as a Clip's bounds."""
    if has_weights(node) or node.op_type in ONLY_FIRST_INPUT_IS_DATA:
        count = 1
    else:
        count = 2 if multiplies_activations(node) else len(node.inputs)
    return {index: value for index, value in enumerate(node.inputs[:count]) if value and is_float(value)}


def multiplies_activations(node: ir.Node) -> bool:
    return node.op_type in PRODUCTS | {"GridSample"} and not has_weights(node)


def is_depthwise(layer: ir.Node) -> bool:
    """Whether it is a convolution that makes each output channel from one input channel of its own."""
    groups = attribute(layer, "group", 1)
    return layer.op_type == "Conv" and groups > 1 and shape_of(layer.inputs[1])[:2] == (groups, 1)


def sole_reader(value: ir.Value) -> ir.Node | None:
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None


def constant_at(node: ir.Node, index: int, default: Any = None) -> Any:
    """A constant input as nested lists, or `default` if it is left out or empty."""
    data = constant_of(input_at(node, index))
    return default if data is None or not data.size else data.tolist()


def einsum_labels(node: ir.Node) -> tuple[list[str], str]:
    """The operands' and the result's labels, with a label of its own for each axis under an ellipsis."""
    equation = attribute(node, "equation").replace(" ", "")
    given, arrow, wanted = equation.partition("->")
    terms = given.split(",")
    hidden = [len(shape_of(x)) - len(t.replace("...", "")) for t, x in zip(terms, node.inputs, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    subscripts = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, hidden, strict=True)]
    return subscripts, wanted.replace("...", spare)


def activations_read(node: ir.Node) -> list[str]:
    return [name_of(value) for value in node.inputs if value and value.const_value is None]


def guards_a_divisor(node: ir.Node) -> bool:
    """Whether it adds a tiny constant to keep a divisor from zero. Quantizing would round that away."""
    constants = [data for value in node.inputs if (data := constant_of(value)) is not None and data.size]
    divides = any(use.node.op_type == "Div" and use.idx == 1 for use in node.outputs[0].uses())
    return node.op_type == "Add" and divides and any(0 < abs(data).max() < _TINY for data in constants)
