"""The nodes that run as the user's own kernels: custom ops, and standard ones that ATC lacks."""

from collections.abc import Iterator
from dataclasses import replace

import onnx
import onnx_ir as ir

from qforge.config.ascend import AscendConfig
from qforge.core import events
from qforge.core.errors import UserError, did_you_mean
from qforge.core.graph import has_weights, npu_nodes, on_cpu
from qforge.core.origins import describe
from qforge.frontend.calls import restore_calls
from qforge.targets.ascend.operators import OperatorDefinition, definition_for, load_definitions


class CustomOperators:
    def __init__(self, config: AscendConfig) -> None:
        self._given = {each.op_type: each for path in config.operators for each in load_definitions(path)}
        self._missing = config.missing_ops

    def restore(self, model: ir.Model) -> tuple[ir.Model, dict[ir.Node, OperatorDefinition]]:
        """A copy in which each such node is whole, and named as `qforge op generate` registers it."""
        model = model.clone()
        nodes = [call for call in restore_calls(model.graph) if not on_cpu(call)]
        nodes += [
            node for node in npu_nodes(model.graph) if node.op_type in self._missing and node not in nodes
        ]
        definitions = {node: self._definition(node) for node in nodes}
        for node, definition in definitions.items():
            if not onnx.defs.has(definition.op_type):
                node.domain, node.op_type = "", definition.op_type
        return model, definitions

    def check(self, model: ir.Model) -> None:
        """Raises for a node that does not fit its definition, and for a name that matches nothing."""
        present = {node.op_type for node in npu_nodes(model.graph) if not has_weights(node)}
        for op_type in self._missing:
            if op_type not in present:
                raise UserError(
                    f"ascend.missing_ops: the model has no {op_type!r} that runs in FP16."
                    + did_you_mean(op_type, present)
                )
        _, definitions = self.restore(model)
        for node, definition in definitions.items():
            if definition.op_type in self._given and (misfits := list(_misfits(node, definition))):
                raise UserError(f"ascend.operators: {describe(node)} {'; it '.join(misfits)}.")
        if unused := self._given.keys() - {definition.op_type for definition in definitions.values()}:
            events.warn(f"ascend.operators: no custom node of the model is a {' or '.join(sorted(unused))}.")

    def _definition(self, node: ir.Node) -> OperatorDefinition:
        derived = definition_for(node)
        if onnx.defs.has(derived.op_type):
            derived = replace(derived, op_type=f"{derived.op_type}Custom")
        return self._given.get(node.op_type) or self._given.get(derived.op_type) or derived


def _misfits(node: ir.Node, definition: OperatorDefinition) -> Iterator[str]:
    for side, values, tensors in (
        ("inputs", node.inputs, definition.inputs),
        ("outputs", node.outputs, definition.outputs),
    ):
        required = sum(tensor.param_type == "required" for tensor in tensors)
        unbounded = any(tensor.param_type == "dynamic" for tensor in tensors)
        if len(values) < required or (len(values) > len(tensors) and not unbounded):
            yield f"has {len(values)} {side}, where its definition has {', '.join(t.name for t in tensors)}"
    known = {each.name: each for each in definition.attributes}
    for name in node.attributes.keys() - known.keys():
        yield f"has the attribute {name!r}, which its definition lacks"
    for name, each in known.items():
        if each.param_type == "required" and name not in node.attributes:
            yield f"lacks the required attribute {name!r}"
