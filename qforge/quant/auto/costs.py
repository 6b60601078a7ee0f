"""What a mix of types costs: bit-operations, latency, bytes, and MACs on wide inputs."""

import math
from collections.abc import Callable, Mapping

import onnx_ir as ir

from qforge.core.graph import channel_axis, has_weights, name_of, npu_nodes, shape_of
from qforge.core.op_traits import CLAMPS, LAYERS, SHARES_GRID
from qforge.core.operands import data_inputs
from qforge.core.plan import Edge, QuantPlan
from qforge.quant.annotate import Annotation
from qforge.quant.auto.choices import Widths
from qforge.quant.sizes import weight_sizes

_BYTE, _HALF_BITS, _FLOAT_BITS = 8, 16, 32

Spending = dict[str, float]
"""`bit_operations`, `size_mb`, `wide_macs` as a share of all MACs, and `latency_ms` if it has a budget."""


def macs(node: ir.Node) -> int:
    if node.op_type == "MatMul":
        return _elements(node.outputs[0]) * shape_of(node.inputs[0])[-1]
    if node.op_type not in LAYERS:
        return 0
    image = node.inputs[0] if node.op_type == "ConvTranspose" else node.outputs[0]
    return _elements(image) // shape_of(image)[channel_axis(node)] * _elements(node.inputs[1])


def bit_operations(node: ir.Node, input_bits: int, weight_bits: int) -> float:
    """MACs times the widths of both factors. Other arithmetic counts as one byte-wide MAC an element."""
    if count := macs(node):
        return count * input_bits * (weight_bits if has_weights(node) else input_bits)
    if node.op_type in SHARES_GRID:
        return 0
    return max(map(_elements, data_inputs(node).values()), default=0) * input_bits * _BYTE


class Accountant:
    def __init__(
        self,
        model: ir.Model,
        floor: Annotation,
        latency_ms: Callable[[ir.Model, QuantPlan], float] | None,
        one_type_an_op: bool = False,
    ) -> None:
        self._model, self._floor, self._latency_ms = model, floor, latency_ms
        self._one_type_an_op = one_type_an_op
        self._macs = max(1, sum(map(macs, npu_nodes(model.graph))))

    def of_option(self, node: ir.Node, widths: Widths) -> Spending:
        """What one node costs. Latency is left out, since it can be estimated only for a whole plan."""
        floor = self._floor
        groups = {floor.plan.edges.get(Edge(name_of(node), index), "") for index in data_inputs(node)}
        constants = {v for group in groups for v in floor.sources.get(group, ()) if v.const_value is not None}
        bits = sum(map(_elements, constants)) * widths.input
        bits += _elements(node.inputs[1]) * widths.weight if has_weights(node) else 0
        running = self._running_with(node, widths) if self._one_type_an_op else {node: widths}
        return {
            "bit_operations": sum(bit_operations(n, w.input, w.weight) for n, w in running.items()),
            "wide_macs": sum(macs(n) for n, w in running.items() if w.input > _BYTE) / self._macs,
            "size_mb": bits / _BYTE / 1e6,
        }

    def _running_with(self, node: ir.Node, widths: Widths) -> dict[ir.Node, Widths]:
        """Where an op has one type, a wider input is paid for by the nodes that compute it, too."""
        floor, plan = self._floor, self._floor.plan
        groups = [plan.tensors.get(name_of(value), "") for value in data_inputs(node).values()]
        makers = [maker for g in groups for v in floor.sources.get(g, ()) if (maker := v.producer())]
        fused = {n for n in makers if n.op_type in CLAMPS and Edge(name_of(n), 0) not in plan.edges}
        makers = [each for maker in makers for each in (maker.predecessors() if maker in fused else [maker])]

        def at_least(each: ir.Node, bits: int) -> Widths:
            grid, weight = plan.edge_grid(Edge(name_of(each), 0)), floor.weight_types.get(each)
            return Widths(max(bits, grid.dtype.bits if grid else 0), weight.bits if weight else 0, 0)

        own = at_least(node, max(widths))._replace(weight=widths.weight)
        return {maker: at_least(maker, widths.input) for maker in makers} | {node: own}

    def of_mix(self, annotation: Annotation) -> Spending:
        """The costs that follow from the types alone: bit-operations and wide MACs."""
        bits = {name_of(node): dtype.bits for node, dtype in annotation.weight_types.items()}
        return _arithmetic(self._model.graph, annotation.plan, bits)

    def of_plan(self, plan: QuantPlan) -> Spending:
        bits = {name: layer.dtype.bits for name, layer in plan.weights.items()}
        spent = _arithmetic(self._model.graph, plan, bits)
        spent["size_mb"] = weight_sizes(self._model, plan)["weight_bytes"] / 1e6
        return spent | ({"latency_ms": self._latency_ms(self._model, plan)} if self._latency_ms else {})


def wide_macs(graph: ir.Graph, plan: QuantPlan) -> float:
    """The share of the NPU's MACs whose inputs have more than 8 bits."""
    return _arithmetic(graph, plan, {})["wide_macs"]


def _arithmetic(graph: ir.Graph, plan: QuantPlan, weight_bits: Mapping[str, int]) -> Spending:
    float_bits = _HALF_BITS if plan.half_tensors else _FLOAT_BITS
    operations, wide, total = 0.0, 0, 0
    for node in npu_nodes(graph):
        grids = [plan.edge_grid(Edge(name_of(node), index)) for index in data_inputs(node)]
        if any(grids) or macs(node):
            bits = max((grid.dtype.bits if grid else float_bits for grid in grids), default=0)
            operations += bit_operations(node, bits, weight_bits.get(name_of(node), float_bits))
            wide += macs(node) * (bits > _BYTE)
            total += macs(node)
    return {"bit_operations": operations, "wide_macs": wide / (total or 1)}


def _elements(value: ir.Value | None) -> int:
    return math.prod(shape_of(value))
