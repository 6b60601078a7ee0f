"""An output's chain: its axes' order, then its type."""

import numpy as np

from qforge.config.schema import DataType, OutputProcessor
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.core.plan import Grid
from qforge.runtime.processors import Cast, Chain, Quantize, Step, Transpose

_DTYPES = {DataType.FP32: "float32", DataType.U8: "uint8"}


def output_chain(processor: OutputProcessor, spec: TensorSpec, grid: Grid | None) -> Chain:
    """The chain takes the output's real values. `grid` is the one they lie on, if any is known."""
    where = f"The output processor of {spec.name!r}"
    axes = list(range(len(spec.shape)))
    perm = list(processor.dst_perm) or axes
    if sorted(perm) != axes:
        raise UserError(
            f"{where}: dst_perm {perm} is not an order of the axes of the shape {list(spec.shape)}."
        )
    steps: list[Step] = [] if perm == axes else [Transpose(perm)]

    dtype = spec.dtype if processor.output_dtype is None else np.dtype(_DTYPES[processor.output_dtype])
    if dtype != spec.dtype:
        if dtype == np.uint8 and grid is not None:
            steps.append(to_bytes := _byte_codes(grid))
            events.note(
                f"The U8 output {spec.name!r} means {to_bytes.scale:.9g} * (code - {to_bytes.zero_point})."
            )
        steps.append(Cast(dtype.name))
    return Chain(TensorSpec(spec.name, tuple(spec.shape[axis] for axis in perm), dtype), tuple(steps))


def _byte_codes(grid: Grid) -> Quantize:
    """The grid's own codes, counted from its lowest; a grid of more than 8 bits is coarsened to fit."""
    coarsening = max(1.0, (grid.dtype.qmax - grid.dtype.qmin) / 255)
    zero_point = round((grid.zero_point - grid.dtype.qmin) / coarsening)
    return Quantize(float(np.float32(grid.scale * coarsening)), zero_point)
