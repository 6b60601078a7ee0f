"""Moves to the CPU what an NPU cannot schedule: control flow, and shapes that depend on the data."""

import onnx_ir as ir

from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import move_to_cpu, on_cpu
from qforge.core.inference import is_known, is_static, subgraphs_of
from qforge.core.origins import describe


def split_off_host_tail(graph: ir.Graph) -> None:
    _require_shapes_of_unknown_ops(graph)
    dynamic = {node for node in graph if subgraphs_of(node) or not all(map(is_static, node.outputs))}
    if not dynamic:
        return
    move_to_cpu(graph, dynamic)
    tail = [node for node in graph if on_cpu(node)]
    causes = [node for node in tail if node in dynamic and not any(map(on_cpu, node.predecessors()))]
    events.note(
        f"What {', '.join(map(describe, causes or tail[:1]))} computes has a shape or a branch that depends "
        f"on the data, so {len(tail)} of {len(graph)} nodes run in float on the CPU."
    )


def _require_shapes_of_unknown_ops(graph: ir.Graph) -> None:
    unknown = [node for node in graph if not is_known(node)]
    if not all(is_static(value) for node in unknown for value in node.outputs):
        listed = "".join(f"\n  {describe(node)}" for node in unknown)
        raise UserError(
            f"These nodes are not standard ONNX ops, and the shapes after them are unknown:{listed}\n"
            "Export the model without them, or cut it before them with output_names."
        )
