"""`model_type: QuantONNX`: splits a Q/DQ model into a canonical float graph and an equivalent plan.

The Q/DQ pairs stay in the graph while the frontend works, so that no rule reaches across one. Scales and
shifts are never folded into layers, since that would change weights that are rounded already.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qforge.core import events
from qforge.core.editing import Editor, made_by, remove_dead_code
from qforge.core.errors import UserError
from qforge.core.fused_ops import define_fused_ops
from qforge.core.graph import DQ, Q, name_of, npu_nodes
from qforge.core.op_traits import ABSORBS_CLAMP, MOVES_DATA, op_set
from qforge.core.operands import data_inputs, is_float
from qforge.core.origins import describe
from qforge.core.plan import Edge, Grid, LayerWeights, QuantPlan
from qforge.core.rewriting import apply_rules
from qforge.frontend import ModelSettings, canonicalize
from qforge.frontend.loading import read_model
from qforge.frontend.rules import activations, no_ops, normalization
from qforge.frontend.rules.older_opsets import upgrade_opset
from qforge.frontend.structure import flatten
from qforge.quant.imported_constants import ConstantImporter, parameters_of

_OPERATOR_FORM_PREFIXES = ("QLinear", "DynamicQuantize", "QOrdered")
_OPERATOR_FORM = op_set("ConvInteger MatMulInteger MatMulIntegerToFloat MatMulNBits QGemm QAttention")


def import_qdq(
    path: Path, settings: ModelSettings, adapt: Callable[[ir.Model], ir.Model] | None = None
) -> tuple[ir.Model, QuantPlan]:
    """`adapt` rewrites the graph for the target, and the plan is updated to match."""
    options = replace(settings.onnx_opt, disable_onnx_optimization=True, enable_onnxsim=False)
    if settings.onnx_opt.enable_onnxsim:
        events.warn("onnx_opt.enable_onnxsim is skipped for a QuantONNX model: it could change the weights.")
    model = canonicalize(_read(path), replace(settings, onnx_opt=options), quantized=True)
    apply_rules(model, no_ops.RULES)
    if not settings.onnx_opt.disable_onnx_optimization:
        apply_rules(model, [activations.fuse_activation, normalization.fuse_normalization])

    constants = ConstantImporter(model)
    constants.run()
    pairs = _PairImporter(model)
    pairs.run()
    define_fused_ops(model)
    weights, edges = constants.weights, constants.edges | pairs.edges
    if adapt is not None:
        original, model = model, adapt(model)
        weights, edges = _still_valid(original.graph, model.graph, weights, edges)
    return model, _plan(model.graph, {name_of(v): grid for v, grid in pairs.tensors.items()}, edges, weights)


def _read(path: Path) -> ir.Model:
    model = flatten(read_model(path))
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        if node.op_type.startswith(_OPERATOR_FORM_PREFIXES) or node.op_type in _OPERATOR_FORM:
            raise UserError(
                f"{path} is in operator form: it has the node {describe(node)}. model_type QuantONNX takes "
                "only QuantizeLinear and DequantizeLinear pairs. With ONNX Runtime, use quantize_static and "
                "QuantFormat.QDQ; or give the float model."
            )
    pairs = [node for node in nodes if node.op_type in (Q, DQ)]
    if not pairs:
        raise UserError(f"{path} has no QuantizeLinear or DequantizeLinear. Set model_type to ONNX.")
    # ONNX Runtime's own 4- and 16-bit ops, from before opset 21.
    if any(node.domain == "com.microsoft" for node in pairs):
        upgrade_opset(model)
        for node in pairs:
            node.domain, node.version = "", None
    return model


class _PairImporter:
    """Takes the activations' Q/DQ pairs out of the graph, into `tensors` and `edges`."""

    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        self.tensors: dict[ir.Value, Grid] = {}
        self.edges: dict[Edge, Grid] = {}
        self._edit = Editor(model)

    def run(self) -> None:
        dequantizers = [node for node in npu_nodes(self.graph) if node.op_type == DQ]
        grids = {node: _grid_of_pair(node) for node in dequantizers}
        for node in npu_nodes(self.graph):
            if node.op_type == Q and (
                node.outputs[0].is_graph_output() or any(after.op_type != DQ for after in node.successors())
            ):
                raise UserError(
                    f"The codes of {describe(node)} must go to a DequantizeLinear, and only there."
                )
        for node in dequantizers:
            if node.graph is not None:
                self._take_out(node, grids)
        for value, grid in list(self.tensors.items()):
            self._restore_clamp(value, grid)
        remove_dead_code(self.graph)

    def _take_out(self, first: ir.Node, grids: dict[ir.Node, Grid]) -> None:
        """Removes this pair, and all that round the same tensor in the same way."""
        grid, source = grids[first], first.predecessors()[0].inputs[0]
        assert source is not None
        quantizers = [q for q in source.consumers() if any(grids.get(dq) == grid for dq in q.successors())]
        quantizers = [node for node in quantizers if node.op_type == Q]
        others_read_it = source.is_graph_output() or len(quantizers) < len(source.consumers())
        is_tensors_grid = not others_read_it and source not in self.tensors
        if is_tensors_grid:
            self.tensors[source] = grid
        for quantizer in quantizers:
            for node in quantizer.successors():
                self._bypass(node, source, grid, is_tensors_grid or self.tensors.get(source) == grid)
            self.graph.remove(quantizer, safe=True)

    def _bypass(self, dequantizer: ir.Node, source: ir.Value, grid: Grid, is_rounded: bool) -> None:
        result = dequantizer.outputs[0]
        if result.is_graph_output():
            needs_own_tensor = not is_rounded or source.is_graph_input() or source.is_graph_output()
        else:
            needs_own_tensor = not is_rounded and any(after.op_type == Q for after in result.consumers())
        if needs_own_tensor:
            dequantizer.op_type = "Identity"
            dequantizer.attributes.clear()
            dequantizer.resize_inputs(1)
            dequantizer.replace_input_with(0, source)
            self.tensors[result] = self.edges[Edge(name_of(dequantizer), 0)] = grid
            return
        if not is_rounded:
            self.edges.update({Edge(name_of(reader), index): grid for reader, index in result.uses()})
        name = result.name if result.is_graph_output() else source.name
        result.replace_all_uses_with(source, replace_graph_outputs=True)
        self.graph.remove(dequantizer, safe=True)
        source.name = name

    def _restore_clamp(self, value: ir.Value, grid: Grid) -> None:
        """ONNX Runtime drops a Relu or Relu6 that the grid enforces. The float graph is wrong without it."""
        layer = made_by(value, *ABSORBS_CLAMP)
        if layer is None or grid.zero_point != grid.dtype.qmin:
            return
        ends_at_six = abs(grid.scale * (grid.dtype.qmax - grid.zero_point) - 6) < grid.scale / 4
        edit = self._edit.at(layer, after=True)
        result = edit.op("Clip", value, 0, 6) if ends_at_six else edit.op("Relu", value)
        edit.interpose(value, result, f"{value.name}/unclamped")
        self.tensors[result] = self.tensors.pop(value)


def _grid_of_pair(dequantizer: ir.Node) -> Grid:
    quantizer = made_by(dequantizer.inputs[0], Q)
    if quantizer is None:
        raise UserError(
            f"{describe(dequantizer)} reads integers that no QuantizeLinear made. The model's inputs and "
            "outputs must be float, and every op must sit between a DequantizeLinear and a QuantizeLinear."
        )
    grids = set()
    for node in (quantizer, dequantizer):
        dtype, scale, zero_point = parameters_of(node)
        if scale.size != 1:
            raise UserError(
                f"{describe(node)} gives an activation {scale.size} scales; it can have only one."
            )
        grids.add(Grid(dtype, scale.item(), zero_point.item()))
    if len(grids) > 1:
        raise UserError(
            f"{describe(dequantizer)} has another scale or zero point than {describe(quantizer)}."
        )
    return grids.pop()


def _still_valid(
    before: ir.Graph, after: ir.Graph, weights: dict[str, LayerWeights], edges: dict[Edge, Grid]
) -> tuple[dict[str, LayerWeights], dict[Edge, Grid]]:
    """The weights and edges, without those of nodes that were rewritten or moved to the CPU."""

    def forms(graph: ir.Graph) -> set[tuple[str, ...]]:
        return {(name_of(n), n.op_type, *(name_of(v) for v in n.inputs if v)) for n in npu_nodes(graph)}

    changed = {name for name, *_ in forms(before) - forms(after)}
    if lost := sorted(changed & {*weights, *(edge.node for edge in edges)}):
        events.warn(f"The target needs {', '.join(lost)} in another form, which reads its operands in float.")
    return (
        {name: layer for name, layer in weights.items() if name not in changed},
        {edge: grid for edge, grid in edges.items() if edge.node not in changed},
    )


def _plan(
    graph: ir.Graph, tensors: dict[str, Grid], edges: dict[Edge, Grid], weights: dict[str, LayerWeights]
) -> QuantPlan:
    """Equal grids form one group, which the outputs of ops that only move data join too."""
    plan = QuantPlan()
    group_names: dict[Grid, str] = {}

    def group(grid: Grid, first_member: str) -> str:
        plan.groups[group_names.setdefault(grid, first_member)] = grid
        return group_names[grid]

    plan.tensors = {
        v.name: group(tensors[v.name], v.name) for v in graph.inputs if v.name and v.name in tensors
    }
    for node in npu_nodes(graph):
        name, operands = name_of(node), data_inputs(node)
        for index, value in enumerate(node.inputs):
            if grid := edges.get(Edge(name, index)):
                plan.edges[Edge(name, index)] = group(grid, f"{name_of(value)} at {name}:{index}")
            elif index in operands and name_of(value) in plan.tensors:
                plan.edges[Edge(name, index)] = plan.tensors[name_of(value)]
        read = {plan.edge_grid(Edge(name, index)) for index in operands}
        inherited = read.pop() if node.op_type in MOVES_DATA and len(read) == 1 else None
        for output in map(name_of, filter(is_float, node.outputs)):
            if grid := tensors.get(output, inherited):
                plan.tensors[output] = group(grid, output)
        if name in weights:
            plan.weights[name] = _with_true_bias_type(weights[name], plan.edge_grid(Edge(name, 0)))
    return plan


def _with_true_bias_type(layer: LayerWeights, source: Grid | None) -> LayerWeights:
    """The bias stays integer only if codes at input scale × weight scale give the very same values."""
    if source is None or not layer.integer_bias:
        return replace(layer, integer_bias=False)
    codes = layer.bias_codes(source.scale)
    is_exact = np.array_equal(codes.astype(np.float32) * layer.bias_scale(source.scale), layer.bias)
    return replace(layer, integer_bias=is_exact and bool(np.abs(codes).max() < 2**31))
