"""The number types that each node really got, and `quant.check`, which compares them with the config."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from qforge.analysis.layers import Layer, find_layers
from qforge.config.schema import QuantConfig
from qforge.core.errors import CheckFailed
from qforge.core.graph import has_weights, name_of, npu_nodes, on_cpu
from qforge.core.op_traits import SHARES_GRID
from qforge.core.operands import data_inputs, is_float
from qforge.core.plan import Edge, Grid, IntType, QuantPlan
from qforge.core.scheme import Scheme
from qforge.quant.precision import FP32, Precision, choose_precision


def written_type(value: ir.Value, plan: QuantPlan) -> str:
    if value.name in plan.half_tensors:
        return "FP16"
    if plan.has_only_a_range(value.name or ""):
        return "fused"
    return _spelt(_type_of(plan.tensor_grid(name_of(value)))) if is_float(value) else str(value.dtype)


def node_types(graph: ir.Graph, plan: QuantPlan) -> dict[ir.Node, dict[str, str]]:
    """The types of each node's inputs, weights and outputs, as text."""
    clamps = {layer.clamp: layer.node for layer in find_layers(npu_nodes(graph), plan) if layer.clamp}
    fused = set(clamps.values())
    types = {}
    for node in graph:
        reads = [_read_as(node, index, plan) for index in data_inputs(node)]
        writes = [written_type(value, plan) for value in node.outputs if value.name]
        layer = plan.weights.get(name_of(node))
        types[node] = {
            "runs_on": "CPU" if on_cpu(node) else "NPU",
            "inputs": "fused" if node in clamps else ", ".join(reads),
            "weights": str(layer.dtype) if layer else _read_as(node, 1, plan) if has_weights(node) else "",
            "outputs": "fused" if node in fused else ", ".join(writes),
        }
    return types


def annotated(model: ir.Model, plan: QuantPlan) -> ir.Model:
    """A copy with each node's types and output grids in its metadata, where Netron shows them."""
    model = model.clone()
    for node, types in node_types(model.graph, plan).items():
        node.metadata_props.update({f"qforge.{key}": text for key, text in types.items() if text})
        for value in node.outputs:
            if grid := plan.tensor_grid(value.name or ""):
                node.metadata_props[f"qforge.grid.{value.name}"] = (
                    f"{grid.scale!r} * (code - {grid.zero_point})"
                )
    return model


def check_types(
    graph: ir.Graph,
    plan: QuantPlan,
    settings: QuantConfig,
    scheme: Scheme,
    weight_types: Mapping[ir.Node, IntType] | None = None,
) -> None:
    """Raises `CheckFailed` for each type that the target or a neighbour overruled.

    `weight_types` stands in for the weights of a plan that has none yet.
    """
    unlimited = replace(scheme, float_ops=None, weight_bits=Scheme.weight_bits)
    asked = choose_precision(graph, settings, unlimited)
    if weight_types is None:
        weight_types = {
            node: plan.weights[name_of(node)].dtype for node in asked if node.name in plan.weights
        }
    lines = [
        f"  {layer.node.name!r} ({layer.node.op_type}): {part} is {_spelt(got)}, not {_spelt(wanted)}"
        for layer in find_layers(list(asked), plan)
        for part, wanted, got in _asked_and_got(layer, asked, plan, weight_types)
        if (wanted.bits, wanted.signed) != (got.bits, got.signed)
    ]
    if lines:
        raise CheckFailed("\n".join(["quant.check: these nodes did not get the types asked for:", *lines]))


def _asked_and_got(
    layer: Layer, asked: dict[ir.Node, Precision], plan: QuantPlan, weight_types: Mapping[ir.Node, IntType]
) -> Iterator[tuple[str, IntType, IntType]]:
    node, wanted = layer.node, asked[layer.node]
    if node.op_type not in SHARES_GRID or wanted.insists:  # otherwise it is meant to follow its readers
        for index, value in data_inputs(node).items():
            yield f"the input {value.name!r}", wanted.input, _read_type(node, index, plan)
    if has_weights(node):
        yield "the weight", wanted.weight, weight_types.get(node, FP32)
    for dtype in filter(None, (asked[member].output for member in layer.nodes)):
        for value in filter(is_float, layer.outputs):
            yield f"the output {value.name!r}", dtype, _type_of(plan.tensor_grid(name_of(value)))


def _read_as(node: ir.Node, index: int, plan: QuantPlan) -> str:
    edge = Edge(name_of(node), index)
    if plan.has_only_a_range(name_of(node.inputs[index])):
        return "fused"
    in_half = edge in plan.half_edges or name_of(node.inputs[index]) in plan.half_tensors
    return "FP16" if in_half and edge not in plan.edges else _spelt(_read_type(node, index, plan))


def _read_type(node: ir.Node, index: int, plan: QuantPlan) -> IntType:
    return _type_of(plan.edge_grid(Edge(name_of(node), index)))


def _type_of(grid: Grid | None) -> IntType:
    return grid.dtype if grid else FP32


def _spelt(dtype: IntType) -> str:
    return "FP32" if dtype == FP32 else str(dtype)
