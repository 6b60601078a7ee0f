"""Ops that only move data."""

import numpy as np
import onnx_ir as ir

from qforge.core.graph import attribute, shape_of
from qforge.core.op_traits import RESHAPES
from qforge.core.resizing import only_repeats
from qforge.targets.gx.cores import LimitBroken
from qforge.targets.gx.translation import Held, Translate, Translation, plain, required


def _reshape(to: Translation, node: ir.Node) -> Held:
    old, new = shape_of(node.inputs[0]), shape_of(node.outputs[0])
    long_old, long_new = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
    if [old[axis] for axis in long_old] != [new[axis] for axis in long_new]:
        return Held(to.emit.reshape(to.tensor(node.inputs[0]), new), plain(len(new)))
    # Only axes of length 1 come or go, so the data can stay in the order that it has.
    x, held = to.as_held(node.inputs[0])
    moved = iter(long_new[long_old.index(axis)] for axis in held if axis in long_old)
    order = tuple(next(moved) if axis in long_new else axis for axis in range(len(new)))
    return Held(to.emit.reshape(x, [new[axis] for axis in order]), order)


def _transpose(to: Translation, node: ir.Node) -> Held:
    x, order = to.as_held(node.inputs[0])
    perm = list(attribute(node, "perm", plain(len(order))[::-1]))
    return Held(x, tuple(perm.index(axis) for axis in order))


def _concat(to: Translation, node: ir.Node) -> Held:
    order = to.order_of(*node.inputs)
    parts = [to.tensor(value, order) for value in node.inputs if 0 not in shape_of(value)]
    return Held(to.emit.concat(parts, order.index(attribute(node, "axis") % len(order))), order)


def _split(to: Translation, node: ir.Node) -> list[Held]:
    x, order = to.as_held(node.inputs[0])
    axis, start, parts = attribute(node, "axis", 0) % len(order), 0, []
    for size in (shape_of(value)[axis] for value in node.outputs):
        parts.append(Held(to.emit.slice(x, order.index(axis), start, size), order))
        start += size
    return parts


def _slice(to: Translation, node: ir.Node) -> Held:
    x, order = to.as_held(node.inputs[0])
    starts = required(node, 1)
    axes, steps = required(node, 3, range(len(starts))), required(node, 4, [1] * len(starts))
    for start, axis, step in zip(starts.tolist(), axes.tolist(), steps.tolist(), strict=True):
        size, count = shape_of(node.inputs[0])[axis], shape_of(node.outputs[0])[axis]
        first = min(max(start + size * (start < 0), 0), size - 1)
        x = to.emit.take(x, order.index(axis % len(order)), first + step * np.arange(count))
    return Held(x, order)


def _gather(to: Translation, node: ir.Node) -> Held:
    indices, x, shape = required(node, 1), to.tensor(node.inputs[0]), shape_of(node.outputs[0])
    axis = attribute(node, "axis", 0) % len(x.shape)
    return Held(
        to.emit.reshape(to.emit.take(x, axis, indices.ravel() % x.shape[axis]), shape), plain(len(shape))
    )


def _pad(to: Translation, node: ir.Node) -> Held:
    x, order = to.as_held(node.inputs[0])
    pads, mode = required(node, 1).reshape(2, -1).T[list(order)].tolist(), attribute(node, "mode", "constant")
    amounts = {axis: (max(before, 0), max(after, 0)) for axis, (before, after) in enumerate(pads)}
    for axis, (before, after) in enumerate(pads):
        kept = np.arange(max(-before, 0), x.shape[axis] - max(-after, 0))
        x = to.emit.take(x, axis, kept if mode == "constant" else np.pad(kept, amounts[axis], mode))
    return Held(to.emit.pad(x, amounts, required(node, 2, 0).item()) if mode == "constant" else x, order)


def _expand(to: Translation, node: ir.Node) -> Held:
    shape = shape_of(node.outputs[0])
    return Held(to.emit.expand(to.tensor(node.inputs[0]), shape), plain(len(shape)))


def _resize(to: Translation, node: ir.Node) -> Held:
    x, order = to.as_held(node.inputs[0])
    wanted = [shape_of(node.outputs[0])[axis] for axis in order]
    if not only_repeats(node):
        raise LimitBroken("resize")
    for axis, size in enumerate(wanted):
        shape = x.shape
        rows = to.emit.reshape(x, (int(np.prod(shape[: axis + 1])), int(np.prod(shape[axis + 1 :]))))
        x = to.emit.reshape(
            to.emit.concat([rows] * (size // shape[axis]), 1), (*shape[:axis], size, *shape[axis + 1 :])
        )
    return Held(x, order)


RULES: dict[str, Translate] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "Concat": _concat,
    "Expand": _expand,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
