"""What Rockchip's toolkit cannot compile, and what its NPUs may leave to the CPU.

The ops are those of Rockchip's list. The sizes are from its table for RK3588, which stands in for the other
chips. The toolkit splits many a layer that is larger, so those only warn.
"""

from collections.abc import Callable

import onnx_ir as ir

from qforge.core.graph import attribute
from qforge.core.limits import Limit
from qforge.core.op_traits import op_set
from qforge.targets.older_opset import OLDER_OPSET, has_older_form
from qforge.targets.rockchip.rewrites import LARGEST_POOL

LISTED_OPS = op_set("""
    Add And ArgMax ArgMin AveragePool BatchNormalization Cast Clip Concat Conv ConvTranspose Cos DepthToSpace
    Div Elu Equal Erf Exp Expand Flatten Floor FullyConnected Gather GatherElements Gelu Gemm
    GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual HardSigmoid HardSwish Identity
    InstanceNormalization LRN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization
    MatMul Max MaxPool Min Mish Mod Mul PRelu Pad Pow ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape
    Resize RoiAlign ScatterND Sigmoid Silu Sin Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Tanh
    Tile Transpose Unsqueeze Where
""")


def _at_most(**largest: int) -> Callable[[ir.Node], bool]:
    return lambda node: all(max(attribute(node, name, [0])) <= most for name, most in largest.items())


# fmt: off
LIMITS = (
    Limit("listed-op", "the op must be on Rockchip's list", lambda node: node.op_type in LISTED_OPS),
    Limit("older-form", f"the op must have a form in opset {OLDER_OPSET}", has_older_form, (*LISTED_OPS,)),
    Limit("resize-mode", "the mode must be nearest or linear",
          lambda node: attribute(node, "mode", "nearest") != "cubic", ("Resize",)),
    Limit("average-roi", "the mode must be avg",
          lambda node: attribute(node, "mode", "avg") == "avg", ("RoiAlign",)),

    Limit("conv-size", "the NPU takes kernels and dilations up to 31, strides up to 7 and pads up to 15",
          _at_most(kernel_shape=31, dilations=31, strides=7, pads=15), ("Conv",), fatal=False),
    Limit("count-padding", "the NPU counts the padding into an average",
          lambda node: attribute(node, "count_include_pad") or not any(attribute(node, "pads", ())),
          ("AveragePool",), fatal=False),
    Limit("pool-size", f"the NPU takes kernels up to {LARGEST_POOL} and strides up to 8",
          _at_most(kernel_shape=LARGEST_POOL, strides=8), ("MaxPool",), fatal=False),
)
# fmt: on
