"""Branches and sequences that constants and static shapes decide ahead of time."""

from itertools import pairwise

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, integers, made_by
from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.core.inference import is_static
from qforge.core.rewriting import Replacement, rule


@rule("If", any_shape=True)
def inline_taken_branch(node: ir.Node, edit: Editor) -> Replacement:
    condition = constant_of(node.inputs[0])
    if condition is None:
        return None
    return edit.adopt(attribute(node, "then_branch" if condition.item() else "else_branch"))


@rule("SequenceAt", any_shape=True)
def pick_from_sequence(node: ir.Node, edit: Editor) -> Replacement:
    """Torch exports `split`, `chunk` and `unbind` as SplitToSequence and SequenceAt."""
    sequence, position = node.inputs[0], constant_of(node.inputs[1])
    if position is None:
        return None
    index = int(position.item())
    if (items := _items_of(sequence)) and -len(items) <= index < len(items):
        return items[index]
    split = made_by(sequence, "SplitToSequence")
    bounds = _bounds_of(split) if split else []
    if split is None or not -len(bounds) <= index < len(bounds):
        return None
    start, end = bounds[index]
    axes = integers([attribute(split, "axis", 0)])
    piece = edit.op("Slice", split.inputs[0], integers([start]), integers([end]), axes)
    keeps_axis = input_at(split, 1) is not None or attribute(split, "keepdims", 1)
    return piece if keeps_axis else edit.op("Squeeze", piece, axes)


@rule("ConcatFromSequence", any_shape=True)
def concatenate_sequence(node: ir.Node, edit: Editor) -> Replacement:
    items, axis = _items_of(node.inputs[0]), attribute(node, "axis")
    if not items:
        return None
    if attribute(node, "new_axis", 0):
        items = [edit.op("Unsqueeze", item, integers([axis])) for item in items]
    return edit.op("Concat", *items, axis=axis)


def _items_of(sequence: ir.Value | None) -> list[ir.Value | None] | None:
    """The tensors of a sequence that is written out or appended to; None for any other."""
    appended: list[ir.Value | None] = []
    while (insert := made_by(sequence, "SequenceInsert")) and input_at(insert, 2) is None:
        sequence = insert.inputs[0]
        appended.insert(0, insert.inputs[1])
    start = made_by(sequence, "SequenceConstruct", "SequenceEmpty")
    return None if start is None else [*start.inputs, *appended]


def _bounds_of(split: ir.Node) -> list[tuple[int, int]]:
    x = split.inputs[0]
    sizes = np.array(1) if input_at(split, 1) is None else constant_of(split.inputs[1])
    if x is None or not is_static(x) or sizes is None:
        return []
    length = shape_of(x)[attribute(split, "axis", 0)]
    edges = [0, *np.cumsum(sizes).tolist()] if sizes.ndim else [*range(0, length, int(sizes)), length]
    return list(pairwise(edges))


RULES = [inline_taken_branch, pick_from_sequence, concatenate_sequence]
