"""Finding the nodes that an entry of `compiler.compiler_group_patterns` describes."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from qforge.config.schema import Graph, MatchMode, Node
from qforge.core.errors import UserError, did_you_mean
from qforge.core.graph import attribute
from qforge.core.walking import reachable

_MOST_NODES = 64


def find_matches(pattern: Graph, nodes: Sequence[ir.Node], where: str) -> list[list[ir.Node]]:
    """Matches that share no node, earliest first. To find none is an error."""
    if not 0 < len(pattern.nodes) <= _MOST_NODES:
        raise UserError(f"{where}: a pattern needs 1 to {_MOST_NODES} nodes, not {len(pattern.nodes)}.")
    links = _links(pattern.nodes)
    order = _connected_order(len(pattern.nodes), links, where)
    free = set(nodes)

    def extend(chosen: dict[int, ir.Node], candidates: Collection[ir.Node]) -> Iterator[list[ir.Node]]:
        place = order[len(chosen)]
        for node in candidates:
            if (
                node not in free
                or node in chosen.values()
                or not _fits(pattern.nodes[place], node, pattern.match_mode)
            ):
                continue
            trial = chosen | {place: node}
            if all(trial[a] in trial[b].predecessors() for a, b in links if a in trial and b in trial):
                if len(trial) == len(order):
                    yield list(trial.values())
                else:
                    near = (n for each in trial.values() for n in (*each.successors(), *each.predecessors()))
                    yield from extend(trial, dict.fromkeys(near))

    matches = []
    for node in nodes:
        if match := next(extend({}, [node]), None):
            matches.append(match)
            free -= set(match)
    if not matches:
        present = {node.op_type for node in nodes}
        absent = [op_type for node in pattern.nodes for op_type in node.types if op_type not in present]
        hint = f" There is no {absent[0]!r}.{did_you_mean(absent[0], present)}" if absent else ""
        raise UserError(f"{where} matches nothing in frontend/optimized.onnx.{hint}")
    return matches


def _links(nodes: Sequence[Node]) -> list[tuple[int, int]]:
    """Which node feeds which. One that names no tensor is chained to its neighbours in the list."""
    named = [
        (a, b) for a, x in enumerate(nodes) for b, y in enumerate(nodes) if set(x.outputs) & set(y.inputs)
    ]
    bare = [not (node.inputs or node.outputs) for node in nodes]
    return named + [(b - 1, b) for b in range(1, len(nodes)) if bare[b] or bare[b - 1]]


def _connected_order(count: int, links: list[tuple[int, int]], where: str) -> list[int]:
    """Each node after the first is linked to an earlier one."""
    order = reachable([0], lambda place: (a + b - place for a, b in links if place in (a, b)))
    if len(order) < count:
        loose = min(set(range(count)) - set(order))
        raise UserError(f"{where}: nodes[{loose}] shares no input or output with the rest of the pattern.")
    return order


def _fits(wanted: Node, node: ir.Node, mode: MatchMode) -> bool:
    if wanted.types and node.op_type not in wanted.types:
        return False
    if mode == MatchMode.Tensor:
        inputs, outputs = ({value.name for value in side if value} for side in (node.inputs, node.outputs))
        if not (inputs.issuperset(wanted.inputs) and outputs.issuperset(wanted.outputs)):
            return False
    return all(np.array_equal(attribute(node, key), value) for key, value in wanted.properties.items())
