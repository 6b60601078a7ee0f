"""Where the tensors between groups live: on the chip while there is room, else in the DDR arena."""

from collections.abc import Container, Sequence

from qforge.lowering.arena import peak_live_bytes, plan_arena
from qforge.lowering.schedule.directives import Directives
from qforge.lowering.schedule.groups import Dataflow, Group

ALIGNMENT = 8
_RESIDENT_SHARE = 0.5  # of the on-chip memory; tiles have the rest, and whatever of this is not used


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place_on_chip(
    flow: Dataflow, groups: Sequence[Group], directives: Directives, memory_bytes: int
) -> tuple[dict[str, int], int]:
    """The address of each tensor that stays on the chip, and where they end. First come, first served."""

    def section_of(position: int) -> int:
        return directives.section_of(flow.program.ops[position].node).number

    addresses: dict[str, int] = {}
    live: list[tuple[int, int, int]] = []
    top = 0
    for name, (size, first, last) in _lifetimes(flow, groups).items():
        if name in flow.inputs or name in flow.outputs:
            continue
        if len({section_of(position) for position in (groups[first].ops[-1], *flow.readers[name])}) > 1:
            continue
        live = sorted(span for span in live if span[2] >= first)
        address = 0
        for start, end, _ in live:
            if address + size <= start:
                break
            address = end
        if address + size <= memory_bytes * _RESIDENT_SHARE:
            addresses[name] = address
            live.append((address, address + size, last))
            top = max(top, address + size)
    return addresses, top


def place_in_arena(
    flow: Dataflow, groups: Sequence[Group], on_chip: Container[str]
) -> tuple[dict[str, int], int, int]:
    """The address of every other tensor, the arena's size, and the peak of live bytes in it."""
    buffers = {name: span for name, span in _lifetimes(flow, groups).items() if name not in on_chip}
    return *plan_arena(buffers, ALIGNMENT), peak_live_bytes(buffers, ALIGNMENT)


def _lifetimes(flow: Dataflow, groups: Sequence[Group]) -> dict[str, tuple[int, int, int]]:
    """Each tensor's size, and the first and last group that it must outlast, in order of the first."""
    first = dict.fromkeys(sorted(flow.inputs), 0) | {flow.result_of(g): step for step, g in enumerate(groups)}
    last = {name: step for step, group in enumerate(groups) for name in flow.operands_of(group)}
    last |= dict.fromkeys(flow.outputs, len(groups))
    return {name: (aligned(flow.nbytes(name)), step, last.get(name, step)) for name, step in first.items()}
