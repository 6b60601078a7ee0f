"""Our Q/DQ model in the form that Qualcomm's compiler takes as integer ops throughout.

It takes an op as an integer one only if a DQ feeds each float input and a Q alone reads each result.
Any other op it runs in float or leaves to the CPU. The graph passes change constants until the plan
is made, so whatever depends on a constant or on a grid is rewritten here, and not in `rewrites`.
"""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, is_read, made_by, operand, remove_dead_code
from qforge.core.graph import DQ, Q, constant_of, name_of, npu_nodes, npu_outputs, shape_of
from qforge.core.op_traits import CLAMPS, NORMS
from qforge.core.operands import constant_at, is_any_float, is_float
from qforge.core.plan import Edge, Grid, IntType, LayerWeights, QuantPlan
from qforge.export.npu_part import npu_part
from qforge.export.plain import make_plain
from qforge.export.qdq import with_rounding
from qforge.targets.hexagon import wide_ops
from qforge.targets.hexagon.coarse_operands import RESCALING, refine_coarse_operands
from qforge.targets.hexagon.grids import (
    covering,
    is_between_grids,
    parameters,
    read_grid,
    rounded,
    stored,
    stored_bias,
    written_grid,
)

_OPSET_WITH_RMS_NORM = 23


def qnn_form(model: ir.Model, plan: QuantPlan, *, has_wide_gains: bool) -> ir.Model:
    """The NPU's part of what `plan` means. `has_wide_gains` says whether a norm may have 16-bit gains."""
    ends = [name_of(value) for value in npu_outputs(model.graph)]
    part = npu_part(with_rounding(model, _unsigned(plan, model.graph)), ends)
    edit = Editor(part)
    # Backwards, so that a layer's clamp is rewritten before the layer.
    for node in reversed(list(part.graph)):
        edit.at(node)
        if node.op_type == "Cast" and made_by(node.inputs[0], DQ) and not is_any_float(node.outputs[0]):
            node.replace_input_with(0, _away_from_zero(node, edit))
        elif is_float(node.outputs[0]) and (result := _reformed(node, edit, plan, has_wide_gains)):
            edit.replace(result)
    for node in part.graph:
        if node.op_type == "RMSNormalization":
            node.domain, part.opset_imports[""] = "", _OPSET_WITH_RMS_NORM
    make_plain(part)
    remove_dead_code(part.graph)
    _round_unread_results(part, edit)
    return part


def _reformed(node: ir.Node, edit: Editor, plan: QuantPlan, has_wide_gains: bool) -> ir.Value | None:
    """What stands in for the node's result; None if the node stays, perhaps with other inputs."""
    op_type = node.op_type
    if op_type in RESCALING and is_between_grids(node):
        refine_coarse_operands(node, edit)
    if op_type in wide_ops.WIDE_FORMS and written_grid(node).dtype.bits > 8:
        return wide_ops.WIDE_FORMS[op_type](node, edit)
    if op_type == "Identity":
        return operand(node)  # a Q straight after a DQ is the NPU's op for changing the type
    if op_type in CLAMPS:
        return _clamp_by_sides(node, edit)
    if op_type == "FullyConnected":
        return _as_gemm(node, plan.weights[name_of(node)], edit)
    if op_type in NORMS and not has_wide_gains:
        return wide_ops.with_gains_apart(node, edit)
    if op_type in NORMS:
        wide_ops.store_gains(node, edit)
    elif op_type == "Pow":
        exponent = np.asarray(constant_of(node.inputs[1]), np.float32).reshape(1)
        node.replace_input_with(1, stored(exponent, edit, covering(exponent, written_grid(node).dtype)))
    return None


def _unsigned(plan: QuantPlan, graph: ir.Graph) -> QuantPlan:
    """The same values on unsigned codes, as several ops lack signed ones. A MatMul's wide factor stays."""
    groups, edges = dict(plan.groups), dict(plan.edges)
    for name, grid in plan.groups.items():
        if (dtype := grid.dtype).signed:
            groups[name] = Grid(IntType(dtype.bits, signed=False), grid.scale, grid.zero_point - dtype.qmin)
    for node in npu_nodes(graph):
        edge = Edge(name_of(node), 1)
        if node.op_type == "MatMul" and (factor := plan.edge_grid(edge)) and factor.dtype.bits > 8:
            edges[edge] = f"{plan.edges[edge]} as a factor"
            groups[edges[edge]] = factor
    return replace(plan, groups=groups, edges=edges)


def _away_from_zero(cast: ir.Node, edit: Editor) -> ir.Value:
    """The same codes on a slightly larger scale, as the NPU may read -1 as -0.9999999 and cast it to 0."""
    grid, gain = read_grid(cast), np.array([1 + 2**-17], np.float32)
    larger = edit.op("Mul", operand(cast), stored(gain, edit, covering(gain, grid.dtype)))
    return rounded(larger, replace(grid, scale=grid.scale * float(gain[0])), edit)


def _clamp_by_sides(clamp: ir.Node, edit: Editor) -> ir.Value:
    """The grid's own ends clamp for free. A bound within them is a Max or Min, as a fused Clip loses it."""
    x, grid = operand(clamp), written_grid(clamp)
    low = 0 if clamp.op_type == "Relu" else constant_at(clamp, 1, -math.inf)
    bounds = np.hstack([low, constant_at(clamp, 2, math.inf)])
    for op_type, bound, end in (("Max", bounds[:1], grid.dtype.qmin), ("Min", bounds[1:], grid.dtype.qmax)):
        if grid.quantize(bound) != end:
            x = edit.op(op_type, x if made_by(x, DQ) else rounded(x, grid, edit), stored(bound, edit, grid))
    return x


def _as_gemm(node: ir.Node, layer: LayerWeights, edit: Editor) -> ir.Value:
    """Only a Gemm adds the bias in the accumulator, and it takes only matrices."""
    source, shape = read_grid(node), shape_of(node.outputs[0])
    rows, bias = operand(node), None
    if len(shape) != 2:
        rows = rounded(edit.reshape(rows, [math.prod(shape[:-1]), shape_of(rows)[-1]]), source, edit)
    if layer.bias.any():
        scales = layer.bias_scale(source.scale)
        per_channel = layer.scale.size == layer.bias.size
        bias = stored_bias(layer.bias_codes(source.scale), scales if per_channel else scales[0], edit)
    product = edit.op("Gemm", rows, operand(node, 1), bias, transB=1, like=node)
    return product if len(shape) == 2 else edit.reshape(rounded(product, written_grid(node), edit), shape)


def _round_unread_results(model: ir.Model, edit: Editor) -> None:
    """A Split is an integer op only if all its parts are rounded."""
    for node in list(model.graph):
        for value in node.outputs:
            if is_float(value) and not is_read(value):
                edit.at(node, after=True).op(Q, value, *parameters(read_grid(node)))
