"""Turns a sequential list of instructions into one that the engines can run in parallel.

Every use of memory goes through a `Buffer`, from which the true dependences follow. Syncs enforce those.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from qforge.lowering.cost import macs_of
from qforge.lowering.hardware import Hardware
from qforge.lowering.timeline import earliest_spans
from qforge.runtime.instructions import TRANSFER, Instruction, Memory, Sync

Latest = dict[str, int]
"""For each queue, the last of some instructions. A queue runs in order, so the others are implied."""


@dataclass
class Buffer:
    """One use of a range of memory. Its writers write different bytes, and all before any read."""

    evicted: Latest = field(default_factory=dict)
    """The users of what was there before."""
    writers: Latest = field(default_factory=dict)
    users: Latest = field(default_factory=dict)


class Stream:
    def __init__(self) -> None:
        self._instructions: list[Instruction] = []
        self._predecessors: list[list[int]] = []
        self._last: Latest = {}
        # A memory's tenants, each from its address up to the next one's.
        self._addresses: dict[Memory, list[int]] = defaultdict(lambda: [0])
        self._tenants: dict[Memory, list[Buffer]] = defaultdict(lambda: [Buffer()])

    def claim(self, memory: Memory, address: int, size: int) -> Buffer:
        """A new buffer. All that uses the ones it overlaps must have been added."""
        addresses, tenants = self._addresses[memory], self._tenants[memory]
        first, end = bisect_right(addresses, address) - 1, bisect_left(addresses, address + size)
        evicted = _latest(tenant.users for tenant in tenants[first:end])
        buffer = Buffer(evicted, users=dict(evicted))
        beyond = bisect_right(addresses, address + size)
        kept = slice(bisect_left(addresses, address), beyond)
        tenants[kept] = [buffer, tenants[beyond - 1]]
        addresses[kept] = [address, address + size]
        return buffer

    def add(self, instruction: Instruction, reads: Iterable[Buffer], write: Buffer) -> None:
        index, queue, reads = len(self._instructions), instruction.engine, list(reads)
        if queue == TRANSFER and instruction.write.memory is not Memory.CHIP:
            queue = "stores"  # a separate queue, so that later loads need not wait behind a store
        before = {queue: self._last[queue]} if queue in self._last else {}
        self._predecessors.append(
            list(_latest([before, write.evicted, *(b.writers for b in reads)]).values())
        )
        self._instructions.append(instruction)
        self._last[queue] = write.writers[queue] = index
        for buffer in (*reads, write):
            buffer.users[queue] = index

    def finish(self, hardware: Hardware) -> list[Instruction | Sync]:
        """In the order in which they would roughly start, with no sync that the others imply."""
        seconds = [_rough_seconds(each, hardware) for each in self._instructions]
        starts, _ = earliest_spans(self._predecessors, seconds)
        ordered: list[Instruction | Sync] = []
        # For each engine, and for each instruction as it ends: how far every engine is known to have got.
        progress: dict[str, Latest] = defaultdict(dict)
        known_after: dict[int, Latest] = {}
        for index in sorted(range(len(starts)), key=starts.__getitem__):
            engine = self._instructions[index].engine
            for earlier in sorted(self._predecessors[index], key=lambda i: (starts[i], i), reverse=True):
                on = self._instructions[earlier].engine
                if (count := known_after[earlier][on]) > progress[engine].get(on, 0):
                    ordered.append(Sync(engine, on, count))
                    progress[engine] = _latest([progress[engine], known_after[earlier]])
            ordered.append(self._instructions[index])
            progress[engine] = known_after[index] = progress[engine] | {
                engine: progress[engine].get(engine, 0) + 1
            }
        return ordered


def _latest(several: Iterable[Latest]) -> Latest:
    latest: Latest = {}
    for each in several:
        for queue, index in each.items():
            if index > latest.get(queue, -1):
                latest[queue] = index
    return latest


def _rough_seconds(instruction: Instruction, hardware: Hardware) -> float:
    elements = instruction.write.size * (instruction.unit == "vector")
    computing = macs_of(instruction) / hardware.mac_rate + elements / hardware.vector_rate
    return max(computing, instruction.ddr_bytes / hardware.bandwidth)
