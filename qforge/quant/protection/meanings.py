"""Follows what values mean through the graph: whole numbers, coordinates, divisors, masks and so on."""

from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from qforge.core.graph import SENTINEL, constant_of, input_at, npu_nodes
from qforge.core.op_traits import (
    ARITHMETIC,
    CHOOSES,
    CLAMPS,
    ELEMENTWISE,
    MAGNIFIES,
    MOVES_DATA,
    NORMS,
    PRODUCTS,
    ROUNDS,
    SHARES_GRID,
    SOFTMAXES,
    SUMS,
)
from qforge.core.operands import data_inputs, is_float
from qforge.frontend.attention import mask_constants

_KEEPS_WHOLE = MOVES_DATA | SUMS | CHOOSES | CLAMPS | {"Mul", "Mod", "Abs", "Neg", "Cast"}
_CARRIES_SENTINELS = MOVES_DATA | ARITHMETIC | CHOOSES | {"Neg", "Pad", "Cast"}
_COORDINATE_INPUT = {"GridSample": 1, "RoiAlign": 1, "Sin": 0, "Cos": 0}


def origins(values: Iterable[ir.Value], through: Collection[str]) -> set[ir.Value]:
    """`values`, and the float tensors that they are computed from by ops of the types in `through`."""
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if (node := value.producer()) and node.op_type in through:
                pending += data_inputs(node).values()
    return found


def _results(values: Iterable[ir.Value], through: Collection[str]) -> set[ir.Value]:
    """`values`, and the float tensors that ops of the types in `through` compute from them."""
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            readers = [node for node in value.consumers() if node.op_type in through]
            pending += [output for node in readers for output in node.outputs if is_float(output)]
    return found


def whole_numbers(graph: ir.Graph) -> set[ir.Value]:
    """The float tensors that can only hold whole numbers, and the constants that they are computed with."""
    whole: set[ir.Value] = set()

    def is_whole(value: ir.Value) -> bool:
        data = constant_of(value)
        return value in whole if data is None else bool((np.rint(data) == data).all())

    for node in npu_nodes(graph):
        operands = [value for value in node.inputs if value is not None and is_float(value)]
        if node.op_type in ROUNDS or (node.op_type == "Cast" and not _is_real(node.inputs[0])):
            whole.update(filter(is_float, node.outputs))
        elif node.op_type in _KEEPS_WHOLE and not whole.isdisjoint(operands) and all(map(is_whole, operands)):
            whole.update(filter(is_float, (*operands, *node.outputs)))
    return whole


def rounded_to_whole(graph: ir.Graph) -> set[ir.Value]:
    """The float tensors that Floor, Ceil, Round or a Cast to an integer reads."""
    return {
        value
        for node in npu_nodes(graph)
        if node.op_type in ROUNDS - {"Sign"} or (node.op_type == "Cast" and _is_integer(node.outputs[0]))
        for value in data_inputs(node).values()
    }


def coordinates(graph: ir.Graph) -> set[ir.Value]:
    """Places and phases, whose error counts in absolute terms however large they are."""
    read = [
        value
        for node in npu_nodes(graph)
        if node.op_type in _COORDINATE_INPUT and (value := node.inputs[_COORDINATE_INPUT[node.op_type]])
    ]
    return origins([*read, *rounded_to_whole(graph)], ELEMENTWISE | SHARES_GRID | {"CumSum"})


def magnified(graph: ir.Graph) -> set[ir.Value]:
    """Divisors and the inputs of Log and its kin, whose smallest values matter as much as their largest."""
    read = [value for node in npu_nodes(graph) if (value := _magnified_input(node))]
    sums = {"ReduceSum", "ReduceMean", "ReduceL2", "ReduceSumSquare"}
    return origins([value for value in read if value.const_value is None], ELEMENTWISE | SHARES_GRID | sums)


def residual_streams(graph: ir.Graph) -> set[ir.Value]:
    """The running sums that norms read. A few of their channels grow hundreds of times the rest."""
    streams: set[ir.Value] = set()
    for norm in npu_nodes(graph):
        if norm.op_type in NORMS:
            summed = origins(data_inputs(norm).values(), SHARES_GRID | SUMS)
            if any((node := value.producer()) and node.op_type in SUMS for value in summed):
                streams |= summed
    return streams


def infinities(graph: ir.Graph) -> set[ir.Value]:
    """The constants that hold an infinity or ±3.4e38, and the tensors that take those values on."""
    constants = [
        value
        for node in npu_nodes(graph)
        for value in data_inputs(node).values()
        if (data := constant_of(value)) is not None and data.size and max(-data.min(), data.max()) > SENTINEL
    ]
    return _results(constants, _CARRIES_SENTINELS)


def masked_logits(graph: ir.Graph) -> set[ir.Value]:
    """The tensors on a mask's way to its Softmax. The mask is a constant, or a float input of the model."""
    masked: set[ir.Value] = set()
    for softmax in npu_nodes(graph):
        if softmax.op_type in SOFTMAXES:
            path, named = origins(data_inputs(softmax).values(), _CARRIES_SENTINELS), mask_constants(softmax)
            masks = [value for value in path if value.name in named or value.is_graph_input()]
            masked |= path & _results(masks, _CARRIES_SENTINELS)
    return masked


def may_be_infinite(graph: ir.Graph) -> set[ir.Value]:
    """Where an infinity can stand in a model whose outputs are finite. A product would make it NaN."""
    made = [node.outputs[0] for node in npu_nodes(graph) if node.op_type in MAGNIFIES | {"Div", "Exp"}]
    reached = _results([*filter(is_float, graph.inputs), *made], _CARRIES_SENTINELS) | infinities(graph)
    return {value for value in reached if not any(node.op_type in PRODUCTS for node in value.consumers())}


def _magnified_input(node: ir.Node) -> ir.Value | None:
    if node.op_type == "Pow":
        exponent = constant_of(input_at(node, 1))
        return node.inputs[0] if exponent is not None and (exponent < 1).any() else None
    value = input_at(node, node.op_type == "Div") if node.op_type in MAGNIFIES | {"Div"} else None
    return value if is_float(value) else None


def _is_real(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


def _is_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()
