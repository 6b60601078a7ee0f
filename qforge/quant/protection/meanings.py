"""Follows what values mean through the graph: whole numbers, coordinates, divisors, masks and so on."""

from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from qforge.core.graph import SENTINEL, constant_of, has_weights, npu_nodes, on_cpu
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
from qforge.core.operands import data_inputs, guards_a_divisor, is_any_float, is_float
from qforge.core.walking import reachable
from qforge.frontend.attention import mask_constants
from qforge.quant.tables import has_scaled_rows, is_large_table, tied_layers

_KEEPS_WHOLE = MOVES_DATA | SUMS | CHOOSES | CLAMPS | {"Mul", "Mod", "Abs", "Neg", "Cast"}
_CARRIES_SENTINELS = MOVES_DATA | ARITHMETIC | CHOOSES | {"Neg", "Pad", "Cast"}
_KEEPS_SMALL = ELEMENTWISE | SHARES_GRID | {"ReduceSum", "ReduceMean", "ReduceL2", "ReduceSumSquare"}
_COORDINATE_INPUT = {"GridSample": 1, "RoiAlign": 1, "Sin": 0, "Cos": 0}


def origins(values: Iterable[ir.Value], through: Collection[str]) -> set[ir.Value]:
    """`values`, and the float tensors that they are computed from by ops of the types in `through`."""

    def operands(value: ir.Value) -> Iterable[ir.Value]:
        return data_inputs(node).values() if (node := value.producer()) and node.op_type in through else ()

    return set(reachable(values, operands))


def makers(values: Iterable[ir.Value]) -> list[ir.Node]:
    """The nodes that computed these tensors' values, looking back through ops that only move data."""
    moved = origins(values, SHARES_GRID)
    return [node for each in moved if (node := each.producer()) and node.op_type not in SHARES_GRID]


def _results(values: Iterable[ir.Value], through: Collection[str]) -> set[ir.Value]:
    """`values`, and the float tensors that ops of the types in `through` compute from them."""

    def results(value: ir.Value) -> Iterable[ir.Value]:
        readers = [node for node in value.consumers() if node.op_type in through]
        return [output for node in readers for output in node.outputs if is_float(output)]

    return set(reachable(values, results))


def whole_numbers(graph: ir.Graph) -> set[ir.Value]:
    """The float tensors that can only hold whole numbers, and the constants that they are computed with."""
    whole: set[ir.Value] = set()

    def is_whole(value: ir.Value) -> bool:
        data = constant_of(value)
        return value in whole if data is None else bool((np.rint(data) == data).all())

    for node in npu_nodes(graph):
        operands = [value for value in node.inputs if value is not None and is_float(value)]
        if node.op_type in ROUNDS or (node.op_type == "Cast" and not is_any_float(node.inputs[0])):
            whole.update(filter(is_float, node.outputs))
        elif node.op_type in _KEEPS_WHOLE and not whole.isdisjoint(operands) and all(map(is_whole, operands)):
            whole.update(filter(is_float, (*operands, *node.outputs)))
    return whole


def small_whole_numbers(whole: set[ir.Value]) -> set[ir.Value]:
    """Those of `whole` that 8 bits hold: booleans, signs, bytes such as pixels, and constants."""

    def is_small(maker: ir.Node) -> bool:
        source = maker.inputs[0] if maker.op_type == "Cast" else None
        return maker.op_type == "Sign" or bool(source and source.dtype and source.dtype.itemsize <= 1)

    return {value for value in whole if all(map(is_small, makers([value])))}


def rounded_to_whole(graph: ir.Graph) -> set[ir.Value]:
    """The float tensors that Floor, Ceil, Round or a Cast to an integer reads."""
    return {
        value
        for node in npu_nodes(graph)
        if node.op_type in ROUNDS - {"Sign"} or (node.op_type == "Cast" and _is_integer(node.outputs[0]))
        for value in data_inputs(node).values()
    }


def coordinates(graph: ir.Graph) -> set[ir.Value]:
    """Positions and angles. What matters is their absolute error, however large they are."""
    read = [
        value
        for node in npu_nodes(graph)
        if node.op_type in _COORDINATE_INPUT and (value := node.inputs[_COORDINATE_INPUT[node.op_type]])
    ]
    return origins([*read, *rounded_to_whole(graph)], ELEMENTWISE | SHARES_GRID | {"CumSum"})


def magnifying(graph: ir.Graph) -> set[ir.Node]:
    """The nodes on the way to a divisor or a Log, where the smallest values matter as much as the largest."""

    def sources(node: ir.Node) -> list[ir.Node]:
        read = _magnified_inputs(node) or data_inputs(node).values()
        return [before for value in read if (before := value.producer()) and _keeps_small_values(before)]

    return set(reachable(filter(_magnified_inputs, npu_nodes(graph)), sources))


def guarded_divisions(graph: ir.Graph) -> list[ir.Node]:
    """Each Div whose divisor has a tiny constant added to it, and that Add."""
    guards = [node for node in npu_nodes(graph) if guards_a_divisor(node)]
    divisions = [node for guard in guards for node in guard.successors() if node.op_type == "Div"]
    return [*guards, *(node for node in divisions if not on_cpu(node))]


def residual_streams(graph: ir.Graph) -> set[ir.Value]:
    """The running sums that norms read. A few of their channels are hundreds of times the others."""
    streams: set[ir.Value] = set()
    for norm in npu_nodes(graph):
        if norm.op_type in NORMS:
            summed = origins(data_inputs(norm).values(), SHARES_GRID | SUMS)
            if any((node := value.producer()) and node.op_type in SUMS for value in summed):
                streams |= summed
    return streams


def embeddings(graph: ir.Graph) -> list[ir.Node]:
    """The lookups in large tables that would be as wide as a residual stream, or be stored twice."""
    lookups = list(filter(is_large_table, graph))
    streams, tied = residual_streams(graph) if lookups else set(), tied_layers(graph).values()
    return [node for node in lookups if node.outputs[0] in streams or node in tied]


def scaled_rows(graph: ir.Graph) -> set[ir.Value]:
    """The rows of a table on their way to the Mul that gives them their scales."""
    return _results((node.outputs[0] for node in graph if has_scaled_rows(node)), SHARES_GRID)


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
    """The tensors that may hold an infinity while the outputs stay finite. A product would give NaN."""
    made = [node.outputs[0] for node in npu_nodes(graph) if node.op_type in MAGNIFIES | {"Div", "Exp"}]
    reached = _results([*filter(is_float, graph.inputs), *made], _CARRIES_SENTINELS)
    reached = (reached - set(graph.outputs)) | infinities(graph)
    return {value for value in reached if not any(node.op_type in PRODUCTS for node in value.consumers())}


def _magnified_inputs(node: ir.Node) -> list[ir.Value]:
    exponent = constant_of(node.inputs[1]) if node.op_type == "Pow" else None
    magnifies = node.op_type in MAGNIFIES | {"Div"} or (exponent is not None and (exponent < 1).any())
    value = data_inputs(node).get(int(node.op_type == "Div")) if magnifies else None
    return [value] if value is not None and value.const_value is None else []


def _keeps_small_values(node: ir.Node) -> bool:
    """Whether small values stay small. In a layer they do if no weight is negative, as in mel filters."""
    if has_weights(node):
        return bool(np.all(np.asarray(constant_of(node.inputs[1])) >= 0))
    return node.op_type in _KEEPS_SMALL


def _is_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()
