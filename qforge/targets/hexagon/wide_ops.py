"""The forms in which Hexagon gets its 16-bit ops right. They round more often than the plan, at 16 bits."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, operand
from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.targets.hexagon.grids import (
    U8,
    centred,
    covering,
    read_grid,
    rounded,
    stored,
    stored_bias,
    written_grid,
)

_LARGEST_BIAS = 2**30
_LEAST_SPAN_OF_LOG = 16


def store_gains(norm: ir.Node, edit: Editor, *, wide: bool = True) -> None:
    """A plan keeps a norm's constants in float. The NPU takes 8-bit gains, or symmetric 16-bit ones."""
    gains, shifts = np.asarray(constant_of(norm.inputs[1])), constant_of(input_at(norm, 2))
    grid = centred((float(np.abs(gains).max()) or 1.0) / (2**15 - 1)) if wide else covering(gains, U8)
    norm.replace_input_with(1, stored(gains, edit, grid))
    if shifts is not None:
        scale = max(read_grid(norm).scale * grid.scale, np.abs(shifts).max() / _LARGEST_BIAS)
        norm.replace_input_with(2, stored_bias(np.rint(shifts / scale), scale, edit))


def with_gains_apart(norm: ir.Node, edit: Editor) -> ir.Value:
    """8 bits hold a gain of 1 exactly. The real gains and shifts follow as a Mul and an Add."""
    shape, result = shape_of(operand(norm)), written_grid(norm)
    gains, shifts = np.asarray(constant_of(norm.inputs[1])), constant_of(input_at(norm, 2))
    by_channel = norm.op_type == "InstanceNormalization"
    plain = edit.like(operand(norm), np.ones_like(gains), np.zeros_like(gains) if by_channel else None)
    copy = plain.producer()
    assert copy is not None
    store_gains(copy, edit.at(copy), wide=False)
    edit.at(norm)

    reach = math.sqrt(math.prod(shape[2 if by_channel else attribute(norm, "axis", -1) :]))
    spread = (-1, *[1] * (len(shape) - 2)) if by_channel else gains.shape
    normalized = rounded(plain, covering([-reach, reach]), edit)
    scaled = edit.op("Mul", normalized, stored(gains.reshape(spread), edit))
    if shifts is None:
        return scaled
    low, high = result.dequantize(np.array([result.dtype.qmin, result.dtype.qmax]))
    scaled = rounded(scaled, covering([low - shifts.max(), high - shifts.min()]), edit)
    return edit.op("Add", scaled, stored(shifts.reshape(spread), edit))


def _log(node: ir.Node, edit: Editor) -> ir.Value:
    """The NPU's Log overflows on large inputs and narrow results. So it gets x/c, and log c is added."""
    source, result = read_grid(node), written_grid(node)
    factor = np.array([source.scale * 2**16], np.float32)
    fraction = edit.op("Mul", operand(node), stored(1 / factor, edit))
    logarithm = edit.like(rounded(fraction, replace(source, scale=2.0**-16), edit))
    lowest = min(-result.zero_point * result.scale - math.log(factor[0]), -_LEAST_SPAN_OF_LOG)
    return edit.op("Add", rounded(logarithm, covering([lowest]), edit), stored(np.log(factor), edit))


def _lp_normalization(node: ir.Node, edit: Editor) -> ir.Value:
    """The NPU's op wraps around at the ends of its grid, so it gets a grid too wide to reach them."""
    return rounded(edit.like(operand(node)), covering([-2, 2]), edit)


def _prelu(node: ir.Node, edit: Editor) -> ir.Value:
    """The NPU has no 16-bit PRelu. This sums two terms, of which one is zero at each place."""
    x, source, result = operand(node), read_grid(node), written_grid(node)
    above = rounded(edit.op("Relu", x), result, edit)
    below = rounded(edit.op("Sub", x, rounded(edit.op("Relu", x), source, edit)), source, edit)
    return edit.op("Add", above, rounded(edit.op("Mul", below, operand(node, 1)), result, edit))


WIDE_FORMS = {"Log": _log, "LpNormalization": _lp_normalization, "PRelu": _prelu}
