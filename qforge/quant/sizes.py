"""How much room a model's constants take."""

import math

import numpy as np
import onnx_ir as ir

from qforge.core.graph import constant_of, name_of
from qforge.core.plan import Edge, QuantPlan
from qforge.quant.tables import tied_layers


def weight_sizes(model: ir.Model, plan: QuantPlan) -> dict[str, int]:
    """The bytes of all float constants, before and after the plan packs them as codes and scales."""
    before: dict[str, int] = {}
    after: dict[str, int] = {}
    shared = {
        layer
        for layer, lookup in tied_layers(model.graph).items()
        if (grid := plan.edge_grid(Edge(name_of(lookup), 0)))
        and (own := plan.weights.get(name_of(layer)))
        and np.array_equal(own.codes, grid.quantize(constant_of(lookup.inputs[0])))  # type: ignore[arg-type]
    }
    for node in model.graph:
        layer = plan.weights.get(name_of(node))
        for index, value in enumerate(node.inputs):
            data = constant_of(value)
            if data is None or data.dtype.kind != "f":
                continue
            if layer and index == 1 and node in shared:  # stored once, as the table
                after[f"{node.name}/scales"] = layer.scale.nbytes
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
