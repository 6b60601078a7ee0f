"""Axera's chips as data, from the operator lists and user guides of Pulsar2 7.0."""

from dataclasses import dataclass

from qforge.core.op_traits import op_set
from qforge.core.scheme import Scheme

# FullyConnected is Pulsar2's own name for a Gemm or MatMul with constant weights.
_CORE = op_set("""
    Abs Add ArgMax ArgMin AveragePool BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape
    Conv ConvTranspose DepthToSpace Div Elu Equal Erf Exp Expand Flatten FullyConnected Gather Gelu Gemm
    GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample HardSigmoid HardSwish Identity
    InstanceNormalization LayerNormalization LeakyRelu Less LessOrEqual LpNormalization LSTM MatMul Max
    MaxPool Min Mish Mul Pad Pow PRelu ReduceL2 ReduceMax ReduceMean ReduceSum Relu Reshape Resize Sigmoid
    Silu Sin Slice Softmax Softplus SpaceToDepth SpatialTransformer Split Sqrt Squeeze Sub Swish Tanh TopK
    Transpose Unsqueeze Where
""")
_EXTENDED = _CORE | op_set("""
    And Cos Floor GatherElements GatherND GroupNormalization InverseSigmoid LogSoftmax Not ReduceMin
    RMSNormalization RoiAlign RotaryEmbedding Round ScatterElements ScatterND Tile Xor
""")
_FULL = _EXTENDED | op_set("Bevpool CumSum Neg")
_SMALLEST = _CORE - op_set("ConstantOfShape GridSample ReduceSum Where") | {"Neg"}

FLOAT_OPS = op_set("Add Concat Div Gelu LeakyRelu Mul Relu Sigmoid Softmax Sub")
"""The ops that have been seen to run in FP32. Pulsar2 drops the request, silently, for some others."""


@dataclass(frozen=True)
class Chip:
    name: str
    ops: frozenset[str]
    imports_qdq: bool = False
    """Whether Axera documents or uses `model_type: QuantONNX` for it."""
    depth_to_space_modes: tuple[str, ...] = ("DCR",)
    borrowed_from: str | None = None
    """The chip whose operator list stands in for one that Axera has not published."""

    @property
    def scheme(self) -> Scheme:
        return Scheme(
            self.name,
            weight_bits=(4, 8),
            activation_bits=(4, 8, 16),
            narrow_weights=True,
            asymmetric_weights=False,
            signed_matmul=True,
            float_ops=FLOAT_OPS,
            narrow_ops=frozenset({"Elu"}),
        )


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("AX650", _EXTENDED, imports_qdq=True),
        Chip("M76H", _EXTENDED, imports_qdq=True),
        Chip("AX620E", _CORE, imports_qdq=True),
        Chip("M57", _FULL, depth_to_space_modes=("DCR", "CRD")),
        Chip("AX637", _FULL),
        Chip("AX615", _SMALLEST),
        Chip("AX620L", _SMALLEST, borrowed_from="AX615"),
        Chip("AX8860", _EXTENDED, borrowed_from="AX650"),
    )
}
