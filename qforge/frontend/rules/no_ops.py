"""Removing nodes that change nothing, and merging runs of those that only move data."""

import onnx_ir as ir

from qforge.core.editing import Editor, can_become_output, made_only_for_reader
from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.core.op_traits import COMMUTATIVE, RESHAPES
from qforge.core.rewriting import Replacement, rule

_RESHAPING = RESHAPES - {"Identity"}  # which has a rule of its own
_NEUTRAL_OPERANDS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": True, "Or": False}


@rule("Identity", "Sum", any_shape=True)
def remove_identity(node: ir.Node, edit: Editor) -> Replacement:
    """Also removes a Sum of one tensor. The node stays if an output needs it for its name."""
    x = node.inputs[0] if len(node.inputs) == 1 else None
    return x if x and (can_become_output(x) or not node.outputs[0].is_graph_output()) else None


@rule("Cast")
def remove_cast_to_same_type(node: ir.Node, edit: Editor) -> Replacement:
    x = node.inputs[0]
    return x if x and x.dtype == node.outputs[0].dtype else None


@rule(*_RESHAPING, "Expand", "Tile", "Concat", "Split", "Slice", "Pad")
def remove_move_that_moves_nothing(node: ir.Node, edit: Editor) -> Replacement:
    x = node.inputs[0]
    if shape_of(x) != shape_of(node.outputs[0]) or len(node.outputs) > 1:
        return None
    if node.op_type == "Slice" and input_at(node, 4) is not None:
        steps = constant_of(node.inputs[4])
        return x if steps is not None and (steps > 0).all() else None
    if node.op_type == "Pad":
        pads = constant_of(node.inputs[1])
        return x if pads is not None and not pads.any() else None
    return x


@rule(*_NEUTRAL_OPERANDS)
def remove_neutral_operand(node: ir.Node, edit: Editor) -> Replacement:
    a, b = node.inputs
    for x, operand in [(a, b), (b, a)] if node.op_type in COMMUTATIVE else [(a, b)]:
        data = constant_of(operand)
        is_neutral = data is not None and (data == _NEUTRAL_OPERANDS[node.op_type]).all()
        if is_neutral and shape_of(x) == shape_of(node.outputs[0]):
            return x
    return None


@rule("Where")
def remove_decided_choice(node: ir.Node, edit: Editor) -> Replacement:
    condition = constant_of(node.inputs[0])
    if condition is None or condition.any() != condition.all():
        return None
    chosen = node.inputs[1 if condition.all() else 2]
    return chosen if shape_of(chosen) == shape_of(node.outputs[0]) else None


@rule(*_RESHAPING)
def merge_reshapes(node: ir.Node, edit: Editor) -> Replacement:
    first = made_only_for_reader(node.inputs[0], *_RESHAPING)
    if first is None or (x := first.inputs[0]) is None:
        return None
    return edit.reshape(x, shape_of(node.outputs[0]))


@rule("Transpose")
def merge_transposes(node: ir.Node, edit: Editor) -> Replacement:
    perm = _permutation(node)
    first = made_only_for_reader(node.inputs[0], "Transpose")
    if first is None or (x := first.inputs[0]) is None:
        return node.inputs[0] if perm == sorted(perm) else None
    return edit.transpose(x, [_permutation(first)[axis] for axis in perm])


def _permutation(node: ir.Node) -> list[int]:
    return list(attribute(node, "perm", reversed(range(len(shape_of(node.inputs[0]))))))


RULES = [
    remove_identity,
    remove_cast_to_same_type,
    remove_move_that_moves_nothing,
    remove_neutral_operand,
    remove_decided_choice,
    merge_reshapes,
    merge_transposes,
]
