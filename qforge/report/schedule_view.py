"""A schedule as pictures need it: when each engine works, and where each tensor lies meanwhile."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from qforge.lowering.hardware import Hardware
from qforge.lowering.schedule.groups import Dataflow
from qforge.lowering.timeline import Timeline
from qforge.runtime.executable import Variant
from qforge.runtime.instructions import Instruction, Memory, Region

_FINEST_GAP = 1 / 2000  # of the whole run; no screen shows a shorter pause

Span = tuple[float, float]


class Lane(NamedTuple):
    engine: str
    unit: str
    spans: list[Span]
    busy: float
    """Its share of the run."""


class Stay(NamedTuple):
    tensor: str
    home: Region
    start: float
    end: float

    @property
    def top(self) -> int:
        return self.home.address + self.home.nbytes


class ScheduleView:
    """Times are estimates, in milliseconds."""

    def __init__(self, variant: Variant, hardware: Hardware) -> None:
        self._program, self.schedule = variant.program, variant.schedule
        starts, ends = Timeline(self.schedule, hardware).spans(hardware)
        self.duration = max(ends, default=0.0) * 1e3
        self._by_engine: dict[tuple[str, str], list[Span]] = defaultdict(list)
        self._by_node: dict[str, list[Span]] = defaultdict(list)
        self._by_op: dict[int, list[tuple[Instruction, Span]]] = defaultdict(list)
        for instruction, start, end in zip(self.schedule.work, starts, ends, strict=True):
            span = start * 1e3, end * 1e3
            self._by_engine[instruction.engine, instruction.unit].append(span)
            self._by_node[self._program.ops[instruction.op].node].append(span)
            self._by_op[instruction.op].append((instruction, span))

    def lanes(self) -> list[Lane]:
        return [
            Lane(engine, unit, _joined(spans, self.duration * _FINEST_GAP), _length(spans) / self.duration)
            for (engine, unit), spans in sorted(self._by_engine.items())
        ]

    def busy_ms(self, nodes: Iterable[str]) -> float:
        """How long any engine works for these nodes."""
        return _length(_joined(span for node in nodes for span in self._by_node.get(node, ())))

    def stays(self, memory: Memory) -> Iterator[Stay]:
        """Each tensor that is held whole, from the first instruction that touches it to the last."""
        producers, flow = self._program.producers, Dataflow(self._program)
        for name, home in self.schedule.homes.items():
            if home.memory is not memory or flow.source[name] != name:
                continue
            ops = flow.readers[name] | ({producers[name]} if name in producers else set())
            if spans := [span for op in ops for each, span in self._by_op[op] if _touches(each, home)]:
                start = 0.0 if name in flow.inputs else min(start for start, _ in spans)
                end = self.duration if name in flow.outputs else max(end for _, end in spans)
                yield Stay(name, home, start, end)


def _touches(instruction: Instruction, home: Region) -> bool:
    return any(
        region.memory is home.memory and 0 <= region.address - home.address < home.nbytes and region.size
        for region in (*instruction.reads, instruction.write)
    )


def _joined(spans: Iterable[Span], gap: float = 0.0) -> list[Span]:
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1] + gap:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _length(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)
