"""Applying rewrite rules to a graph.

A rule looks at one node and what lies upstream of it. If it applies, it builds replacements with an
`Edit` and returns the tensors that stand in for the node's outputs. `apply_rules` does the rest: it
hands on names, removes what is no longer read, records origins, and offers the new nodes to the rules.
A tensor computed from the inputs keeps its name only if it keeps its value.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from qforge.core.graph import FUSED_DOMAIN, name_of, shape_of
from qforge.frontend.fused_ops import FUSED_OPS
from qforge.frontend.inference import infer_outputs, is_known, is_static, nested_nodes, values_read
from qforge.frontend.naming import Namespace, all_nodes, all_values
from qforge.frontend.origins import record_origins

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

Operand = ir.Value | np.ndarray | None
"""An input for a new node: a tensor, the data of a new constant, or None to leave it out."""

Replacement = ir.Value | Sequence[ir.Value | None] | None
"""What stands in for a node's outputs, in order; None if the rule does not apply."""

Rewrite = Callable[[ir.Node, "Edit"], Replacement]


@dataclass(frozen=True)
class Rule:
    rewrite: Rewrite
    op_types: tuple[str, ...]
    any_shape: bool


def rule(*op_types: str, any_shape: bool = False) -> Callable[[Rewrite], Rule]:
    """Declares a rule for these ops (none: for all). Unless `any_shape`, it sees only static shapes."""
    return lambda rewrite: Rule(rewrite, op_types, any_shape)


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that produces the tensor, if it is one of these ops."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types and is_known(node) else None


def made_only_for_reader(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """As `made_by`, if the tensor has a single reader, so that its producer can merge into that."""
    private = value is not None and len(value.consumers()) == 1 and not value.is_graph_output()
    return made_by(value, *op_types) if private else None


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def can_become_output(value: ir.Value) -> bool:
    """Whether the tensor may take over the name and place of a graph output."""
    return value.producer() is not None and not value.is_graph_output()


def integers(values: Iterable[int]) -> np.ndarray:
    return np.array(list(values), np.int64)


def new_constant(name: str, data: np.ndarray) -> ir.Value:
    tensor = ir.Tensor(np.require(data, requirements=["C", "A"]), name=name)
    shape = ir.Shape(data.shape)
    return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)


class Edit:
    """Builds the replacement of one node. `like=` asks for the name of something being replaced."""

    def __init__(self, node: ir.Node, node_names: Namespace, value_names: Namespace, infer: bool) -> None:
        assert isinstance(node.graph, ir.Graph)
        self._node, self._graph = node, node.graph
        self._node_names, self._value_names, self._infer = node_names, value_names, infer
        self._built: list[ir.Node] = []
        self._adopted: list[ir.Node] = []
        self._new_values: set[ir.Value] = set()
        self._node_heirs: dict[ir.Node, ir.Node] = {}
        self._constant_heirs: dict[ir.Value, ir.Value] = {}

    def constant(self, data: np.ndarray, like: ir.Value | None = None) -> ir.Value:
        stem = f"{self._node.name}/constant" if like is None else name_of(like)
        value = new_constant(self._value_names.fresh(stem), np.asarray(data))
        self._graph.register_initializer(value)
        self._new_values.add(value)
        if like is not None:
            self._constant_heirs.setdefault(like, value)
        return value

    def node(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attributes: dict[str, Any],
        outputs: int = 1,
        like: ir.Node | None = None,
        version: int | None = None,
    ) -> Sequence[ir.Value]:
        """A new node's outputs. Attributes set to None are left out; `version` is its opset, if newer."""
        values = [self.constant(x) if isinstance(x, np.ndarray | np.generic) else x for x in inputs]
        while values and values[-1] is None:
            values.pop()
        name = self._node_names.fresh(f"{self._node.name}/{op_type}")
        node = ir.node(
            op_type,
            values,
            {key: value for key, value in attributes.items() if value is not None},
            domain=FUSED_DOMAIN if op_type in FUSED_OPS else "",
            outputs=[ir.Value(name=self._value_names.fresh(f"{name}_output")) for _ in range(outputs)],
            name=name,
            version=version,
        )
        self._graph.insert_before(self._node, node)
        if self._infer:
            infer_outputs(node)
        self._built.append(node)
        self._new_values.update(node.outputs)
        if like is not None:
            self._node_heirs.setdefault(like, node)
        return node.outputs

    def op(self, op_type: str, *inputs: Operand, like: ir.Node | None = None, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, attributes, like=like)[0]

    def copy(
        self, node: ir.Node, inputs: Sequence[Operand] | None = None, **changes: Any
    ) -> Sequence[ir.Value]:
        """The node again, with other inputs or attributes; an attribute set to None is dropped."""
        inputs = node.inputs if inputs is None else inputs
        return self.node(node.op_type, inputs, {**node.attributes, **changes}, len(node.outputs), like=node)

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        if shape_of(x) == tuple(shape):
            return x
        return self.op("Reshape", x, integers(shape), allowzero=1 if 0 in shape else None)

    def transpose(self, x: ir.Value, perm: Sequence[int]) -> ir.Value:
        return x if list(perm) == sorted(perm) else self.op("Transpose", x, perm=list(perm))

    def adopt(self, subgraph: ir.Graph) -> list[ir.Value]:
        """Moves a subgraph's nodes and constants into this graph, names intact. Returns its outputs."""
        nodes, outputs = list(subgraph), list(subgraph.outputs)
        subgraph.outputs.clear()
        for name in list(subgraph.initializers):
            self._graph.register_initializer(subgraph.initializers.pop(name))
        subgraph.remove(nodes)
        self._graph.insert_before(self._node, nodes)
        self._adopted += nodes
        self._new_values.update(value for node in nodes for value in node.outputs)
        return outputs

    def commit(self, results: Sequence[ir.Value | None]) -> list[ir.Node]:
        """Puts `results` in the place of the node's outputs. Returns the nodes that are new."""
        for old, new in zip(self._node.outputs, results, strict=False):
            if new is not None and is_read(old):
                self._substitute(old, new)
        new_nodes = [*self._adopted, *self._built]
        removed = remove_unread(self._graph, [*new_nodes, self._node])
        unused = set(new_nodes)
        replaced = [node for node in reversed(removed) if node not in unused]
        record_origins(self._built, replaced)
        self._hand_on_names(results[0] if results else None)
        return [node for node in new_nodes if node.graph is not None]

    def _substitute(self, old: ir.Value, new: ir.Value) -> None:
        if old.is_graph_output() and not (can_become_output(new) and new.graph is self._graph):
            new = self.op("Identity", new)
        takes_name = new in self._new_values or old.is_graph_output()
        self._new_values.discard(new)
        if new.type is None:
            new.type = old.type
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        if takes_name:
            new.name = old.name

    def _hand_on_names(self, result: ir.Value | None) -> None:
        last = None if result is None else result.producer()
        if last in self._built and last not in self._node_heirs.values():
            assert last is not None
            self._node_heirs.setdefault(self._node, last)
        for old_node, node in self._node_heirs.items():
            if old_node.graph is None:
                node.name = old_node.name
        for value in list(self._new_values):
            _remove_if_unread_constant(self._graph, value)
        for old, value in self._constant_heirs.items():
            if not old.is_initializer() and value.is_initializer():
                value.name = old.name


def remove_unread(graph: ir.Graph, candidates: Iterable[ir.Node]) -> list[ir.Node]:
    """Removes the candidates that nothing reads, then whatever only they read. Readers come first."""
    removed = []
    pending = list(candidates)
    while pending:
        node = pending.pop()
        if node.graph is not graph or any(is_read(value) for value in node.outputs):
            continue
        read = values_read(node)
        for inner in nested_nodes(node):
            for index in range(len(inner.inputs)):
                inner.replace_input_with(index, None)
        graph.remove(node, safe=True)
        removed.append(node)
        for value in read:
            _remove_if_unread_constant(graph, value)
            if (producer := value.producer()) is not None:
                pending.append(producer)
    return removed


def remove_dead_code(graph: ir.Graph) -> None:
    remove_unread(graph, graph)
    for value in list(graph.initializers.values()):
        _remove_if_unread_constant(graph, value)


def _remove_if_unread_constant(graph: ir.Graph, value: ir.Value) -> None:
    if value.is_initializer() and value.graph is graph and not is_read(value):
        del graph.initializers[name_of(value)]
        value.const_value = None  # frees the data now, not at the next garbage collection


def apply_rules(model: ir.Model, rules: Sequence[Rule], *, infer: bool = True) -> None:
    """One sweep in execution order, in which the first rule that applies to a node replaces it.

    With `infer` it fills in missing shapes as it goes. Without, it also visits the subgraphs.
    """
    node_names, value_names = Namespace(all_nodes(model)), Namespace(all_values(model))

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
        edit = Edit(node, node_names, value_names, infer)
        for rule in rules_for(node.op_type):
            if (rule.any_shape or node not in dynamic) and (result := rule.rewrite(node, edit)) is not None:
                pending.extendleft(
                    reversed(edit.commit([result] if isinstance(result, ir.Value) else result))
                )
                break
