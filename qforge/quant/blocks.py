"""Splits the graph into blocks: runs of consecutive nodes that are fitted together."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import onnx_ir as ir

from qforge.core.graph import has_weights, name_of
from qforge.core.op_traits import ACTIVATIONS, GLOBAL_MEANS
from qforge.core.operands import activations_read, is_float


@dataclass(frozen=True)
class Block:
    nodes: Sequence[ir.Node]
    needed_later: frozenset[str]
    """The tensors that are still needed after this block, whether it or an earlier block wrote them."""

    @property
    def layers(self) -> list[ir.Node]:
        return [node for node in self.nodes if has_weights(node)]

    @property
    def name(self) -> str:
        return name_of((self.layers or self.nodes)[0])

    @property
    def written(self) -> list[str]:
        return [value.name for node in self.nodes for value in node.outputs if value.name]

    @property
    def inputs(self) -> list[str]:
        written = set(self.written)
        return [name for name in _read_by(self.nodes) if name not in written]

    @property
    def outputs(self) -> list[str]:
        return [name for name in self.written if name in self.needed_later]

    def by_layer(self) -> list["Block"]:
        """Splits the block before each layer. Nodes ahead of the first form a block of their own."""
        return _split(self, [index for index, node in enumerate(self.nodes) if has_weights(node)])


def find_blocks(nodes: Sequence[ir.Node], outputs: Collection[str], most_layers: int) -> list[Block]:
    """Each block ends where the fewest tensors are live, so a residual unit stays whole if it fits.

    Of such places it takes the earliest that includes the most layers. A block never extends past a global
    mean that all the data pass through, since it would overfit the few values that are left. Nodes ahead of a
    block's first layer get a block of their own, so that training does not run them in every iteration.
    """
    widths = _live_counts(nodes)
    boundaries, start = [], 0
    while layers := [index for index in range(start, len(nodes)) if has_weights(nodes[index])]:
        limit = layers[most_layers] if len(layers) > most_layers else len(nodes)
        pools = (
            i for i in range(layers[0], limit) if nodes[i].op_type in GLOBAL_MEANS and widths[i + 1] == 1
        )
        limit = next(pools, limit)
        ranked = [
            (_splits_activation(nodes, end), widths[end], -sum(i < end for i in layers[:most_layers]), end)
            for end in range(layers[0] + 1, limit + 1)
        ]
        start = min(ranked)[-1]
        boundaries += [layers[0], start]
    return _split(Block(nodes, frozenset(outputs)), boundaries)


def _splits_activation(nodes: Sequence[ir.Node], end: int) -> bool:
    return (
        end < len(nodes) and nodes[end].op_type in ACTIVATIONS and nodes[end - 1] in nodes[end].predecessors()
    )


def _live_counts(nodes: Sequence[ir.Node]) -> list[int]:
    """For each gap between two nodes, the number of float tensors that a later node still has to read."""
    live: set[ir.Value] = set()
    counts = [0]
    for node in reversed(nodes):
        live.difference_update(node.outputs)
        live.update(value for value in node.inputs if value and is_float(value) and value.const_value is None)
        counts.append(len(live))
    return [max(count, 1) for count in reversed(counts)]


def _split(whole: Block, boundaries: list[int]) -> list[Block]:
    blocks, needed = [], whole.needed_later
    for start, end in reversed(list(pairwise(sorted({0, *boundaries, len(whole.nodes)})))):
        block = Block(whole.nodes[start:end], needed)
        blocks.append(block)
        needed = needed.difference(block.written).union(block.inputs)
    return blocks[::-1]


def _read_by(nodes: Sequence[ir.Node]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in activations_read(node)))
