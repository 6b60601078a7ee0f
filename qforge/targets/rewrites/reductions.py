"""Reductions and normalizations."""

import math

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, operand
from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.core.rewriting import Rewrite


def _reduce(node: ir.Node, edit: Editor) -> ir.Value | None:
    x, given = operand(node), input_at(node, 1)
    axes = [given] if given is not None and 0 not in shape_of(given) else []
    if attribute(node, "noop_with_empty_axes") and not axes:
        return None

    def over_axes(op_type: str, value: ir.Value) -> ir.Value:
        return edit.op(op_type, value, *axes, keepdims=attribute(node, "keepdims", 1))

    if node.op_type == "ReduceL1":
        return over_axes("ReduceSum", edit.op("Abs", x))
    if node.op_type == "ReduceSumSquare":
        return over_axes("ReduceSum", edit.op("Mul", x, x))
    if attribute(node, "noop_with_empty_axes"):  # it does nothing, since there are axes
        return over_axes(node.op_type, x)
    if x.dtype != ir.DataType.FLOAT:
        return None
    if node.op_type == "ReduceMin":
        return edit.op("Mul", over_axes("ReduceMax", edit.op("Mul", x, -1)), -1)
    if node.op_type == "ReduceSum":
        count = math.prod(shape_of(x)) // math.prod(shape_of(node.outputs[0]))
        return edit.op("Mul", over_axes("ReduceMean", x), count)
    return None


def _last_extreme(node: ir.Node, edit: Editor) -> ir.Value:
    x, axis = operand(node), attribute(node, "axis", 0)
    size = shape_of(x)[axis]
    backwards = edit.op("Gather", x, list(reversed(range(size))), axis=axis)
    return edit.op("Sub", size - 1, edit.like(backwards, select_last_index=0))


def _log_softmax(node: ir.Node, edit: Editor) -> ir.Value:
    """Avoids Log, which no Axera chip lists, by log(eᵃ + eᵇ) = max + softplus(min − max) on halves."""
    x, axis = operand(node), attribute(node, "axis", -1)
    total = x
    while (size := shape_of(total)[axis]) > 1:
        half = size // 2
        a, b = (edit.op("Slice", total, [start], [start + half], [axis]) for start in (0, half))
        larger = edit.op("Max", a, b)
        merged = edit.op("Add", larger, edit.op("Softplus", edit.op("Sub", edit.op("Min", a, b), larger)))
        if size % 2:
            merged = edit.op("Concat", merged, edit.op("Slice", total, [size - 1], [size], [axis]), axis=axis)
        total = merged
    return edit.op("Sub", x, total)


def _as_rows(node: ir.Node, edit: Editor) -> tuple[ir.Value, list[np.ndarray]] | None:
    """The input, and its constant scale and bias, with the normalized axes merged into the last."""
    shape = shape_of(operand(node))
    axis = attribute(node, "axis", -1) % len(shape)
    constants = [constant_of(value) for value in node.inputs[1:] if value is not None]
    if any(data is None or math.prod(data.shape[: axis - len(shape)]) > 1 for data in constants):
        return None
    one_row = (1,) * axis + shape[axis:]
    rows = edit.reshape(operand(node), [*shape[:axis], math.prod(shape[axis:])])
    return rows, [np.broadcast_to(np.asarray(data), one_row).flatten() for data in constants]


def _layer_normalization(node: ir.Node, edit: Editor) -> ir.Value | None:
    if (merged := _as_rows(node, edit)) is None:
        return None
    return edit.reshape(edit.like(merged[0], *merged[1], axis=-1), shape_of(node.outputs[0]))


def _rms_normalization(node: ir.Node, edit: Editor) -> ir.Value | None:
    """[x, −x] has a mean of 0 and x's mean square as its variance. This way no square is ever quantized."""
    if (merged := _as_rows(node, edit)) is None:
        return None
    rows, (scale,) = merged
    mirrored = edit.op("Concat", rows, edit.op("Mul", rows, -1), axis=-1)
    both = edit.op(
        "LayerNormalization", mirrored, np.tile(scale, 2), epsilon=attribute(node, "epsilon", 1e-5)
    )
    return edit.reshape(edit.op("Slice", both, [0], [scale.size], [-1]), shape_of(node.outputs[0]))


def _group_normalization(node: ir.Node, edit: Editor) -> ir.Value:
    shape, groups = shape_of(operand(node)), attribute(node, "num_groups")
    normalized = edit.op(
        "InstanceNormalization",
        edit.op("Reshape", operand(node), [shape[0], groups, -1]),
        np.ones(groups, np.float32),
        np.zeros(groups, np.float32),
        epsilon=attribute(node, "epsilon", 1e-5),
    )
    scale, bias = (
        edit.reshape(operand(node, index), [shape[1]] + [1] * (len(shape) - 2)) for index in (1, 2)
    )
    return edit.op("Add", edit.op("Mul", edit.reshape(normalized, shape), scale), bias)


def _lp_normalization(node: ir.Node, edit: Editor) -> ir.Value | None:
    shape = shape_of(operand(node))
    axis = attribute(node, "axis", -1) % len(shape)
    if axis == len(shape) - 1 and len(shape) != 2:
        return None
    order = [*range(axis), *range(axis + 1, len(shape)), axis]
    moved = edit.transpose(operand(node), order)
    normalized = edit.like(edit.reshape(moved, [1, math.prod(shape) // shape[axis], shape[axis]]), axis=-1)
    return edit.transpose(edit.reshape(normalized, shape_of(moved)), np.argsort(order).tolist())


REWRITES: dict[str, Rewrite] = {
    "ArgMax": _last_extreme,
    "ArgMin": _last_extreme,
    "GroupNormalization": _group_normalization,
    "LayerNormalization": _layer_normalization,
    "LogSoftmax": _log_softmax,
    "LpNormalization": _lp_normalization,
    "RMSNormalization": _rms_normalization,
    **{f"Reduce{kind}": _reduce for kind in ("L1", "L2", "Max", "Mean", "Min", "Sum", "SumSquare")},
}
