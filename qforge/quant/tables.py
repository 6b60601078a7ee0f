"""Embedding tables, which are stored like weights: in 8 bits, with a scale for each row, and only once.

A Gather has one scale for its whole table. So each row is divided by its largest magnitude, and a second
Gather fetches that factor. A layer whose weights are the same table then has the very same codes.
"""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, operand
from qforge.core.graph import attribute, constant_of, has_weights, name_of, npu_nodes, on_cpu, shape_of
from qforge.core.plan import Edge, LayerWeights, QuantPlan
from qforge.core.rewriting import Replacement, Rule, rule

_SCALED_ROWS = "qforge.scaled_rows"
_FEWEST_ROWS, _FEWEST_COLUMNS = 256, 16
_COMPARED_ROWS = 256


def is_large_table(node: ir.Node) -> bool:
    """Whether the node picks a few of the many rows of a constant matrix."""
    table = constant_of(node.inputs[0]) if node.op_type == "Gather" and not on_cpu(node) else None
    if table is None or table.ndim != 2 or table.dtype != np.float32 or attribute(node, "axis", 0) % 2:
        return False
    picked = math.prod(shape_of(node.inputs[1]))
    return len(table) >= max(_FEWEST_ROWS, 2 * picked) and table.shape[1] >= _FEWEST_COLUMNS


def has_scaled_rows(node: ir.Node) -> bool:
    return _SCALED_ROWS in node.metadata_props and is_large_table(node)


def scaling_rows(lookups: set[str]) -> Rule:
    """The rule that gives each row of these lookups' tables a scale."""

    @rule("Gather")
    def scale_rows(node: ir.Node, edit: Editor) -> Replacement:
        if node.name not in lookups or has_scaled_rows(node):
            return None
        table, indices = operand(node), operand(node, 1)
        unit_rows, peaks = _unit_rows(table)
        rows = edit.op("Gather", edit.constant(unit_rows, like=table), indices, like=node)
        rows.producer().metadata_props[_SCALED_ROWS] = "true"  # type: ignore[union-attr]
        return edit.op("Mul", rows, edit.op("Gather", peaks, indices))

    return scale_rows


def tied_layers(graph: ir.Graph) -> dict[ir.Node, ir.Node]:
    """Each layer whose weights are a table, with the lookup that reads it. Exporters often copy the table."""

    def some_rows(value: ir.Value) -> np.ndarray:
        return _unit_rows(value, max(1, shape_of(value)[0] // _COMPARED_ROWS))[0]

    nodes = npu_nodes(graph)
    return {
        layer: lookup
        for lookup in filter(is_large_table, nodes)
        for layer in filter(has_weights, nodes)
        if shape_of(layer.inputs[1]) == shape_of(lookup.inputs[0])
        and np.array_equal(some_rows(operand(layer, 1)), some_rows(operand(lookup)))
    }


def weights_from_tables(graph: ir.Graph, plan: QuantPlan) -> dict[ir.Node, LayerWeights]:
    """New weights, with the codes of its table, for each tied layer whose type and scales allow that."""
    shared = {}
    for layer, lookup in tied_layers(graph).items():
        grid, own = plan.edge_grid(Edge(name_of(lookup), 0)), plan.weights.get(name_of(layer))
        if not (grid and own and has_scaled_rows(lookup)) or plan.datapath.snaps:
            continue
        if grid.dtype == replace(own.dtype, narrow=False) and own.dtype.signed and own.scale.size > 1:
            unit_rows, peaks = _unit_rows(operand(layer, 1))
            scale = np.where(peaks.ravel() > 0, peaks.ravel() * np.float32(grid.scale), own.scale)
            shared[layer] = replace(own, codes=grid.quantize(unit_rows), scale=scale)
    return shared


def _unit_rows(table: ir.Value, stride: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The rows with a largest magnitude of 1, and the column of factors that gives them back."""
    data = constant_of(table)
    assert data is not None
    peaks = np.abs(data[::stride]).max(1, keepdims=True)
    return data[::stride] / np.where(peaks > 0, peaks, 1), peaks
