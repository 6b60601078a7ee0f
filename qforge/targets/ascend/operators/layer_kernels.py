"""Ascend C kernels for the layers of a quantized model, each written with a debug case.

Every function takes the layer's arrays and its `expected` output, writes kernel, data and case into
`folder`, and returns the case's path. The kernels use the API of Atlas A2 (ascend910b).
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from qforge.core.errors import UserError
from qforge.targets.ascend.operators.case_writing import write_case
from qforge.targets.ascend.operators.launching import USUAL_BLOCKS, cpp_type
from qforge.targets.ascend.operators.rendering import cpp_literal, render
from qforge.targets.ascend.operators.vocabulary import snake_case

_VECTOR_TILE = 2048
_MATRIX_TILE = 64
_LONGEST_ROW = 65535  # a copy's row pitch has 16 bits
_FLOATS = ("float16", "float32")

# Steps on float32 tiles. The inputs arrive in `a` and `b`, and the result is left in `a`.
_SIGMOID_DIVISOR = ("Muls(b, a, -1.0f", "Exp(b, b", "Adds(b, b, 1.0f")
_SIGMOID = (*_SIGMOID_DIVISOR, "Duplicate(a, 1.0f", "Div(a, a, b")
_BINARY = ("Add", "Sub", "Mul", "Div", "Max", "Min")
_STEPS: dict[str, tuple[str, ...]] = {
    **{name: (f"{name}(a, a, b",) for name in _BINARY},
    **{name: (f"{name}(a, a",) for name in ("Relu", "Abs", "Exp", "Sqrt")},
    "Log": ("Ln(a, a",),
    "Neg": ("Muls(a, a, -1.0f",),
    "LeakyRelu": ("LeakyRelu(a, a, {alpha}",),
    "Clip": ("Maxs(a, a, {min}", "Mins(a, a, {max}"),
    "Sigmoid": _SIGMOID,
    "Silu": (*_SIGMOID_DIVISOR, "Div(a, a, b"),
    "Tanh": ("Muls(a, a, 2.0f", *_SIGMOID, "Muls(a, a, 2.0f", "Adds(a, a, -1.0f"),
    "HardSigmoid": ("Muls(a, a, {alpha}", "Adds(a, a, {beta}", "Relu(a, a", "Mins(a, a, 1.0f"),
    "HardSwish": ("Muls(b, a, 1.0f / 6", "Adds(b, b, 0.5f", "Relu(b, b", "Mins(b, b, 1.0f", "Mul(a, a, b"),
}
_DEFAULTS = {
    "LeakyRelu": {"alpha": 0.01},
    "Clip": {"min": -math.inf, "max": math.inf},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
}
ELEMENTWISE_OPS = tuple(_STEPS)


def write_quantize(folder: Path, x: np.ndarray, scale: float, offset: int, expected: np.ndarray) -> Path:
    """AscendQuant: clip(round(x * scale) + offset) in float32, ties to even. Its `scale` is 1 / ours."""
    _require(x, _FLOATS, expected, ("int8",))
    steps = (
        f"Muls(a, a, {cpp_literal(float(scale))}",
        "Cast(a, a, RoundMode::CAST_RINT",
        f"Adds(a, a, {cpp_literal(float(offset))}",
        "Maxs(a, a, -128.0f",
        "Mins(a, a, 127.0f",
    )
    return _write_vector_layer(folder, "Quantize", {"x": x}, expected, steps)


def write_dequantize(
    folder: Path,
    x: np.ndarray,
    scale: np.ndarray | float,
    expected: np.ndarray,
    offset: int = 0,
    axis: int = 1,
) -> Path:
    """(x - offset) * scale, for int32 sums or int8 values. `scale` is one number, or one along `axis`."""
    _require(x, ("int32", "int8"), expected, _FLOATS)
    scales = np.asarray(scale, np.float32).reshape(-1)
    if scales.size > 1 and scales.size != x.shape[axis]:
        raise ValueError(f"{scales.size} scales for an axis of {x.shape[axis]}")
    steps = (*([f"Adds(a, a, {cpp_literal(-float(offset))}"] if offset else []), "Muls(a, a, scale")
    row = x.size if scales.size == 1 else math.prod(x.shape[axis:][1:])
    return _write_vector_layer(folder, "Dequantize", {"x": x}, expected, steps, scales, row)


def write_elementwise(
    folder: Path, op_type: str, inputs: Sequence[np.ndarray], expected: np.ndarray, **parameters: float
) -> Path:
    """One of ELEMENTWISE_OPS, with ONNX's parameters. Inputs are stored broadcast to the output's shape."""
    defaults = _DEFAULTS.get(op_type, {})
    if op_type not in _STEPS or len(inputs) != 1 + (op_type in _BINARY) or set(parameters) - set(defaults):
        raise ValueError(f"no kernel for {op_type} with {len(inputs)} inputs and {sorted(parameters)}")
    arrays = {f"x{at}": np.broadcast_to(x, expected.shape) for at, x in enumerate(inputs, 1)}
    for array in arrays.values():
        _require(array, _FLOATS, expected, _FLOATS)
    literals = {name: cpp_literal(float(value)) for name, value in (defaults | parameters).items()}
    steps = [step.format(**literals) for step in _STEPS[op_type]]
    return _write_vector_layer(folder, op_type, arrays, expected, steps)


def write_matmul(
    folder: Path,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    expected: np.ndarray,
    scale: np.ndarray | float | None = None,
) -> Path:
    """x[..., K] @ weight[K, N] + bias, in int32; with `scale` (one, or N), times that, as float16.

    The chip keeps 10 mantissa bits of a scale. An offset of `x` must already be folded into the bias.
    """
    _require(x, ("int8",), weight, ("int8",), same_shape=False)
    depth, columns = weight.shape
    if x.shape[-1] != depth or expected.shape != (*x.shape[:-1], columns):
        raise ValueError(f"{x.shape} @ {weight.shape} does not give {expected.shape}")
    if expected.dtype != (np.int32 if scale is None else np.float16):
        raise ValueError(f"the output is int32, or float16 when there is a scale; not {expected.dtype}")
    if depth > _LONGEST_ROW:
        raise UserError(f"The MatMul kernel takes rows of up to {_LONGEST_ROW} values, not {depth}.")
    rows = math.prod(x.shape[:-1])
    # An int8 matrix cannot be transposed on the way to L0B, so it is stored that way.
    inputs = {"x": x, "weight": weight.T, "bias": _per_column(0 if bias is None else bias, np.int32, columns)}
    if scale is not None:
        inputs["scale"] = _per_column(scale, np.float32, columns).view(np.uint32).astype(np.uint64)
    kernel = render(
        "layers/matmul.cpp", m=rows, k=depth, n=columns, tile=_MATRIX_TILE, dequantizes=scale is not None
    )
    tiles = math.ceil(rows / _MATRIX_TILE) * math.ceil(columns / _MATRIX_TILE)
    return write_case(folder, "MatmulLayer", inputs, {"y": expected}, kernel, min(tiles, USUAL_BLOCKS))


def _per_column(values: np.ndarray | float, dtype: type, columns: int) -> np.ndarray:
    """Padded to whole tiles, so that every copy of it is aligned."""
    return np.pad(
        np.broadcast_to(np.asarray(values, dtype).reshape(-1), columns), (0, -columns % _MATRIX_TILE)
    )


def _require(
    x: np.ndarray, x_types: Sequence[str], y: np.ndarray, y_types: Sequence[str], same_shape: bool = True
) -> None:
    if x.dtype.name not in x_types or y.dtype.name not in y_types or (same_shape and x.shape != y.shape):
        raise ValueError(f"expected {x_types} and {y_types}, got {x.dtype}{x.shape} and {y.dtype}{y.shape}")
    if not x.size:
        raise ValueError("a kernel needs at least one element")


def _write_vector_layer(
    folder: Path,
    name: str,
    inputs: Mapping[str, np.ndarray],
    expected: np.ndarray,
    steps: Sequence[str],
    scales: np.ndarray | None = None,
    row: int | None = None,
) -> Path:
    op_type, row = f"{name}Layer", row or expected.size
    kernel = render(
        "layers/vector.cpp",
        entry=snake_case(op_type),
        inputs={tensor: cpp_type(array.dtype.name) for tensor, array in inputs.items()},
        output_type=cpp_type(expected.dtype.name),
        rows=expected.size // row,
        row=row,
        tile=_VECTOR_TILE,
        channels=0 if scales is None else scales.size,
        steps=steps,
    )
    tiles = expected.size // row * math.ceil(row / _VECTOR_TILE)
    arrays = {**inputs, **({} if scales is None else {"scales": scales})}
    return write_case(folder, op_type, arrays, {"y": expected}, kernel, min(tiles, USUAL_BLOCKS))
