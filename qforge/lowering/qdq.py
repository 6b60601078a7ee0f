"""Compiling a Q/DQ file as it stands, for `qforge run --mode NPUBackend`."""

from pathlib import Path

from qforge.frontend import ModelSettings
from qforge.lowering import lower
from qforge.lowering.hardware import NOMINAL
from qforge.lowering.schedule import schedule
from qforge.lowering.timeline import estimate_latency
from qforge.quant.imported import import_qdq
from qforge.runtime.executable import Executable, ShapeGroup, Variant
from qforge.runtime.program import Program


def compile_qdq(path: Path, input_shapes: dict[str, tuple[int, ...]]) -> Executable:
    return for_nominal_npu(lower(*import_qdq(path, ModelSettings(input_shapes))))


def for_nominal_npu(program: Program) -> Executable:
    """The results are the same on every NPU, so any will do for running."""
    scheduled = schedule(program, NOMINAL)
    variant = Variant(1, program, scheduled, estimate_latency(scheduled, NOMINAL))
    return Executable(NOMINAL.name, [ShapeGroup(program, [variant])])
