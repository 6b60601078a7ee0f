"""Finding the nodes that break a limit, and naming them in a message."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from qforge.core.graph import name_of, npu_nodes, shape_of
from qforge.core.limits import Limit
from qforge.core.messages import abridged


def longest_axis(length: int) -> Limit:
    def holds(node: ir.Node) -> bool:
        tensors = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
        return all(size <= length for value in tensors for size in shape_of(value))

    return Limit("axis-length", f"no axis may be longer than {length}", holds)


def offenders(graph: ir.Graph, limits: Iterable[Limit]) -> dict[Limit, list[ir.Node]]:
    """For each limit that the NPU's part breaks, the nodes that break it."""
    nodes = npu_nodes(graph)
    return {limit: found for limit in limits if (found := list(filter(limit.broken_by, nodes)))}


def describe(nodes: Sequence[ir.Node]) -> str:
    return abridged([f"{name_of(node)!r} ({node.op_type})" for node in nodes])
