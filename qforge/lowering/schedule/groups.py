"""Which ops are computed together, tile by tile, so that the tensors between them are never held whole."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from qforge.config.schema import ScheduleStrategy
from qforge.runtime.program import Program

PRODUCTS = ("conv", "matmul")
_READ_ANYWHERE = ("strided", "take", "scatter")  # no box of their first input matches a box of their output


@dataclass(frozen=True)
class Group:
    ops: tuple[int, ...]
    """Positions in the program, in order. Only the last one's output leaves the group."""
    strategy: ScheduleStrategy = ScheduleStrategy.Tile


class Dataflow:
    """The program without its views, which only give a tensor's bytes another shape."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.source = {name: name for name in program.tensors}
        """The tensor whose bytes each name stands for."""
        for op in program.ops:
            if op.kind == "view":
                self.source[op.output] = self.source[op.inputs[0]]
        self.inputs = {port.tensor for port in program.inputs if port.tensor is not None}
        self.outputs = {self.source[name] for name in program.ends}

        self.readers: dict[str, set[int]] = defaultdict(set)
        self.held_whole = set(self.outputs)
        self.positions: list[int] = []
        for position, op in reversed(list(enumerate(program.ops))):
            used = op.output in self.outputs or op.output in self.readers
            if op.kind != "view" and used and self.nbytes(op.output):
                self.positions.append(position)
                for name in op.inputs:
                    self.readers[self.source[name]].add(position)
                if op.kind in _READ_ANYWHERE:
                    self.held_whole.add(self.source[op.inputs[0]])
        self.positions.reverse()

    def nbytes(self, name: str) -> int:
        tensor = self.program.tensors[name]
        return math.prod(tensor.shape) * tensor.dtype.itemsize

    def node_of(self, group: Group) -> str:
        """The node that stands for the group in reports: that of its costliest kind of op."""
        ops = [self.program.ops[position] for position in group.ops]
        return next((op for op in ops if op.kind in PRODUCTS), ops[-1]).node

    def result_of(self, group: Group) -> str:
        return self.program.ops[group.ops[-1]].output

    def operands_of(self, group: Group) -> list[str]:
        """The tensors that it reads from outside, constants aside."""
        ops = [self.program.ops[position] for position in group.ops]
        inner = {op.output for op in ops}
        read = dict.fromkeys(self.source[name] for op in ops for name in op.inputs)
        return [name for name in read if name not in inner and name not in self.program.constants]

    def is_accumulator(self, position: int) -> bool:
        """Whether the op makes wide integers that are only waiting to be scaled."""
        op = self.program.ops[position]
        dtype = self.program.tensors[op.output].dtype
        readers = {self.program.ops[reader].kind for reader in self.readers[op.output]}
        scalers = {"requantize", "map"} if op.kind in (*PRODUCTS, "pool") else {"requantize"}
        return dtype.kind == "i" and dtype.itemsize >= 4 and readers <= scalers


def form_groups(flow: Dataflow, positions: Sequence[int], label: Callable[[int], Hashable]) -> list[Group]:
    """Joins an op to its readers if they are all in one group and have its label.

    An accumulator joins its readers in any case, and is computed again for each of their groups.
    """
    last_ops: dict[int, set[int]] = {}
    members: dict[int, list[int]] = defaultdict(list)
    for position in reversed(positions):
        output = flow.program.ops[position].output
        readers = [reader for reader in flow.readers[output] if reader in last_ops]
        groups = {last for reader in readers for last in last_ops[reader]}
        alike = len(groups) == 1 and all(label(reader) == label(position) for reader in readers)
        joins = groups and output not in flow.held_whole and (alike or flow.is_accumulator(position))
        last_ops[position] = groups if joins else {position}
        for last in last_ops[position]:
            members[last].append(position)
    return [Group(tuple(reversed(members[last]))) for last in sorted(members)]


def split(flow: Dataflow, group: Group) -> list[Group]:
    """Splits a group into its layers, or one layer into single ops with their accumulators."""
    layers = form_groups(flow, group.ops, lambda position: flow.program.ops[position].node)
    return layers if len(layers) > 1 else form_groups(flow, group.ops, lambda position: position)
