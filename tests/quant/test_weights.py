import numpy as np
import pytest

from qforge.core.scheme import Scheme
from qforge.export.qdq import to_qdq
from tests.graphs import calibrated, parse, random_samples, run_onnx_runtime, sqnr_db
from tests.quant.models import assert_sound, feeds, linear

WEIGHT = [[0.7, -0.32, 0.14], [-2.8, 1.1, 0.0]]
HALF_STEPS = feeds([[0, 0], [127.5, 127.5]])
FEW_STEPS = {"finetune_epochs": 5}
METHODS = {
    "nearest": {},
    "solver": {"enable_solver": True},
    "easy_quant": {"enable_easy_quant": True},
    "bias_correction": {"enable_bias_correction": True},
    "adaround": {"enable_adaround": True, "init": "nearest", "finetune": {"holdout": 0}, **FEW_STEPS},
    "lsq": {"enable_lsq": True, "finetune": {"holdout": 0}, **FEW_STEPS},
}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


@pytest.mark.parametrize(
    ("settings", "codes", "scale", "zero_point"),
    [
        ({}, [[7, -3, 1], [-7, 3, 0]], [0.1, 0.4], [0, 0]),
        ({"per_channel": False}, [[2, -1, 0], [-7, 3, 0]], [0.4], [0]),
        ({"symmetric_weights": False}, [[15, 0, 7], [0, 15, 11]], [0.068, 0.26], [5, 11]),
        ({"symmetric_weights": False, "per_channel": False}, [[14, 10, 12], [0, 15, 11]], [0.26], [11]),
    ],
)
def test_nearest_rounding_by_hand(settings, codes, scale, zero_point):
    layer = calibrated(linear(WEIGHT), feeds([[1, 2, 3]]), weight_bits=4, **settings).weights["layer"]
    assert (layer.codes.tolist(), layer.zero_point.tolist()) == (codes, zero_point)
    assert layer.scale == pytest.approx(scale)


@each_method
def test_narrow_weights_never_take_the_lowest_code(method):
    model = linear(np.random.default_rng(0).normal(size=(8, 16)))
    plan = calibrated(
        model, random_samples(model), Scheme("chip", narrow_weights=True), weight_bits=3, **method
    )
    assert plan.weights["layer"].codes.min() == -3


def test_the_bias_lies_on_the_accumulators_grid():
    layer = calibrated(linear([[127, 1], [12.7, 1]], [1.3, 1.03]), HALF_STEPS).weights["layer"]
    assert layer.bias_codes(0.5).tolist() == [3, 21]
    assert layer.bias == pytest.approx([1.5, 1.05])


def tiny_weights():
    return parse(
        "g (float[1,2,1,1] x) => (float[1,2,1,1] y) { [layer] y = Conv(x, w, b) }",
        w=np.array([1e-7, -1e-7, 1e-7, 5e-8]).reshape(2, 2, 1, 1),
        b=[5, -4.5],
    ), [{"x": sample["x"].reshape(1, 2, 1, 1)} for sample in HALF_STEPS]


@each_method
def test_tiny_weights_do_not_overflow_the_bias(method, heard):
    model, samples = tiny_weights()
    plan = calibrated(model, samples, refine_weight_threshold=-1, **method)
    layer = plan.weights["layer"]
    assert_sound(plan)
    assert layer.integer_bias
    assert np.abs(layer.bias_codes(0.5)).max() + 2 * 255 * 128 < 2**31
    assert "layer: raised 2 weight scales so that the bias fits in 32 bits." in heard.notes
    assert run_onnx_runtime(to_qdq(model, plan), samples)["y"][0].ravel() == pytest.approx(
        [5, -4.5], abs=0.03
    )


def test_disable_auto_refine_scale_leaves_such_a_bias_in_float(heard):
    plan = calibrated(*tiny_weights(), refine_weight_threshold=-1, disable_auto_refine_scale=True)
    layer = plan.weights["layer"]
    assert layer.scale == pytest.approx([1e-7 / 127] * 2, abs=0)
    assert (layer.integer_bias, layer.bias.tolist()) == (False, [5, -4.5])
    assert "overflows 32 bits" in heard.warnings[0]


def test_conv_bias_data_type_fp32_keeps_the_bias_exact(heard):
    layer = calibrated(*tiny_weights(), conv_bias_data_type="FP32").weights["layer"]
    assert (layer.integer_bias, layer.bias.tolist()) == (False, [5, -4.5])
    assert heard.warnings == heard.notes == []


@pytest.mark.parametrize("method", ["nearest", "solver", "easy_quant"])
def test_refine_weight_threshold_is_the_least_range_of_a_channel(method):
    model = linear([[1e-7, -3e-8], [1, 0.3]])
    plan = calibrated(model, random_samples(model), refine_weight_threshold=1e-4, **METHODS[method])
    assert plan.weights["layer"].scale[0] * 127 == pytest.approx(1e-4, rel=0.01)


@each_method
@pytest.mark.parametrize("symmetric", [True, False])
def test_a_zero_filter_and_a_dead_relu_get_positive_scales_and_keep_their_bias(method, symmetric):
    model = parse(
        """g (float[1,2,3] x) => (float[1,2,3] y, float[1,2,3] z) {
            y = Conv(x, zero_filter, b)  c = Conv(x, w, far_below)  dead = Relu(c)  z = Conv(dead, w, b)
        }""",
        zero_filter=[[[0.0], [0]], [[1], [-1]]], b=[1.5, -0.75], w=(2, 2, 1), far_below=[-50.0, -50],
    )  # fmt: skip
    samples = random_samples(model, 8)
    plan = calibrated(model, samples, calibration_method="MSE", symmetric_weights=symmetric, **method)
    assert_sound(plan)
    outputs = run_onnx_runtime(to_qdq(model, plan), samples)
    np.testing.assert_allclose(outputs["y"][:, 0, 0], 1.5, atol=0.03)
    np.testing.assert_allclose(outputs["z"][:, 0, :, 0], [[1.5, -0.75]] * 8, atol=0.03)


@pytest.mark.parametrize(
    ("node", "x", "y", "shape", "axis"),
    [
        ("ConvTranspose(x, w, b)", "1,3,2,2", "1,64,3,3", (3, 64, 2, 2), 1),
        ("ConvTranspose(x, w, b)", "1,4,2,2", "1,4,3,3", (4, 4, 2, 2), 1),
        ("ConvTranspose <group = 2> (x, w, b)", "1,4,2,2", "1,4,3,3", (4, 2, 2, 2), 1),
        ("Gemm <transB = 0> (x, w, b)", "1,4", "1,4", (4, 4), 1),
        ("Gemm <transB = 1> (x, w, b)", "1,4", "1,4", (4, 4), 0),
    ],
)
def test_scales_follow_the_output_channels(node, x, y, shape, axis):
    peaks = np.arange(1.0, shape[axis] + 1)
    weight = np.random.default_rng(0).uniform(-1, 1, shape).swapaxes(axis, -1)
    weight = (weight / np.abs(weight).reshape(-1, len(peaks)).max(0) * peaks).swapaxes(axis, -1)
    model = parse(
        f"g (float[{x}] x) => (float[{y}] y) {{ [layer] y = {node} }}", w=weight, b=(int(y.split(",")[1]),)
    )
    samples = random_samples(model, 8)
    plan = calibrated(model, samples)
    assert plan.weights["layer"].scale == pytest.approx(peaks / 127)
    assert sqnr_db(model, plan, samples) > 30
