"""The part of a model that goes to a vendor's compiler."""

from collections.abc import Sequence

import onnx_ir as ir

from qforge.core.editing import remove_dead_code
from qforge.core.graph import name_of, on_cpu

_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def npu_part(model: ir.Model, outputs: Sequence[str]) -> ir.Model:
    """A new model that ends at `outputs` and is FP32 at both ends, without the casts of an FP16 model."""
    part = model.clone()
    graph = part.graph
    produced = {value.name: value for node in graph if not on_cpu(node) for value in node.outputs}
    graph.outputs.clear()
    graph.outputs.extend(produced[name] for name in outputs)
    _drop_half_casts(graph)
    remove_dead_code(graph)
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
    for domain in set(graph.opset_imports) - {node.domain for node in graph}:
        del graph.opset_imports[domain]
    return part


def _drop_half_casts(graph: ir.Graph) -> None:
    for node in [node for node in graph if node.op_type == "Cast"]:
        before, after = node.inputs[0], node.outputs[0]
        assert before is not None
        if before.is_graph_input() and before.dtype in _HALF_TYPES and _can_be_input(before, after):
            before.type = after.type
            after.replace_all_uses_with(before)
        elif after.is_graph_output() and after.dtype in _HALF_TYPES and _can_be_output(before, after):
            after.replace_all_uses_with(before, replace_graph_outputs=True)
            graph.remove(node, safe=True)
            before.name = name_of(after)


def _can_be_input(before: ir.Value, after: ir.Value) -> bool:
    return len(before.uses()) == 1 and after.dtype == ir.DataType.FLOAT and not after.is_graph_output()


def _can_be_output(before: ir.Value, after: ir.Value) -> bool:
    is_inner = before.producer() is not None and not before.is_graph_output()
    return is_inner and before.dtype == ir.DataType.FLOAT and not after.uses()
