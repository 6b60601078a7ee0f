"""When each instruction of a schedule runs, by the cost model. Every figure here is an estimate."""

from collections import defaultdict

from qforge.lowering.cost import durations, workload_of
from qforge.lowering.hardware import Hardware
from qforge.runtime.instructions import Schedule, Sync


class Timeline:
    """Reads a schedule once, and can then time it quickly under any rates and constants."""

    def __init__(self, schedule: Schedule, hardware: Hardware) -> None:
        self._workload = workload_of(schedule.work, hardware)
        self._predecessors: list[list[int]] = []
        issued: dict[str, list[int]] = defaultdict(list)
        awaited: dict[str, list[int]] = defaultdict(list)
        for each in schedule.instructions:
            if isinstance(each, Sync):
                awaited[each.engine].append(issued[each.on][each.finished - 1])
            else:
                self._predecessors.append(issued[each.engine][-1:] + awaited.pop(each.engine, []))
                issued[each.engine].append(len(self._predecessors) - 1)

    def spans(self, hardware: Hardware) -> tuple[list[float], list[float]]:
        """The start and the end, in seconds, of each of `Schedule.work`."""
        return earliest_spans(self._predecessors, durations(self._workload, hardware).tolist())

    def latency_ms(self, hardware: Hardware) -> float:
        return max(self.spans(hardware)[1], default=0.0) * 1e3 + hardware.constants.call_us * 1e-3


def earliest_spans(predecessors: list[list[int]], seconds: list[float]) -> tuple[list[float], list[float]]:
    """The starts and ends of tasks that each begin as soon as some earlier ones have ended."""
    starts: list[float] = []
    ends: list[float] = []
    for earlier, duration in zip(predecessors, seconds, strict=True):
        start = 0.0
        for index in earlier:
            if ends[index] > start:
                start = ends[index]
        starts.append(start)
        ends.append(start + duration)
    return starts, ends


def estimate_latency(schedule: Schedule, hardware: Hardware) -> float:
    """In milliseconds, for one run of the NPU's part."""
    return Timeline(schedule, hardware).latency_ms(hardware)
