"""What a mix spends: bit-operations, time, bytes, and MACs on wide inputs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from qforge.graph import channel_axis, has_weights, name_of, npu_nodes, shape_of
from qforge.quant.annotate import Annotation
from qforge.quant.auto.choices import Widths
from qforge.quant.op_rules import SHARES_GRID, data_inputs
from qforge.quant.plan import Edge, QuantPlan
from qforge.quant.scheme import Scheme
from qforge.quant.sizes import weight_sizes

_BYTE, _FLOAT_BITS = 8, 32


class Spending(NamedTuple):
    bit_operations: float
    latency_ms: float
    size_mb: float
    wide_macs: float
    """As a share of the model's MACs."""


def macs(node: ir.Node) -> int:
    if node.op_type == "MatMul":
        return _elements(node.outputs[0]) * shape_of(node.inputs[0])[-1]
    if node.op_type not in ("Conv", "ConvTranspose", "FullyConnected"):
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
    def __init__(self, model: ir.Model, scheme: Scheme, floor: Annotation) -> None:
        self._model, self._floor = model, floor
        self._latency: Callable[[ir.Node, int, int], float] = scheme.latency_ms or (lambda *_: 0.0)
        self._macs = max(1, sum(map(macs, npu_nodes(model.graph))))

    def of_option(self, node: ir.Node, widths: Widths) -> Spending:
        """One node's part. It leaves out the nodes that only move data, whose types follow from the rest."""
        floor = self._floor
        groups = {floor.plan.edges.get(Edge(name_of(node), index), "") for index in data_inputs(node)}
        constants = {v for group in groups for v in floor.sources.get(group, ()) if v.const_value is not None}
        bits = sum(map(_elements, constants)) * widths.input
        bits += _elements(node.inputs[1]) * widths.weight if has_weights(node) else 0
        return self._of_node(node, widths.input, widths.weight)._replace(size_mb=bits / _BYTE / 1e6)

    def of_plan(self, plan: QuantPlan) -> Spending:
        parts = []
        for node in npu_nodes(self._model.graph):
            grids = [plan.edge_grid(Edge(name_of(node), index)) for index in data_inputs(node)]
            layer = plan.weights.get(name_of(node))
            fused = not macs(node) and not any(grids) and plan.tensor_grid(node.outputs[0].name or "")
            if grids and not fused:
                bits = max(grid.dtype.bits if grid else _FLOAT_BITS for grid in grids)
                parts.append(self._of_node(node, bits, layer.dtype.bits if layer else _FLOAT_BITS))
        total = Spending(
            *(math.fsum(part[field] for part in parts) for field in range(len(Spending._fields)))
        )
        return total._replace(size_mb=weight_sizes(self._model, plan)["weight_bytes"] / 1e6)

    def _of_node(self, node: ir.Node, input_bits: int, weight_bits: int) -> Spending:
        return Spending(
            bit_operations(node, input_bits, weight_bits),
            self._latency(node, input_bits, weight_bits),
            size_mb=0.0,
            wide_macs=macs(node) / self._macs * (input_bits > _BYTE),
        )


def _elements(value: ir.Value | None) -> int:
    return math.prod(shape_of(value))
