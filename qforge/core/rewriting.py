"""Applying rewrite rules to a graph.

A rule looks at one node and what lies upstream of it. If it applies, it builds replacements with the
`Editor` and returns the tensors that stand in for the node's outputs. `apply_rules` puts them in its
place, and offers the new nodes to the rules.
A tensor computed from the inputs keeps its name only if it keeps its value.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from qforge.core.editing import Editor
from qforge.core.inference import infer_outputs, is_known, is_static
from qforge.core.naming import all_nodes

Replacement = ir.Value | Sequence[ir.Value | None] | None
"""What stands in for a node's outputs, in order; None if the rule does not apply."""

Rewrite = Callable[[ir.Node, Editor], Replacement]


@dataclass(frozen=True)
class Rule:
    rewrite: Rewrite
    op_types: tuple[str, ...]
    any_shape: bool


def rule(*op_types: str, any_shape: bool = False) -> Callable[[Rewrite], Rule]:
    """Declares a rule for these ops (none: for all). Unless `any_shape`, it sees only static shapes."""
    return lambda rewrite: Rule(rewrite, op_types, any_shape)


def apply_rules(model: ir.Model, rules: Sequence[Rule], *, infer: bool = True) -> None:
    """One sweep in execution order, in which the first rule that applies to a node replaces it.

    With `infer` it fills in missing shapes as it goes. Without, it also visits the subgraphs.
    """
    edit = Editor(model, infer=infer)

    @cache
    def rules_for(op_type: str) -> list[Rule]:
        return [rule for rule in rules if not rule.op_types or op_type in rule.op_types]

    dynamic: set[ir.Node] = set()
    pending = deque(model.graph if infer else all_nodes(model))
    while pending:
        node = pending.popleft()
        if node.graph is None:
            continue
        if infer and not all(map(is_static, node.outputs)):
            infer_outputs(node)
        if not all(map(is_static, node.outputs)) or not dynamic.isdisjoint(node.predecessors()):
            dynamic.add(node)
        if not is_known(node):
            continue
        edit.at(node)
        for rule in rules_for(node.op_type):
            if (rule.any_shape or node not in dynamic) and (result := rule.rewrite(node, edit)) is not None:
                results = [result] if isinstance(result, ir.Value) else result
                pending.extendleft(reversed(edit.replace(*results)))
                break
