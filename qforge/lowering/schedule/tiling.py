"""Cutting a group's output into tiles whose working sets fit on the chip.

The choice rests on the chip's nominal rates alone, so that fitting the cost model changes no schedule.
"""

import itertools
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from qforge.config.schema import ScheduleStrategy
from qforge.lowering.hardware import Hardware
from qforge.lowering.schedule.boxes import Box, Piece, Shape, covering_box, hull, piece_of, volume
from qforge.lowering.schedule.groups import PRODUCTS, Dataflow, Group
from qforge.lowering.schedule.placement import aligned
from qforge.runtime.program import Op

MOST_TILES = 1 << 14
_INSTRUCTION_SECONDS = 0.5e-6
_WORTHWHILE = 0.9  # a split that is not needed to fit the memory must bring the time down to this share
_SHORT_ROWS = 1.02  # all else being equal, leave the last axis whole: DDR likes long bursts


class Buffering(Enum):
    """From the fastest to the most frugal."""

    PIPELINED = auto()
    """Each core has its own buffers, and those that transfers use have a spare."""
    SINGLE = auto()
    """One tile at a time."""
    IN_PLACE = auto()
    """The engines read and write DDR themselves. Only an accumulator is on the chip."""


class Slot(NamedTuple):
    """On-chip room for a tile of a tensor, which is either loaded into it or computed into it."""

    tensor: str
    loaded: bool


class Tile(NamedTuple):
    box: Box
    pieces: list[tuple[int, Piece]]
    """By the op's position, in order of execution."""
    slots: dict[Slot, Box]


@dataclass(frozen=True)
class Tiling:
    group: Group
    buffering: Buffering
    tiles: list[Tile]
    slots: dict[Slot, tuple[int, int]]
    """The size of each, and how many of them take turns."""
    seconds: float
    """A rough time, good for comparing one tiling with another."""


class _Cut(NamedTuple):
    """One way to divide the output into tiles, judged by a tile from its middle."""

    steps: Shape
    sizes: dict[Slot, int]
    axes: dict[Slot, frozenset[int]]
    """The axes along which each slot's content changes."""
    order: list[int]
    """The axes from the outermost loop to the innermost."""
    tile_count: int
    seconds: float


class Tiler:
    def __init__(
        self, flow: Dataflow, group: Group, on_chip: Container[str], hardware: Hardware, buffering: Buffering
    ) -> None:
        self._flow, self._group, self._on_chip = flow, group, on_chip
        self._hardware, self._buffering = hardware, buffering
        self._ops, self._tensors = flow.program.ops, flow.program.tensors
        self._inner = {self._ops[position].output for position in group.ops}
        self._result = flow.result_of(group)
        self._shape = self._tensors[self._result].shape
        self._cores = 1 if buffering is Buffering.SINGLE else hardware.cores

    def tile(self, room: int) -> Tiling | None:
        """None if not even the smallest tiles fit in `room` bytes, or too many would be needed."""
        cut = self._judge(self._shape, None, 0)
        while True:
            finer = list(self._finer(cut))
            if self._bytes(cut, cut.sizes) <= room:
                quickest = min(finer, key=lambda each: each.seconds, default=cut)
                # While cores are idle, a quicker cut is taken even if it must be cut again to fit.
                allowed = cut.tile_count < self._cores or self._bytes(quickest, quickest.sizes) <= room
                if allowed and quickest.seconds < _WORTHWHILE * cut.seconds:
                    cut = quickest
                    continue
                tiles = [self._trace(box) for box in self._boxes(cut)]
                sizes: dict[Slot, int] = {}
                for tile in tiles:
                    sizes |= {slot: max(size, sizes.get(slot, 0)) for slot, size in self._sizes(tile).items()}
                if self._bytes(cut, sizes) <= room:
                    slots = {slot: (size, self._copies(cut, slot)) for slot, size in sizes.items()}
                    return Tiling(self._group, self._buffering, tiles, slots, cut.seconds)
            if not finer:
                return None
            cut = min(finer, key=lambda each: self._price_of_room(cut, each))

    @staticmethod
    def _price_of_room(cut: _Cut, finer: _Cut) -> float:
        """The time lost for the memory gained, both as ratios."""
        gained = math.log((sum(cut.sizes.values()) + 1) / (sum(finer.sizes.values()) + 1))
        return max(math.log(finer.seconds / cut.seconds) + 0.1, 0.01) / max(gained, 1e-6)

    def _finer(self, cut: _Cut) -> Iterator[_Cut]:
        rank, block = len(self._shape), self._hardware.channel_block
        slices = self._group.strategy is ScheduleStrategy.Slice
        for axis, step in enumerate(cut.steps):
            if step == 1 or (slices and axis not in (0, rank - 2)):
                continue
            for parts in {2, max(2, self._cores)}:
                smaller = -(-step // parts)
                if smaller > block and step % block == 0:
                    smaller = -(-smaller // block) * block
                finer = self._judge((*cut.steps[:axis], smaller, *cut.steps[axis + 1 :]), cut, axis)
                if finer.tile_count <= MOST_TILES:
                    yield finer

    def _judge(self, steps: Shape, coarser: _Cut | None, axis: int) -> _Cut:
        counts = [-(-size // step) for size, step in zip(self._shape, steps, strict=True)]
        count = math.prod(counts)
        middle = [(n - 1) // 2 * step for n, step in zip(counts, steps, strict=True)]
        tile = self._trace(tuple(range(at, at + step) for at, step in zip(middle, steps, strict=True)))
        sizes = self._sizes(tile)
        axes: dict[Slot, frozenset[int]] = dict.fromkeys(sizes, frozenset())
        if coarser is not None:
            for slot, size in sizes.items():
                axes[slot] = coarser.axes.get(slot, frozenset()) | (
                    {axis} if size != coarser.sizes.get(slot) else set()
                )

        def loaded_bytes(order: list[int]) -> int:
            """An operand is loaded again only when a loop that it depends on, or one outside that, moves."""
            return sum(
                size
                * math.prod(
                    counts[each] for each in order[: 1 + max(map(order.index, axes[slot]), default=-1)]
                )
                for slot, size in sizes.items()
                if slot.loaded
            )

        forward = list(range(len(steps)))
        order = min(forward, forward[::-1], key=loaded_bytes)
        stored_bytes = 0 if self._result in self._on_chip else self._flow.nbytes(self._result)
        moving = (loaded_bytes(order) + stored_bytes) / self._hardware.bandwidth
        moving += count * sum(slot.loaded and bool(axes[slot]) for slot in sizes) * _INSTRUCTION_SECONDS
        rounds = -(-count // self._cores)
        computing = rounds * sum(self._seconds(self._ops[position], piece) for position, piece in tile.pieces)
        seconds = max(moving, computing) + min(moving, computing) / count
        seconds *= _SHORT_ROWS ** math.log2(counts[-1]) if counts else 1
        return _Cut(steps, sizes, axes, order, count, seconds)

    def _seconds(self, op: Op, piece: Piece) -> float:
        elements = volume(piece.box)
        if op.kind in PRODUCTS:
            assert piece.needs[2] is not None
            depth = volume(piece.needs[2][1:] if op.kind == "conv" else piece.needs[2][-1:])
            channels, block = len(piece.box[1 if op.kind == "conv" else -1]), self._hardware.channel_block
            macs = elements * depth * (-(-channels // block) * block / channels)
            return _INSTRUCTION_SECONDS + macs / self._hardware.mac_rate
        if op.kind in ("reduce", "rank", "pool"):
            elements = volume(piece.needs[0] or ())
        return _INSTRUCTION_SECONDS + elements / self._hardware.vector_rate

    def _trace(self, box: Box) -> Tile:
        """Follows one box of the result back through the group."""
        wanted = {self._result: box}
        pieces: list[tuple[int, Piece]] = []
        slots: dict[Slot, Box] = {}
        for position in reversed(self._group.ops):
            op = self._ops[position]
            if op.output not in wanted:
                continue
            shapes = [self._tensors[name].shape for name in op.inputs]
            piece = piece_of(op, shapes, self._tensors[op.output].shape, wanted[op.output])
            pieces.append((position, piece))
            if op.output != self._result or piece.box != box or self._is_staged(self._result):
                slots[Slot(op.output, False)] = piece.box
            for index, (name, need) in enumerate(zip(op.inputs, piece.needs, strict=True)):
                if need is None or not all(need):
                    continue
                source = self._flow.source[name]
                if source in self._inner:
                    covering = covering_box(need, shapes[index], self._tensors[source].shape)
                    wanted[source] = hull(wanted.get(source), covering)
                elif self._is_staged(source) and not is_read_in_place(self._flow, op, index):
                    slots[Slot(name, True)] = hull(slots.get(Slot(name, True)), need)
        return Tile(box, pieces[::-1], slots)

    def _is_staged(self, name: str) -> bool:
        return name not in self._on_chip and self._buffering is not Buffering.IN_PLACE

    def _sizes(self, tile: Tile) -> dict[Slot, int]:
        return {
            slot: volume(box) * self._tensors[slot.tensor].dtype.itemsize for slot, box in tile.slots.items()
        }

    def _copies(self, cut: _Cut, slot: Slot) -> int:
        if self._buffering is not Buffering.PIPELINED or (slot.loaded and cut.axes.get(slot) == frozenset()):
            return 1
        return min(cut.tile_count, self._cores + (slot.loaded or slot.tensor == self._result))

    def _bytes(self, cut: _Cut, sizes: dict[Slot, int]) -> int:
        return sum(aligned(size) * self._copies(cut, slot) for slot, size in sizes.items())

    def _boxes(self, cut: _Cut) -> Iterator[Box]:
        loops = []
        for axis in cut.order:
            size, step = self._shape[axis], cut.steps[axis]
            loops.append([range(start, min(start + step, size)) for start in range(0, size, step)])
        for ranges in itertools.product(*loops):
            yield tuple(ranges[cut.order.index(axis)] for axis in range(len(ranges)))


def is_read_in_place(flow: Dataflow, op: Op, index: int) -> bool:
    """A single constant, or a table that is larger than all that is taken from it, is not worth loading."""
    name = op.inputs[index]
    if name in flow.program.constants and flow.program.constants[name].size == 1:
        return True
    return op.kind == "take" and index == 0 and flow.nbytes(name) > flow.nbytes(op.output)
