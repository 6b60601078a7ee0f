"""Attention's guard for rows that are masked with -inf throughout, in a form that needs no NaN."""

import math

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, made_by, operand
from qforge.core.graph import attribute, constant_of, shape_of
from qforge.core.op_traits import RESHAPES
from qforge.core.rewriting import Replacement, rule

_MOVES = RESHAPES | {"Expand", "Gather", "Slice", "Tile", "Transpose"}
_ONE = np.ones((), np.float32)


@rule("Where")
def replace_nan_guard(node: ir.Node, edit: Editor) -> Replacement:
    """Where(test, 0, p) becomes p times a factor for each row: 0 if the row is wholly masked, and else 1.

    Torch tests for NaN in p; the standard's Attention, for a row maximum of -inf.
    """
    probabilities = operand(node, 2)
    softmax, test = made_by(probabilities, "Softmax"), made_by(node.inputs[0], "IsNaN", "Equal")
    shape = shape_of(node.outputs[0])
    if not (softmax and test and _tests_for_masked_rows(test, probabilities)):
        return None
    if shape_of(probabilities) != shape:
        return None
    if (unmasked := _unmasked(operand(softmax), edit)) is None:
        return probabilities
    unmasked = edit.reshape(unmasked, (1,) * (len(shape) - len(shape_of(unmasked))) + shape_of(unmasked))
    return edit.op("Mul", probabilities, edit.op("ReduceMax", unmasked, [attribute(softmax, "axis", -1)]))


@rule("Mul")
def remove_idle_guard(node: ir.Node, edit: Editor) -> Replacement:
    """A constant mask, such as a causal one, seldom hides a whole row."""
    probabilities, factors = node.inputs[0], constant_of(node.inputs[1])
    if not made_by(probabilities, "Softmax") or factors is None or (factors != 1).any():
        return None
    return probabilities if shape_of(probabilities) == shape_of(node.outputs[0]) else None


def _tests_for_masked_rows(test: ir.Node, probabilities: ir.Value) -> bool:
    if test.op_type == "IsNaN":
        return test.inputs[0] is probabilities
    bound = constant_of(test.inputs[1])
    return bool(made_by(test.inputs[0], "ReduceMax") and bound is not None and np.isneginf(bound).all())


def _unmasked(value: ir.Value, edit: Editor) -> ir.Value | None:
    """A tensor that broadcasts to `value`: 0 where a constant makes it -inf, and else 1. None for all 1."""
    if (data := constant_of(value)) is not None:
        masked = data == -math.inf
        return edit.constant((~masked).astype(np.float32)) if masked.any() else None
    if (
        node := made_by(value, "Where", "Concat", "Add", "Sub", "Mul", "Div", "Min", "Cast", *_MOVES)
    ) is None:
        return None
    sources = [x for x in (node.inputs[:1] if node.op_type in _MOVES else node.inputs) if x is not None]
    parts = [_unmasked(source, edit) for source in sources]
    if not (found := [part for part in parts if part is not None]):
        return None
    if node.op_type == "Where":
        return edit.op("Where", sources[0], *(part or _ONE for part in parts[1:]))
    if node.op_type in _MOVES | {"Concat"}:
        whole = [
            part
            if part and part.shape == source.shape
            else edit.op("Expand", part or _ONE, [*shape_of(source)])
            for part, source in zip(parts, sources, strict=True)
        ]
        return edit.node(node.op_type, [*whole, *node.inputs[len(whole) :]], dict(node.attributes))[0]
    return found[0] if len(found) == 1 else edit.op("Min", *found)
