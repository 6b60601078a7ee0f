"""Element-wise ops."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, operand
from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.core.rewriting import Rewrite

_FLOAT = ir.DataType.FLOAT


def _power(node: ir.Node, edit: Editor) -> ir.Value | None:
    base, exponent = constant_of(operand(node)), constant_of(operand(node, 1))
    same_shape = shape_of(operand(node)) == shape_of(node.outputs[0])
    if exponent is not None and exponent.size > 1 and same_shape and (exponent == exponent.flat[0]).all():
        return edit.op("Pow", operand(node), np.array(exponent.flat[0]))
    if base is not None and (base > 0).all() and operand(node).dtype == operand(node, 1).dtype == _FLOAT:
        return edit.op("Exp", edit.op("Mul", operand(node, 1), np.array(np.log(base))))
    return None


def _product(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Drops a factor of one, or multiplies vectors as rows."""
    left, right, shape = operand(node), operand(node, 1), shape_of(node.outputs[0])
    for kept, factor in [(left, right), (right, left)][: 2 if node.op_type == "Mul" else 1]:
        if (data := constant_of(factor)) is not None and (data == 1).all() and shape_of(kept) == shape:
            return edit.op("Reshape", kept, list(shape))
    if node.op_type == "Mul" and len(shape) == 1:
        rows = [edit.reshape(value, [1, math.prod(shape_of(value))]) for value in (left, right)]
        return edit.op("Reshape", edit.op("Mul", *rows), list(shape))
    return None


def _total(node: ir.Node, edit: Editor) -> ir.Value:
    terms = [operand(node, index) for index in range(len(node.inputs))]
    if len(terms) == 1:
        return edit.op("Reshape", terms[0], list(shape_of(terms[0])))
    total = reduce(lambda left, right: edit.op("Add", left, right), terms)
    return edit.op("Mul", total, 1 / len(terms)) if node.op_type == "Mean" else total


def _selu(node: ir.Node, edit: Editor) -> ir.Value:
    elu = edit.op("Elu", operand(node), alpha=attribute(node, "alpha", 1.6732632423543772))
    return edit.op("Mul", elu, attribute(node, "gamma", 1.0507009873554805))


def _celu(node: ir.Node, edit: Editor) -> ir.Value | None:
    alpha = attribute(node, "alpha", 1.0)
    return edit.op("Mul", edit.op("Elu", edit.op("Div", operand(node), alpha)), alpha) if alpha > 0 else None


def _sign(node: ir.Node, edit: Editor) -> ir.Value | None:
    if operand(node).dtype != _FLOAT:
        return None
    above, below = (
        edit.op("Cast", edit.op(test, operand(node), 0), to=_FLOAT) for test in ("Greater", "Less")
    )
    return edit.op("Sub", above, below)


def _prelu(node: ir.Node, edit: Editor) -> ir.Value:
    x, slope = operand(node), operand(node, 1)
    shape = (1,) * (len(shape_of(x)) - len(shape_of(slope))) + shape_of(slope)
    if (data := constant_of(slope)) is not None and data.size == 1:
        return edit.op("LeakyRelu", x, alpha=float(data.item()))
    if shape == (1, shape_of(x)[1], 1, 1) != shape_of(slope):
        return edit.op("PRelu", x, edit.reshape(slope, shape))
    return edit.op("Add", edit.op("Relu", x), edit.op("Mul", edit.op("Min", x, 0), slope))


def _triangle(node: ir.Node, edit: Editor) -> ir.Value | None:
    x, given = operand(node), input_at(node, 1)
    diagonal = np.array(0) if given is None else constant_of(given)
    if diagonal is None or x.dtype == ir.DataType.BOOL:
        return None
    keep = np.triu if attribute(node, "upper", 1) else np.tril
    return edit.op("Where", keep(np.ones(shape_of(x)[-2:], bool), int(diagonal.item())), x, 0)


REWRITES: dict[str, Rewrite] = {
    "Celu": _celu,
    "Cos": lambda node, edit: edit.op("Sin", edit.op("Add", operand(node), math.pi / 2)),
    "Div": _product,
    "Floor": lambda node, edit: edit.op("Mul", edit.op("Ceil", edit.op("Mul", operand(node), -1)), -1),
    "IsNaN": lambda node, edit: edit.op("Not", edit.op("Equal", operand(node), operand(node))),
    "Mean": _total,
    "Mul": _product,
    "Neg": lambda node, edit: edit.op("Mul", operand(node), -1),
    "Or": lambda node, edit: edit.op(
        "Not", edit.op("And", edit.op("Not", operand(node)), edit.op("Not", operand(node, 1)))
    ),
    "PRelu": _prelu,
    "Pow": _power,
    "Reciprocal": lambda node, edit: edit.op("Div", 1, operand(node)),
    "Selu": _selu,
    "Sign": _sign,
    "Softsign": lambda node, edit: edit.op(
        "Div", operand(node), edit.op("Add", edit.op("Abs", operand(node)), 1)
    ),
    "Sum": _total,
    "ThresholdedRelu": lambda node, edit: edit.op(
        "Where", edit.op("Greater", operand(node), attribute(node, "alpha", 1.0)), operand(node), 0
    ),
    "Trilu": _triangle,
    "Xor": lambda node, edit: edit.op("Not", edit.op("Equal", operand(node), operand(node, 1))),
}
