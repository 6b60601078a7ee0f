"""A mask's huge constant on the same grid as the logits that it masks."""

from collections.abc import Iterator

import onnx_ir as ir

from qforge.analysis.diagnoses.diagnosis import LAYER_CONFIGS, Diagnosis
from qforge.core.graph import has_weights, name_of
from qforge.core.op_traits import MOVES_DATA
from qforge.core.operands import data_inputs
from qforge.core.plan import Edge, Grid, QuantPlan
from qforge.engine.network import Network
from qforge.frontend.attention import mask_constants

_LOGIT_PATH = MOVES_DATA | {"Add", "Sub", "Mul", "Div", "Where", "Min", "Max", "Clip"}
_MASKED = -500.0  # no real logit lies below this
_HARMFUL_STEP = 0.25  # half of it, the worst rounding error, changes a probability by 13%


def find_mask_constants(network: Network, plan: QuantPlan) -> Iterator[Diagnosis]:
    """Calibration lets a mask saturate just before a Softmax. This finds those that come in earlier."""
    softmaxes = [node for node in network.nodes if node.op_type in ("Softmax", "LogSoftmax")]
    stretched = {node: found for node in softmaxes if (found := _stretched_readers(node, plan))}
    if not stretched:
        return
    first, readers = next(iter(stretched.items()))
    constants = ", ".join(map(repr, mask_constants(first))) or "in the input"
    others = f" and {len(stretched) - 1} more" * (len(stretched) > 1)
    names = [name_of(node) for found in stretched.values() for node in found]
    yield Diagnosis(
        "mask_constant",
        f"The mask {constants} stretches the grid of the logits of {first.name!r}{others}: one step is "
        f"{max(grid.scale for grid in readers.values()):.3g}. Export the model with a mask of about -30, "
        "or keep the masked logits in float.",
        {LAYER_CONFIGS: [{"layer_names": list(dict.fromkeys(names)), "data_type": "FP32"}]},
    )


def _stretched_readers(softmax: ir.Node, plan: QuantPlan) -> dict[ir.Node, Grid]:
    """The nodes on the way to `softmax` that read logits, not just a mask, on a grid that holds the mask."""
    carries: dict[ir.Value, bool] = {}
    readers = {}

    def reads_logits(node: ir.Node) -> bool:
        indices = [index for index, value in data_inputs(node).items() if is_logits(value)]
        for grid in filter(None, (plan.edge_grid(Edge(name_of(node), index)) for index in indices)):
            if node.op_type not in MOVES_DATA and _is_stretched(grid):
                readers[node] = grid
        return bool(indices)

    def is_logits(value: ir.Value) -> bool:
        if value not in carries:
            node = value.producer()
            carries[value] = node is not None and (
                reads_logits(node)
                if node.op_type in _LOGIT_PATH
                else node.op_type == "MatMul" or has_weights(node)
            )
        return carries[value]

    reads_logits(softmax)
    is_masked = mask_constants(softmax) or any(value.is_graph_input() for value in carries)
    return readers if is_masked else {}


def _is_stretched(grid: Grid) -> bool:
    """A 16-bit grid may hold a mask and still be fine enough for the logits."""
    return grid.scale * (grid.dtype.qmin - grid.zero_point) < _MASKED and grid.scale > _HARMFUL_STEP
