"""Array operations, each written with what the core has and in the forms that gxnpuc accepts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qforge.targets.gx.cores import Core, LimitBroken
from qforge.targets.gx.graphdef import INT32, GraphDef, Tensor

Operand = Tensor | np.ndarray | float

_MASKS = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)


class Emitter(GraphDef):
    def __init__(self, core: Core) -> None:
        super().__init__()
        self.core = core
        self._reshaped: dict[Tensor, Tensor] = {}

    def op(self, op: str, inputs: Sequence[Tensor], result: Sequence[int], **attributes: Any) -> Tensor:
        if op not in self.core.ops:
            raise LimitBroken("listed-op", f"it needs {op}")
        return self.add(op, inputs, result, **attributes)

    def unary(self, op: str, x: Tensor) -> Tensor:
        return self.op(op, [x], x.shape)

    def binary(self, op: str, left: Operand, right: Operand) -> Tensor:
        """Broadcasts as NumPy does. gxnpuc wants the left side whole, and on APUS at most a row beside it."""
        shape = np.broadcast_shapes(_shape(left), _shape(right))
        if op in ("Add", "Mul") and (_shape(left) != shape or not isinstance(left, Tensor)):
            left, right = right, left
        row = (1,) * (len(shape) - 1) + shape[-1:]
        narrow = _shape(right)
        if np.broadcast_shapes(narrow, row) == row and (self.core.is_integer or math.prod(narrow) > 1):
            narrow = shape[-1:]
            right = self.reshape(right, right.shape[-1:]) if isinstance(right, Tensor) else np.ravel(right)
        elif self.core.is_integer or math.prod(narrow) > 1:
            narrow = shape
        return self.op(op, [self.expand(left, shape), self.expand(right, narrow)], shape)

    def expand(self, x: Operand, shape: tuple[int, ...]) -> Tensor:
        if not isinstance(x, Tensor):
            return self.constant(np.broadcast_to(x, shape))
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        for axis, size in enumerate(shape):
            x = self.concat([x] * (size // x.shape[axis]), axis)
        return x

    def maximum(self, x: Tensor, other: Operand) -> Tensor:
        return self.binary("Add", self.unary("Relu", self.binary("Sub", x, other)), other)

    def minimum(self, x: Tensor, other: Operand) -> Tensor:
        return self.binary("Sub", x, self.unary("Relu", self.binary("Sub", x, other)))

    def reduce(self, op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Keeps the axes. Neighbouring ones are merged, and reduced in one step."""
        left = sorted(axis for axis in axes if x.shape[axis] > 1)
        while left:
            first = last = left.pop(0)
            while left and left[0] == last + 1:
                last = left.pop(0)
            before, after = x.shape[:first], x.shape[last + 1 :]
            rows = self.reshape(
                x, (math.prod(before), math.prod(x.shape[first : last + 1]), math.prod(after))
            )
            kept = (rows.shape[0], 1, rows.shape[2])
            reduced = self.op(op, [rows, self.integers([1])], kept, Tidx=INT32, keep_dims=True)
            x = self.reshape(reduced, before + (1,) * (last + 1 - first) + after)
        return x

    def source_of(self, x: Tensor) -> Tensor:
        """The tensor of which `x` is only another shape."""
        return self._reshaped.get(x, x)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        source = self.source_of(x)
        if tuple(shape) in (x.shape, source.shape):
            return x if tuple(shape) == x.shape else source
        result = self.op("Reshape", [source, self.integers(shape)], shape, Tshape=INT32)
        self._reshaped[result] = source
        return result

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        """As a series of transposes of stacked matrices, each of which brings one more axis to its place."""
        wanted = [axis for axis in perm if x.shape[axis] > 1]
        order, moved = sorted(wanted), x
        for place, axis in enumerate(wanted):
            if (found := order.index(axis)) != place:
                parts = order[:place], order[place:found], order[found:]
                count, rows, columns = (math.prod(x.shape[n] for n in part) for part in parts)
                stack = self.reshape(moved, (count, rows, columns))
                moved = self.concat([self._swap(some) for some in self.batches(stack)], 0)
                order = parts[0] + parts[2] + parts[1]
        return self.reshape(moved, [x.shape[axis] for axis in perm])

    def _swap(self, stack: Tensor) -> Tensor:
        count, rows, columns = stack.shape
        leading, perm = ((count,), [0, 2, 1]) if count > 1 else ((), [1, 0])
        inputs = [self.reshape(stack, (*leading, rows, columns)), self.integers(perm)]
        swapped = self.op("Transpose", inputs, (*leading, columns, rows), Tperm=INT32)
        return self.reshape(swapped, (count, columns, rows))

    def batches(self, x: Tensor) -> list[Tensor]:
        """`x`, cut along its first axis into the largest pieces that the core takes at once."""
        size, most = x.shape[0], self.core.largest_batch
        return [self.slice(x, 0, start, min(most, size - start)) for start in range(0, size, most)]

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = _resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.op("ConcatV2", [*parts, self.integers(axis)], shape, N=len(parts), Tidx=INT32)

    def slice(self, x: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
        """gxnpuc slices with a step of 1 only, so a larger step becomes an axis of its own."""
        shape = _resized(x.shape, axis, count)
        if shape == x.shape:
            return x
        if step > 1 and count > 1:
            span = self.pad(self.slice(x, axis, start, (count - 1) * step + 1), {axis: (0, step - 1)})
            groups = self.reshape(span, (math.prod(shape[: axis + 1]), step * math.prod(shape[axis + 1 :])))
            return self.reshape(self.slice(groups, 1, 0, groups.shape[1] // step), shape)
        ones = (1,) * len(shape)
        bounds = _resized((0,) * len(shape), axis, start), _resized(x.shape, axis, start + count), ones
        return self.op("StridedSlice", [x, *map(self.integers, bounds)], shape, Index=INT32, **_MASKS)

    def take(self, x: Tensor, axis: int, indices: Sequence[int] | np.ndarray) -> Tensor:
        positions = np.asarray(indices)
        steps = np.diff(positions)
        if len(set(steps)) == 1 and steps[0] > 0:
            return self.slice(x, axis, int(positions[0]), len(positions), int(steps[0]))
        runs = np.split(positions, np.flatnonzero(steps != 1) + 1)
        return self.concat([self.slice(x, axis, int(run[0]), len(run)) for run in runs], axis)

    def pad(self, x: Tensor, amounts: dict[int, tuple[int, int]], fill: float = 0.0) -> Tensor:
        amounts = {axis: amount for axis, amount in amounts.items() if any(amount)}
        if amounts and "Pad" in self.core.ops and len(x.shape) == 4 and amounts.keys() <= {1, 2} and not fill:
            table = np.array([amounts.get(axis, (0, 0)) for axis in range(4)])
            return self.op("Pad", [x, self.integers(table)], x.shape + table.sum(1), Tpaddings=INT32)
        for axis, amount in amounts.items():
            before, after = (
                [self.constant(np.full(_resized(x.shape, axis, size), fill))] if size else []
                for size in amount
            )
            x = self.concat([*before, x, *after], axis)
        return x


def _shape(x: Operand) -> tuple[int, ...]:
    return x.shape if isinstance(x, Tensor) else np.shape(x)


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], int(size), *shape[axis + 1 :])
