"""Moving between floats, codes and accumulators."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from qforge.core.plan import LARGEST_HALF, Grid
from qforge.lowering.primitives import (
    Shape,
    Value,
    apply,
    cast,
    clamp,
    constant,
    emit,
    integer_type,
    view,
    where,
)

_TOTAL_BITS = 61  # of int64, leaving room to round
_MULTIPLIER_BITS = 31
_GUARD_BITS = 12  # rounding the multipliers moves no result by more than 2^-12 of a code, room permitting
_LEAST_SHIFT = 8


@dataclass(frozen=True)
class Term:
    """Stands for scale · (value − zero), where `value` holds integers."""

    value: Value
    scale: np.ndarray | float
    peak: np.ndarray | float
    """No |value − zero| is larger."""
    zero: int = 0

    @classmethod
    def of(cls, codes: Value) -> "Term":
        assert codes.grid is not None
        return cls(codes, float(codes.grid.scale), peak_of(codes), int(codes.grid.zero_point))


@dataclass(frozen=True)
class Accumulator:
    """An exact result that is not rounded yet: clamp((Σ terms + bias) / divisor, low, high).

    Whoever reads it rounds it, once. That is how a Relu or Clip merges into the layer before it.
    """

    terms: list[Term]
    bias: np.ndarray | float = 0.0
    divisor: Value | None = None
    """Positive integers, of which none is above `divisor_peak`."""
    divisor_peak: float = 1
    low: float = -math.inf
    high: float = math.inf
    shape: Shape | None = None
    """The shape to view the result in."""

    def clamped(self, low: float, high: float) -> "Accumulator":
        return replace(self, low=min(max(self.low, low), high), high=min(max(self.high, low), high))


Result = Value | Accumulator


def peak_of(codes: Value) -> int:
    """The furthest that a code can be from the zero point."""
    assert codes.grid is not None
    dtype, zero_point = codes.grid.dtype, int(codes.grid.zero_point)
    return max(dtype.qmax - zero_point, zero_point - dtype.qmin)


def centred(codes: Value, peak: float) -> Value:
    """code − zero_point, in a type wide enough for later results up to `peak`."""
    assert codes.grid is not None
    wide = cast(codes, integer_type(peak))
    return wide - codes.grid.zero_point if codes.grid.zero_point else wide


def reshaped(result: Result, shape: Shape) -> Result:
    return view(result, shape) if isinstance(result, Value) else replace(result, shape=shape)


def real(result: Result) -> Value:
    """In FP32, if it is codes or an accumulator. Other tensors are returned as they are."""
    if isinstance(result, Value):
        return result if result.grid is None else _real_term(Term.of(result))
    total = reduce(add, map(_real_term, result.terms))
    if np.any(result.bias):
        total = total + result.bias
    if result.divisor is not None:
        total = total / cast(result.divisor, np.float32)
    if result.low > -math.inf:
        total = apply("max", total, result.low)
    if result.high < math.inf:
        total = apply("min", total, result.high)
    return total if result.shape is None else view(total, result.shape)


def on_grid(result: Result, grid: Grid | None) -> Value:
    """Rounded to `grid`. With no grid, nothing is rounded and codes stay codes."""
    if grid is None:
        return result if isinstance(result, Value) else real(result)
    if isinstance(result, Accumulator):
        return _requantize(result, grid)
    if result.grid == grid:
        return result
    if result.data is not None:
        return constant(grid.quantize(np.fmax(result.tensor.values_of(result.data), -np.inf)), grid=grid)
    if result.grid is None:
        return _quantize(result, grid)
    return _requantize(Accumulator([Term.of(result)]), grid)


def in_half(result: Result) -> Value:
    """Rounded to FP16, saturating, and held in FP32."""
    return cast(cast(clamp(real(result), -LARGEST_HALF, LARGEST_HALF), np.float16), np.float32)


def on_common_grid(values: list[Value], output: Grid | None) -> list[Value]:
    """Makes the inputs of an op that only selects comparable. Selecting and rounding commute."""
    if len({value.grid for value in values}) == 1:
        return values
    return [on_grid(value, output) if output else real(value) for value in values]


def _real_term(term: Term) -> Value:
    floats = cast(term.value, np.float32)
    return (floats - term.zero if term.zero else floats) * term.scale


def _quantize(x: Value, grid: Grid) -> Value:
    """As QuantizeLinear. NaN becomes the lowest code, as in ONNX Runtime."""
    codes = apply("round", cast(x, np.float32) / grid.scale) + grid.zero_point
    codes = apply("min", where(codes > grid.dtype.qmin, codes, grid.dtype.qmin), grid.dtype.qmax)
    return cast(codes, grid.dtype.storage, grid)


def _requantize(accumulator: Accumulator, grid: Grid) -> Value:
    ratios = [np.asarray(term.scale, np.float64) / float(grid.scale) for term in accumulator.terms]
    bias = np.asarray(accumulator.bias, np.float64) / float(grid.scale)
    shift = _shift(accumulator, ratios, bias)
    if not np.all(shift >= _LEAST_SHIFT):  # the scales are too far apart for 64 bits
        return _quantize(real(accumulator), grid)

    unit = np.ldexp(1.0, shift.astype(np.int32))
    offset = np.rint(bias * unit).astype(np.int64)
    operands = []
    for term, ratio in zip(accumulator.terms, ratios, strict=True):
        multiplier = np.rint(ratio * unit).astype(np.int64)
        offset = offset - multiplier * term.zero
        operands += [term.value, constant(multiplier, integer_type(np.abs(multiplier)))]
    divisor = constant(unit, np.int64)
    if accumulator.divisor is not None:
        divisor = cast(accumulator.divisor, np.int64) * divisor

    low, high = grid.quantize(np.array([accumulator.low, accumulator.high])).tolist()
    inputs = [constant(offset), divisor, *operands]
    shape = np.broadcast_shapes(*(each.shape for each in inputs))
    codes = emit("requantize", inputs, shape, grid.dtype.storage, grid, low=low, high=high)
    return codes if accumulator.shape is None else view(codes, accumulator.shape)


def _shift(accumulator: Accumulator, ratios: list[np.ndarray], bias: np.ndarray) -> np.ndarray:
    """How many fraction bits the multipliers get, for each channel. No sum can then overflow."""
    peaks = [np.maximum(term.peak, 1.0) + abs(term.zero) for term in accumulator.terms]
    largest_sum = np.abs(bias) + sum(peak * np.abs(ratio) for peak, ratio in zip(peaks, ratios, strict=True))
    room = np.floor(_TOTAL_BITS - np.log2(np.maximum(largest_sum, accumulator.divisor_peak)))
    _, ratio_bits = np.frexp(reduce(np.maximum, map(np.abs, ratios)))
    precise = np.ceil(np.log2(sum(peaks))) + _GUARD_BITS
    # The usual 32-bit multiplier, unless that is too coarse or there is no room for it.
    shift = np.minimum(room, np.maximum(_MULTIPLIER_BITS - ratio_bits, precise))
    return np.asarray(shift if accumulator.divisor is None else shift.min())
