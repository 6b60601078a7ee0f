"""Ops that rearrange a tensor in a way known before it runs."""

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from qforge.core.graph import attribute, input_at
from qforge.engine.ops import layout
from qforge.engine.ops.registry import Kernel, Unsupported, register_function, register_op
from qforge.engine.ops.static import Table, choice, constant_input, scalar_of, static_shape

register_function("Identity", lambda x: x)


@register_op("Flatten")
@register_op("Reshape")
@register_op("Squeeze")
@register_op("Unsqueeze")
def reshape(node: ir.Node) -> Kernel:
    shape = static_shape(node.outputs[0])
    return lambda x, *_: x.reshape(shape)


@register_op("Expand")
def expand(node: ir.Node) -> Kernel:
    shape = static_shape(node.outputs[0])
    return lambda x, _: x.expand(shape)


@register_op("Tile")
def tile(node: ir.Node) -> Kernel:
    repeats = constant_input(node, 1, "repeats") or []
    return lambda x, _: x.repeat(repeats)


@register_op("Transpose")
def transpose(node: ir.Node) -> Kernel:
    order = tuple(attribute(node, "perm") or reversed(range(len(static_shape(node.inputs[0])))))
    return lambda x: x.permute(order)


@register_op("Concat")
def concat(node: ir.Node) -> Kernel:
    axis = attribute(node, "axis")
    return lambda *parts: layout.concat(parts, axis)


@register_op("Split")
def split(node: ir.Node) -> Kernel:
    axis = attribute(node, "axis", 0)
    sizes = [static_shape(part)[axis] for part in node.outputs]
    if len(sizes) == 1:
        return lambda x, *_: x
    return lambda x, *_: tuple(x.split(sizes, axis))


@register_op("Slice")
def slice_(node: ir.Node) -> Kernel:
    shape = static_shape(node.inputs[0])
    starts, ends = constant_input(node, 1, "starts") or [], constant_input(node, 2, "ends") or []
    axes = constant_input(node, 3, "axes") or range(len(starts))
    steps = constant_input(node, 4, "steps") or [1] * len(starts)

    # torch has no negative steps: take the same elements forwards, then flip them.
    forwards, flipped = [slice(None)] * len(shape), []
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        taken = range(shape[axis])[max(start, -shape[axis]) : end : step]
        if step < 0:
            taken = taken[::-1]
            flipped.append(axis)
        forwards[axis] = slice(taken[0], taken[-1] + 1, taken.step) if taken else slice(0, 0)
    index = tuple(forwards)
    return lambda x, *_: x[index].flip(flipped) if flipped else x[index]


@register_op("Pad")
def pad(node: ir.Node) -> Kernel:
    mode = choice(node, "mode", "constant", ("constant", "reflect", "edge", "wrap"))
    shape = static_shape(node.inputs[0])
    amounts = constant_input(node, 1, "pads") or []
    begins, ends = [0] * len(shape), [0] * len(shape)
    for i, axis in enumerate(constant_input(node, 3, "axes") or range(len(shape))):
        begins[axis], ends[axis] = amounts[i], amounts[len(amounts) // 2 + i]
    if mode != "constant":
        return _pad_with_own_elements(shape, begins, ends, mode)

    margins, crops = np.maximum([begins, ends], 0).tolist(), np.minimum([begins, ends], 0).tolist()
    any_crop = min(begins + ends, default=0) < 0

    def surround(x: Tensor, number: float) -> Tensor:
        x = layout.pad(x, margins[0], margins[1], number)  # first: a crop may reach into the other margin
        return layout.pad(x, crops[0], crops[1]) if any_crop else x

    filler = input_at(node, 2)
    number = 0 if filler is None or 0 in static_shape(filler) else scalar_of(filler)
    if number is not None:
        return lambda x, *_: surround(x, number)

    def pad_with_tensor(x: Tensor, _pads: Tensor, value: Tensor, *_: Tensor) -> Tensor:
        inside = surround(torch.ones_like(x, dtype=torch.bool), False)
        return torch.where(inside, surround(x, 0), value.reshape(()))

    return pad_with_tensor


def _pad_with_own_elements(shape: tuple[int, ...], begins: list[int], ends: list[int], mode: str) -> Kernel:
    """By index, since F.pad handles only the last three axes and margins narrower than the tensor."""
    sources = {}
    for axis, (size, begin, end) in enumerate(zip(shape, begins, ends, strict=True)):
        if begin or end:
            kept = np.arange(max(-begin, 0), size + min(end, 0))
            if not kept.size:
                raise Unsupported(f"mode={mode} has no elements to repeat on axis {axis}")
            sources[axis] = Table(np.pad(kept, (max(begin, 0), max(end, 0)), mode))  # type: ignore[call-overload]

    def padded(x: Tensor, *_: Tensor | None) -> Tensor:
        for axis, source in sources.items():
            x = x.index_select(axis, source.beside(x))
        return x

    return padded


@register_op("DepthToSpace")
def depth_to_space(node: ir.Node) -> Kernel:
    block = attribute(node, "blocksize")
    if choice(node, "mode", "DCR", ("DCR", "CRD")) == "CRD":
        return lambda x: F.pixel_shuffle(x, block)
    shape = static_shape(node.outputs[0])
    return lambda x: x.unflatten(1, (block, block, -1)).permute(0, 3, 4, 1, 5, 2).reshape(shape)


@register_op("SpaceToDepth")
def space_to_depth(node: ir.Node) -> Kernel:
    block = attribute(node, "blocksize")
    n, channels, _, _ = static_shape(node.inputs[0])
    shape = static_shape(node.outputs[0])
    blocks = (n, channels, shape[2], block, shape[3], block)
    return lambda x: x.reshape(blocks).permute(0, 3, 5, 1, 2, 4).reshape(shape)


@register_op("Trilu")
def triangle(node: ir.Node) -> Kernel:
    (diagonal,) = constant_input(node, 1, "k") or [0]
    keep = torch.triu if attribute(node, "upper", 1) else torch.tril
    return lambda x, *_: keep(x, diagonal)
