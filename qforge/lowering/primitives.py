"""Expressions over the runtime's primitives, in which the lowering rules are written.

Nothing here touches a program: a `Value` only remembers how it is computed. An op on constants is
run at once by the simulator's own kernel, which is also how tables and quantized constants are made.
"""

import itertools
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qforge.core.plan import Grid
from qforge.core.walking import reachable
from qforge.runtime.kernels import execute
from qforge.runtime.program import Tensor

Shape = tuple[int, ...]
_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Value:
    """A tensor of the future program. Arithmetic acts on stored numbers: widen or dequantize codes first."""

    shape: Shape
    dtype: np.dtype
    grid: Grid | None = None
    """Set if it holds codes."""
    data: np.ndarray | None = None
    """Set if it is a constant."""
    kind: str | None = None
    inputs: tuple["Value", ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    serial: int = field(default_factory=lambda: next(_serials))
    """Grows with time, so sorting by it gives an order of execution."""

    __array_ufunc__ = None  # makes `array * value` ours to compute, not NumPy's

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def tensor(self) -> Tensor:
        if self.grid is None:
            return Tensor(self.shape, self.dtype)
        return Tensor(self.shape, self.dtype, float(self.grid.scale), int(self.grid.zero_point))

    def __add__(self, other: "Operand") -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return apply("subtract", self, other)

    def __rsub__(self, other: "Operand") -> "Value":
        return apply("subtract", other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return apply("divide", self, other)

    def __rtruediv__(self, other: "Operand") -> "Value":
        return apply("divide", other, self)

    def __neg__(self) -> "Value":
        return apply("negate", self)

    def __lt__(self, other: "Value | float") -> "Value":
        return apply("less", self, other, dtype=bool)

    def __gt__(self, other: "Value | float") -> "Value":
        return apply("less", other, self, dtype=bool)

    def __and__(self, other: "Operand") -> "Value":
        return apply("and", self, other)

    def __or__(self, other: "Operand") -> "Value":
        return apply("or", self, other)

    def __invert__(self) -> "Value":
        return apply("not", self)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Value | np.ndarray | float


def constant(data: ArrayLike, dtype: DTypeLike | None = None, grid: Grid | None = None) -> Value:
    array = np.asarray(data, dtype)
    return Value(array.shape, array.dtype, grid, array)


def emit(
    kind: str,
    inputs: Sequence[Value],
    shape: Sequence[int],
    dtype: DTypeLike,
    grid: Grid | None = None,
    **attributes: Any,
) -> Value:
    value = Value(tuple(map(int, shape)), np.dtype(dtype), grid, None, kind, tuple(inputs), attributes)
    known = [each.data for each in inputs if each.data is not None]
    if len(known) < len(inputs):
        return value
    return constant(execute(kind, value.tensor, known, attributes), grid=grid)


def upstream(ends: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    """`ends` and all that they are computed from, short of `stop`, in order of execution."""
    found = reachable(ends, lambda value: () if value in stop else value.inputs)
    return sorted((value for value in found if value not in stop), key=lambda value: value.serial)


def integer_type(peak: ArrayLike) -> np.dtype:
    """int32 where that provably holds numbers up to `peak`, else int64."""
    return np.dtype(np.int32 if np.max(peak, initial=0) < 2**31 else np.int64)


# Element by element


def apply(
    function: str, *operands: Operand, dtype: DTypeLike | None = None, grid: Grid | None = None
) -> Value:
    """One of the runtime's elementwise functions. Plain numbers take the type of the other operands."""
    values = _alike(operands)
    shape = np.broadcast_shapes(*(value.shape for value in values))
    return emit("map", values, shape, values[0].dtype if dtype is None else dtype, grid, function=function)


def cast(x: Value, dtype: DTypeLike, grid: Grid | None = None) -> Value:
    return x if (x.dtype, x.grid) == (dtype, grid) else apply("copy", x, dtype=dtype, grid=grid)


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    chosen, other = _alike((yes, no))
    return apply("where", condition, chosen, other, dtype=chosen.dtype, grid=chosen.grid)


def equal(a: Operand, b: Operand) -> Value:
    return apply("equal", a, b, dtype=bool)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return apply("min", apply("max", x, low), high)


def _alike(operands: Sequence[Operand]) -> list[Value]:
    dtype = next((each.dtype for each in operands if isinstance(each, Value)), np.float32)
    return [each if isinstance(each, Value) else constant(each, dtype) for each in operands]


# Moving data. The result stays on the grid of the input.


def view(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else emit("view", [x], shape, x.dtype, x.grid)


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def strided(x: Value, shape: Sequence[int], strides: Sequence[int], start: int = 0) -> Value:
    in_order = all(size == 1 or a == b for size, a, b in zip(shape, strides, strides_of(shape), strict=True))
    if in_order and math.prod(shape) == x.size:
        return view(x, shape)
    return emit("strided", [x], shape, x.dtype, x.grid, start=int(start), strides=list(map(int, strides)))


def transpose(x: Value, order: Sequence[int]) -> Value:
    strides = strides_of(x.shape)
    return strided(x, [x.shape[axis] for axis in order], [strides[axis] for axis in order])


def expand(x: Value, shape: Sequence[int]) -> Value:
    own = (1,) * (len(shape) - x.rank) + x.shape
    return strided(x, shape, [step * (size != 1) for size, step in zip(own, strides_of(own), strict=True)])


def cut(x: Value, ranges: dict[int, range]) -> Value:
    """Keeps, of each axis that is named, the indices in its range."""
    shape, strides, start = list(x.shape), strides_of(x.shape), 0
    for axis, kept in ranges.items():
        start += kept.start * strides[axis]
        shape[axis] = len(kept)
        strides[axis] *= kept.step if len(kept) > 1 else 1
    return strided(x, shape, strides, start)


def flip(x: Value, *axes: int) -> Value:
    return cut(x, {axis: range(x.shape[axis])[::-1] for axis in axes})


def concat(parts: Sequence[Value], axis: int) -> Value:
    first, *others = parts = [part for part in parts if part.shape[axis]] or parts[:1]
    shape = with_size(first.shape, axis, sum(part.shape[axis] for part in parts))
    return emit("concat", parts, shape, first.dtype, first.grid, axis=axis % first.rank) if others else first


def take(x: Value, indices: Value | np.ndarray, axis: int = 0) -> Value:
    if not isinstance(indices, Value):
        indices = constant(indices, integer_type(x.shape[axis]))
    axis %= x.rank
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    return emit("take", [x, indices], shape, x.dtype, x.grid, axis=axis)


def lookup(codes: Value, table: Value, first: int) -> Value:
    return emit("lookup", [codes, table], codes.shape, table.dtype, table.grid, first=first)


# Folding


def reduce(function: str, x: Value, axes: Sequence[int], dtype: DTypeLike | None = None) -> Value:
    """Folds `axes`, which stay with size 1. A maximum or minimum stays on its grid."""
    axes = sorted(axis % x.rank for axis in axes)
    if not axes:
        return x if dtype is None else cast(x, dtype)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    before = [axis for axis in range(axes[-1]) if axis not in axes]
    x = transpose(x, [*before, *axes, *range(axes[-1] + 1, x.rank)])
    axis, end = len(before), len(before) + len(axes)
    x = view(x, (*x.shape[:axis], math.prod(x.shape[axis:end]), *x.shape[end:]))
    grid = x.grid if function in ("max", "min") else None
    dtype = x.dtype if dtype is None else dtype
    return view(
        emit("reduce", [x], with_size(x.shape, axis, 1), dtype, grid, function=function, axis=axis), shape
    )


def rank(x: Value, axis: int, count: int, largest: bool) -> Value:
    return emit("rank", [x], with_size(x.shape, axis, count), np.int64, axis=axis % x.rank, largest=largest)


def with_size(shape: Sequence[int], axis: int, size: int) -> Shape:
    changed = list(shape)
    changed[axis] = size
    return tuple(changed)


def along(axis: int, rank: int) -> Shape:
    """The shape that lays a vector along `axis` when it is broadcast to `rank` dimensions."""
    return with_size([1] * rank, axis, -1)
