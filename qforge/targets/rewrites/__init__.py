"""Saying with other ops, exactly, what a chip cannot run as it is written."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from qforge.core import events
from qforge.core.graph import npu_nodes
from qforge.export.builder import GraphBuilder, drop_unused_constants
from qforge.frontend.origins import record_origins
from qforge.targets.limits import Limit
from qforge.targets.rewrites import arithmetic, layout, reductions, windows
from qforge.targets.rewrites.writer import Rewrite, Writer

REWRITES: dict[str, Rewrite] = {
    **arithmetic.REWRITES,
    **layout.REWRITES,
    **reductions.REWRITES,
    **windows.REWRITES,
}
# A rewrite may write ops that need one in turn: Neg of a vector, then Mul of vectors.
_ROUNDS = 3


def rewrite(graph: ir.Graph, limits: Sequence[Limit]) -> None:
    """Replaces, in place, each node that breaks a limit and has a rewrite."""
    build = GraphBuilder(graph)
    done: Counter[str] = Counter()
    candidates = npu_nodes(graph)
    for _ in range(_ROUNDS):
        known = set(graph)
        for node in candidates:
            if _needs_rewrite(node, limits) and _replace(build, node):
                done[node.op_type] += 1
        candidates = [node for node in graph if node not in known]
    drop_unused_constants(graph)
    if done:
        counts = ", ".join(f"{count} {op_type}" for op_type, count in sorted(done.items()))
        events.note(f"Rewritten in a form that the target has: {counts}.")


def _needs_rewrite(node: ir.Node, limits: Sequence[Limit]) -> bool:
    return (
        node.op_type in REWRITES
        and not any(extra.uses() or extra.is_graph_output() for extra in node.outputs[1:])
        and any(limit.broken_by(node) for limit in limits)
    )


def _replace(build: GraphBuilder, node: ir.Node) -> bool:
    record_origins([node], [node])  # for the new nodes to inherit
    result = REWRITES[node.op_type](Writer(build, node), node)
    if result is not None:
        build.replace(node, result)
    return result is not None
