"""Walks over a graph: what can be reached, what is linked, and what lies behind the layers."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import onnx_ir as ir

from qforge.core.graph import npu_nodes

_Item = TypeVar("_Item", bound=Hashable)


def reachable(starts: Iterable[_Item], step: Callable[[_Item], Iterable[_Item]]) -> list[_Item]:
    """`starts`, then all that `step` leads to from them, the nearest first. Each comes once."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for item in found:
        for neighbour in step(item):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
    return found


def leaders(items: Iterable[_Item], links: Iterable[Sequence[_Item]]) -> dict[_Item, _Item]:
    """Maps each item to the first item of its connected component. Cycles do no harm."""
    neighbours = defaultdict(list)
    for link in links:
        for other in link[1:]:
            neighbours[link[0]].append(other)
            neighbours[other].append(link[0])
    found: dict[_Item, _Item] = {}
    for item in items:
        if item not in found:
            found |= dict.fromkeys(reachable([item], neighbours.__getitem__), item)
    return found


def behind_layers(
    graph: ir.Graph, is_layer: Callable[[ir.Node], bool], kept: Iterable[ir.Node] = ()
) -> list[ir.Node]:
    """The NPU's nodes that come after a layer and lead to none, nor to a node that is `kept`."""
    nodes = npu_nodes(graph)
    layers = list(filter(is_layer, nodes))
    tail = {*reachable(layers, ir.Node.successors)} - {*reachable([*layers, *kept], ir.Node.predecessors)}
    return [node for node in nodes if node in tail]
