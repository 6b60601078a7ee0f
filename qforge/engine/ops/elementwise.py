"""Arithmetic, comparisons, activations and casts."""

from functools import reduce

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from qforge.core.graph import FUSED_DOMAIN, attribute, input_at
from qforge.engine.compiled import passes
from qforge.engine.ops.registry import TORCH_TYPES, Kernel, register_function, register_op
from qforge.engine.ops.static import choice, scalar_of

_SAME_IN_TORCH: dict[str, Kernel] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": F.hardswish,
    "IsNaN": torch.isnan,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "Mish": F.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softplus": F.softplus,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Where": torch.where,
    "Xor": torch.logical_xor,
    # onnx2torch has no converter for these.
    "Acosh": torch.acosh,
    "Asinh": torch.asinh,
    "Atanh": torch.atanh,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseNot": torch.bitwise_not,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Cosh": torch.cosh,
    "Sinh": torch.sinh,
}
for op_type, function in _SAME_IN_TORCH.items():
    register_function(op_type, function)

register_function("Silu", passes.silu, FUSED_DOMAIN)
register_function("Max", lambda *terms: reduce(torch.maximum, terms))
register_function("Min", lambda *terms: reduce(torch.minimum, terms))
register_function("Sum", lambda *terms: reduce(torch.add, terms))
register_function("Mean", lambda *terms: reduce(torch.add, terms) / len(terms))
register_function("Div", lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"))
# F.prelu wants the slope on axis 1; ONNX broadcasts it from the right.
register_function("PRelu", lambda x, slope: torch.where(x < 0, x * slope, x))
register_function("CastLike", lambda x, like: x.to(like.dtype))


@register_op("Cast")
def cast(node: ir.Node) -> Kernel:
    dtype = TORCH_TYPES[choice(node, "to", None, TORCH_TYPES)]
    return lambda x: x.to(dtype)


@register_op("Mod")
def mod(node: ir.Node) -> Kernel:
    return torch.fmod if attribute(node, "fmod", 0) else torch.remainder


@register_op("Pow")
def power(node: ir.Node) -> Kernel:
    base, exponent = node.inputs
    assert base is not None and exponent is not None
    number = scalar_of(exponent)
    # With a number, torch turns a square or a root into a far cheaper op.
    if number is not None and base.dtype == ir.DataType.FLOAT and base.shape == node.outputs[0].shape:
        return lambda x, _: x.pow(number)
    return lambda x, y: torch.pow(x, y).to(x.dtype)


@register_op("Clip")
def clip(node: ir.Node) -> Kernel:
    bounds = [input_at(node, 1), input_at(node, 2)]
    if all(bound is None for bound in bounds):
        return lambda x, *_: x
    if any(bound is not None and scalar_of(bound) is None for bound in bounds):
        return torch.clamp
    low, high = map(scalar_of, bounds)
    if low is not None and high is not None and low < high and node.outputs[0].dtype == ir.DataType.FLOAT:
        return lambda x, *_: F.hardtanh(x, low, high)  # its backward pass is one op; clamp's is four
    return lambda x, *_: x.clamp(low, high)


@register_op("IsInf")
def is_inf(node: ir.Node) -> Kernel:
    positive, negative = (bool(attribute(node, f"detect_{sign}", 1)) for sign in ("positive", "negative"))
    return lambda x: (x.isposinf() & positive) | (x.isneginf() & negative)


@register_op("LeakyRelu")
def leaky_relu(node: ir.Node) -> Kernel:
    alpha = attribute(node, "alpha", 0.01)
    return lambda x: F.leaky_relu(x, alpha)


@register_op("ThresholdedRelu")
def thresholded_relu(node: ir.Node) -> Kernel:
    alpha = attribute(node, "alpha", 1.0)
    return lambda x: F.threshold(x, alpha, 0.0)


@register_op("Elu")
def elu(node: ir.Node) -> Kernel:
    alpha = attribute(node, "alpha", 1.0)
    return lambda x: F.elu(x, alpha)


@register_op("Selu")
def selu(node: ir.Node) -> Kernel:
    alpha, gamma = attribute(node, "alpha", 1.6732632), attribute(node, "gamma", 1.050701)
    return lambda x: gamma * F.elu(x, alpha)


@register_op("Gelu")
def gelu(node: ir.Node) -> Kernel:
    approximate = choice(node, "approximate", "none", ("none", "tanh"))
    return lambda x: F.gelu(x, approximate=approximate)


@register_op("HardSigmoid")
def hard_sigmoid(node: ir.Node) -> Kernel:
    alpha, beta = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    return lambda x: F.hardtanh(x * alpha + beta, 0.0, 1.0)


@register_op("Shrink")
def shrink(node: ir.Node) -> Kernel:
    bias, threshold = attribute(node, "bias", 0.0), attribute(node, "lambd", 0.5)

    def shrunk(x: Tensor) -> Tensor:
        return torch.where(x.abs() > threshold, x - x.sign() * bias, 0).to(x.dtype)

    return shrunk
