"""Convolutions and matrix products, each finished by its formula while the sums are still in the cache.

Most become dot products between rows of int16, which compilers turn into multiply-add instructions
on pairs (pmaddwd, smlal). A panel of input rows is gathered once and met by four filters at a time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qforge.lowering.primitives import Shape, Value, constant, strides_of
from qforge.targets.generic.c.arithmetic import convert, literal
from qforge.targets.generic.c.formulas import Formula, broadcast_strides, element, with_rank
from qforge.targets.generic.c.step import Pointer, Scalar, Step
from qforge.targets.generic.c.syntax import linear, stored_type
from qforge.targets.generic.c.templates import render
from qforge.targets.generic.c.windows import pad_channels

# 4 × 2 sums and their 6 operands fit the 16 vector registers of AVX2.
_TILE_FILTERS, _TILE_ROWS = 4, 2
_LANES = 16  # rows are padded with zeros to whole vectors
_MOST_PANEL_ROWS = 32  # enough to make the widening of the filters cheap

Gather = Callable[[Pointer, str], None]
"""Writes the centred factors of the row with this number."""


@dataclass(frozen=True)
class _Types:
    factor: np.dtype
    total: np.dtype

    @classmethod
    def of(cls, op: Value) -> "_Types":
        """The narrowest in which the factors, less their zero points, and their sums are exact."""
        a, a_zero, b, b_zero = op.inputs
        if op.attributes["bound"] is None:
            return cls(np.dtype(np.float64), np.dtype(np.float64))
        if max(a.dtype.itemsize, b.dtype.itemsize) > 2:  # plain integers, whose sums may wrap
            return cls(np.dtype(np.uint64), np.dtype(np.uint64))
        factor = np.int16 if _fits_int16(a, a_zero) and _fits_int16(b, b_zero) else np.int32
        return cls(np.dtype(factor), np.dtype(np.int32 if op.attributes["bound"] < 2**31 else np.int64))

    def centred(self, step: Step, x: Scalar, zero: Scalar) -> Scalar:
        if zero.text in ("0", "0.0f", "0.0"):
            return convert(step, x, self.factor)
        return Scalar(f"({stored_type(self.factor)})({x} - {zero})", self.factor)


def _fits_int16(x: Value, zero: Value) -> bool:
    return x.dtype.itemsize == 1 or (x.dtype == np.int16 and zero.data is not None and not zero.data.any())


def matmul(step: Step, op: Value, formula: Formula) -> None:
    a, a_zero, b, b_zero = op.inputs
    types, depth = _Types.of(op), a.shape[-1]
    with step.loops(*op.shape[:-2]) as batch:

        def place(shape: Shape, row: str, column: str) -> str:
            return linear([*batch, row, column], broadcast_strides(shape, op.rank))

        def rows_of(x: Value, zero: Value) -> Gather:
            def gather(target: Pointer, row: str) -> None:
                with step.loops(depth) as (k,):
                    offset = element(step, zero, place(zero.shape, row, k))
                    step.store(target, k, types.centred(step, step.read(x)[place(x.shape, row, k)], offset))

            return gather

        def finish(row: str, column: str, total: Scalar) -> None:
            formula.store(step, lambda shape: place(shape, row, column), total)

        _dot_products(step, types, (*op.shape[-2:], depth), rows_of(a, a_zero), rows_of(b, b_zero), finish)


def conv(step: Step, op: Value, formula: Formula) -> None:
    weight, groups = op.inputs[2], op.attributes["groups"]
    filters = weight.shape[0] // groups
    # A panel puts the channels last, and so changes the order of the sum. Floats would notice.
    by_panels = op.attributes["bound"] is not None and weight.data is not None and filters >= _TILE_FILTERS
    with step.loops(op.shape[0], groups) as (sample, group):

        def finish(pixel: str, filter_: str, total: Scalar) -> None:
            channel = linear([group, filter_], [filters, 1])

            def place(shape: Shape) -> str:
                samples, channels, *plane = with_rank(shape, op.rank)
                return linear(
                    [sample, channel, pixel], broadcast_strides((samples, channels, math.prod(plane)), 3)
                )

            formula.store(step, place, total)

        first_plane = linear([sample, group], [groups * weight.shape[1], weight.shape[1]])
        (_conv_by_panels if by_panels else _conv_by_rows)(step, op, first_plane, group, finish)


Finish = Callable[[str, str, Scalar], None]
"""Takes the number of a row or pixel, that of a filter, and their sum."""


def _conv_by_panels(step: Step, op: Value, first_plane: str, group: str, finish: Finish) -> None:
    _, x_zero, weight, weight_zero = op.inputs
    assert weight.data is not None
    _, channels, *kernel = weight.shape
    filters, depth = weight.shape[0] // op.attributes["groups"], math.prod(weight.shape[1:])
    types, zero, positions = _Types.of(op), element(step, x_zero, "0"), op.shape[2:]
    windows = pad_channels(step, op, kernel, first_plane, channels, zero, channels_last=True)
    weights = step.read(constant(np.moveaxis(weight.data, 1, -1)), "weights")

    def gather_patch(target: Pointer, pixel: str) -> None:
        corner = linear(_unravel(pixel, positions), windows.window_strides)
        step.line(f"const ptrdiff_t corner = {corner};")
        patch = (*kernel, channels)
        with step.sweep(patch, strides_of(patch), [*windows.tap_strides, 1]) as (k, tap):
            step.store(target, k, types.centred(step, windows.padded[f"corner + {tap}"], zero))

    def gather_filter(target: Pointer, filter_: str) -> None:
        channel = linear([group, filter_], [filters, 1])
        offset = element(step, weight_zero, channel)
        with step.loops(depth) as (k,):
            step.store(target, k, types.centred(step, weights[linear([channel, k], [depth, 1])], offset))

    _dot_products(step, types, (math.prod(positions), filters, depth), gather_patch, gather_filter, finish)


def _conv_by_rows(step: Step, op: Value, first_plane: str, group: str, finish: Finish) -> None:
    """Adds one weight's share to a whole row of pixels at a time: for depthwise and for float layers."""
    _, x_zero, weight, weight_zero = op.inputs
    _, channels, *kernel = weight.shape
    filters, types, width = weight.shape[0] // op.attributes["groups"], _Types.of(op), op.shape[-1]
    zero = element(step, x_zero, "0")
    windows = pad_channels(
        step, op, kernel, first_plane, channels, literal(0, types.factor),
        prepare=lambda x: types.centred(step, x, zero),
    )  # fmt: skip
    sums = step.scratch("sums", width, types.total)
    with step.loops(filters, *op.shape[2:-1]) as (filter_, *row):
        output = linear([group, filter_], [filters, 1])
        with step.loops(width) as (column,):
            step.store(sums, column, literal(0, types.total))
        with step.loops(channels, *kernel) as (channel, *tap):
            stored = step.read(weight)[linear([output, channel, *tap], strides_of(weight.shape))]
            factor = step.let(types.centred(step, stored, element(step, weight_zero, output)))
            with step.loops(width) as (column,):
                x = windows.at(channel, [*row, column], tap)
                step.line(f"{sums[column]} += {convert(step, factor, types.total)} * {x};")
        with step.loops(width) as (column,):
            finish(linear([*row, column], strides_of(op.shape[2:])), filter_, sums[column])


def _dot_products(
    step: Step, types: _Types, sizes: Sequence[int], gather_row: Gather, gather_filter: Gather, finish: Finish
) -> None:
    """Every row by every filter. `sizes` are how many there are of each, and their length."""
    rows, filters, depth = sizes
    length = _round_up(max(depth, 1), _LANES)
    panel_rows = _round_up(math.ceil(rows / math.ceil(rows / _MOST_PANEL_ROWS)), _TILE_ROWS)
    panel = step.scratch("panel", panel_rows * length, types.factor)
    tile = step.scratch("tile", _TILE_FILTERS * length, types.factor)
    sums = step.scratch("sums", _TILE_FILTERS * panel_rows, types.total)
    name, factor, total = f"dot_{types.factor}_{types.total}", *map(stored_type, (types.factor, types.total))
    blocking = {"filters": _TILE_FILTERS, "rows": _TILE_ROWS, "lanes": _LANES}
    step.helpers[render("dot.c", name=name, factor=factor, total=total, **blocking)] = None

    def fill(target: Pointer, count: int, first: str, end: int, gather: Gather) -> None:
        with step.loops(count) as (i,):
            step.line(f"{factor} *restrict row = {target} + {i} * {length};")
            if depth:
                if end > 1:  # past the end, the last one is repeated, so that no tile reads stale memory
                    step.line(f"const ptrdiff_t source = lesser({first} + {i}, {end - 1});")
                gather(Pointer("row", types.factor), "source" if end > 1 else "0")
            if length > depth:
                step.line(f"memset(row + {depth}, 0, {length - depth} * sizeof *row);")

    with step.block(f"for (ptrdiff_t first_row = 0; first_row < {rows}; first_row += {panel_rows})"):
        fill(panel, panel_rows, "first_row", rows, gather_row)
        step.line(f"const ptrdiff_t rows = lesser({rows} - first_row, {panel_rows});")
        with step.block(f"for (ptrdiff_t first = 0; first < {filters}; first += {_TILE_FILTERS})"):
            fill(tile, _TILE_FILTERS, "first", filters, gather_filter)
            step.line(f"{name}(sums, {panel_rows}, tile, panel, rows, {length // _LANES});")
            with step.loops(f"lesser({filters} - first, {_TILE_FILTERS})", "rows") as (filter_, row):
                finish(f"first_row + {row}", f"first + {filter_}", sums[f"{filter_} * {panel_rows} + {row}"])


def _unravel(index: str, shape: Shape) -> list[str]:
    return [f"{index} / {stride} % {size}" for size, stride in zip(shape, strides_of(shape), strict=True)]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
