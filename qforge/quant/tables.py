"""Embedding tables, and the layers whose weights are the same table."""

import numpy as np
import onnx_ir as ir

from qforge.core.graph import attribute, constant_of, has_weights, npu_nodes


def is_lookup(node: ir.Node) -> bool:
    """Whether the node picks rows of a constant float matrix."""
    table = constant_of(node.inputs[0]) if node.op_type == "Gather" else None
    return (
        table is not None and table.ndim == 2 and table.dtype.kind == "f" and attribute(node, "axis", 0) == 0
    )


def tied_layers(graph: ir.Graph) -> dict[ir.Node, ir.Node]:
    """Each layer whose weights are a table, with the lookup that reads it. Exporters often copy the table."""
    nodes = npu_nodes(graph)
    return {
        layer: lookup
        for lookup in filter(is_lookup, nodes)
        for layer in filter(has_weights, nodes)
        if np.array_equal(constant_of(lookup.inputs[0]), constant_of(layer.inputs[1]))  # type: ignore[arg-type]
    }
