import numpy as np
import pytest

from qforge.core.errors import UserError
from qforge.core.plan import Edge
from qforge.engine.network import Network
from qforge.quant.quantize import quantize
from tests.graphs import (
    CPU,
    GENERIC,
    calibrated,
    parse,
    quant_config,
    random_samples,
    run_onnx_runtime,
    run_torch,
)
from tests.quant.models import feeds, residual, transformer

CLIPPING = {"calibration_method": "Percentile", "observer": {"percentile": 80}}


def span(grid):
    return grid.dequantize(np.array([grid.dtype.qmin, grid.dtype.qmax]))


def test_min_max_ranges_are_those_of_onnx_runtimes_tensors():
    samples = random_samples(residual(), 4)
    plan = calibrated(residual(), samples)
    for name, values in run_onnx_runtime(residual(), samples, ["r0", "r1", "c2", "r2", "y"]).items():
        grid = plan.tensor_grid(name)
        assert grid.scale == pytest.approx((values.max() - min(values.min(), 0)) / 255, rel=1e-5)
        assert grid.zero_point == round(-values.min() / grid.scale)


def test_a_sharing_group_covers_its_members_and_its_constants():
    model = parse(
        "g (float[1,2] x) => (float[1,5] y) { a = Abs(x)  y = Concat <axis = 1> (x, a, c) }", c=[[-7.0]]
    )
    grid = calibrated(model, feeds([[-3, 1]])).tensor_grid("a")
    assert span(grid) == pytest.approx([-7, 3], abs=grid.scale)


def test_a_pads_fill_value_is_in_range():
    model = parse(
        "g (float[1,2] x) => (float[1,3] y) { y = Pad(x, pads, fill) }", pads=[0, 0, 0, 1], fill=9.0
    )
    samples = feeds([[0, 1]])
    assert run_torch(model, samples, calibrated(model, samples))["y"].max() == pytest.approx(9)


@pytest.mark.parametrize("mean", ["GlobalAveragePool(r)", "ReduceMean(r, axes)"])
def test_no_method_clips_what_goes_straight_into_a_global_mean(mean):
    model = parse(
        "g (float[1,2,4,4] x) => (float[1,2,1,1] y)"
        f" {{ a = Conv(x, w)  b = Conv(a, v)  s = Add(a, b)  r = Relu(s)  y = {mean} }}",
        w=(2, 2, 1, 1), v=(2, 2, 1, 1), axes=[2, 3],
    )  # fmt: skip
    samples = random_samples(model, 8)
    whole, clipped = calibrated(model, samples), calibrated(model, samples, **CLIPPING)
    assert [clipped.tensor_grid(name) == whole.tensor_grid(name) for name in "abr"] == [False, True, True]


def test_no_method_clips_the_ends_constants_logits_or_probabilities():
    samples = random_samples(transformer(), 8)
    whole, clipped = calibrated(transformer(), samples), calibrated(transformer(), samples, **CLIPPING)
    for name in ("x", "masked", "p", "y"):
        assert clipped.tensor_grid(name) == whole.tensor_grid(name)
    assert clipped.edge_grid(Edge("mask", 1)) == whole.edge_grid(Edge("mask", 1))
    assert clipped.tensor_grid("a").scale < whole.tensor_grid("a").scale / 2


@pytest.mark.parametrize("axis", [1, -1])
def test_a_mask_saturates_and_does_not_widen_the_logits_range(axis):
    model = parse(
        f"g (float[1,3] x) => (float[1,3] y) {{ m = Add(x, mask)  y = Softmax <axis = {axis}> (m) }}",
        mask=[0, 0, -1e4],
    )
    samples = feeds([[1, 2, 3], [4, 0, 3]])
    plan = calibrated(model, samples, observer={"softmax_depth": 10})
    assert span(plan.tensor_grid("m")) == pytest.approx([2 - 10, 4], abs=0.05)
    np.testing.assert_allclose(
        run_torch(model, samples, plan)["y"], run_torch(model, samples)["y"], atol=0.01
    )


@pytest.mark.parametrize("method", ["Percentile", "KL"])
def test_histogram_calibration_accepts_samples_whose_shapes_vary(method):
    model = parse("g (float[1,5,8] x) => (float[1,5,4] y) { h = MatMul(x, w)  y = Tanh(h) }", w=(8, 4))
    rows = np.random.default_rng(0).normal(size=(1, 45, 8)).astype(np.float32)
    even, uneven = ([{"x": x} for x in np.split(rows, cuts, 1)] for cuts in (9, [5, 14, 19, 28]))

    network = Network(model, CPU)
    network.batch_size = 1  # shapes can differ only between batches
    settings = quant_config(calibration_method=method, activation_bits=4, observer={"percentile": 95})
    expected, actual = (
        quantize(network, side, settings, GENERIC).tensor_grid("h") for side in (even, uneven)
    )
    assert actual.scale == pytest.approx(expected.scale, rel=1e-5)


@pytest.mark.parametrize("bad", [-1, 0])
def test_nan_or_infinity_names_its_tensor_and_node(bad):
    model = parse("g (float[1,2] x) => (float[1,2] y) { [logarithm] y = Log(x) }")
    with pytest.raises(UserError, match=r"'y' \(from node 'logarithm'\) holds NaN or infinity"):
        calibrated(model, feeds([[1, 2], [1, bad]]))
