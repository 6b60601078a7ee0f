"""Compiling a Q/DQ file as it stands, for `qforge run --mode NPUBackend`."""

from pathlib import Path

from qforge.config.schema import BuildConfig
from qforge.lowering import lower
from qforge.quant.imported import import_qdq
from qforge.runtime.program import Program


def compile_qdq(path: Path, input_shapes: dict[str, tuple[int, ...]]) -> Program:
    shapes = ";".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in input_shapes.items())
    return lower(*import_qdq(BuildConfig(input=str(path), input_shapes=shapes)))
