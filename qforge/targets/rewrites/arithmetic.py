"""Element-wise ops."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.targets.rewrites.writer import Rewrite, Writer, operand

_FLOAT = ir.DataType.FLOAT


def _power(op: Writer, node: ir.Node) -> ir.Value | None:
    base, exponent = constant_of(operand(node)), constant_of(operand(node, 1))
    same_shape = shape_of(operand(node)) == shape_of(node.outputs[0])
    if exponent is not None and exponent.size > 1 and same_shape and (exponent == exponent.flat[0]).all():
        return op("Pow", operand(node), np.array(exponent.flat[0]))
    if base is not None and (base > 0).all() and operand(node).dtype == operand(node, 1).dtype == _FLOAT:
        return op("Exp", op("Mul", operand(node, 1), np.array(np.log(base))))
    return None


def _product(op: Writer, node: ir.Node) -> ir.Value | None:
    """Drops a factor of one, or multiplies vectors as rows."""
    left, right, shape = operand(node), operand(node, 1), shape_of(node.outputs[0])
    for kept, factor in [(left, right), (right, left)][: 2 if node.op_type == "Mul" else 1]:
        if (data := constant_of(factor)) is not None and (data == 1).all() and shape_of(kept) == shape:
            return op("Reshape", kept, list(shape))
    if node.op_type == "Mul" and len(shape) == 1:
        rows = [op.reshape(value, [1, math.prod(shape_of(value))]) for value in (left, right)]
        return op("Reshape", op("Mul", *rows), list(shape))
    return None


def _total(op: Writer, node: ir.Node) -> ir.Value:
    terms = [operand(node, index) for index in range(len(node.inputs))]
    if len(terms) == 1:
        return op("Reshape", terms[0], list(shape_of(terms[0])))
    total = reduce(lambda left, right: op("Add", left, right), terms)
    return op("Mul", total, 1 / len(terms)) if node.op_type == "Mean" else total


def _selu(op: Writer, node: ir.Node) -> ir.Value:
    elu = op("Elu", operand(node), alpha=attribute(node, "alpha", 1.6732632423543772))
    return op("Mul", elu, attribute(node, "gamma", 1.0507009873554805))


def _celu(op: Writer, node: ir.Node) -> ir.Value | None:
    alpha = attribute(node, "alpha", 1.0)
    return op("Mul", op("Elu", op("Div", operand(node), alpha)), alpha) if alpha > 0 else None


def _sign(op: Writer, node: ir.Node) -> ir.Value | None:
    if operand(node).dtype != _FLOAT:
        return None
    above, below = (op("Cast", op(test, operand(node), 0), to=_FLOAT) for test in ("Greater", "Less"))
    return op("Sub", above, below)


def _prelu(op: Writer, node: ir.Node) -> ir.Value:
    x, slope = operand(node), operand(node, 1)
    shape = (1,) * (len(shape_of(x)) - len(shape_of(slope))) + shape_of(slope)
    if (data := constant_of(slope)) is not None and data.size == 1:
        return op("LeakyRelu", x, alpha=float(data.item()))
    if shape == (1, shape_of(x)[1], 1, 1) != shape_of(slope):
        return op("PRelu", x, op.reshape(slope, shape))
    return op("Add", op("Relu", x), op("Mul", op("Min", x, 0), slope))


def _triangle(op: Writer, node: ir.Node) -> ir.Value | None:
    x, given = operand(node), input_at(node, 1)
    diagonal = np.array(0) if given is None else constant_of(given)
    if diagonal is None or x.dtype == ir.DataType.BOOL:
        return None
    keep = np.triu if attribute(node, "upper", 1) else np.tril
    return op("Where", keep(np.ones(shape_of(x)[-2:], bool), int(diagonal.item())), x, 0)


REWRITES: dict[str, Rewrite] = {
    "Celu": _celu,
    "Cos": lambda op, node: op("Sin", op("Add", operand(node), math.pi / 2)),
    "Div": _product,
    "Floor": lambda op, node: op("Mul", op("Ceil", op("Mul", operand(node), -1)), -1),
    "IsNaN": lambda op, node: op("Not", op("Equal", operand(node), operand(node))),
    "Mean": _total,
    "Mul": _product,
    "Neg": lambda op, node: op("Mul", operand(node), -1),
    "Or": lambda op, node: op("Not", op("And", op("Not", operand(node)), op("Not", operand(node, 1)))),
    "PRelu": _prelu,
    "Pow": _power,
    "Reciprocal": lambda op, node: op("Div", 1, operand(node)),
    "Selu": _selu,
    "Sign": _sign,
    "Softsign": lambda op, node: op("Div", operand(node), op("Add", op("Abs", operand(node)), 1)),
    "Sum": _total,
    "ThresholdedRelu": lambda op, node: op(
        "Where", op("Greater", operand(node), attribute(node, "alpha", 1.0)), operand(node), 0
    ),
    "Trilu": _triangle,
    "Xor": lambda op, node: op("Not", op("Equal", operand(node), operand(node, 1))),
}
