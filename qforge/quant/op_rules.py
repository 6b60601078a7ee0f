"""What the quantizer needs to know about each op type. An op that is not named here has a grid
of its own on every float input and output."""

import onnx_ir as ir

from qforge.graph import has_weights

MOVES_DATA = frozenset(
    {
        *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
        *("Concat", "Split", "Slice", "Gather", "GatherElements", "GatherND"),
        *("DepthToSpace", "SpaceToDepth", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "TopK"),
    }
)
"""Outputs are a selection of the inputs' values, so rounding them again changes nothing."""

SHARES_GRID = MOVES_DATA | {"Resize", "Pad"}

CLAMPS = frozenset({"Relu", "Clip"})
ABSORBS_CLAMP = frozenset({"Conv", "ConvTranspose", "FullyConnected", "Add", "Mul"})

ACTIVATIONS = CLAMPS | {
    *("LeakyRelu", "PRelu", "Elu", "Silu", "Gelu", "Mish", "HardSwish"),
    *("Sigmoid", "HardSigmoid", "Tanh", "Softplus"),
}

BOUNDED = frozenset({"Sigmoid", "HardSigmoid", "Tanh", "Softmax"})
"""The rare large value is the signal here, so no calibration method may clip it."""

GLOBAL_MEANS = frozenset({"GlobalAveragePool", "ReduceMean"})

NORMS = frozenset({"LayerNormalization", "RMSNormalization", "GroupNormalization", "InstanceNormalization"})

_ONLY_FIRST_INPUT_IS_DATA = NORMS | {"Clip", "Resize", "Pad", "Pow"}


def is_float(value: ir.Value | None) -> bool:
    return value is not None and bool(value.name) and value.dtype == ir.DataType.FLOAT


def data_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The inputs that get a grid, by position: not weights, and not settings such as a Clip's bounds."""
    if has_weights(node) or node.op_type in _ONLY_FIRST_INPUT_IS_DATA:
        count = 1
    else:
        count = 2 if multiplies_activations(node) else len(node.inputs)
    return {index: value for index, value in enumerate(node.inputs[:count]) if value and is_float(value)}


def multiplies_activations(node: ir.Node) -> bool:
    return node.op_type in ("MatMul", "GridSample", "Conv", "ConvTranspose") and not has_weights(node)


def sole_reader(value: ir.Value) -> ir.Node | None:
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None
