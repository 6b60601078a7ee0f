"""Ops that rearrange elements in a way that is known at build time."""

from itertools import accumulate, pairwise

import numpy as np

from qforge.core.graph import shape_of
from qforge.core.op_traits import RESHAPES
from qforge.lowering.fixed_point import Result, on_common_grid, on_grid
from qforge.lowering.primitives import (
    Value,
    concat,
    constant,
    cut,
    expand,
    strided,
    strides_of,
    take,
    transpose,
    view,
    where,
    with_size,
)
from qforge.lowering.rules import Method, Site, rule


@rule(" ".join(RESHAPES), Method.MOVEMENT)
def same_elements(site: Site) -> Result:
    return site[0]


@rule("Transpose", Method.MOVEMENT)
def permute(site: Site) -> Result:
    return transpose(site[0], site.attribute("perm", range(site[0].rank)[::-1]))


@rule("Expand", Method.MOVEMENT)
def broadcast(site: Site) -> Result:
    return expand(site[0], site.shape)


@rule("Tile", Method.MOVEMENT, constants=[1])
def tile(site: Site) -> Result:
    x = site[0]
    shape = [size for pair in zip(site.constant(1, []), x.shape, strict=True) for size in pair]
    return strided(x, shape, [step for stride in strides_of(x.shape) for step in (0, stride)])


@rule("Concat", Method.MOVEMENT)
def join(site: Site) -> Result:
    parts = [part for part in site.inputs() if part.size] or [site[0]]
    return concat(on_common_grid(parts, site.grid), site.attribute("axis"))


@rule("Split", Method.MOVEMENT, outputs=None)
def split(site: Site) -> list[Result]:
    axis = site.attribute("axis", 0)
    edges = accumulate((shape_of(output)[axis] for output in site.node.outputs), initial=0)
    return [cut(site[0], {axis: range(start, end)}) for start, end in pairwise(edges)]


@rule("Slice", Method.MOVEMENT, constants=[1, 3, 4])
def slice_(site: Site) -> Result:
    x, starts = site[0], site.constant(1, [])
    axes, steps = site.constant(3, range(len(starts))), site.constant(4, [1] * len(starts))
    ranges = {}
    for axis, start, step in zip(axes, starts, steps, strict=True):
        size = x.shape[axis]
        start = min(max(start + size if start < 0 else start, 0), size - 1)
        ranges[axis] = range(start, start + step * site.shape[axis], step)
    return cut(x, ranges)


@rule("DepthToSpace", Method.MOVEMENT)
def depth_to_space(site: Site) -> Result:
    x, block = site[0], site.attribute("blocksize")
    batch, _, height, width = x.shape
    if site.attribute("mode", "DCR") == "DCR":
        return transpose(view(x, (batch, block, block, site.shape[1], height, width)), (0, 3, 4, 1, 5, 2))
    return transpose(view(x, (batch, site.shape[1], block, block, height, width)), (0, 1, 4, 2, 5, 3))


@rule("SpaceToDepth", Method.MOVEMENT)
def space_to_depth(site: Site) -> Result:
    x, block = site[0], site.attribute("blocksize")
    return transpose(view(x, (*x.shape[:2], site.shape[2], block, site.shape[3], block)), (0, 3, 5, 1, 2, 4))


@rule("Pad", Method.MOVEMENT, constants=[1, 3])
def pad(site: Site) -> Result:
    x, pads, mode = site[0], site.constant(1, []), site.attribute("mode", "constant")
    axes = site.constant(3, range(x.rank))
    margins = list(zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True))
    if mode != "constant":
        for axis, before, after in margins:
            kept = np.arange(max(0, -before), x.shape[axis] - max(0, -after))
            if before or after:
                x = take(x, np.pad(kept, (max(0, before), max(0, after)), mode), axis)
        return x
    x, fill = with_filler(x, view(site[2], ()) if site.has(2) else 0, site)
    for axis, before, after in margins:
        head, tail = (expand(fill, with_size(x.shape, axis, max(0, size))) for size in (before, after))
        x = concat([head, x, tail], axis)
        x = cut(x, {axis: range(max(0, -before), x.shape[axis] - max(0, -after))})
    return x


@rule("Trilu", Method.MOVEMENT, constants=[1])
def triangle(site: Site) -> Result:
    rows, columns = np.indices(site.shape[-2:])
    above = columns - rows - site.constant(1, 0)
    return where(
        constant(above >= 0 if site.attribute("upper", 1) else above <= 0), *with_filler(site[0], 0, site)
    )


def with_filler(x: Value, filler: Value | float, site: Site) -> list[Value]:
    """x and a value to put beside its elements, on one grid. Zero is on every grid: the zero point."""
    if isinstance(filler, Value):
        return on_common_grid([x, filler], site.grid)
    if x.grid is None:
        return [x, constant(filler, x.dtype)]
    filled = constant(filler, np.float32)
    return on_common_grid([x, filled if filler else on_grid(filled, x.grid)], site.grid)
