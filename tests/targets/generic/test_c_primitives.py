"""Each primitive alone, on the inputs where C and NumPy are most likely to part."""

import itertools

import numpy as np
import pytest

from qforge.runtime.elementwise import FUNCTIONS
from qforge.runtime.kernels import KERNELS
from tests.targets.generic.compiled import FASTEST, SANITIZED, assert_same_as_simulator, one_op

FLOATS = ["float16", "float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
ELEMENTARY = ["exp", "log", "tanh", "erf", "sin", "cos", "atan"]
UNARY = ["abs", "negate", "floor", "round", "sqrt", "not", *ELEMENTARY]
LOGICAL = ["equal", "less", "and", "or", "not"]
both_ways = pytest.mark.parametrize("flags", [SANITIZED, FASTEST], ids=["sanitized", "fastest"])


def edges(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind != "f":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([low, low + 1, 0, 1, 2, 3, 7, 100, high - 1, high] + [-1, -2, -7] * (low < 0), dtype)
    sizes = [
        0,
        1e-40,
        3e-8,
        6e-8,
        2e-6,
        0.3,
        0.5,
        1,
        1.5,
        2.5,
        3,
        127.5,
        256,
        65519,
        65520,
        2**31,
        2**63,
        1e30,
    ]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *(-float(size) for size in sizes), np.inf, -np.inf, np.nan]).astype(dtype)


def map_cases():
    for function in sorted(set(FUNCTIONS) - {"copy", "where"}):
        for dtype in FLOATS + ["int8", "uint16", "int32", "int64"] * (function not in ELEMENTARY):
            x = edges(dtype)
            if function == "sqrt" and x.dtype.kind != "f":
                x = x[x >= 0]
            operands = [x] if function in UNARY else [x[:, None], x]
            if function == "power" and x.dtype.kind == "i":
                operands[1] = x[1:]  # the lowest exponent has no absolute value
            if function in ("max", "min") and dtype == "float16":
                operands[1] = x[x != 0]  # NumPy's choice between 0 and -0 depends on the type
            shape = np.broadcast_shapes(*(each.shape for each in operands))
            out = bool if function in LOGICAL else dtype
            yield f"{function}_{dtype}", one_op("map", operands, shape, out, function=function)
    for source, target in itertools.product(
        [*FLOATS, "int8", "uint32", "int64", "bool"], [*FLOATS, *INTEGERS, "bool"]
    ):
        x = edges(source)
        yield f"{source}_to_{target}", one_op("map", [x], x.shape, target, function="copy")
    wide = np.random.default_rng(0).normal(size=4000) * np.geomspace(1e-6, 1e3, 4000)
    for function in ELEMENTARY:  # float64 results show a difference in the last place
        yield f"{function}_wide", one_op("map", [wide], wide.shape, "float64", function=function)
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    yield "every_half", one_op("map", [halves], halves.shape, "float32", function="copy")
    x = edges("float32")
    yield "where", one_op("map", [edges(bool)[:, None], x, -x], (2, x.size), "float32", [2], function="where")
    for value in (-0.0, -np.inf, 1e-40, 0.1):
        yield (
            f"times_{value}",
            one_op("map", [x, np.float32(value)], x.shape, "float32", [1], function="multiply"),
        )


def random_array(rng, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def random_conv(rng):
    rank, groups = rng.integers(1, 4), int(rng.integers(1, 3))
    channels, filters = int(rng.choice([1, 3, 17])), int(rng.choice([1, 4, 7]))
    kernel, sizes, positions = (rng.integers(1, end, rank).tolist() for end in (4, 9, 9))
    geometry = {key: rng.integers(1, 3, rank).tolist() for key in ("strides", "dilations", "spacing")}
    geometry["pads"] = rng.integers(-1, 4, rank).tolist()
    x_type, w_type, out, bound = [
        ("uint8", "int8", "int32", 2**30),
        ("int8", "uint8", "int32", 2**30),
        ("uint16", "int16", "int64", 2**50),
        ("float32", "float32", "float32", None),
    ][rng.integers(4)]
    weight = random_array(rng, (groups * filters, channels, *kernel), w_type)
    zeros = [random_array(rng, (), x_type), random_array(rng, (len(weight), *[1] * (rank + 1)), w_type)]
    if bound is None:
        zeros = [np.float32(0)] * 2
    inputs = [random_array(rng, (2, groups * channels, *sizes), x_type), zeros[0], weight, zeros[1]]
    constants = [1, 2, 3] if rng.random() < 0.8 else [1, 3]
    return one_op(
        "conv", inputs, (2, len(weight), *positions), out, constants, bound=bound, groups=groups, **geometry
    )


def kernel_cases():
    rng = np.random.default_rng(0)
    for number in range(16):
        yield f"conv_{number}", random_conv(rng)
    for dtype, out, bound in [
        ("uint8", "int32", 2**30),
        ("int16", "int64", 2**50),
        ("int32", "int32", 2**63 - 1),
        ("float32", "float32", None),
    ]:
        a, b = random_array(rng, (2, 1, 35, 19), dtype), random_array(rng, (3, 6, 19), dtype)
        zero = np.array(9 * (dtype == "uint8"), dtype)
        yield f"matmul_{dtype}", one_op("matmul", [a, zero, b, zero], (2, 3, 35, 6), out, [1, 3], bound=bound)
    for dtype, function in itertools.product(["int8", "float32"], ["add", "multiply", "max", "min"]):
        x, name = random_array(rng, (2, 7, 5), dtype), f"{function}_{dtype}"
        window = {"kernel": [3], "strides": [2], "dilations": [2], "pads": [1]}
        yield (
            f"pool_{name}",
            one_op("pool", [x, x[0, 0, 0]], (2, 7, 3), dtype, [1], function=function, **window),
        )
        yield f"reduce_{name}", one_op("reduce", [x], (2, 1, 5), dtype, function=function, axis=1)
        yield f"scan_{name}", one_op("scan", [x], x.shape, dtype, function=function, axis=1)
        places = np.array([3, 69, 3, 0, 3])
        yield f"scatter_{name}", one_op("scatter", [x, places, x[0, 1]], x.shape, dtype, function=function)
    for dtype, largest, count in itertools.product(["uint8", "float32"], [True, False], [1, 40]):
        x = rng.choice(edges(dtype), (2, 40, 3))
        yield (
            f"rank_{dtype}_{largest}_{count}",
            one_op("rank", [x], (2, count, 3), "int64", axis=1, largest=largest),
        )
    x = np.arange(-40, 40, dtype=np.int8)
    for divisor in (1, 2, 6, 8):  # full of ties
        inputs = [np.int64(1), np.int64(divisor), x, np.int32(3)]
        yield (
            f"requantize_{divisor}",
            one_op("requantize", inputs, x.shape, "int8", [0, 1, 3], low=-50, high=60),
        )
    yield "lookup", one_op("lookup", [x, random_array(rng, 256, "int16")], x.shape, "int16", [1], first=-128)
    yield "view", one_op("view", [x], (8, 10), "int8")
    yield "strided", one_op("strided", [x], (3, 2, 4), "int8", start=70, strides=[-20, 0, 2])
    yield (
        "concat",
        one_op("concat", [x.reshape(8, 10), x[:0].reshape(8, 0), x[:8, None]], (8, 11), "int8", axis=1),
    )
    yield (
        "take",
        one_op("take", [x.reshape(4, 5, 4), np.array([[-5, 4], [0, -1]])], (4, 2, 2, 4), "int8", axis=1),
    )
    yield "empty", one_op("map", [x[:0]], (0,), "float32", function="copy")


@both_ways
def test_every_map_function(flags, tmp_path):
    cases = dict(map_cases())
    assert {program.ops[0].attributes["function"] for program, _ in cases.values()} == set(FUNCTIONS)
    assert_same_as_simulator(cases, tmp_path, flags)


@both_ways
def test_every_other_primitive(flags, tmp_path):
    cases = dict(kernel_cases())
    assert {program.ops[0].kind for program, _ in cases.values()} == set(KERNELS)
    assert_same_as_simulator(cases, tmp_path, flags)


@pytest.mark.slow
@both_ways
def test_many_random_convolutions(flags, tmp_path):
    rng = np.random.default_rng(1)
    assert_same_as_simulator({f"conv_{n}": random_conv(rng) for n in range(150)}, tmp_path, flags)
