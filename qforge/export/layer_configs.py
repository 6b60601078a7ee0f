"""A plan's precisions as Pulsar2's `layer_configs`."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from qforge.config.schema import DataType, LayerConfig
from qforge.core.graph import FUSED_DOMAIN, has_weights, name_of, npu_nodes
from qforge.core.op_traits import ABSORBS_CLAMP, CLAMPS, SHARES_GRID
from qforge.core.operands import data_inputs, is_float, sole_reader
from qforge.core.plan import Edge, Grid, QuantPlan

_NAMEABLE = ("S8", "U16", "S16")  # U8 is the default, and `layer_configs` has no other widths


class Precision(NamedTuple):
    """None stands for Pulsar2's default."""

    data_type: DataType | None = None
    output_data_type: DataType | None = None
    weight_data_type: DataType | None = None


def layer_configs(model: ir.Model, plan: QuantPlan) -> list[LayerConfig]:
    """Entries for every node that is not U8 with S8 weights. Four-bit types have no name, and are left out.

    Pulsar2 stops at a layer name that it does not find, and names fused nodes itself. So an op type
    is selected whole where it can be, and otherwise a fused node is selected by its tensors.
    """
    by_op_type: dict[str, dict[ir.Node, Precision]] = defaultdict(dict)
    for node in npu_nodes(model.graph):
        by_op_type[node.op_type][node] = precision_of(node, plan)

    op_types: dict[Precision, list[str]] = defaultdict(list)
    layer_names: dict[Precision, list[str]] = defaultdict(list)
    subgraphs = []
    for op_type, nodes in sorted(by_op_type.items()):
        if len(shared := set(nodes.values())) == 1:
            op_types[shared.pop()].append(op_type)
            continue
        for node, precision in nodes.items():
            if node.domain != FUSED_DOMAIN:
                layer_names[precision].append(name_of(node))
            else:
                start, end = name_of(node.inputs[0]), name_of(node.outputs[0])
                subgraphs.append((precision, LayerConfig(start_tensor_names=[start], end_tensor_names=[end])))
    selectors = [
        *((precision, LayerConfig(op_types=names)) for precision, names in op_types.items()),
        *((precision, LayerConfig(layer_names=names)) for precision, names in layer_names.items()),
        *subgraphs,
    ]
    return [replace(selector, **precision._asdict()) for precision, selector in selectors if any(precision)]


def precision_of(node: ir.Node, plan: QuantPlan) -> Precision:
    inputs = data_inputs(node)
    if not inputs or _is_fused_clamp(node, plan):
        return Precision()
    grids = (plan.edge_grid(Edge(name_of(node), index)) for index in inputs)
    reads = _type_of(next(filter(None, grids), None))
    if reads == DataType.FP32 and node.op_type in SHARES_GRID - {"Concat"}:
        return Precision()  # It takes float from its readers, and Pulsar2 does not allow asking it for FP32.

    reader = sole_reader(node.outputs[0])
    output = (reader if reader is not None and _is_fused_clamp(reader, plan) else node).outputs[0]
    writes = _type_of(plan.tensor_grid(name_of(output))) if is_float(output) else None
    if not has_weights(node):
        # An output takes its readers' type anyway, but Axera's recipes state it throughout a signed region.
        return Precision(reads, writes if writes in ("S8", "S16") else None)

    layer = plan.weights.get(name_of(node))
    weights = DataType.FP32 if layer is None else DataType.S16 if layer.dtype.bits == 16 else None
    return Precision(reads, None if writes == reads else writes, weights)


def _type_of(grid: Grid | None) -> DataType | None:
    if grid is None:
        return DataType.FP32
    return DataType(str(grid.dtype)) if str(grid.dtype) in _NAMEABLE else None


def _is_fused_clamp(node: ir.Node, plan: QuantPlan) -> bool:
    if node.op_type not in CLAMPS or Edge(name_of(node), 0) in plan.edges:
        return False
    source = data_inputs(node).get(0)
    producer = None if source is None else source.producer()
    return (
        producer is not None
        and producer.op_type in ABSORBS_CLAMP
        and sole_reader(producer.outputs[0]) is node
        and name_of(source) not in plan.tensors
        and name_of(node.outputs[0]) in plan.tensors
    )
