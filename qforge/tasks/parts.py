"""Splits a model's outputs into parts, so that large values cannot hide the errors in small ones."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from qforge.core.graph import name_of
from qforge.core.op_traits import PRODUCTS, RANKS, REARRANGES

_PASSES_ON = REARRANGES | {"Cast"}


@dataclass(frozen=True)
class Part:
    tensor: str
    output: str
    """The output that it goes into."""
    may_be_reordered: bool
    """Whether layers computed it from rows that a TopK picked, as in RT-DETR's decoder."""


def find_parts(graph: ir.Graph, state_outputs: Collection[str]) -> list[Part]:
    """The tensors that Concats join into the outputs, taken before any TopK or NMS reorders the rows."""
    ranked = _ranked_tensors(graph)
    parts: dict[str, Part] = {}
    for output in judged_outputs(graph, state_outputs):
        pending, seen = [output], set()
        while pending:
            if (value := pending.pop()) in seen or value.const_value is not None:
                continue
            seen.add(value)
            node = _computed(value).producer()
            if node and (node.op_type == "Concat" or (value in ranked and node.op_type not in PRODUCTS)):
                pending += [source for source in reversed(node.inputs) if source is not None]
            elif node and value.shape is not None and value.shape.is_static():
                parts.setdefault(name_of(value), Part(name_of(value), name_of(output), value in ranked))
    return list(parts.values())


def judged_outputs(graph: ir.Graph, state_outputs: Collection[str]) -> list[ir.Value]:
    """The outputs without a streaming model's state, which is judged by its effect on them."""
    return [value for value in graph.outputs if value.name not in state_outputs] or list(graph.outputs)


def scores_behind(output: ir.Value) -> ir.Value:
    """What a final ArgMax or TopK chose from; else the output itself."""
    node = _computed(output).producer()
    return (node.inputs[0] or output) if node and node.op_type in ("ArgMax", "TopK") else output


def _computed(value: ir.Value) -> ir.Value:
    """The tensor that has only been rearranged or cast to give this one."""
    while (node := value.producer()) and node.op_type in _PASSES_ON and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def _ranked_tensors(graph: ir.Graph) -> set[ir.Value]:
    """The tensors whose shape or order depends on the data, as after a TopK."""
    ranked: set[ir.Value] = set()
    for node in graph:
        varies = any(value.shape is None or value.shape.is_dynamic() for value in node.outputs if value.name)
        if node.op_type in RANKS or varies or not ranked.isdisjoint(node.inputs):
            ranked.update(node.outputs)
    return ranked
