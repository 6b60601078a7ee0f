"""Finds which channels of which layers make up each attention head.

Exporters cut a layer's output into heads in many ways. So instead of matching patterns, each element gets
the number of its channel as its value, and the nodes that only move data are run on that.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch

from qforge.core.graph import attribute, has_weights, name_of, on_cpu, shape_of
from qforge.core.op_traits import COPIES, RESHAPES, SUMS
from qforge.core.operands import sole_reader
from qforge.engine.network import Network
from qforge.frontend.attention import Attention, find_attention


@dataclass(frozen=True, eq=False)
class Side:
    layer: ir.Node
    channels: np.ndarray
    """[heads, size]: the layer's output channels, or the projection's input channels."""


@dataclass(frozen=True, eq=False)
class Pair:
    """Two sides whose channels are multiplied and summed, head by head.

    Several heads of `second` may share one of `first`, which is then listed for each of them.
    """

    first: Side
    """The keys, or the values."""
    second: Side
    """The queries, or the projection."""
    reader: ir.Node
    """The node that multiplies them."""
    may_shift: bool
    """Whether a constant that is added to `first` cancels: in the Softmax, or in the projection's bias."""


def find_heads(network: Network) -> Iterator[tuple[Pair | None, Pair | None]]:
    """For each attention, its keys with its queries, and its values with its projection."""
    for attention in find_attention(network.model.graph):
        if attention.context in network.nodes:
            yield _keys_and_queries(attention, network), _values_and_projection(attention, network)


def _keys_and_queries(attention: Attention, network: Network) -> Pair | None:
    queries, keys = (_operand(attention.scores, index, -1 - index, network) for index in (0, 1))
    if not (queries and keys) or queries.channels.shape != keys.channels.shape:
        return None
    path = [attention.scores, *attention.between]
    may_shift = _ends_in_rows(attention) and all(
        (node.op_type in RESHAPES | SUMS | {"MatMul", "Where"} or _scales(node))
        and sole_reader(node.outputs[0]) is not None
        and shape_of(node.outputs[0])[-1] == shape_of(attention.scores.outputs[0])[-1]
        for node in path
    )
    return _pair(keys, queries, attention.scores, may_shift)


def _values_and_projection(attention: Attention, network: Network) -> Pair | None:
    context = attention.context
    if not (values := _operand(context, 1, -1, network)):
        return None
    *leading, _, size = shape = shape_of(context.outputs[0])
    if math.prod(leading) != len(values.channels):
        return None
    places = np.broadcast_to(np.arange(values.channels.size).reshape(*leading, 1, size), shape)
    ends = _follow(context.outputs[0], places, network)
    if len(ends) != 1 or not (layer := ends[0][0]) or layer.op_type != "FullyConnected":
        return None
    rows = ends[0][2].reshape(-1, ends[0][2].shape[-1])
    # Each row has to hold whole heads, in the same columns. Along a batch the heads repeat.
    if not has_weights(layer) or on_cpu(layer) or (rows - rows[:, :1] != rows[0] - rows[0, 0]).any():
        return None
    labels = values.channels.ravel()[rows]
    if (labels != labels[0]).any() or not np.array_equal(np.sort(rows[0]), np.arange(rows.shape[1])):
        return None
    if rows.shape[1] % size:
        return None
    columns = rows[0].argsort().reshape(-1, size)
    sums_to_one = _ends_in_rows(attention) and all(node.op_type in RESHAPES for node in attention.after)
    is_direct = shape_of(context.inputs[0])[-1] == shape_of(attention.softmax.outputs[0])[-1]
    is_scaled = any(map(_scales, (*_path_to(context.inputs[1]), *_path_to(layer.inputs[0]))))
    may_shift = sums_to_one and is_direct and not is_scaled
    return _pair(Side(values.layer, labels[0][columns]), Side(layer, columns), layer, may_shift)


def _pair(first: Side, second: Side, reader: ir.Node, may_shift: bool) -> Pair | None:
    """Lists each head once. None unless any two heads of a side have the same channels, or none in common."""
    both = np.unique(np.stack([second.channels, first.channels], 1), axis=0)
    shared = np.unique(both[:, 1], axis=0)
    if any(len(np.unique(channels)) != channels.size for channels in (both[:, 0], shared)):
        return None
    return Pair(Side(first.layer, both[:, 1]), Side(second.layer, both[:, 0]), reader, may_shift)


def _operand(product: ir.Node, index: int, axis: int, network: Network) -> Side | None:
    """The channels along `axis` of a MatMul's input, if a layer writes them for that input alone."""
    value = product.inputs[index]
    assert value is not None
    layer = (path[-1].inputs[_moved_input(path[-1])] if (path := _path_to(value)) else value).producer()  # type: ignore[union-attr,index]
    if not layer or layer.op_type != "FullyConnected" or not has_weights(layer) or len(shape_of(value)) < 2:
        return None
    shape = shape_of(layer.outputs[0])
    ends = _follow(layer.outputs[0], np.broadcast_to(np.arange(shape[-1]), shape), network)
    [labels] = [each for node, place, each in ends if (node, place) == (product, index)]
    others = [each for node, place, each in ends if (node, place) != (product, index)]
    if any(np.isin(np.unique(each), labels).any() for each in others):
        return None
    rows = labels if axis == -1 else labels.swapaxes(-1, -2)
    if (rows != rows[..., :1, :]).any():
        return None
    leading = shape_of(product.outputs[0])[:-2]
    return Side(
        layer, np.broadcast_to(rows[..., 0, :], (*leading, rows.shape[-1])).reshape(-1, rows.shape[-1])
    )


def _follow(
    value: ir.Value, labels: np.ndarray, network: Network
) -> list[tuple[ir.Node | None, int, np.ndarray]]:
    """Each input at which the elements are first computed with, and their labels there. None is an output."""
    ends: list[tuple[ir.Node | None, int, np.ndarray]] = [(None, 0, labels)] * value.is_graph_output()
    for node, index in value.uses():
        if _moved_input(node) != index:
            ends.append((node, index, labels))
        elif _scales(node):
            ends += _follow(node.outputs[0], labels, network)
        else:
            given = {name_of(value): torch.tensor(labels[None], dtype=torch.float32, device=network.device)}
            moved = network.run([node], given, [name_of(output) for output in node.outputs])
            for output in node.outputs:
                ends += _follow(output, moved[name_of(output)][0].long().cpu().numpy(), network)
    return ends


def _path_to(value: ir.Value | None) -> list[ir.Node]:
    """The nodes that have moved or scaled the tensor since it was computed, the last first."""
    node = None if value is None else value.producer()
    if node is None or (index := _moved_input(node)) is None:
        return []
    return [node, *_path_to(node.inputs[index])]


def _moved_input(node: ir.Node) -> int | None:
    """The one input that is no constant, if the node only moves it or scales it."""
    computed = [index for index, value in enumerate(node.inputs) if value and value.const_value is None]
    moves = node.op_type in COPIES - {"Concat"} and computed == [0]
    return computed[0] if (moves or _scales(node)) and not on_cpu(node) else None


def _scales(node: ir.Node) -> bool:
    """Whether it multiplies a tensor by one number."""
    if node.op_type not in ("Mul", "Div"):
        return False
    a, b = node.inputs
    return any(
        x is not None and factor is not None and x.const_value is None and factor.const_value is not None
        and factor.const_value.size == 1 and shape_of(x) == shape_of(node.outputs[0])
        for x, factor in ([(a, b)] if node.op_type == "Div" else [(a, b), (b, a)])
    )  # fmt: skip


def _ends_in_rows(attention: Attention) -> bool:
    """Whether the Softmax is over the last axis."""
    return (attribute(attention.softmax, "axis", -1) + 1) % len(shape_of(attention.softmax.inputs[0])) == 0
