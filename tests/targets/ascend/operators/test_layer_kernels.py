import numpy as np
import pytest

from qforge.targets.ascend import operators

EXACT = operators.DebugOptions(rtol=0, atol=0)
REFERENCES = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Relu": lambda x: np.maximum(x, 0),
    "Abs": np.abs,
    "Exp": np.exp,
    "Sqrt": np.sqrt,
    "Log": np.log,
    "Neg": np.negative,
    "LeakyRelu": lambda x: np.where(x < 0, 0.3 * x, x),
    "Clip": lambda x: np.minimum(x, 1.5),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Silu": lambda x: x / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def mismatches(case, options=None):
    (result,) = operators.debug_case(case, options)
    return result.mismatches


def test_quantize(tmp_path, generator):
    x = np.float16(generator.integers(-300, 300, (3, 7001)) / 4)
    expected = np.int8(np.clip(np.rint(np.float32(x) * 2) - 7, -128, 127))
    assert mismatches(operators.write_quantize(tmp_path, x, 2.0, -7, expected)) == 0


def test_dequantize_sums_by_channel(tmp_path, generator):
    x, scale = generator.integers(-(10**6), 10**6, (2, 3, 5, 7), np.int32), np.float32([1e-3, 2e-4, 3e-5])
    expected = np.float16(np.float32(x) * scale[:, None, None])
    assert mismatches(operators.write_dequantize(tmp_path, x, scale, expected), EXACT) == 0


def test_dequantize_int8(tmp_path):
    x = np.arange(-128, 128, dtype=np.int8)
    expected = (np.float32(x) - 5) * np.float32(0.1)
    assert mismatches(operators.write_dequantize(tmp_path, x, 0.1, expected, offset=5), EXACT) == 0


@pytest.mark.parametrize("op_type", operators.ELEMENTWISE_OPS)
def test_elementwise(tmp_path, generator, op_type):
    reference, dtype = REFERENCES[op_type], np.float32 if op_type in ("Sub", "Tanh") else np.float16
    inputs = [
        dtype(generator.normal(0, 2, shape)) for shape in [(3, 701), (3, 1)][: getattr(reference, "nin", 1)]
    ]
    with np.errstate(invalid="ignore"):
        expected = dtype(reference(*map(np.float64, inputs)))
    parameters = {"LeakyRelu": {"alpha": 0.3}, "Clip": {"max": 1.5}}.get(op_type, {})
    assert mismatches(operators.write_elementwise(tmp_path, op_type, inputs, expected, **parameters)) == 0


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "scaled"), [((2, 35), 300, 83, False), ((1,), 17, 70, True)]
)
def test_matmul(tmp_path, generator, rows, depth, columns, scaled):
    x = generator.integers(-128, 128, (*rows, depth), np.int8)
    weight = generator.integers(-128, 128, (depth, columns), np.int8)
    bias = generator.integers(-9999, 9999, columns, np.int32)
    expected, scale = np.int32(x) @ weight + bias, None
    if scaled:
        scale = np.float32(generator.uniform(1e-4, 1e-3, columns))
        kept = (scale.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
        expected = np.float16(np.float32(expected) * kept)
    assert mismatches(operators.write_matmul(tmp_path, x, weight, bias, expected, scale), EXACT) == 0
