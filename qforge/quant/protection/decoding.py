"""Finds the decoding after a model's last layers, such as a detector's boxes and scores."""

import math
from collections.abc import Collection

import onnx_ir as ir

from qforge.core.editing import operand
from qforge.core.graph import constant_of, has_weights, npu_nodes, on_cpu, shape_of
from qforge.core.op_traits import ACTIVATIONS, ARITHMETIC, BOUNDED, CLAMPS, PRODUCTS
from qforge.core.operands import data_inputs, is_float
from qforge.core.walking import behind_layers, reachable
from qforge.quant.protection.meanings import makers


def tail(graph: ir.Graph, state_outputs: Collection[str] = ()) -> list[ir.Node]:
    """The NPU's nodes that come after a layer and feed neither another layer nor a state output."""
    kept = [
        node
        for node in npu_nodes(graph)
        if any(value.name in state_outputs for value in node.outputs)
        or (node.op_type in CLAMPS and any(map(_is_layer, node.predecessors())))  # it is fused with it
    ]
    return behind_layers(graph, _is_layer, kept)


def float_decoding(graph: ir.Graph, state_outputs: Collection[str] = ()) -> list[ir.Node]:
    """The part of the tail that needs float: it joins unlike values, or picks rows by score."""
    nodes = tail(graph, state_outputs)
    return _connected(nodes, [node for node in nodes if _joins_unlike_values(node) or _picks_rows(node)])


def wide_decoding(graph: ir.Graph, state_outputs: Collection[str] = ()) -> list[ir.Node]:
    """The part that computes coordinates, from anchors or by Exp, or that ranks scores which may tie."""
    nodes = tail(graph, state_outputs)
    exacting = ("Exp", "TopK", "ArgMax", "ArgMin")
    return _connected(nodes, [node for node in nodes if node.op_type in exacting or _applies_anchors(node)])


def _connected(nodes: list[ir.Node], seeds: list[ir.Node]) -> list[ir.Node]:
    """Those of `nodes` that are joined to a seed through others of them, in either direction."""
    among = set(nodes)
    found = set(reachable(seeds, lambda node: among & {*node.predecessors(), *node.successors()}))
    return [node for node in nodes if node in found]


def _is_layer(node: ir.Node) -> bool:
    """The fixed Conv with which YOLOv8 averages a Softmax over distances is not counted as a layer."""
    if has_weights(node) and shape_of(node.inputs[1])[0] == 1:
        return {maker.op_type for maker in makers([operand(node)])} != {"Softmax"}
    return node.op_type in PRODUCTS


def _joins_unlike_values(node: ir.Node) -> bool:
    if node.op_type != "Concat" or not is_float(node.outputs[0]):
        return False

    def kind(maker: ir.Node) -> object:
        if maker.op_type in BOUNDED:
            return "probabilities"
        return "features" if _is_layer(maker) or maker.op_type in ACTIVATIONS else maker

    return len(set(map(kind, makers(node.outputs)))) > 1


def _picks_rows(node: ir.Node) -> bool:
    if node.op_type == "TopK":
        return bool(node.outputs[1].uses())
    return any(on_cpu(reader) and reader.op_type == "NonMaxSuppression" for reader in node.successors())


def _applies_anchors(node: ir.Node) -> bool:
    """Whether the node applies a constant that differs from place to place, not only by channel."""
    constants = [data for value in data_inputs(node).values() if (data := constant_of(value)) is not None]
    return node.op_type in ARITHMETIC and any(
        math.prod(data.shape) > max(data.shape, default=1) for data in constants
    )
