"""The simulated NPU: it runs a schedule's instructions on byte memories, and knows nothing of tensors.

Only syncs order the engines. To expose a missing sync, one engine (the laggard) runs only when no other can,
so anything that fails to wait for it runs too early. Among the others, the instruction latest in the program
goes first.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property

import numpy as np

from qforge.core.errors import CheckFailed, UserError
from qforge.runtime.instructions import TRANSFER, Instruction, Memory, Region, Schedule, Sync
from qforge.runtime.kernels import execute
from qforge.runtime.program import Program, Tensor

Observer = Callable[[Instruction, np.ndarray], None]
"""Sees what each instruction wrote, before anything overwrites it."""

_UNWRITTEN = 0xA5


class Machine:
    def __init__(self, program: Program, schedule: Schedule) -> None:
        self._program, self._schedule = program, schedule

    def compute(
        self,
        wanted: Collection[str],
        inputs: Mapping[str, np.ndarray],
        observer: Observer | None = None,
        laggard: str = TRANSFER,
    ) -> dict[str, np.ndarray]:
        """The `wanted` outputs as they are stored."""
        homes, sizes = self._schedule.homes, self._schedule.sizes
        memories = {
            memory: np.full(sizes[memory], _UNWRITTEN, np.uint8) for memory in (Memory.CHIP, Memory.ARENA)
        }
        memories[Memory.WEIGHTS] = self._weights
        for name, array in inputs.items():
            _view(memories, homes[name])[...] = array
        for instruction in _interleaved(self._schedule.instructions, laggard):
            try:
                written = self._execute(instruction, memories)
            except UserError as error:
                node = self._program.ops[instruction.op].node
                raise UserError(f"Node {node!r} cannot run on this input: {error}.") from None
            if observer is not None:
                observer(instruction, written)
        return {name: _view(memories, homes[name]).copy() for name in wanted}

    @cached_property
    def _weights(self) -> np.ndarray:
        weights = np.zeros(self._schedule.sizes[Memory.WEIGHTS], np.uint8)
        for name, data in self._program.constants.items():
            _view({Memory.WEIGHTS: weights}, self._schedule.homes[name])[...] = data
        weights.flags.writeable = False
        return weights

    def _execute(self, instruction: Instruction, memories: Mapping[Memory, np.ndarray]) -> np.ndarray:
        operands = [_view(memories, region) for region in instruction.reads]
        target = _view(memories, instruction.write)
        if instruction.kind == "copy":
            target[...] = operands[0]
            return target
        whole = self._program.tensors[self._program.ops[instruction.op].output]
        tile = Tensor(target.shape, target.dtype, whole.scale, whole.zero_point)
        try:
            target[...] = execute(instruction.kind, tile, operands, instruction.attributes)
        except (IndexError, ValueError, TypeError) as error:
            raise CheckFailed(
                f"The program is faulty: {instruction.kind} to {instruction.write}: {error}."
            ) from None
        return target


def _view(memories: Mapping[Memory, np.ndarray], region: Region) -> np.ndarray:
    if 0 in region.shape:
        return np.empty(region.shape, region.dtype)
    memory, strides = memories[region.memory], [stride * region.dtype.itemsize for stride in region.strides]
    start, end = region.span
    if start < 0 or end > memory.size:
        raise CheckFailed(f"The program is faulty: {region} reaches outside its memory.")
    return np.ndarray(region.shape, region.dtype, memory, region.address, strides)


def _interleaved(instructions: list[Instruction | Sync], laggard: str) -> Iterator[Instruction]:
    queues: dict[str, deque[tuple[int, Instruction | Sync]]] = defaultdict(deque)
    for index, each in enumerate(instructions):
        queues[each.engine].append((index, each))
    finished: dict[str, int] = defaultdict(int)
    while any(queues.values()):
        ready = [
            queue[0]
            for queue in queues.values()
            if queue and not (isinstance(head := queue[0][1], Sync) and finished[head.on] < head.finished)
        ]
        if not ready:
            waiting = ", ".join(engine for engine, queue in queues.items() if queue)
            raise CheckFailed(f"The program is faulty: {waiting} would wait for ever.")
        _, chosen = max(ready, key=lambda head: (head[1].engine != laggard, head[0]))
        queues[chosen.engine].popleft()
        if isinstance(chosen, Instruction):
            yield chosen
            finished[chosen.engine] += 1
