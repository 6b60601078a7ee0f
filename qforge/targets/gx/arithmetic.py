"""Element-wise ops, products of matrices, reductions and normalizations."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from qforge.core.graph import attribute, input_at, shape_of
from qforge.core.op_traits import ARITHMETIC, GLOBAL_MEANS, RESHAPES, ROW_NORMS, SOFTMAXES
from qforge.targets.gx.cores import LimitBroken
from qforge.targets.gx.emitter import Emitter, Operand
from qforge.targets.gx.graphdef import Tensor
from qforge.targets.gx.translation import Held, Translate, Translation, plain, required

MEANS = GLOBAL_MEANS | ROW_NORMS

_LARGEST_POWER = 8

_Function = Callable[[Emitter, Tensor, ir.Node], Tensor]


def _each(function: _Function) -> Translate:
    def rule(to: Translation, node: ir.Node) -> Held:
        x, order = to.as_held(node.inputs[0])
        return Held(function(to.emit, x, node), order)

    return rule


def _leaky(emit: Emitter, x: Tensor, slope: Operand) -> Tensor:
    positive = emit.unary("Relu", x)
    return emit.binary("Add", positive, emit.binary("Mul", emit.binary("Sub", x, positive), slope))


def _clamp(emit: Emitter, x: Tensor, low: float, high: float) -> Tensor:
    if (low, high) == (0, 6) and "Relu6" in emit.core.ops:
        return emit.unary("Relu6", x)
    if low > -np.finfo(np.float16).max:
        x = emit.maximum(x, low) if low else emit.unary("Relu", x)
    return emit.minimum(x, high) if high < np.finfo(np.float16).max else x


def _hard_sigmoid(emit: Emitter, x: Tensor, alpha: float, beta: float) -> Tensor:
    return _clamp(emit, emit.binary("Add", emit.binary("Mul", x, alpha), beta), 0, 1)


def _elu(emit: Emitter, x: Tensor, node: ir.Node) -> Tensor:
    positive = emit.unary("Relu", x)
    below = emit.binary("Sub", emit.unary("Exp", emit.binary("Sub", x, positive)), 1.0)
    return emit.binary("Add", positive, emit.binary("Mul", below, attribute(node, "alpha", 1.0)))


def _power(emit: Emitter, x: Tensor, node: ir.Node) -> Tensor:
    """gxnpuc's own Pow needs a positive base."""
    exponents = np.unique(required(node, 1))
    if len(exponents) == 1 and shape_of(node.inputs[0]) == shape_of(node.outputs[0]):
        if op := {0.5: "Sqrt", -0.5: "Rsqrt", -1: "Reciprocal"}.get(exponents.item()):
            return emit.unary(op, x)
        if exponents.item() in range(1, _LARGEST_POWER + 1):
            return reduce(partial(emit.binary, "Mul"), [x] * int(exponents.item()))
    raise LimitBroken("power")


def _combine(to: Translation, node: ir.Node) -> Held:
    emit, order = to.emit, to.order_of(*node.inputs)
    operands = [to.operand(value, order) for value in node.inputs]
    if node.op_type in ("Max", "Min"):
        operands.sort(key=lambda operand: not isinstance(operand, Tensor))
    result = operands[0]
    for other in operands[1:]:
        if node.op_type == "Div" and not isinstance(other, Tensor):
            result = emit.binary("Mul", result, 1 / other)
        elif node.op_type in ("Max", "Min", "PRelu"):
            function = {"Max": Emitter.maximum, "Min": Emitter.minimum, "PRelu": _leaky}[node.op_type]
            result = function(emit, emit.expand(result, result.shape), other)
        else:
            result = emit.binary("RealDiv" if node.op_type == "Div" else node.op_type, result, other)
    return Held(emit.expand(result, result.shape), order)


def _dense(to: Translation, node: ir.Node) -> Held:
    emit, x, (weight, bias) = to.emit, node.inputs[0], to.parameters(node)
    assert x is not None
    flatten, order = x.producer(), None
    if flatten and flatten.op_type in RESHAPES and flatten.inputs[0] in to.held:
        image, held_order = shape_of(flatten.inputs[0]), to.order_of(flatten.inputs[0])
        if held_order[:1] == (0,) and math.prod(image[1:]) == weight.shape[1]:
            # Reordering the weights now saves transposing the activations on every run.
            x, order = flatten.inputs[0], held_order
            weight = weight.reshape(-1, *image[1:]).transpose(order).reshape(weight.shape)
    rows = emit.reshape(to.tensor(x, order), (math.prod(shape_of(node.inputs[0])[:-1]), weight.shape[1]))
    kernel = to.kernel(weight.T, node)
    parts = [to.biased(_product(emit, some, kernel), bias) for some in emit.batches(rows)]
    shape = shape_of(node.outputs[0])
    return Held(emit.reshape(emit.concat(parts, 0), shape), plain(len(shape)))


def _matmul(to: Translation, node: ir.Node) -> Held:
    emit, (left, right), shape = to.emit, map(to.tensor, node.inputs), shape_of(node.outputs[0])
    left = emit.reshape(left, (1, *left.shape)) if len(left.shape) == 1 else left
    right = emit.reshape(right, (*right.shape, 1)) if len(right.shape) == 1 else right
    stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    sides = [
        emit.reshape(emit.expand(side, stack + side.shape[-2:]), (math.prod(stack), *side.shape[-2:]))
        for side in (left, right)
    ]
    products = []
    for index in range(math.prod(stack)):  # gxnpuc has no product of two stacks
        rows, matrix = (emit.reshape(emit.slice(side, 0, index, 1), side.shape[1:]) for side in sides)
        products += [_product(emit, some, matrix) for some in emit.batches(rows)]
    return Held(emit.reshape(emit.concat(products, 0), shape), plain(len(shape)))


def _product(emit: Emitter, left: Tensor, right: Tensor) -> Tensor:
    return emit.op(
        "MatMul", [left, right], (left.shape[0], right.shape[1]), transpose_a=False, transpose_b=False
    )


def reduced_axes(node: ir.Node) -> list[int]:
    rank = len(shape_of(node.inputs[0]))
    if node.op_type.startswith("Global"):
        return list(range(2, rank))
    if node.op_type.endswith("Normalization"):
        return list(range(attribute(node, "axis", -1) % rank, rank))
    given = [int(axis) % rank for axis in required(node, 1, [])]
    return given or ([] if attribute(node, "noop_with_empty_axes", 0) else list(range(rank)))


def _mean(to: Translation, node: ir.Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    emit, count = to.emit, math.prod(x.shape[axis] for axis in axes)
    if node in to.divides_first:
        # A power of two divides without rounding, and is itself exact in FP16, unlike 1 / count.
        shrink = 2.0 ** -min(math.ceil(math.log2(count)), 14)
        total = emit.reduce("Sum", emit.binary("Mul", x, shrink), axes)
        return emit.binary("Mul", total, 1 / (count * shrink))
    if "Mean" in emit.core.ops:
        return emit.reduce("Mean", x, axes)
    return emit.binary("Mul", emit.reduce("Sum", x, axes), 1 / count)


def _largest(emit: Emitter, x: Tensor, axes: Sequence[int]) -> Tensor:
    if "Max" in emit.core.ops:
        return emit.reduce("Max", x, axes)
    for axis in axes:
        while (size := x.shape[axis]) > 1:  # the halves of an odd length overlap, which does no harm
            half = (size + 1) // 2
            x = emit.maximum(emit.slice(x, axis, 0, half), emit.slice(x, axis, size - half, half))
    return x


def _reduction(to: Translation, node: ir.Node) -> Held:
    (x, order), gone = to.as_held(node.inputs[0]), reduced_axes(node)
    axes = [order.index(axis) for axis in gone]
    if node.op_type in MEANS:
        x = _mean(to, node, x, axes)
    else:
        x = to.emit.reduce("Sum", x, axes) if node.op_type == "ReduceSum" else _largest(to.emit, x, axes)
    if attribute(node, "keepdims", 1):
        return Held(x, order)
    kept = [axis for axis in order if axis not in gone]
    x = to.emit.reshape(x, [x.shape[order.index(axis)] for axis in kept])
    return Held(x, tuple(sorted(kept).index(axis) for axis in kept))


def _normalization(to: Translation, node: ir.Node) -> Held:
    emit, x, axes = to.emit, to.tensor(node.inputs[0]), reduced_axes(node)
    order = plain(len(x.shape))
    if node.op_type == "LayerNormalization":
        x = emit.binary("Sub", x, _mean(to, node, x, axes))
    power = _mean(to, node, emit.binary("Mul", x, x), axes)
    x = emit.binary(
        "Mul", x, emit.unary("Rsqrt", emit.binary("Add", power, attribute(node, "epsilon", 1e-5)))
    )
    x = emit.binary("Mul", x, to.operand(node.inputs[1], order))
    return Held(
        x if input_at(node, 2) is None else emit.binary("Add", x, to.operand(node.inputs[2], order)), order
    )


def _softmax(to: Translation, node: ir.Node) -> Held:
    emit, held = to.emit, to.order_of(node.inputs[0])
    if "Softmax" not in emit.core.ops:
        raise LimitBroken("listed-op")
    axis = attribute(node, "axis", -1) % len(held)
    order = (*(other for other in held if other != axis), axis)
    x = to.tensor(node.inputs[0], order)
    rows = emit.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    if node.op_type == "Softmax":
        return Held(emit.reshape(emit.unary("Softmax", rows), x.shape), order)
    # A small probability is 0 in FP16, so it is never formed.
    rows = emit.binary("Sub", rows, emit.reduce("Max", rows, [1]))
    rows = emit.binary("Sub", rows, emit.unary("Log", emit.reduce("Sum", emit.unary("Exp", rows), [1])))
    return Held(emit.reshape(rows, x.shape), order)


def _clip(emit: Emitter, x: Tensor, node: ir.Node) -> Tensor:
    return _clamp(emit, x, required(node, 1, -np.inf).item(), required(node, 2, np.inf).item())


def _absolute(emit: Emitter, x: Tensor, node: ir.Node) -> Tensor:
    return emit.unary("Abs", x) if "Abs" in emit.core.ops else _leaky(emit, x, -1.0)


_FUNCTIONS: dict[str, _Function] = {
    **dict.fromkeys(
        ("Relu", "Sigmoid", "Tanh", "Exp", "Log", "Sqrt", "Reciprocal"),
        lambda emit, x, node: emit.unary(node.op_type, x),
    ),
    "Abs": _absolute,
    "Clip": _clip,
    "Elu": _elu,
    "HardSigmoid": lambda emit, x, node: _hard_sigmoid(
        emit, x, attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    ),
    "HardSwish": lambda emit, x, node: emit.binary("Mul", x, _hard_sigmoid(emit, x, 1 / 6, 0.5)),
    "LeakyRelu": lambda emit, x, node: _leaky(emit, x, attribute(node, "alpha", 0.01)),
    "Pow": _power,
    "Silu": lambda emit, x, node: emit.binary("Mul", x, emit.unary("Sigmoid", x)),
}

RULES: dict[str, Translate] = {
    **{op_type: _each(function) for op_type, function in _FUNCTIONS.items()},
    **dict.fromkeys(ARITHMETIC | {"Max", "Min", "PRelu"}, _combine),
    **dict.fromkeys(GLOBAL_MEANS | {"ReduceSum", "ReduceMax", "GlobalMaxPool"}, _reduction),
    **dict.fromkeys(ROW_NORMS, _normalization),
    **dict.fromkeys(SOFTMAXES, _softmax),
    "FullyConnected": _dense,
    "MatMul": _matmul,
}
