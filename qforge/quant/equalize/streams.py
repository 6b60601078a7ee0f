"""Finds the residual streams whose channels can be rotated, norms and all.

A rotation keeps a vector's length, so it commutes with an RMSNormalization that has no gain. If it also
keeps the vector of ones, it keeps the mean, and commutes with such a LayerNormalization too.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from qforge.core.editing import operand
from qforge.core.graph import (
    attribute,
    channel_axis,
    constant_of,
    has_weights,
    input_at,
    npu_nodes,
    on_cpu,
    shape_of,
)
from qforge.core.op_traits import RESHAPES, ROW_NORMS, SHARES_GRID, SUMS
from qforge.core.operands import constant_at, data_inputs
from qforge.quant.equalize.regions import sees_no_padding
from qforge.quant.tables import tied_layers

Axes = dict[ir.Value, int]
"""Tensors, each with the axis of its channels, counted from the end."""


@dataclass(eq=False)
class Stream:
    channels: int
    writers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)
    """The layers that read it without a norm."""
    constants: list[tuple[ir.Node, int, int]] = field(default_factory=list)
    """Class tokens, position embeddings and tables, each as a node, its input and the channels' axis."""
    norms: dict[ir.Node, list[ir.Node]] = field(default_factory=dict)
    """Each norm, with the layers that can take over its gain and shift."""
    entries: list[tuple[ir.Node, int]] = field(default_factory=list)
    """The inputs of nodes by which values come in that no layer wrote. A new layer has to rotate them."""
    exits: list[ir.Node] = field(default_factory=list)
    """The norms whose results are needed as they were. A new layer has to rotate them back."""


def find_streams(graph: ir.Graph) -> Iterator[Stream]:
    tied = tied_layers(graph)
    fixed = {*tied, *tied.values()}
    seen: set[ir.Node] = set()
    for norm in reversed(npu_nodes(graph)):  # the first one may read nothing but an entry
        if _is_plain_norm(norm) and norm not in seen:
            stream = Stream(shape_of(norm.outputs[0])[-1])
            is_closed = _Walk(stream, fixed).closes(norm)
            seen.update(stream.norms, stream.exits)
            if is_closed and stream.norms:
                yield stream


class _Walk:
    """Follows the channels up and down the graph. The `fixed` nodes must keep their constants."""

    def __init__(self, stream: Stream, fixed: Collection[ir.Node]) -> None:
        self._stream, self._fixed = stream, fixed
        self._axes: Axes = {}
        self._pending: list[ir.Value] = []
        self._entered: set[ir.Node] = set()

    def closes(self, norm: ir.Node) -> bool:
        """False if the channels reach a node that a rotation would change."""
        if not self._enter(norm, {operand(norm): -1}):
            return False
        for value in self._pending:
            axis, producer = self._axes[value], value.producer()
            assert producer is not None
            if value.is_graph_output():
                return False
            if self._is_layer(producer, value, axis):
                self._stream.writers.append(producer)
            elif not self._enter(producer, _linked(producer, value, axis)):
                return False
            for reader in value.consumers():
                if self._is_layer(reader, value, axis):
                    self._stream.readers.append(reader)
                elif not self._enter(
                    reader, {value: -1} if _is_plain_norm(reader) else _linked(reader, value, axis)
                ):
                    return False
        return True

    def _enter(self, node: ir.Node, axes: Axes) -> bool:
        if not axes or on_cpu(node) or any(self._axes.get(v, axis) != axis for v, axis in axes.items()):
            return False
        if node in self._entered:
            return True
        self._entered.add(node)
        stream, joined = self._stream, [value for value in node.outputs if value in axes]
        for index, value in data_inputs(node).items():
            if value not in axes:
                continue
            if value.const_value is not None:
                stream.constants.append((node, index, axes[value]))
            elif self._can_be_rotated(value):
                joined.append(value)
            elif axes[value] == -1:
                stream.entries.append((node, index))
            else:
                return False
        if _is_plain_norm(node):
            if readers := self._layers_after(node.outputs[0], -1):
                stream.norms[node] = readers
            else:
                stream.exits.append(node)
        self._pending += [value for value in dict.fromkeys(joined) if value not in self._axes]
        self._axes |= {value: axes[value] for value in joined}
        # A norm that reads what enters the stream belongs to it too.
        entering = [operand(node, index) for reader, index in stream.entries if reader is node]
        return all(
            self._enter(norm, {value: -1})
            for value in entering
            for norm in filter(_is_plain_norm, value.consumers())
        )

    def _can_be_rotated(self, value: ir.Value) -> bool:
        """Whether the node that computed its values can write them rotated."""
        node = value.producer()
        if node is None or node in self._fixed:
            return False
        if node.op_type in SHARES_GRID - {"Concat"} or _is_scaling(node):
            source = max(data_inputs(node).values(), key=_size, default=None)
            return source is not None and (source.const_value is not None or self._can_be_rotated(source))
        return node.op_type in SUMS | {"Concat", "ReduceMean"} or _is_dense(node)

    def _is_layer(self, node: ir.Node, value: ir.Value, axis: int) -> bool:
        if not _is_dense(node) or node in self._fixed or on_cpu(node):
            return False
        return (channel_axis(node) - axis) % len(shape_of(value)) == 0

    def _layers_after(self, value: ir.Value, axis: int) -> list[ir.Node]:
        """All that reads a norm's result, if that is only layers that can take over its gain and shift."""
        layers = []
        for reader in value.consumers():
            if self._is_layer(reader, value, axis):
                found = [reader] if sees_no_padding(reader) else []
            else:
                only_moves = reader.op_type in SHARES_GRID | {"ReduceMean"} and len(data_inputs(reader)) == 1
                axes, result = _linked(reader, value, axis) if only_moves else {}, reader.outputs[0]
                found = self._layers_after(result, axes[result]) if axes and len(reader.outputs) == 1 else []
            if not found:
                return []
            layers += found
        return [] if value.is_graph_output() else layers


def _linked(node: ir.Node, value: ir.Value, axis: int) -> Axes:
    """The node's tensors that have the same channels as `value`; none if it does not commute with mixing."""
    operands, result = list(data_inputs(node).values()), node.outputs[0]
    channels = shape_of(value)[axis]
    if not operands:
        return {}
    source, rank = operands[0], len(shape_of(operands[0]))
    if node.op_type in RESHAPES:
        other = result if value is source else source
        shape, inner = shape_of(other), math.prod(shape_of(value)[axis:])
        same = [a for a in range(-len(shape), 0) if (shape[a], math.prod(shape[a:])) == (channels, inner)]
        return {value: axis, other: same[0]} if same else {}
    if node.op_type == "Transpose":
        perm = list(attribute(node, "perm", range(rank)[::-1]))
        if value is source:
            return {source: axis, result: perm.index(axis + rank) - rank}
        return {source: perm[axis] - rank, result: axis}
    if node.op_type in SUMS or _is_scaling(node):
        # What is the same for all channels is not rotated: as an addend it is a multiple of the ones.
        varying = [v for v in operands if len(shape_of(v)) >= -axis and shape_of(v)[axis] == channels]
        is_linear = node.op_type in SUMS or varying == [max(operands, key=_size)]
        return dict.fromkeys([*varying, result], axis) if is_linear and varying else {}
    touched = {
        "Concat": lambda: [attribute(node, "axis")],
        "Split": lambda: [attribute(node, "axis", 0)],
        "Slice": lambda: constant_at(node, 3, range(rank)),
        "Expand": lambda: [],
        "Gather": lambda: range(attribute(node, "axis", 0) % rank + 1),
        "ReduceMean": lambda: range(max(a % rank for a in constant_at(node, 1, [-1])) + 1),
    }.get(node.op_type)
    tensors = [*operands, *node.outputs]
    if touched is None or any(len(shape_of(v)) < -axis or shape_of(v)[axis] != channels for v in tensors):
        return {}
    return {} if rank + axis in [a % rank for a in touched()] else dict.fromkeys(tensors, axis)


def _is_scaling(node: ir.Node) -> bool:
    """A product or quotient that has one factor for each whole row, such as a constant or a mask."""
    if node.op_type not in ("Mul", "Div") or len(operands := list(data_inputs(node).values())) != 2:
        return False
    factors = operands[1:] if node.op_type == "Div" else operands
    return any(
        shape_of(factor)[-1:] in ((), (1,)) and _size(factor) < max(map(_size, operands))
        for factor in factors
    )


def _is_dense(node: ir.Node) -> bool:
    return has_weights(node) and attribute(node, "group", 1) == 1


def _is_plain_norm(node: ir.Node) -> bool:
    """A norm over the last axis alone, with a constant gain and shift for each channel."""
    if node.op_type not in ROW_NORMS or len(node.outputs) > 1 or on_cpu(node):
        return False
    shape = shape_of(node.outputs[0])
    parameters = [constant_of(value) for index in (1, 2) if (value := input_at(node, index)) is not None]
    is_last_axis = attribute(node, "axis", -1) % len(shape) == len(shape) - 1
    return is_last_axis and all(data is not None and data.shape == shape[-1:] for data in parameters)


def _size(value: ir.Value) -> int:
    return math.prod(shape_of(value))
