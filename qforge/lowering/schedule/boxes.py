"""Boxes of a tensor's elements, and which boxes of its inputs an op needs for one box of its output."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from qforge.runtime.instructions import Region, dense_strides
from qforge.runtime.program import Op

Shape = tuple[int, ...]
Box = tuple[range, ...]


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def extents(box: Box) -> Shape:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def hull(known: Box | None, box: Box) -> Box:
    if known is None or known == box:
        return box
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(known, box, strict=True))


def part_of(region: Region, box: Box, held: Box | None = None) -> Region:
    """Where `box` lies in a region that holds the box `held`, or else the whole tensor."""
    offset = sum(axis.start * stride for axis, stride in zip(box, region.strides, strict=True))
    if held is not None:
        offset -= sum(axis.start * stride for axis, stride in zip(held, region.strides, strict=True))
    address = region.address + offset * region.dtype.itemsize
    return Region(region.memory, address, extents(box), region.strides, region.dtype)


# Seeing the same elements in another shape


def covering_box(box: Box, seen: Shape, real: Shape) -> Box:
    """A box of the shape `real` that holds `box` of the shape `seen`, in a way that strides can reach."""
    if seen == real:
        return box
    covering = list(whole(real))
    for seen_axes, real_axes in _matching_axes(seen, real):
        first = _flat([axis.start for axis in box[seen_axes]], seen[seen_axes])
        last = _flat([axis.stop - 1 for axis in box[seen_axes]], seen[seen_axes])
        for axis, stride in enumerate(dense_strides(real[real_axes]), real_axes.start):
            (low, first), (high, last) = divmod(first, stride), divmod(last, stride)
            covering[axis] = range(low, high + 1)
            if low != high:  # the axes within stay whole
                break
    return tuple(covering)


def viewed_part(region: Region, held: Box, box: Box, seen: Shape, real: Shape) -> Region:
    """Where `box` of the shape `seen` lies in a dense region that holds at least its `covering_box`."""
    if seen == real:
        return part_of(region, box, held)
    strides = [0] * len(seen)
    for seen_axes, real_axes in _matching_axes(seen, real):
        unit = region.strides[real_axes.stop - 1]
        strides[seen_axes] = [stride * unit for stride in dense_strides(seen[seen_axes])]
    first = _flat([axis.start for axis in box], seen)
    corner = [first // stride % size for stride, size in zip(dense_strides(real), real, strict=True)]
    start = part_of(region, tuple(range(index, index + 1) for index in corner), held)
    return start._replace(shape=extents(box), strides=tuple(strides))


def _flat(indices: Sequence[int], shape: Shape) -> int:
    return sum(index * stride for index, stride in zip(indices, dense_strides(shape), strict=True))


@lru_cache(maxsize=1024)
def _matching_axes(a: Shape, b: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of axes that have as many elements in both shapes. Only axes of 1 are left over."""
    runs = []
    i = j = 0
    while i < len(a) and j < len(b):
        a_end, b_end = i + 1, j + 1
        while surplus := math.prod(a[i:a_end]) - math.prod(b[j:b_end]):
            a_end, b_end = a_end + (surplus < 0), b_end + (surplus > 0)
        runs.append((slice(i, a_end), slice(j, b_end)))
        i, j = a_end, b_end
    return runs


# From an op's output to its inputs


class Piece(NamedTuple):
    """The share of an op that one instruction does."""

    box: Box
    """Of the output. It is more than was asked for if the op cannot be cut there."""
    needs: Sequence[Box | None]
    """Of each input; None for one that this piece does without."""
    attributes: dict[str, Any]


def piece_of(op: Op, shapes: Sequence[Shape], out: Shape, wanted: Box) -> Piece:
    """`shapes` are those of the op's inputs."""
    return _RULES[op.kind](op.attributes, shapes, out, wanted)


def _broadcast(box: Box, shape: Shape) -> Box:
    aligned = box[len(box) - len(shape) :]
    return tuple(range(1) if size == 1 else axis for axis, size in zip(aligned, shape, strict=True))


def _with_axis(box: Box, axis: int, indices: range) -> Box:
    return (*box[:axis], indices, *box[axis + 1 :])


def _elementwise(attributes: dict[str, Any], shapes: Sequence[Shape], out: Shape, box: Box) -> Piece:
    return Piece(box, [_broadcast(box, shape) for shape in shapes], attributes)


def _lookup(attributes: dict[str, Any], shapes: Sequence[Shape], out: Shape, box: Box) -> Piece:
    return Piece(box, [box, whole(shapes[1])], attributes)


def _strided(attributes: dict[str, Any], shapes: Sequence[Shape], out: Shape, box: Box) -> Piece:
    """A strided op is a copy. Its source is not a box, and `gathered_region` finds it."""
    return Piece(box, [None], attributes)


def gathered_region(source: Region, op: Op, box: Box) -> Region:
    """What a `strided` op reads of its dense input for this box."""
    start = source.address + op.attributes["start"] * source.dtype.itemsize
    return part_of(source._replace(address=start, strides=tuple(op.attributes["strides"])), box)


def _concat(attributes: dict[str, Any], shapes: Sequence[Shape], out: Shape, box: Box) -> Piece:
    axis, start = attributes["axis"], 0
    needs = []
    for shape in shapes:
        inside = range(max(box[axis].start - start, 0), min(box[axis].stop - start, shape[axis]))
        needs.append(_with_axis(box, axis, inside) if inside else None)
        start += shape[axis]
    return Piece(box, needs, attributes)


def _take(attributes: dict[str, Any], shapes: Sequence[Shape], out: Shape, box: Box) -> Piece:
    axis = attributes["axis"]
    end = axis + len(shapes[1])
    return Piece(box, [(*box[:axis], range(shapes[0][axis]), *box[end:]), box[axis:end]], attributes)


def _indivisible(attributes: dict[str, Any], shapes: Sequence[Shape], out: Shape, box: Box) -> Piece:
    return Piece(whole(out), [whole(shape) for shape in shapes], attributes)


def _along_axis(attributes: dict[str, Any], shapes: Sequence[Shape], out: Shape, box: Box) -> Piece:
    axis = attributes["axis"] % len(out)
    need = _with_axis(box, axis, range(shapes[0][axis]))
    return Piece(_with_axis(box, axis, range(out[axis])), [need], attributes)


def _matmul(attributes: dict[str, Any], shapes: Sequence[Shape], out: Shape, box: Box) -> Piece:
    *batch, rows, columns = box
    depth = range(shapes[0][-1])
    left, right = (*batch, rows, depth), (*batch, columns, depth)
    return Piece(box, list(map(_broadcast, (left, left, right, right), shapes)), attributes)


def _conv(attributes: dict[str, Any], shapes: Sequence[Shape], out: Shape, box: Box) -> Piece:
    x, x_zero, weight, weight_zero = shapes
    channels, per_group = box[1], out[1] // attributes["groups"]
    groups = range(channels.start // per_group, (channels.stop - 1) // per_group + 1)
    if len(groups) > 1:
        channels = range(groups.start * per_group, groups.stop * per_group)
    window, pads = _window(attributes, weight[2:], attributes["spacing"], x, box)
    filters = (channels, *whole(weight[1:]))
    inputs = (box[0], range(groups.start * weight[1], groups.stop * weight[1]), *window)
    needs = [inputs, whole(x_zero), filters, _broadcast(filters, weight_zero)]
    return Piece(_with_axis(box, 1, channels), needs, attributes | {"groups": len(groups), "pads": pads})


def _pool(attributes: dict[str, Any], shapes: Sequence[Shape], out: Shape, box: Box) -> Piece:
    window, pads = _window(attributes, attributes["kernel"], [1] * (len(out) - 2), shapes[0], box)
    return Piece(box, [(*box[:2], *window), whole(shapes[1])], attributes | {"pads": pads})


def _window(
    geometry: dict[str, Any], kernel: Sequence[int], spacing: Sequence[int], x: Shape, box: Box
) -> tuple[list[range], list[int]]:
    """The input's rows and columns under these windows, halo included, and the pads that put them there."""
    window, pads = [], []
    for positions, size, taps, stride, dilation, pad, step in zip(
        box[2:],
        x[2:],
        kernel,
        geometry["strides"],
        geometry["dilations"],
        geometry["pads"],
        spacing,
        strict=True,
    ):
        low = positions.start * stride - pad
        high = (positions.stop - 1) * stride + (taps - 1) * dilation - pad
        first = max(0, min(-(-low // step), size - 1))
        # Windows that see only padding still get one element, which they do not reach.
        window.append(range(first, min(size, max(first, high // step) + 1)))
        pads.append(first * step - low)
    return window, pads


_RULES: dict[str, Callable[[dict[str, Any], Sequence[Shape], Shape, Box], Piece]] = {
    "strided": _strided,
    "concat": _concat,
    "take": _take,
    "scatter": _indivisible,
    "lookup": _lookup,
    "map": _elementwise,
    "requantize": _elementwise,
    "conv": _conv,
    "matmul": _matmul,
    "pool": _pool,
    "reduce": _along_axis,
    "scan": _along_axis,
    "rank": _along_axis,
}
