"""How much room a model's constants take."""

import math

import onnx_ir as ir

from qforge.core.graph import constant_of, name_of
from qforge.core.plan import Edge, QuantPlan


def weight_sizes(model: ir.Model, plan: QuantPlan) -> dict[str, int]:
    """The bytes of all float constants, before and after the plan packs them as codes and scales."""
    before: dict[str, int] = {}
    after: dict[str, int] = {}
    for node in model.graph:
        layer = plan.weights.get(name_of(node))
        for index, value in enumerate(node.inputs):
            data = constant_of(value)
            if data is None or data.dtype.kind != "f":
                continue
            before[name_of(value)] = data.nbytes
            grid = plan.edge_grid(Edge(name_of(node), index))
            if layer and index == 1:
                after[name_of(value)] = math.ceil(data.size * layer.dtype.bits / 8) + layer.scale.nbytes
            elif Edge(name_of(node), index) in plan.half_edges:
                after[name_of(value)] = 2 * data.size
            else:
                after[name_of(value)] = math.ceil(data.size * grid.dtype.bits / 8) if grid else data.nbytes
    return {"float_weight_bytes": sum(before.values()), "weight_bytes": sum(after.values())}
