"""The one way in which a graph is changed: by the frontend's rules, the targets' rewrites and the exporters.

An `Editor` is placed at one node and adds new nodes there. They inherit its origin, and whether it runs on
the NPU or the CPU. `replace` then gives them the old names, and removes what is no longer read. No name is
used twice.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qforge.core.fused_ops import FUSED_OPS
from qforge.core.graph import FUSED_DOMAIN, constant_of, name_of, shape_of
from qforge.core.inference import infer_outputs, is_known, nested_nodes, values_read
from qforge.core.naming import Namespace, all_nodes, all_values
from qforge.core.origins import record_origins

Operand = ir.Value | np.ndarray | float | list[int] | None
"""An input for a new node: a tensor, the data of a new constant, or None to leave it out.

A number takes the type of the node's last tensor. A list is a shape, axes or indices.
"""


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the op's definition requires."""
    value = node.inputs[index]
    assert value is not None
    return value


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


class Editor:
    """What is made with `like=old` takes the name of `old` once that is gone.

    With `infer`, new tensors get their types and shapes.
    """

    def __init__(self, model: ir.Model, *, infer: bool = True) -> None:
        self._node_names, self._value_names = Namespace(all_nodes(model)), Namespace(all_values(model))
        self._infer = infer

    def at(self, node: ir.Node, *, after: bool = False) -> "Editor":
        """From now on, new nodes go before this one, or `after` it, in the order that they are made."""
        assert isinstance(node.graph, ir.Graph)
        self._node, self._graph, self._after = node, node.graph, after
        self._built: list[ir.Node] = []
        self._adopted: list[ir.Node] = []
        self._new_values: set[ir.Value] = set()
        self._node_heirs: dict[ir.Node, ir.Node] = {}
        self._constant_heirs: dict[ir.Value, ir.Value] = {}
        return self

    def fresh(self, stem: str) -> str:
        """A name that no tensor has."""
        return self._value_names.fresh(stem)

    def constant(self, data: np.ndarray, like: ir.Value | None = None, name: str = "") -> ir.Value:
        stem = name or (f"{self._node.name}/constant" if like is None else name_of(like))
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
        name: str = "",
    ) -> Sequence[ir.Value]:
        """A new node's outputs, which are called `name`. Attributes set to None are left out.

        `version` is the node's opset, if that is newer than ours.
        """
        values = [self._value(x, inputs) for x in inputs]
        while values and values[-1] is None:
            values.pop()
        node_name = self._node_names.fresh(f"{name or self._node.name}/{op_type}")
        node = ir.node(
            op_type,
            values,
            {key: value for key, value in attributes.items() if value is not None},
            domain=FUSED_DOMAIN if op_type in FUSED_OPS else "",
            outputs=[ir.Value(name=self.fresh(name or f"{node_name}_output")) for _ in range(outputs)],
            name=node_name,
            version=version,
            metadata_props={k: v for k, v in self._node.metadata_props.items() if k.startswith("qforge.")},
        )
        if self._after:
            self._graph.insert_after([self._node, *self._built][-1], node)
        else:
            self._graph.insert_before(self._node, node)
        if self._infer:
            infer_outputs(node)
        self._built.append(node)
        self._new_values.update(node.outputs)
        if like is not None:
            self._node_heirs.setdefault(like, node)
        return node.outputs

    def op(
        self, op_type: str, *inputs: Operand, like: ir.Node | None = None, name: str = "", **attributes: Any
    ) -> ir.Value:
        return self.node(op_type, inputs, attributes, like=like, name=name)[0]

    def copy(
        self, node: ir.Node, inputs: Sequence[Operand] | None = None, **changes: Any
    ) -> Sequence[ir.Value]:
        """The node again, with other inputs or attributes; an attribute set to None is dropped."""
        inputs = node.inputs if inputs is None else inputs
        return self.node(node.op_type, inputs, {**node.attributes, **changes}, len(node.outputs), like=node)

    def like(self, *inputs: Operand, **changes: Any) -> ir.Value:
        """A `copy` of the node at which the editor stands, with one output."""
        return self.copy(self._node, inputs, **changes)[0]

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        if shape_of(x) == tuple(shape):
            return x
        if (data := constant_of(x)) is not None:
            return self.constant(data.reshape(shape))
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

    def replace(self, *results: ir.Value | None) -> list[ir.Node]:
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

    def interpose(self, value: ir.Value, result: ir.Value, former_name: str) -> None:
        """Moves the readers of `value` to `result`, which is computed from it, and its name if it can."""
        for reader, index in list(value.uses()):
            if reader not in self._built:
                reader.replace_input_with(index, result)
        if not value.is_graph_input():
            value.name, result.name = self.fresh(former_name), value.name
            for index, output in enumerate(self._graph.outputs):
                if output is value:
                    self._graph.outputs[index] = result

    def _value(self, given: Operand, operands: Sequence[Operand]) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, np.ndarray | np.generic):
            return self.constant(given)
        if isinstance(given, list):
            return self.constant(integers(given))
        dtype = next(each.dtype for each in reversed(operands) if isinstance(each, ir.Value))
        assert dtype is not None
        return self.constant(np.array(given, dtype.numpy()))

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
