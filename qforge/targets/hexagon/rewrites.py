"""Exact rewrites of what Hexagon lacks, besides those that all targets share."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, made_by, operand
from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.core.op_traits import RESHAPES
from qforge.core.operands import constant_at
from qforge.core.pooling import divisors, windows_of
from qforge.core.resizing import filter_taps, resized_axes
from qforge.core.rewriting import Rewrite
from qforge.targets.hexagon.limits import FOUR_AXES_ALONG_ONE, FOUR_AXES_ELEMENTWISE


def _softplus(node: ir.Node, edit: Editor) -> ir.Value:
    """The NPU's Softplus is no more exact at 16 bits than at 8. The Log here sees only 0.5 to 1."""
    x = operand(node)
    return edit.op("Sub", edit.op("Relu", x), edit.op("Log", edit.op("Sigmoid", edit.op("Abs", x))))


def _euclidean_length(node: ir.Node, edit: Editor) -> ir.Value:
    squares = edit.op("Mul", operand(node), operand(node))
    return edit.op("Sqrt", *edit.node("ReduceSum", [squares, input_at(node, 1)], dict(node.attributes)))


def _power(node: ir.Node, edit: Editor) -> ir.Value | None:
    x, given = operand(node), constant_of(operand(node, 1))
    if given is None or given.size > 1 or shape_of(x) != shape_of(node.outputs[0]):
        return None
    if (exponent := float(given.item())) < 0:
        return edit.op("Div", 1, x if exponent == -1 else edit.op("Pow", x, -exponent))
    if exponent == 0.5:
        return edit.op("Sqrt", x)
    if exponent < 2 or exponent % 1:
        return None
    result = x
    for bit in f"{int(exponent):b}"[1:]:
        result = edit.op("Mul", result, result)
        result = edit.op("Mul", result, x) if bit == "1" else result
    return result


def _in_pairs(node: ir.Node, edit: Editor) -> ir.Value | None:
    operands = [operand(node, index) for index in range(len(node.inputs))]
    return None if len(operands) == 2 else reduce(lambda a, b: edit.op(node.op_type, a, b), operands)


def _average_pool(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Writes what ceil_mode adds as padding, then corrects the divisors of the windows that reach it."""
    if not attribute(node, "ceil_mode"):
        return None
    axes = windows_of(node)
    pads = [*(axis.begin for axis in axes), *(max(axis.end, axis.overhang) for axis in axes)]
    pooled = edit.like(operand(node), pads=pads, ceil_mode=0)
    pool = pooled.producer()
    assert pool is not None
    correction = (divisors(pool) / divisors(node)).astype(np.float32)[None, None]
    return pooled if (correction == 1).all() else edit.op("Mul", pooled, correction)


def _ungrouped(node: ir.Node, edit: Editor) -> ir.Value | None:
    """A ConvTranspose with zeros between its groups."""
    weight, groups = constant_of(operand(node, 1)), attribute(node, "group", 1)
    if weight is None or groups == 1:
        return None
    by_group = weight.reshape(groups, -1, *weight.shape[1:])
    dense = np.einsum("gio...,gh->giho...", by_group, np.eye(groups, dtype=weight.dtype))
    dense = dense.reshape(len(weight), -1, *weight.shape[2:])
    return edit.like(operand(node), dense, *node.inputs[2:], group=1)


def _in_32_bits(node: ir.Node, edit: Editor) -> ir.Value | None:
    """The NPU holds all whole numbers in 32 bits anyway."""
    if node.outputs[0].dtype != ir.DataType.INT64:
        return None
    table = constant_of(operand(node))
    short = edit.op("Cast", operand(node), to=ir.DataType.INT32) if table is None else table.astype(np.int32)
    return edit.op("Cast", edit.like(short, *node.inputs[1:]), to=ir.DataType.INT64)


def _gather_of_rows(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Moves the axis to the front and back again."""
    shape, axis, indices = shape_of(operand(node)), attribute(node, "axis", 0), operand(node, 1)
    if not axis:
        return None
    before, after, count = math.prod(shape[:axis]), math.prod(shape[axis:][1:]), math.prod(shape_of(indices))
    turned = edit.transpose(edit.reshape(operand(node), [before, shape[axis], after]), [1, 0, 2])
    rows = edit.like(
        edit.reshape(turned, [shape[axis], before * after]), edit.reshape(indices, [count]), axis=0
    )
    back = edit.transpose(edit.reshape(rows, [count, before, after]), [1, 0, 2])
    return edit.reshape(back, shape_of(node.outputs[0]))


def _equal_booleans(node: ir.Node, edit: Editor) -> ir.Value | None:
    return edit.op("Not", edit.op("Xor", *node.inputs)) if operand(node).dtype == ir.DataType.BOOL else None


def _on_fewer_axes(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Merges the axes before the one that the op works along, and those after it."""
    shape, op_type = shape_of(operand(node)), node.op_type
    usual = 1 if op_type == "InstanceNormalization" else -1
    axis = np.ravel(constant_at(node, 1))[0] if op_type == "CumSum" else attribute(node, "axis", usual)
    on_many = op_type == "LayerNormalization" and axis not in (-1, len(shape) - 1)
    if len(shape) <= 4 or axis is None or on_many:
        return None
    before, length, after = shape[:axis], shape[axis], shape[axis:][1:]
    x = edit.reshape(operand(node), [math.prod(before), length, *([math.prod(after)] if after else [])])
    others = [np.array(1)] if op_type == "CumSum" else node.inputs[1:]
    along = {"axis": 1} if op_type in FOUR_AXES_ALONG_ONE - {"CumSum"} else {}
    return edit.reshape(edit.like(x, *others, **along), shape_of(node.outputs[0]))


def _resize_by_matrices(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Any filter along an axis is a product with a constant matrix."""
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or attribute(node, "mode", "nearest") == "nearest":
        return None
    x = operand(node)
    for axis in resized_axes(node):
        places, weights = filter_taps(node, axis)
        matrix = np.zeros((axis.size, len(axis.sources)), np.float32)
        np.add.at(matrix, (places, np.arange(len(axis.sources))), weights)
        order = list(range(len(shape_of(x))))
        order[axis.index], order[-1] = order[-1], order[axis.index]
        x = edit.transpose(edit.op("MatMul", edit.transpose(x, order), matrix), order)
    return x


def _scatter(node: ir.Node, edit: Editor) -> ir.Value | None:
    """With constant indices, each result is a known element of the data or of the updates."""
    data, indices, updates = operand(node), constant_of(operand(node, 1)), operand(node, 2)
    if indices is None or attribute(node, "reduction", "none") != "none":
        return None
    size, count = math.prod(shape_of(data)), math.prod(shape_of(updates))
    picks = np.arange(size).reshape(shape_of(data))
    if node.op_type == "ScatterND":
        places = list(np.moveaxis(indices, -1, 0))
    else:
        places = list(np.indices(indices.shape))
        places[attribute(node, "axis", 0)] = indices
    picks[tuple(places)] = np.arange(size, size + count).reshape(shape_of(updates))
    both = edit.op("Concat", edit.reshape(data, [size]), edit.reshape(updates, [count]), axis=0)
    return edit.reshape(edit.op("Gather", both, picks.ravel()), shape_of(data))


def _shuffle_of_many_axes(node: ir.Node, edit: Editor) -> ir.Value | None:
    """A Transpose between two reshapes, as in Swin's windows, by moving one axis at a time."""
    turn = made_by(operand(node), "Transpose")
    split = made_by(turn.inputs[0], *RESHAPES) if turn else None
    if turn is None or split is None:
        return None
    sizes = shape_of(split.outputs[0])
    x, order = operand(split), [axis for axis, size in enumerate(sizes) if size > 1]
    wanted = [axis for axis in attribute(turn, "perm", range(len(sizes))[::-1]) if sizes[axis] > 1]
    for place, axis in enumerate(wanted):
        if (found := order.index(axis)) > place:
            parts = order[:place], order[place:found], [axis], order[found + 1 :]
            x = edit.reshape(x, [math.prod(sizes[each] for each in part) for part in parts])
            x = edit.transpose(x, [0, 2, 1, 3])
            order.insert(place, order.pop(found))
    return edit.op("Reshape", x, list(shape_of(node.outputs[0])))


REWRITES: dict[str, Rewrite] = {
    "Acos": lambda node, edit: edit.op("Sub", math.pi / 2, edit.op("Asin", operand(node))),
    "AveragePool": _average_pool,
    "ConvTranspose": _ungrouped,
    "Equal": _equal_booleans,
    "Gather": lambda node, edit: _in_32_bits(node, edit) or _gather_of_rows(node, edit),
    "InstanceNormalization": _on_fewer_axes,
    "Max": _in_pairs,
    "Min": _in_pairs,
    "Mish": lambda node, edit: edit.op(
        "Mul", operand(node), edit.op("Tanh", edit.op("Softplus", operand(node)))
    ),
    "Pow": _power,
    "ReduceL2": _euclidean_length,
    "Resize": _resize_by_matrices,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "Silu": lambda node, edit: edit.op("Mul", operand(node), edit.op("Sigmoid", operand(node))),
    "Softplus": _softplus,
    "Tan": lambda node, edit: edit.op("Div", edit.op("Sin", operand(node)), edit.op("Cos", operand(node))),
    "Transpose": _in_32_bits,
    **dict.fromkeys(FOUR_AXES_ELEMENTWISE | FOUR_AXES_ALONG_ONE, _on_fewer_axes),
    **dict.fromkeys(RESHAPES, _shuffle_of_many_axes),
}
