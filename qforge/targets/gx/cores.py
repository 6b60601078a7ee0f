"""What each core computes with, and what gxnpuc 1.6.7 accepts for it."""

from dataclasses import dataclass

import onnx_ir as ir

from qforge.config.gx import GxConfig
from qforge.core.op_traits import LAYERS, op_set
from qforge.core.plan import Datapath, IntType
from qforge.core.scheme import Integers, Scheme

_LAYERS = tuple(sorted(LAYERS))  # a plan stores them in this order

LIMITS = {
    "listed-op": "the core has no such op, and no exact rewrite of it",
    "float-data": "only float tensors can be computed",
    "constant-operand": "weights, exponents, bounds, axes and indices must be constants",
    "window-rank": "convolutions and pools must be 1-D or 2-D",
    "batch": "a convolution's batch must be below 256, and 1 on APUS",
    "power": "the exponent must be one number: 0.5, -0.5, -1 or a whole number from 1 to 8",
    "resize": "Resize must repeat each value a whole number of times (nearest)",
}


class LimitBroken(Exception):
    def __init__(self, name: str, detail: str = "") -> None:
        super().__init__(f"{LIMITS[name]}{detail and f' ({detail})'} [{name}]")


@dataclass(frozen=True)
class Core:
    name: str
    ops: frozenset[str]
    """The TensorFlow ops that we may write for it."""
    largest_batch: int = 255
    is_integer: bool = False

    def scheme(self, settings: GxConfig) -> Scheme:
        def weight_type(layer: ir.Node) -> IntType | None:
            is_dense = layer.op_type == "FullyConnected"
            compressed = settings.compress if is_dense else settings.conv2d_compress and self is GRUS
            if self.is_integer:
                return IntType(8 if compressed else 16, signed=True)
            return IntType(bits, signed=False) if compressed else None

        bits = settings.compress_quant_bits if self is LEO else 8
        if not self.is_integer:
            datapath = Datapath(per_tensor_ops=_LAYERS)
            return Scheme(
                self.name,
                (bits, 8),
                (16,),
                integers=Integers.NOWHERE,
                weight_type=weight_type,
                datapath=datapath,
            )
        return Scheme(
            self.name,
            (8, 16),
            (16,),
            activation_type=IntType(16, signed=True),
            weight_type=weight_type,
            datapath=Datapath(
                grid_mantissa=0, accumulator_mantissa=0, per_tensor_ops=_LAYERS, integer_bias=False
            ),
        )


_EVERY_CORE = op_set("""
    Add Sub Mul Sum Relu Sigmoid Tanh BiasAdd MatMul
    Conv2D DepthwiseConv2dNative Identity Reshape Transpose ConcatV2 StridedSlice
""")
_FLOAT_CORES = _EVERY_CORE | op_set(
    "Abs Exp Log Sqrt Rsqrt Reciprocal RealDiv Relu6 Mean Pad MaxPool AvgPool"
)

GRUS = Core("GRUS", _FLOAT_CORES)
LEO = Core("LEO", _FLOAT_CORES | {"Max", "Softmax"})
APUS = Core("APUS", _EVERY_CORE, largest_batch=1, is_integer=True)
CORES = {"GRUS": GRUS, "LEO": LEO, "LEO_MPE": LEO, "APUS": APUS}
