"""One C function, written line by line. It reaches all memory through its parameters."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from qforge.lowering.primitives import Value
from qforge.targets.generic.c.syntax import linear, stored_type, variable_type


@dataclass(frozen=True)
class Scalar:
    """A C expression, and the NumPy type whose rules it follows."""

    text: str
    dtype: np.dtype

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Pointer:
    name: str
    dtype: np.dtype

    def __str__(self) -> str:
        return self.name

    def __getitem__(self, index: str) -> Scalar:
        element = f"{self.name}[{index}]"
        return Scalar(f"half_value({element})" if self.dtype == np.float16 else element, self.dtype)


class Step:
    """One C function, which computes `result` under the name `out`."""

    def __init__(self, result: Value) -> None:
        self.result = result
        self.out = Pointer("out", result.dtype)
        self.arguments: dict[Value, Pointer] = {result: self.out}
        self.helpers: dict[str, None] = {}
        """The definitions of the functions that it calls, as an ordered set."""
        self.can_fail = False
        self._written = {result}
        self._lines: list[str] = []
        self._depth = 1
        self._variables = itertools.count()
        self._counters = itertools.count()

    def read(self, value: Value, name: str | None = None) -> Pointer:
        return self.arguments.setdefault(value, Pointer(name or f"in{len(self.arguments)}", value.dtype))

    def scratch(self, name: str, size: int, dtype: DTypeLike) -> Pointer:
        """Memory in the arena that lives for this step alone."""
        value = Value((size,), np.dtype(dtype))
        self._written.add(value)
        return self.read(value, name)

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, value: Scalar, name: str | None = None) -> Scalar:
        name = name or f"v{next(self._variables)}"
        self.line(f"{variable_type(value.dtype)} {name} = {value};")
        return Scalar(name, value.dtype)

    def store(self, target: Pointer, index: str, value: Scalar) -> None:
        assert value.dtype == target.dtype
        self.line(f"{target}[{index}] = {f'half_bits({value})' if target.dtype == np.float16 else value};")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loops(self, *sizes: int | str) -> Iterator[list[str]]:
        """Nested loops from 0 up to each size. Yields their counters."""
        with ExitStack() as stack:
            counters = ["0" if size == 1 else f"i{next(self._counters)}" for size in sizes]
            for i, size in zip(counters, sizes, strict=True):
                if size != 1:
                    stack.enter_context(self.block(f"for (ptrdiff_t {i} = 0; {i} < {size}; {i}++)"))
            yield counters

    @contextmanager
    def sweep(self, shape: Sequence[int], *layouts: Sequence[int]) -> Iterator[list[str]]:
        """Visits every element in as few loops as the strides allow. Yields its offset in each layout."""
        sizes: list[int] = []
        columns: list[Sequence[int]] = []
        for size, *strides in zip(shape, *layouts, strict=True):
            if size == 1:
                continue
            if sizes and all(
                outer == inner * size for outer, inner in zip(columns[-1], strides, strict=True)
            ):
                sizes[-1] *= size
                columns[-1] = strides
            else:
                sizes.append(size)
                columns.append(strides)
        with self.loops(*sizes) as counters:
            yield [linear(counters, [column[i] for column in columns]) for i in range(len(layouts))]

    def definition(self, name: str) -> str:
        parameters = ", ".join(
            f"{'const ' * (value not in self._written)}{stored_type(value.dtype)} *restrict {pointer}"
            for value, pointer in self.arguments.items()
        )
        body = "\n".join(self._lines + ["    return 0;"] * self.can_fail)
        return f"STEP {'int' if self.can_fail else 'void'} {name}({parameters})\n{{\n{body}\n}}"
