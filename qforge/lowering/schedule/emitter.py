"""Writing out the instructions of each tile, and giving its slots their addresses."""

import itertools
from collections import deque
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from qforge.lowering.hardware import Hardware
from qforge.lowering.schedule.boxes import Box, Piece, extents, gathered_region, part_of, viewed_part
from qforge.lowering.schedule.directives import Directives
from qforge.lowering.schedule.groups import PRODUCTS, Dataflow
from qforge.lowering.schedule.ordering import Buffer, Stream
from qforge.lowering.schedule.placement import aligned
from qforge.lowering.schedule.tiling import Buffering, Slot, Tile, Tiling, is_read_in_place
from qforge.runtime.compression import compress
from qforge.runtime.instructions import TRANSFER, Instruction, Memory, Region


class _Access(NamedTuple):
    region: Region
    buffer: Buffer
    share: float = 1.0
    """The share of its bytes that cross the bus if it is in DDR."""


class _Held(NamedTuple):
    """A box of a tensor, in a slot."""

    box: Box
    region: Region
    buffer: Buffer


class Emitter:
    """Tiles use the on-chip memory above `floor` as a ring, so one group can load while another computes."""

    def __init__(
        self,
        flow: Dataflow,
        homes: Mapping[str, Region],
        floor: int,
        hardware: Hardware,
        directives: Directives,
    ) -> None:
        self.stream = Stream()
        self.top = floor
        """The end of the on-chip memory that is in use."""
        self._flow, self._homes, self._hardware, self._directives = flow, homes, hardware, directives
        self._program = flow.program
        self._floor = self._cursor = floor
        self._cores = itertools.cycle(range(hardware.cores))
        self._section = directives.main
        self._turns: dict[Slot, deque[int]] = {}
        self._loaded: dict[Slot, deque[_Held]] = {}
        self._buffers = {name: self._claim_home(name) for name in flow.inputs}
        self._stored_share = cache(self._measure_stored_share)

    def add(self, tiling: Tiling) -> None:
        self._section = self._directives.section_of(self._flow.node_of(tiling.group))
        self._lay_out(tiling)
        result = self._flow.result_of(tiling.group)
        self._buffers[result] = self._claim_home(result)
        core = next(self._cores) if tiling.buffering is Buffering.SINGLE else None
        for tile in tiling.tiles:
            self._add_tile(tile, next(self._cores) if core is None else core)

    def _lay_out(self, tiling: Tiling) -> None:
        needed = sum(aligned(size) * copies for size, copies in tiling.slots.values())
        if self._cursor + needed > self._hardware.memory_bytes:
            self._cursor = self._floor
        self._turns, self._loaded = {}, {}
        for slot, (size, copies) in tiling.slots.items():
            self._turns[slot] = deque(self._cursor + copy * aligned(size) for copy in range(copies))
            self._loaded[slot] = deque(maxlen=copies)
            self._cursor += copies * aligned(size)
        self.top = max(self.top, self._cursor)

    def _add_tile(self, tile: Tile, core: int) -> None:
        last, _ = tile.pieces[-1]
        held: dict[Slot, _Held] = {}
        # Constants go first: they can be on their way while the layer before is still at work.
        loads = [slot for slot in tile.slots if slot.loaded]
        for slot in sorted(loads, key=lambda slot: slot.tensor not in self._program.constants):
            reader = next(p for p, _ in tile.pieces if slot.tensor in self._program.ops[p].inputs)
            held[slot] = self._load(slot, tile.slots[slot], reader)

        for position, piece in tile.pieces:
            op = self._program.ops[position]
            reads = self._operands(position, piece, held)
            if (slot := Slot(op.output, False)) in tile.slots:
                held[slot] = self._next_turn(slot, piece.box)
                write = _Access(held[slot].region, held[slot].buffer)
            else:
                write = self._at_home(op.output, piece.box)
            origin = tuple(axis.start for axis in piece.box)
            if op.kind == "strided":
                self._copy(reads[0], write, position, core, origin)
            else:
                engine = f"{self._unit_of(position, held)}{core}"
                self._emit(engine, op.kind, reads, write, piece.attributes, position, origin)

        result = self._program.ops[last].output
        if computed := held.get(Slot(result, False)):
            source = _Access(part_of(computed.region, tile.box, computed.box), computed.buffer)
            self._copy(source, self._at_home(result, tile.box), last, core)

    def _unit_of(self, position: int, held: Mapping[Slot, _Held]) -> str:
        """The matrix engine also requantizes its own sums."""
        ops, op = self._program.ops, self._program.ops[position]
        if op.kind == "requantize" and Slot(sums := self._flow.source[op.inputs[2]], False) in held:
            op = ops[self._program.producers[sums]]
        return "matrix" if op.kind in PRODUCTS else "vector"

    def _operands(self, position: int, piece: Piece, held: Mapping[Slot, _Held]) -> list[_Access]:
        op, tensors = self._program.ops[position], self._program.tensors
        if op.kind == "strided":
            source = self._flow.source[op.inputs[0]]
            return [_Access(gathered_region(self._homes[source], op, piece.box), self._buffer_of(source))]
        reads = []
        for index, (name, need) in enumerate(zip(op.inputs, piece.needs, strict=True)):
            source = self._flow.source[name]
            if need is None:
                continue
            if not all(need):
                reads.append(
                    _Access(Region.dense(Memory.CHIP, 0, extents(need), tensors[name].dtype), Buffer())
                )
            elif inner := held.get(Slot(source, False)):
                region = viewed_part(
                    inner.region, inner.box, need, tensors[name].shape, tensors[source].shape
                )
                reads.append(_Access(region, inner.buffer))
            elif is_read_in_place(self._flow, op, index):
                access = self._at_home(name, need)
                taken = np.prod(extents(piece.box)) / access.region.size if access.region.size > 1 else 0
                reads.append(access._replace(share=float(taken)))
            elif loaded := held.get(Slot(name, True)):
                reads.append(_Access(part_of(loaded.region, need, loaded.box), loaded.buffer))
            else:
                reads.append(self._at_home(name, need))
        return reads

    def _load(self, slot: Slot, box: Box, reader: int) -> _Held:
        for held in self._loaded[slot]:
            if held.box == box:
                return held
        held = self._next_turn(slot, box)
        self._loaded[slot].append(held)
        self._emit(
            TRANSFER, "copy", [self._at_home(slot.tensor, box)], _Access(held.region, held.buffer), {}, reader
        )
        return held

    def _next_turn(self, slot: Slot, box: Box) -> _Held:
        address = self._turns[slot][0]
        self._turns[slot].rotate(-1)
        region = Region.dense(Memory.CHIP, address, extents(box), self._program.tensors[slot.tensor].dtype)
        return _Held(box, region, self.stream.claim(Memory.CHIP, address, region.nbytes))

    def _at_home(self, name: str, box: Box) -> _Access:
        source, tensor = self._flow.source[name], self._program.tensors[name]
        home = self._homes[source]
        region = part_of(Region.dense(home.memory, home.address, tensor.shape, tensor.dtype), box)
        is_vector = home.memory is Memory.WEIGHTS and home.size > 1
        share = self._stored_share(source, self._section.compress) if is_vector else 1.0
        return _Access(region, self._buffer_of(source), share)

    def _buffer_of(self, name: str) -> Buffer:
        return Buffer() if name in self._program.constants else self._buffers[name]

    def _claim_home(self, name: str) -> Buffer:
        home = self._homes[name]
        return self.stream.claim(home.memory, home.address, home.nbytes) if home.nbytes else Buffer()

    def _measure_stored_share(self, name: str, compressed: bool) -> float:
        """Weights of up to 4 bits travel two to a byte."""
        data = self._program.constants[name]
        readers = (self._program.ops[position] for position in self._flow.readers[name])
        is_weight = data.itemsize == 1 and any(op.kind in PRODUCTS and op.inputs[2] == name for op in readers)
        share = 0.5 if is_weight and int(data.max()) - int(data.min()) < 16 else 1.0
        return min(share, len(compress(data)) / data.nbytes) if compressed else share

    def _copy(
        self,
        source: _Access,
        target: _Access,
        position: int,
        core: int,
        origin: tuple[int, ...] | None = None,
    ) -> None:
        on_chip = source.region.memory is target.region.memory is Memory.CHIP
        self._emit(f"vector{core}" if on_chip else TRANSFER, "copy", [source], target, {}, position, origin)

    def _emit(
        self,
        engine: str,
        kind: str,
        reads: list[_Access],
        write: _Access,
        attributes: dict[str, Any],
        position: int,
        origin: tuple[int, ...] | None = None,
    ) -> None:
        in_ddr = [each for each in (*reads, write) if each.region.memory is not Memory.CHIP]
        moved = round(sum(each.region.nbytes * each.share for each in in_ddr))
        limit = self._section.bandwidth_limit if moved else 0.0
        regions = tuple(each.region for each in reads)
        instruction = Instruction(
            engine, kind, regions, write.region, attributes, position, origin, moved, limit
        )
        self.stream.add(instruction, (each.buffer for each in reads), write.buffer)
