"""Exact rewrites, in terms of other ops, of what a chip cannot run as it is written."""

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from qforge.core import events
from qforge.core.editing import Editor, is_read
from qforge.core.graph import npu_nodes
from qforge.core.limits import Limit
from qforge.core.rewriting import Rewrite
from qforge.targets.rewrites import arithmetic, layout, reductions, windows

REWRITES: dict[str, Rewrite] = {
    **arithmetic.REWRITES,
    **layout.REWRITES,
    **reductions.REWRITES,
    **windows.REWRITES,
}
# A rewrite may write ops that need one in turn: Neg of a vector, then Mul of vectors.
_ROUNDS = 3


def rewrite(model: ir.Model, limits: Sequence[Limit], own: Mapping[str, Rewrite]) -> None:
    """Replaces, in place, each node that breaks a limit and has a rewrite. A target's `own` come first."""
    edit = Editor(model)
    done: Counter[str] = Counter()
    candidates = npu_nodes(model.graph)
    for _ in range(_ROUNDS):
        written = []
        for node in filter(lambda node: _needs_rewrite(node, limits), candidates):
            for found in filter(None, (own.get(node.op_type), REWRITES.get(node.op_type))):
                if isinstance(result := found(node, edit.at(node)), ir.Value):
                    written += edit.replace(result)
                    done[node.op_type] += 1
                    break
        candidates = written
    if done:
        counts = ", ".join(f"{count} {op_type}" for op_type, count in sorted(done.items()))
        events.detail(f"Rewritten in a form that the target has: {counts}.")


def _needs_rewrite(node: ir.Node, limits: Sequence[Limit]) -> bool:
    return (
        node.graph is not None
        and not any(map(is_read, node.outputs[1:]))
        and any(limit.broken_by(node) for limit in limits)
    )
