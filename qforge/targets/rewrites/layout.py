"""Ops that only move data."""

import math

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, operand
from qforge.core.graph import attribute, constant_of, shape_of
from qforge.core.resizing import is_plain_nearest, nearest, resized_axes
from qforge.core.rewriting import Rewrite


def _tile(node: ir.Node, edit: Editor) -> ir.Value:
    x, wanted = operand(node), shape_of(node.outputs[0])
    if shape_of(x) == wanted:
        return edit.op("Reshape", x, list(wanted))
    for axis, size in enumerate(wanted):
        shape = shape_of(x)
        if size != shape[axis]:
            before, rest = math.prod(shape[:axis]), math.prod(shape[axis:])
            copies = edit.op(
                "Expand", edit.reshape(x, [before, 1, rest]), [before, size // shape[axis], rest]
            )
            x = edit.op("Reshape", copies, [*shape[:axis], size, *shape[axis + 1 :]])
    return x


def _pad(node: ir.Node, edit: Editor) -> ir.Value | None:
    x, pads, mode = operand(node), constant_of(operand(node, 1)), attribute(node, "mode", "constant")
    if pads is None or not pads.any() or mode == "constant":
        return None
    for axis, (begin, end) in enumerate(pads.reshape(2, -1).T):
        if begin or end:
            kept = np.arange(max(-begin, 0), shape_of(x)[axis] - max(-end, 0))
            x = edit.op("Gather", x, np.pad(kept, (max(begin, 0), max(end, 0)), mode), axis=axis)
    return x


def _gather(node: ir.Node, edit: Editor) -> ir.Value:
    indices = edit.reshape(operand(node, 1), [math.prod(shape_of(operand(node, 1)))])
    return edit.op("Reshape", edit.like(operand(node), indices), list(shape_of(node.outputs[0])))


def _depth_to_space(node: ir.Node, edit: Editor) -> ir.Value | None:
    if attribute(node, "mode", "DCR") != "CRD":
        return None
    block, (_, _, height, width) = attribute(node, "blocksize"), shape_of(operand(node))
    blocks = edit.op("Reshape", operand(node), [-1, block, block, height, width])
    return edit.op("Reshape", edit.transpose(blocks, [0, 3, 1, 4, 2]), list(shape_of(node.outputs[0])))


def _resize(node: ir.Node, edit: Editor) -> ir.Value | None:
    """The nearest values, picked one axis at a time."""
    if not is_plain_nearest(node):
        return None
    x = operand(node)
    for axis in resized_axes(node):
        x = edit.op("Gather", x, nearest(node, axis), axis=axis.index)
    return x


REWRITES: dict[str, Rewrite] = {
    "DepthToSpace": _depth_to_space,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
    "Tile": _tile,
}
