"""Splits a convolution and the depthwise one after it by channels, so that each part has grids of its own.

In a mobile network one such channel can be hundreds of times weaker than its neighbour and matter more. No
factor passes through a SiLU, so they cannot be balanced. But they do not meet until the next dense layer,
which takes them in any order.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qforge.core.editing import Editor, Operand
from qforge.core.graph import attribute, constant_of, has_weights, name_of, on_cpu, shape_of
from qforge.core.op_traits import (
    ACTIVATIONS,
    ARITHMETIC,
    COMMUTES_WITH_SCALING,
    MOVES_DATA,
    POOLS,
)
from qforge.core.operands import is_depthwise, sole_reader
from qforge.core.walking import reachable
from qforge.quant.equalize.added_nodes import Additions
from qforge.quant.flat_ends import span_that_matters
from qforge.quant.graph_pass import GraphProblem

_SAMPLES = 8
_LOW_ENOUGH = 0.003
"""The outputs' relative noise power below which nothing is split."""
_WORTH = 3
"""A split that adds 1% to the model's work must take this many percent off the noise."""
_BLOCK = 16  # an NPU works on this many channels at a time
_OVERHEAD = (
    0.25  # of one more part, as a share of the chain's work: its input is read again, and it is joined
)
_USUAL_SCALE = 0.03  # of an activation's result, which decides where its input is flat


@dataclass(eq=False)
class Chain:
    nodes: list[ir.Node]
    """A dense convolution, then nodes that keep the channels apart, a depthwise convolution among them."""
    writers: list[ir.Node]
    readers: list[ir.Node]
    """The dense layers that write and read these channels further on, as in a squeeze-and-excitation."""
    parts: list[np.ndarray] = field(default_factory=list)
    """The channels of each part."""

    @property
    def channels(self) -> int:
        return shape_of(self.nodes[0].outputs[0])[1]


class _Channels(NamedTuple):
    """A number for each channel of one tensor."""

    low: np.ndarray
    high: np.ndarray
    weight: np.ndarray
    """The noise at the model's outputs that a range of 1 would cause."""

    def noise_of_first(self, channels: np.ndarray) -> np.ndarray:
        """If the first one of these had a grid to itself, the first two, and so on."""
        ranges = np.maximum.accumulate(self.high[channels]) - np.minimum.accumulate(self.low[channels])
        return self.weight[channels].cumsum() * ranges**2


class _Cut(NamedTuple):
    gain: float
    """The noise that it removes."""
    work: float
    """What it adds, in elements written."""
    chain: Chain
    parts: list[np.ndarray]


def plan_splits(problem: GraphProblem) -> list[Chain]:
    """Makes the cut that removes the most noise for its work, again and again while that pays."""
    chains = list(_find_chains(problem))
    if not chains:
        return []
    measured = problem.network.retrying(lambda: _measure(problem))
    noise = sum(each.noise_of_first(np.arange(len(each.low)))[-1] for each in measured.values())
    work = sum(math.prod(shape_of(value)) for value in measured)
    cuts = [_best_cut(chain, np.arange(chain.channels), measured) for chain in chains]
    while noise > _LOW_ENOUGH:
        best = max(cuts, key=lambda cut: cut.gain / cut.work)
        left = noise - best.gain
        if not best.gain or left > noise * math.exp(-_WORTH * best.work / work):
            break
        noise = left
        cuts = [cut for cut in cuts if cut is not best]
        cuts += [_best_cut(best.chain, part, measured) for part in best.parts]
    for cut in cuts:
        cut.chain.parts.append(np.sort(np.concatenate(cut.parts)))
    return [chain for chain in chains if len(chain.parts) > 1]


def _best_cut(chain: Chain, channels: np.ndarray, measured: dict[ir.Value, _Channels]) -> _Cut:
    """Tries the channels in the order of their ranges, in each of the chain's tensors."""
    tensors = [measured[value] for node in chain.nodes[:-1] if (value := node.outputs[0]) in measured]
    best, count = _Cut(0, 1, chain, [channels]), len(channels)
    blocks = np.ceil(np.arange(count + 1) / _BLOCK)
    padding = (blocks[1:-1] + blocks[-2:0:-1] - blocks[-1]) * _BLOCK
    positions = sum(math.prod(shape_of(node.outputs[0])) for node in chain.nodes) / chain.channels
    work = positions * (padding + _OVERHEAD * count)
    for tensor in tensors if count > 1 else ():
        order = channels[(tensor.high - tensor.low)[channels].argsort(kind="stable")]
        first, last = (
            np.sum([each.noise_of_first(way) for each in tensors], 0) for way in (order, order[::-1])
        )
        gains = first[-1] - first[:-1] - last[-2::-1]
        at = int((gains / work).argmax())
        if gains[at] / work[at] > best.gain / best.work:
            best = _Cut(gains[at], work[at], chain, [order[: at + 1], order[at + 1 :]])
    return best


def _measure(problem: GraphProblem) -> dict[ir.Value, _Channels]:
    """Of each tensor that a node rounds. One that is no image counts as a single channel."""
    tensors = {
        name_of(value): value
        for node in problem.network.nodes
        for value in node.outputs
        if node.op_type not in MOVES_DATA and value.name and problem.tensor_bits(value) < math.inf
    }
    seen: dict[str, list[Tensor]] = defaultdict(list)

    def see(name: str, values: Tensor, gradient: Tensor) -> None:
        values, gradient = (
            each.movedim(2, -1).flatten(0, -2) if each.ndim == 5 else each.reshape(-1, 1)
            for each in (values, gradient)
        )
        seen[name].append(torch.stack([values.amin(0), values.amax(0), gradient.square().sum(0)]))

    problem.show_gradients(tensors, see, _SAMPLES)
    measured = {}
    for name, batches in seen.items():
        value, (low, high, squares) = tensors[name], torch.stack(batches, 1).double().cpu().numpy()
        lowest, highest = span_that_matters([value], lambda _: _USUAL_SCALE)
        weight = squares.sum(0) / min(_SAMPLES, len(problem.samples)) / 4 ** problem.tensor_bits(value) / 12
        if np.isfinite([low, high, squares]).all():
            measured[value] = _Channels(low.min(0).clip(lowest, 0), high.max(0).clip(0, highest), weight)
    return measured


def _find_chains(problem: GraphProblem) -> Iterator[Chain]:
    for first in filter(_is_dense, problem.network.nodes):
        nodes = [first]
        while (node := sole_reader(nodes[-1].outputs[0])) and (_is_depthwise(node) or _is_unary(node)):
            nodes.append(node)
        before = nodes[1 : max((at for at, node in enumerate(nodes) if _is_depthwise(node)), default=0)]
        can_be_balanced = all(node.op_type in COMMUTES_WITH_SCALING for node in before)
        if not can_be_balanced and (chain := _with_later_layers(nodes)):
            yield chain


def _with_later_layers(nodes: list[ir.Node]) -> Chain | None:
    """None if the channels reach a node that minds their order."""
    end = nodes[-1].outputs[0]

    def passing(value: ir.Value) -> list[ir.Node]:
        ends = [*value.consumers(), *([] if value is end else [value.producer()])]
        return [node for node in ends if node is not None and not _is_dense(node)]

    def neighbours(value: ir.Value) -> list[ir.Value]:
        return [v for node in passing(value) for v in (*_variables(node), *node.outputs)]

    tensors = reachable([end], neighbours)
    for value in tensors:
        if (
            value.is_graph_output()
            or value.is_graph_input()
            or not all(map(_treats_channels_alike, passing(value)))
        ):
            return None
    if any(len(shape_of(value)) != 4 or shape_of(value)[1] != shape_of(end)[1] for value in tensors):
        return None
    writers = [node for value in tensors[1:] if (node := value.producer()) and _is_dense(node)]
    return Chain(nodes, writers, [node for value in tensors for node in value.consumers() if _is_dense(node)])


def _variables(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and value.const_value is None]


def _is_convolution(node: ir.Node) -> bool:
    return node.op_type == "Conv" and has_weights(node) and not on_cpu(node)


def _is_dense(node: ir.Node) -> bool:
    return _is_convolution(node) and attribute(node, "group", 1) == 1 and len(shape_of(node.inputs[1])) == 4


def _is_depthwise(node: ir.Node) -> bool:
    return _is_convolution(node) and is_depthwise(node)


def _is_unary(node: ir.Node) -> bool:
    return (
        node.op_type in ACTIVATIONS | ARITHMETIC
        and _treats_channels_alike(node)
        and len(_variables(node)) == 1
    )


def _treats_channels_alike(node: ir.Node) -> bool:
    constants = [data for value in node.inputs if (data := constant_of(value)) is not None]
    if node.op_type == "ReduceMean":
        return bool(constants) and constants[0].size > 0 and bool((constants[0] % 4 > 1).all())
    known = ACTIVATIONS | ARITHMETIC | POOLS | {"GlobalAveragePool"}
    return node.op_type in known and not on_cpu(node) and all(data.size == 1 for data in constants)


def split_chain(chain: Chain, additions: Additions, edit: Editor) -> None:
    """The chain's own nodes keep the first part. Twins take the others, and a Concat joins them all."""

    def keep(node: ir.Node, channels: np.ndarray, axis: int = 0) -> None:
        for index, old in list(enumerate(node.inputs))[1 : 2 if axis else 3] if has_weights(node) else ():
            if (data := constant_of(old)) is not None:
                node.replace_input_with(index, edit.at(node).constant(data.take(channels, axis), old))

    nodes, order = list(map(additions.own, chain.nodes)), np.concatenate(chain.parts)
    for layers, axis in ((chain.writers, 0), (chain.readers, 1)):
        for layer in layers:
            keep(additions.own(layer), order, axis)
    # The twins are made at full width, as the original still is, and then all are cut down.
    copies = [nodes]
    for number in range(2, len(chain.parts) + 1):
        twins: dict[ir.Value | None, ir.Value] = {}
        for node in nodes:
            inputs: list[Operand] = [twins.get(value, value) for value in node.inputs]
            twins[node.outputs[0]] = additions.after(
                node, f"part{number}", node.op_type, *inputs, part_of=node
            )
        copies.append([twin for value in twins.values() if (twin := value.producer())])
    for copy, channels in zip(copies, chain.parts, strict=True):
        for node in copy:
            keep(node, channels)
            if attribute(node, "group", 1) > 1:
                node.attributes.add(ir.AttrInt64("group", len(channels)))
            batch, _, *sides = shape_of(node.outputs[0])
            node.outputs[0].shape = ir.Shape([batch, len(channels), *sides])
    ends = [copy[-1].outputs[0] for copy in copies]
    joined = additions.after(copies[1][-1], "joined", "Concat", *ends, axis=1)
    additions.take_over(ends[0], joined)
