"""The nodes that our graph passes add to a model.

The `layer_configs` that a build writes may name them, and a later build reads those before the nodes exist.
So their names, and those of their outputs, can be told from the model's own.
"""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from qforge.config.schema import LayerConfig, QuantConfig
from qforge.core.editing import Editor, Operand
from qforge.core.fused_ops import define_fused_ops
from qforge.core.graph import name_of
from qforge.core.origins import record_origins

_PREFIX = "qforge/"


class Additions:
    """Adds nodes to a copy of a model. The nodes and tensors that it is given may be the original's."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._edit = model, Editor(model)
        self._nodes = {node.name: node for node in model.graph}

    def own(self, node: ir.Node) -> ir.Node:
        return self._nodes[node.name]

    def after(
        self,
        node: ir.Node,
        purpose: str,
        op_type: str,
        *inputs: Operand,
        part_of: ir.Node | None = None,
        **attributes: int,
    ) -> ir.Value:
        """A new node. Whatever selects `part_of` by name selects it too."""
        owner = part_of or node
        inherited = dict(owner.attributes) if part_of and owner.op_type == op_type else {}
        name = f"{_PREFIX}{name_of(owner).removeprefix(_PREFIX)}/{purpose}"
        [result] = self._edit.at(node, after=True).node(op_type, inputs, inherited | attributes, name=name)
        new = result.producer()
        assert new is not None
        new.metadata_props.clear()
        if part_of:
            record_origins([new], [part_of])
        return result

    def feed(
        self, inputs: Sequence[tuple[ir.Node, int]], purpose: str, op_type: str, *constants: Operand
    ) -> None:
        """Puts one new node before these inputs of nodes, which all read the same tensor."""
        readers = [(self.own(node), index) for node, index in inputs]
        first = next(node for node in self._model.graph if any(node is reader for reader, _ in readers))
        name = f"{_PREFIX}{first.name}/{purpose}"
        result = self._edit.at(first).op(op_type, readers[0][0].inputs[readers[0][1]], *constants, name=name)
        result.producer().metadata_props.clear()  # type: ignore[union-attr]
        for reader, index in readers:
            reader.replace_input_with(index, result)

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """`new`, which is computed from `old`, takes its name and its other readers."""
        for reader, index in list(old.uses()):
            if reader is not new.producer():
                reader.replace_input_with(index, new)
        outputs = self._model.graph.outputs
        for index in [index for index, output in enumerate(outputs) if output is old]:
            outputs[index] = new
        old.name, new.name = new.name, old.name

    def result(self) -> ir.Model:
        define_fused_ops(self._model)
        return self._model


def is_added(node: ir.Node) -> bool:
    return name_of(node).startswith(_PREFIX)


def before_graph_passes(settings: QuantConfig) -> QuantConfig:
    """The settings without the selectors that name what a graph pass is yet to add."""

    def known(entry: LayerConfig) -> LayerConfig | None:
        names = [name for name in entry.layer_names if not name.startswith(_PREFIX)]
        others = (entry.layer_name, *entry.start_tensor_names, *entry.end_tensor_names)
        if any(name.startswith(_PREFIX) for name in others) or (entry.layer_names and not names):
            return None
        return replace(entry, layer_names=names)

    return replace(
        settings, layer_configs=[each for entry in settings.layer_configs if (each := known(entry))]
    )
