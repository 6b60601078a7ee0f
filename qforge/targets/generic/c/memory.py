"""Where each argument of a step lies: in the caller's structs, among the constants, or in the arena."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qforge.lowering.arena import Lifetime, plan_arena
from qforge.lowering.primitives import Value
from qforge.targets.generic.c.dataflow import storage_of
from qforge.targets.generic.c.step import Step
from qforge.targets.generic.c.syntax import LONGEST_STRING, stored_type, string

ALIGNMENT = 32  # an AVX2 vector


@dataclass(frozen=True)
class Constant:
    """Written as rows of bytes, since a string literal has a limited length."""

    name: str
    dtype: np.dtype
    content: bytes

    @property
    def count(self) -> int:
        return len(self.content) // self.dtype.itemsize

    @property
    def rows(self) -> int:
        return math.ceil(len(self.content) / LONGEST_STRING)

    @property
    def width(self) -> int:
        return math.ceil(len(self.content) / self.rows)

    def literals(self) -> Iterator[str]:
        for start in range(0, len(self.content), self.width):
            yield string(self.content[start : start + self.width])


class Memory:
    def __init__(self, steps: Sequence[Step], fields: Mapping[Value, str], weights_name: str) -> None:
        """`fields` says where the caller holds each input and output."""
        self.constants: dict[tuple[np.dtype, bytes], Constant] = {}
        self._addresses = {storage_of(value): field for value, field in fields.items()}
        lifetimes: dict[Value, Lifetime] = {}
        for time, step in enumerate(steps):
            for value in map(storage_of, step.arguments):
                if value in self._addresses:
                    continue
                if value.data is not None:
                    self._addresses[value] = f"{weights_name}.{self._keep(value.data).name}.values"
                else:
                    first = lifetimes[value][1] if value in lifetimes else time
                    lifetimes[value] = (value.size * value.dtype.itemsize, first, time)
        offsets, self.arena_size = plan_arena(lifetimes, ALIGNMENT)
        self._addresses |= {value: f"(arena.bytes + {offset})" for value, offset in offsets.items()}
        self.uses_arena = bool(offsets)

    def arguments(self, step: Step) -> list[str]:
        return [self._pointer_to(value) for value in step.arguments]

    def _pointer_to(self, value: Value) -> str:
        storage = storage_of(value)
        address = self._addresses[storage]
        if storage.data is not None:
            return address
        return f"({'const ' * address.startswith('input')}{stored_type(value.dtype)} *){address}"

    def _keep(self, data: np.ndarray) -> Constant:
        """Equal constants are stored once. C has no empty arrays."""
        content = data.tobytes() or bytes(data.itemsize)
        key = (data.dtype, hashlib.sha256(content).digest())
        return self.constants.setdefault(key, Constant(f"c{len(self.constants)}", data.dtype, content))
