"""Adding nodes and constants to a graph without ever reusing a name."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qforge.core.graph import name_of
from qforge.frontend.naming import Namespace


class GraphBuilder:
    """Inserts nodes, in order, on behalf of one existing node, whose origin and placement they inherit."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        nodes = list(graph.all_nodes())
        graphs = [graph, *graph.subgraphs()]
        self._names = Namespace(
            [
                *nodes,
                *(value for node in nodes for value in node.outputs),
                *(value for scope in graphs for value in (*scope.inputs, *scope.initializers.values())),
            ]
        )
        self._constants: dict[tuple[np.dtype, tuple[int, ...], bytes], ir.Value] = {}
        self._following: ir.Node | None = graph[0] if len(graph) else None
        self._metadata: dict[str, str] = {}

    def move_before(self, node: ir.Node) -> None:
        self._following, self._metadata = node, dict(node.metadata_props)

    def move_after(self, node: ir.Node, following: ir.Node | None) -> None:
        self._following, self._metadata = following, dict(node.metadata_props)

    def unique(self, name: str) -> str:
        return self._names.fresh(name)

    def constant(self, name: str, array: np.ndarray) -> ir.Value:
        """An initializer. Equal arrays of one type are stored once, under the first one's name."""
        key = (array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest())
        if key not in self._constants:
            self._constants[key] = self.own_constant(name, array)
        return self._constants[key]

    def own_constant(self, name: str, array: np.ndarray) -> ir.Value:
        """An initializer that nothing else will share."""
        tensor = ir.Tensor(array, name=self.unique(name))
        value = ir.Value(
            name=tensor.name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor
        )
        self.graph.register_initializer(value)
        return value

    def add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        output: str,
        dtype: ir.DataType | None = None,
        shape: ir.Shape | Sequence[int] | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """A new node's only output, which is named after `output`."""
        result = ir.Value(
            name=self.unique(output),
            type=None if dtype is None else ir.TensorType(dtype),
            shape=None if shape is None else ir.Shape(shape),
        )
        node = ir.node(op_type, inputs, attributes, outputs=[result], metadata_props=dict(self._metadata))
        node.name = self.unique(f"{result.name}_{op_type}")
        if self._following is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self._following, node)
        return result

    def replace(self, node: ir.Node, result: ir.Value, heir: ir.Node | None = None) -> None:
        """Removes `node`, leaving its output's place to `result` and its name to `heir` or that producer."""
        original = node.outputs[0]
        result.type, result.shape = original.type, original.shape
        original.replace_all_uses_with(result, replace_graph_outputs=True)
        self.graph.remove(node, safe=True)
        result.name = name_of(original)
        heir = heir or result.producer()
        assert heir is not None
        heir.name = node.name


def drop_unused_constants(graph: ir.Graph) -> None:
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output():
            del graph.initializers[name]
