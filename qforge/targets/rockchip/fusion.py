"""The results that the toolkit never rounds, as it runs a layer and the op after it in one pass."""

import onnx_ir as ir

from qforge.core.graph import has_weights, on_cpu
from qforge.core.op_traits import op_set
from qforge.core.operands import is_depthwise, sole_reader

_FUSED_ACTIVATIONS = op_set("Elu Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Sigmoid Silu Softplus Tanh")


def stays_unrounded(value: ir.Value) -> bool:
    """Found with the toolkit's simulator.

    Of two layers that feed one Add, only the first is fused with it. A depthwise layer is never fused.
    """
    reader = sole_reader(value)
    if reader is None or on_cpu(reader) or not _is_private_result(value):
        return False
    if reader.op_type == "Add":
        return value is next(filter(_is_private_result, reader.inputs))
    return reader.op_type in _FUSED_ACTIVATIONS and value is reader.inputs[0]


def _is_private_result(value: ir.Value | None) -> bool:
    if value is None or (layer := value.producer()) is None:
        return False
    if not has_weights(layer) or layer.op_type == "ConvTranspose" or sole_reader(value) is None:
        return False
    return not is_depthwise(layer)
