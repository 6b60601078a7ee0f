"""Cuts the graph into runs of nodes that are fitted together."""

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
    """The tensors that outlive the block, whether it or an earlier one wrote them."""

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
        """Pieces that each start with a layer, after one for any nodes ahead of the first."""
        return _split(self, [index for index, node in enumerate(self.nodes) if has_weights(node)])


def find_blocks(nodes: Sequence[ir.Node], outputs: Collection[str], most_layers: int) -> list[Block]:
    """Each block ends where the fewest tensors are live, so a residual unit stays whole if it fits.

    Among such places it takes the most layers, and then stops at once. It never goes on past a mean that
    all the data pass through, which would leave so few values that the block learned them by heart. Nodes
    ahead of a block's first layer go by themselves, so that training does not run them again and again.
    """
    widths = _live_counts(nodes)
    cuts, start = [], 0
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
        cuts += [layers[0], start]
    return _split(Block(nodes, frozenset(outputs)), cuts)


def _splits_activation(nodes: Sequence[ir.Node], end: int) -> bool:
    return (
        end < len(nodes) and nodes[end].op_type in ACTIVATIONS and nodes[end - 1] in nodes[end].predecessors()
    )


def _live_counts(nodes: Sequence[ir.Node]) -> list[int]:
    """For each gap between nodes, the float tensors that cross it on their way to another node."""
    live: set[ir.Value] = set()
    counts = [0]
    for node in reversed(nodes):
        live.difference_update(node.outputs)
        live.update(value for value in node.inputs if value and is_float(value) and value.const_value is None)
        counts.append(len(live))
    return [max(count, 1) for count in reversed(counts)]


def _split(whole: Block, cuts: list[int]) -> list[Block]:
    pieces, needed = [], whole.needed_later
    for start, end in reversed(list(pairwise(sorted({0, *cuts, len(whole.nodes)})))):
        piece = Block(whole.nodes[start:end], needed)
        pieces.append(piece)
        needed = needed.difference(piece.written).union(piece.inputs)
    return pieces[::-1]


def _read_by(nodes: Sequence[ir.Node]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in activations_read(node)))
