"""`compiler.npu_perf`: the estimated timeline as a Chrome trace, and its sums for each node as CSV."""

import csv
import json
from collections import Counter, defaultdict
from pathlib import Path

from qforge.core.files import replacing, spreadsheet_text, write_text
from qforge.lowering.cost import macs_of
from qforge.lowering.hardware import Hardware
from qforge.lowering.timeline import Timeline
from qforge.runtime.executable import Variant

_UNITS = ("transfer", "matrix", "vector")


def write_profile(variant: Variant, hardware: Hardware, folder: Path) -> None:
    work, ops = variant.schedule.work, variant.program.ops
    starts, ends = Timeline(variant.schedule, hardware).spans(hardware)
    engines = sorted({instruction.engine for instruction in work})
    trace = [{"ph": "M", "name": "process_name", "pid": 0, "args": {"name": f"{hardware.name}, estimated"}}]
    trace += [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": i, "args": {"name": e}}
        for i, e in enumerate(engines)
    ]
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    spans: dict[str, list[float]] = defaultdict(list)
    for instruction, start, end in zip(work, starts, ends, strict=True):
        node = ops[instruction.op].node or "(inputs and outputs)"
        counts = {"macs": macs_of(instruction), "ddr_bytes": instruction.ddr_bytes}
        event = {
            "ph": "X",
            "name": node,
            "cat": instruction.unit,
            "pid": 0,
            "tid": engines.index(instruction.engine),
        }
        details = {"kind": instruction.kind, "write": str(instruction.write), **counts}
        trace.append(event | {"ts": start * 1e6, "dur": (end - start) * 1e6, "args": details})
        sums[node].update({"instructions": 1, **counts, instruction.unit: round((end - start) * 1e9)})
        spans[node] += [start, end]

    write_text(folder / "trace.json", json.dumps({"traceEvents": trace}))
    counted = ("instructions", "macs", "ddr_bytes")
    with (
        replacing(folder / "op_profile.csv") as partial,
        partial.open("w", encoding="utf-8", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(["node", *counted, *(f"estimated_{each}_us" for each in ("start", "end", *_UNITS))])
        for node in sorted(sums, key=lambda node: max(spans[node])):
            times = [
                min(spans[node]) * 1e6,
                max(spans[node]) * 1e6,
                *(sums[node][unit] / 1e3 for unit in _UNITS),
            ]
            table.writerow(
                [spreadsheet_text(node), *(sums[node][key] for key in counted), *(f"{t:.3f}" for t in times)]
            )
