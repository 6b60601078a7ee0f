import math

import numpy as np
import pytest

from qforge.core.errors import UserError
from qforge.runtime import elementary, products
from qforge.runtime.kernels import execute
from qforge.runtime.program import Tensor

RANDOM = np.random.default_rng(0)
WIDE = RANDOM.choice([-1, 1], 4000) * 10 ** RANDOM.uniform(-12, 4, 4000)


def mapped(function, *operands, dtype=None):
    out = Tensor(operands[0].shape, np.dtype(dtype or operands[0].dtype))
    return execute("map", out, operands, {"function": function})


@pytest.mark.parametrize(
    ("name", "points", "absolute"),
    [
        ("exp", WIDE[np.abs(WIDE) < 600], 0),
        ("log", np.abs(WIDE) ** 3, 0),
        ("tanh", WIDE, 0),
        ("erf", WIDE, 0),
        ("atan", WIDE, 0),
        ("sin", WIDE, 1e-11),
        ("cos", WIDE, 1e-11),
    ],
)
def test_elementary_functions_are_far_finer_than_fp32(name, points, absolute):
    expected = [getattr(math, name)(point) for point in points]
    np.testing.assert_allclose(getattr(elementary, name)(points), expected, rtol=4e-9, atol=absolute)


@pytest.mark.parametrize("name", ["exp", "log", "tanh"])
def test_special_values(name):
    points = np.float32([0, -0.0, 1, -1, 200, -200, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(mapped(name, points), getattr(np, name)(points), rtol=2e-7)


def test_powers_of_any_sign():
    base, exponent = np.meshgrid(np.float32([-2, -1, 0, 0.5, 1, 3]), np.float32([-3, -0.5, 0, 0.5, 2, 3]))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(mapped("power", base, exponent), base**exponent, rtol=2e-7)


def test_integer_square_roots_are_exact_where_float64_is_not():
    roots = RANDOM.integers(2**29, 2**30.5, 500)
    squares = np.concatenate([roots * roots - 1, roots * roots, roots * roots + 1])
    assert mapped("sqrt", squares).tolist() == [math.isqrt(square) for square in squares.tolist()]


def test_what_c_leaves_undefined_is_defined():
    assert mapped("divide", np.int32([7, -7, 7]), np.int32([2, 2, 0])).tolist() == [3, -3, 0]
    floats = np.float32([np.nan, 1e30, -1e30, -1.9])
    assert mapped("copy", floats, dtype=np.int64).tolist() == [0, 2**63 - 1, -(2**63), -1]


def test_float_sums_run_in_index_order():
    row = np.float32([[1e30, 1, -1e30, *[1] * 61]])
    out, zero = Tensor((1, 1), np.dtype(np.float32)), np.float32(0)
    assert execute("reduce", out, [row], {"function": "add", "axis": 1}).item() == 61
    assert execute("matmul", out, [row, zero, np.ones_like(row), zero], {"bound": None}).item() == 61


@pytest.mark.parametrize("seed", range(40))
def test_conv_equals_its_definition(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(products, "_MOST_PATCH_ELEMENTS", 40)
    stride, dilation, spacing, taps, length = rng.integers(1, 5, 5).tolist()
    pad = int(rng.integers(-4, 6))
    x, weight = rng.integers(0, 2**16, (2, 4, 6)), rng.integers(-(2**15), 2**15, (4, 2, taps))
    expected = np.zeros((2, 4, length), np.int64)
    for channel, position, tap in np.ndindex(4, length, taps):
        index, between = divmod(position * stride + tap * dilation - pad, spacing)
        if 0 <= index < 6 and not between:
            group = x[:, channel // 2 * 2 :][:, :2, index]
            expected[:, channel, position] += (group - 77) @ (weight[channel, :, tap] + 5)
    geometry = {"strides": [stride], "dilations": [dilation], "spacing": [spacing], "pads": [pad]}
    inputs = [x, np.array(77), weight, np.array(-5)]
    attributes = geometry | {"groups": 2, "bound": 2 ** int(rng.choice([40, 60]))}
    np.testing.assert_array_equal(
        execute("conv", Tensor(expected.shape, expected.dtype), inputs, attributes), expected
    )


@pytest.mark.parametrize(("start", "stride"), [(0, 3), (1, -1)])
def test_a_strided_copy_cannot_leave_its_tensor(start, stride):
    with pytest.raises(UserError, match="outside"):
        execute("strided", Tensor((3,), np.dtype(float)), [np.ones(6)], {"start": start, "strides": [stride]})
