"""Ops that only move data."""

import math

import numpy as np
import onnx_ir as ir

from qforge.core.graph import attribute, constant_of, shape_of
from qforge.targets.rewrites.writer import Rewrite, Writer, operand


def _tile(op: Writer, node: ir.Node) -> ir.Value:
    x, wanted = operand(node), shape_of(node.outputs[0])
    if shape_of(x) == wanted:
        return op("Reshape", x, list(wanted))
    for axis, size in enumerate(wanted):
        shape = shape_of(x)
        if size != shape[axis]:
            before, rest = math.prod(shape[:axis]), math.prod(shape[axis:])
            copies = op("Expand", op.reshape(x, [before, 1, rest]), [before, size // shape[axis], rest])
            x = op("Reshape", copies, [*shape[:axis], size, *shape[axis + 1 :]])
    return x


def _pad(op: Writer, node: ir.Node) -> ir.Value | None:
    x, pads, mode = operand(node), constant_of(operand(node, 1)), attribute(node, "mode", "constant")
    if pads is None or not pads.any() or mode == "constant":
        return None
    for axis, (begin, end) in enumerate(pads.reshape(2, -1).T):
        if begin or end:
            kept = np.arange(max(-begin, 0), shape_of(x)[axis] - max(-end, 0))
            x = op("Gather", x, np.pad(kept, (max(begin, 0), max(end, 0)), mode), axis=axis)
    return x


def _gather(op: Writer, node: ir.Node) -> ir.Value:
    indices = op.reshape(operand(node, 1), [math.prod(shape_of(operand(node, 1)))])
    return op("Reshape", op.like(operand(node), indices), list(shape_of(node.outputs[0])))


def _depth_to_space(op: Writer, node: ir.Node) -> ir.Value | None:
    if attribute(node, "mode", "DCR") != "CRD":
        return None
    block, (_, _, height, width) = attribute(node, "blocksize"), shape_of(operand(node))
    blocks = op("Reshape", operand(node), [-1, block, block, height, width])
    return op("Reshape", op.transpose(blocks, [0, 3, 1, 4, 2]), list(shape_of(node.outputs[0])))


REWRITES: dict[str, Rewrite] = {
    "DepthToSpace": _depth_to_space,
    "Gather": _gather,
    "Pad": _pad,
    "Tile": _tile,
}
