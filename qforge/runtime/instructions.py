"""The instruction set, as plain data. A `.qfx` file stores it.

Each core has a matrix engine, for `conv`, `matmul` and the `requantize` of their sums, and a vector engine
for every other primitive. The cores share one transfer engine, which copies between DDR and the chip, and
three memories: `chip` for tiles and for tensors that stay there, `arena` in DDR for all other tensors, and
`weights` in DDR, which is never written. An operand is a memory, a byte address, a type, a shape and strides.

Each engine runs its instructions in order, and only syncs order one engine against another. The simulator
starts from memories full of garbage and holds the transfer engine back for as long as the syncs allow, so a
wrong address, a missing tile or a missing sync changes the result.
"""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

TRANSFER = "transfer"
"""The one engine that moves data between DDR and the chip. The others are matrix<core> and vector<core>."""


class Memory(StrEnum):
    CHIP = "chip"
    ARENA = "arena"
    """The part of DDR for inputs, outputs and the tensors that do not stay on the chip."""
    WEIGHTS = "weights"
    """The part of DDR for constants. It is never written."""


class Region(NamedTuple):
    """Element [i, j, ...] is at the byte `address` + (i · strides[0] + j · strides[1] + ...) · itemsize."""

    memory: Memory
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def dense(cls, memory: Memory, address: int, shape: tuple[int, ...], dtype: np.dtype) -> "Region":
        return cls(memory, address, shape, dense_strides(shape), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """Its lowest byte, and the one after its highest."""
        if 0 in self.shape:
            return 0, 0
        itemsize = self.dtype.itemsize
        reaches = [(size - 1) * step * itemsize for size, step in zip(self.shape, self.strides, strict=True)]
        back = sum(reach for reach in reaches if reach < 0)
        return self.address + back, self.address + sum(reaches) - back + itemsize

    def __str__(self) -> str:
        steps = "" if self.strides == dense_strides(self.shape) else f" by {list(self.strides)}"
        return f"{self.memory}@{self.address:#x} {self.dtype}{list(self.shape)}{steps}"


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


class Instruction(NamedTuple):
    """A transfer, matrix or vector instruction, according to its engine."""

    engine: str
    kind: str
    """A primitive of the integer graph, or "copy"."""
    reads: tuple[Region, ...]
    write: Region
    attributes: dict[str, Any]
    op: int
    """The position in the integer graph of the op that it works for."""
    origin: tuple[int, ...] | None = None
    """If it computes a tile of that op's output: where in the output the tile starts."""
    ddr_bytes: int = 0
    """What it moves to and from DDR, after any packing and compression."""
    bandwidth_limit: float = 0.0
    """In bytes a second; 0 for none."""

    @property
    def unit(self) -> str:
        """transfer, matrix or vector."""
        return self.engine.rstrip("0123456789")


class Sync(NamedTuple):
    """Holds `engine` until the engine `on` has `finished` so many instructions, not counting syncs."""

    engine: str
    on: str
    finished: int


@dataclass(frozen=True)
class Schedule:
    instructions: list[Instruction | Sync]
    """Each engine runs its own in this order. Between engines, only the syncs give an order."""
    homes: dict[str, Region]
    """Where each tensor lies that is ever held whole."""
    sizes: dict[Memory, int]
    """The bytes of each memory that are in use."""
    peak_live_bytes: int
    """The most that the arena's tensors need at one time, which no arena can be smaller than."""

    @property
    def work(self) -> list[Instruction]:
        return [each for each in self.instructions if isinstance(each, Instruction)]
