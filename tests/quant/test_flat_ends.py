import numpy as np
import pytest

from tests.graphs import calibrated, parse, run_onnx_runtime, run_torch

FUNCTIONS = {
    "Sigmoid": "y = Sigmoid(h)",
    "Tanh": "y = Tanh(h)",
    "HardSigmoid": "y = HardSigmoid(h)",
    "HardSwish": "y = HardSwish(h)",
    "Gelu": "y = Gelu(h)",
    "Mish": "y = Mish(h)",
    "Silu": "s = Sigmoid(h)  y = Mul(h, s)",
    "transposed": "t = Transpose(h)  s = Sigmoid(t)  y = Transpose(s)",
}


def build(body, low, high, outputs="float[1,2001] y", **settings):
    model = parse(f"g (float[1,2001] x) => ({outputs}) {{ h = Neg(x)  {body} }}")
    samples = [{"x": -np.linspace(low, high, 2001, dtype=np.float32)[None]}]
    plan = calibrated(model, samples, **settings)
    grid = plan.tensor_grid("h")
    return model, samples, plan, grid.dequantize(np.array([grid.dtype.qmin, grid.dtype.qmax]))


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_flat_end_gets_no_codes_and_the_result_loses_nothing(name, bits):
    model, samples, plan, (low, _) = build(FUNCTIONS[name], -100, 5, activation_bits=bits)
    assert -20 < low < -2
    exact, found = run_onnx_runtime(model, samples)["y"], run_torch(model, samples, plan)["y"]
    is_clipped = -samples[0]["x"] < low - plan.tensor_grid("x").scale
    assert np.abs(found - exact)[0][is_clipped].max() <= 0.8 * plan.tensor_grid("y").scale


def test_a_sigmoid_whose_results_are_all_tiny_keeps_its_inputs():
    *_, (low, _) = build(FUNCTIONS["Sigmoid"], -30, -20)
    assert low == pytest.approx(-30, abs=0.2)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("s = Tanh(h)  y = Add(h, s)", "float[1,2001] y"),
        ("y = Tanh(h)", "float[1,2001] y, float[1,2001] h"),
    ],
)
def test_a_tensor_that_is_read_in_another_way_too_is_kept_whole(body, outputs):
    *_, (low, _) = build(body, -100, 5, outputs)
    assert low == pytest.approx(-100, abs=0.5)
