"""The form in which Pulsar2 imports a Q/DQ model, as rules that read nothing but that model.

Axera publishes no specification, so the rules describe what its own exporters write and what is
known to fail. A hard rule is one of those; the others mark forms that nobody has shown to work.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from qforge.core.graph import DQ, Q, attribute, constant_of, input_at, shape_of
from qforge.core.limits import Limit
from qforge.core.op_traits import CLAMPS, CONVOLUTIONS, PRODUCTS, SHARES_GRID
from qforge.core.operands import is_float, sole_reader
from qforge.export.plain import omitted_attributes
from qforge.targets.axera.chips import FLOAT_OPS
from qforge.targets.axera.pairs import (
    before_rounding,
    encoding,
    readers,
    source,
    stored_codes,
    weight_of,
)

_Type = ir.DataType
_LAYERS = PRODUCTS | {"Gemm"}
_Test = Callable[[ir.Node], Any]

RULES: list[Limit] = []


def _rule(name: str, text: str, *op_types: str, hard: bool = True) -> Callable[[_Test], _Test]:
    """For a function that says whether a node of these types (or of any) keeps the rule."""

    def register(holds: _Test) -> _Test:
        RULES.append(Limit(name, text, holds, op_types, fatal=hard))
        return holds

    return register


# The file


@_rule("standard-ops", "every op is standard ONNX, and only Q and DQ touch quantized codes")
def _standard_ops(node: ir.Node) -> bool:
    is_integer_op = node.op_type.startswith(("QLinear", "DynamicQuantize")) or node.op_type.endswith(
        "Integer"
    )
    return node.domain == "" and not is_integer_op


@_rule("batch-one", "images come in a batch of 1", hard=False)
def _batch_one(node: ir.Node) -> bool:
    shapes = [shape_of(value) for value in node.inputs if value is not None and value.is_graph_input()]
    return all(len(shape) != 4 or shape[0] == 1 for shape in shapes)


@_rule("explicit-attributes", "attributes are written out, even at their defaults")
def _explicit_attributes(node: ir.Node) -> bool:
    return not omitted_attributes(node)


@_rule("folded", "constants and BatchNormalization are folded", hard=False)
def _folded(node: ir.Node) -> bool:
    is_constant = all(value is None or value.is_initializer() for value in node.inputs)
    return node.op_type == DQ or not (is_constant or node.op_type == "BatchNormalization")


@_rule("plain-parameters", "Q and DQ have an FP32 scale and a zero point, both initializers", Q, DQ)
def _plain_parameters(node: ir.Node) -> bool:
    given = [value for value in node.inputs[1:] if value is not None and value.is_initializer()]
    return len(given) == 2 and given[0].dtype == _Type.FLOAT


@_rule("positive-scales", "scales are finite and positive", Q, DQ)
def _positive_scales(node: ir.Node) -> bool:
    return (found := encoding(node)) is None or all(0 < scale < np.inf for scale in found.scale)


@_rule("typed-codes", "codes have the type of their zero point, at 4 bits too", DQ)
def _typed_codes(node: ir.Node) -> bool:
    found, codes = encoding(node), node.inputs[0]
    if found is None or codes is None:
        return True
    return codes.dtype == found.dtype or (codes.dtype is None and found.dtype.bitwidth > 4)


# Tensors


@_rule("activation-pair", "an activation has one scale, and a Q is read only by a matching DQ", Q)
def _activation_pair(node: ir.Node) -> bool:
    scale, after = constant_of(node.inputs[1]), node.successors()
    matching = [reader for reader in readers(node, DQ) if encoding(reader) == encoding(node)]
    return (scale is None or scale.ndim == 0) and 0 < len(matching) == len(after)


@_rule("activation-type", "activations are U4, U8 or U16, or S8 or S16 with zero point 0", Q, hard=False)
def _activation_type(node: ir.Node) -> bool:
    if (found := encoding(node)) is None or found.dtype in (_Type.UINT4, _Type.UINT8, _Type.UINT16):
        return True
    return found.dtype in (_Type.INT8, _Type.INT16) and not any(found.zero_point)


@_rule("symmetric-weights", "weights are signed, with zero point 0, and skip the lowest code", *_LAYERS)
def _symmetric_weights(node: ir.Node) -> bool:
    found, codes = encoding(weight_of(node)), stored_codes(weight_of(node))
    if found is None or codes is None:
        return True
    return found.is_signed and not any(found.zero_point) and int(codes.min()) > int(found.dtype.min)


@_rule("weight-axis", "weight scales follow the output channels", *_LAYERS)
def _weight_axis(node: ir.Node) -> bool:
    weight = weight_of(node)
    found, codes = encoding(weight), stored_codes(weight)
    if weight is None or found is None or codes is None or len(found.scale) == 1:
        return True
    axis = int(node.op_type == "ConvTranspose")
    return attribute(weight, "axis", 1) % codes.ndim == axis and len(found.scale) == codes.shape[axis]


@_rule("lone-weights", "each layer has a DQ of its own for its weights", *_LAYERS)
def _lone_weights(node: ir.Node) -> bool:
    return (weight := weight_of(node)) is None or sole_reader(weight.outputs[0]) is not None


@_rule("weight-type", "a Conv's weights are S4 or S8, per channel", *CONVOLUTIONS, hard=False)
def _weight_type(node: ir.Node) -> bool:
    found, codes = encoding(weight_of(node)), stored_codes(weight_of(node))
    if found is None or codes is None:
        return False
    return found.dtype.bitwidth <= 8 and len(found.scale) == codes.shape[node.op_type == "ConvTranspose"]


@_rule("bias-scale", "an integer bias is INT32, at input scale × weight scale", *CONVOLUTIONS)
def _bias_scale(node: ir.Node) -> bool:
    inputs, weights, bias = (encoding(source(node, index, DQ)) for index in range(3))
    if bias is None or weights is None or weight_of(node) is None:
        return True
    if inputs is None or bias.dtype != _Type.INT32 or any(bias.zero_point):
        return False
    count = max(len(bias.scale), len(weights.scale))
    ratio = np.resize(bias.scale, count) / (np.resize(weights.scale, count) * inputs.scale[0])
    return bool(np.all(np.abs(ratio - 1) < 1e-5))  # by ratio, since all scales are close to zero


@_rule("linear-form", "linear weights are [out, in], read by Gemm or through Transpose", "Gemm", "MatMul")
def _linear_form(node: ir.Node) -> bool:
    direct = source(node, 1, DQ)
    if stored_codes(direct) is None or (found := encoding(direct)) is None or len(found.scale) == 1:
        return True
    return bool(attribute(node, "transB"))


@_rule("linear-bias", "a linear layer's bias is float", "Gemm", "Add")
def _linear_bias(node: ir.Node) -> bool:
    found = encoding(source(node, 2 if node.op_type == "Gemm" else 1, DQ))
    return found is None or found.dtype != _Type.INT32


@_rule("signed-product", "activations are multiplied signed and symmetric", "MatMul", "GridSample")
def _signed_product(node: ir.Node) -> bool:
    operands = [source(node, index, DQ) for index in (0, 1)]
    if not all(source(operand, 0, Q) for operand in operands):
        return True
    return all(e.is_signed and not any(e.zero_point) for e in map(encoding, operands) if e is not None)


@_rule("no-scalars", "a constant operand has at least one axis", "Add", "Mul", hard=False)
def _no_scalars(node: ir.Node) -> bool:
    operands = [stored_codes(source(node, index, DQ)) for index in (0, 1)]
    return all(codes is None or codes.ndim for codes in operands)


@_rule("float-island", f"only {', '.join(sorted(FLOAT_OPS))} read floats", hard=False)
def _float_island(node: ir.Node) -> bool:
    if node.op_type in {Q, DQ, "Cast", *FLOAT_OPS, *SHARES_GRID, *CLAMPS} or not is_float(input_at(node, 0)):
        return True
    return source(node, 0, DQ) is not None or _is_inside_rms_norm(node)


def _is_inside_rms_norm(node: ir.Node) -> bool:
    """Pulsar2 fuses √(mean(x · x) + ε) back into one op."""
    mean = source(source(node, 0, "Add"), 0, "ReduceMean") if node.op_type == "Sqrt" else node
    square = source(mean, 0, "Mul") if mean is not None and mean.op_type == "ReduceMean" else None
    return square is not None and square.inputs[0] is square.inputs[1]


# Placement


@_rule("conv-output", "a Conv's output goes to a Q, through one Relu or Clip at most", *CONVOLUTIONS)
def _conv_output(node: ir.Node) -> bool:
    """The output may also be FP32, which Pulsar2 offers for a model output or for a float island."""
    reader = sole_reader(node.outputs[0])
    last = reader if reader is not None and reader.op_type in CLAMPS else node
    return all(after.op_type in {Q, *FLOAT_OPS, *SHARES_GRID} for after in last.successors())


@_rule("fused-relu", "nothing is rounded between a Conv and its Relu", *CLAMPS, hard=False)
def _fused_relu(node: ir.Node) -> bool:
    rounded = node.inputs[0]
    return not (before_rounding(node, 0, *CONVOLUTIONS) and rounded is not None and sole_reader(rounded))


@_rule("whole-silu", "nothing is rounded between the Sigmoid and the Mul of a SiLU", "Mul")
def _whole_silu(node: ir.Node) -> bool:
    for index, gate in enumerate(node.inputs):
        sigmoid = before_rounding(node, index, "Sigmoid")
        if sigmoid and gate and sole_reader(gate) and sigmoid.inputs[0] is node.inputs[1 - index]:
            return False
    return True


@_rule("hard-sigmoid", "HardSigmoid has a DQ before it and a Q after it", "HardSigmoid")
def _hard_sigmoid(node: ir.Node) -> bool:
    return source(node, 0, DQ) is not None and bool(readers(node, Q))


@_rule("concat-inputs", "the inputs of a Concat share one scale and zero point", "Concat")
def _concat_inputs(node: ir.Node) -> bool:
    found = {encoding(source(node, index, DQ)) for index in range(len(node.inputs))}
    is_float_island = None in found or not readers(node, Q)
    return is_float_island or len(found) == 1


@_rule("requantize", "a DQ never feeds a Q directly, but through an Identity", Q)
def _requantize(node: ir.Node) -> bool:
    return source(node, 0, DQ) is None


@_rule("split-outputs", "the outputs of a Split keep its input's scale and zero point", "Split")
@_rule(
    "moved-data",
    "ops that move data keep their input's scale and zero point",
    *sorted(SHARES_GRID - {"Split", "Identity"}),
    hard=False,
)
def _keeps_parameters(node: ir.Node) -> bool:
    before = encoding(source(node, 0, DQ))
    return before is None or all(encoding(after) == before for after in readers(node, Q))


@_rule("signed-attention", "attention stays signed through its Softmax", "MatMul", hard=False)
def _signed_attention(node: ir.Node) -> bool:
    softmax = before_rounding(node, 0, "Softmax") or _behind_requantize(node, "Softmax")
    if softmax is None or source(source(node, 1, DQ), 0, Q) is None:
        return True
    around = map(encoding, [source(softmax, 0, DQ), *readers(softmax, Q)])
    return all(found is None or found.is_signed for found in around)


def _behind_requantize(node: ir.Node, op_type: str) -> ir.Node | None:
    identity = before_rounding(node, 0, "Identity")
    return None if identity is None else before_rounding(identity, 0, op_type)


# Known failures


@_rule("gemm-factors", "Gemm's alpha and beta are 1", "Gemm")
def _gemm_factors(node: ir.Node) -> bool:
    return bool(attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1)


@_rule("no-padding-op", "padding is part of a Conv, not a quantized Pad", "Pad", hard=False)
def _no_padding_op(node: ir.Node) -> bool:
    return source(node, 0, DQ) is None


@_rule("no-lone-identity", "Identity appears only in a requantization", "Identity", hard=False)
def _no_lone_identity(node: ir.Node) -> bool:
    return source(node, 0, DQ) is not None and bool(readers(node, Q))


@_rule("finite-mask", "Where chooses between finite values", "Where", hard=False)
def _finite_mask(node: ir.Node) -> bool:
    return all(data is None or np.isfinite(data).all() for data in map(constant_of, node.inputs[1:]))


@_rule("narrow-elu", "Elu is not 16 bits wide, which Pulsar2 6.0 and 7.0 miscompile", "Elu", hard=False)
def _narrow_elu(node: ir.Node) -> bool:
    return (found := encoding(source(node, 0, DQ))) is None or found.dtype.bitwidth < 16
