import numpy as np
import pytest

from tests.graphs import calibrated, layer_config, parse, random_samples, run_torch, sqnr_db
from tests.quant.models import assert_sound, every_layer, feeds, linear, residual


def solved(model, samples, constants=None, **settings):
    return calibrated(model, samples, enable_solver=True, solver=constants or {}, **settings)


def test_with_fine_codes_it_is_ridge_regression_of_the_float_output_on_the_rounded_input():
    rng = np.random.default_rng(0)
    weight, bias = rng.normal(size=(3, 6)), rng.normal(size=3)
    model = linear(weight, bias)
    samples = random_samples(model, 64)
    constants = {"damping": 0.05, "scarcity_damping": 0.5, "columns": 64, "shrinkage": 0, "restore_gain": 0}
    plan = solved(model, samples, constants, weight_bits=16, activation_bits=3)
    x, y = run_torch(model, samples, plan, ["x"])["x"][:, 0], run_torch(model, samples)["y"][:, 0]
    moments = np.cov(x.T, y.T, bias=True)
    pull = np.diag(moments)[:6].mean() * (0.05 + 0.5 * 6 / 64)
    expected = (moments[6:, :6] + pull * weight) @ np.linalg.inv(moments[:6, :6] + pull * np.eye(6))
    assert np.abs(expected - weight).max() > 0.03
    np.testing.assert_allclose(plan.weights["layer"].dequantize(), expected, atol=1e-3)
    np.testing.assert_allclose(plan.weights["layer"].bias, y.mean(0) - expected @ x.mean(0), atol=1e-3)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("symmetric", [True, False])
def test_it_beats_nearest_rounding_on_new_samples_for_every_kind_of_layer(bits, per_channel, symmetric):
    model, samples = every_layer(), random_samples(every_layer(), 48)
    settings = {"weight_bits": bits, "per_channel": per_channel, "symmetric_weights": symmetric}
    settings["layer_configs"] = [layer_config(start_tensor_names=["DEFAULT"], data_type="FP32")]
    nearest, plan = calibrated(model, samples[:32], **settings), solved(model, samples[:32], **settings)
    assert_sound(plan)
    assert sqnr_db(model, plan, samples[32:]) > sqnr_db(model, nearest, samples[32:]) + 2


@pytest.mark.parametrize(
    "constants",
    [{"max_inputs": 20}, {"search_inputs": 0}, {"columns": 1}],
    ids=["slices", "wide", "few_columns"],
)
def test_the_cheaper_paths_beat_nearest_rounding_too(constants):
    model, samples = residual(), random_samples(residual())
    nearest, plan = (
        calibrated(model, samples, weight_bits=3),
        solved(model, samples, constants, weight_bits=3),
    )
    assert sqnr_db(model, plan, samples) > sqnr_db(model, nearest, samples) + 3


def test_a_branch_undoes_its_shortcuts_error():
    model = parse(
        """g (float[1,16,6] x) => (float[1,16,6] y) {
            [coarse] h = MatMul(x, w)  [branch] b = MatMul(h, v)  y = Add(b, h)
        }""",
        w=np.eye(6) + np.random.default_rng(0).normal(size=(6, 6)) / 5,
        v=np.random.default_rng(1).normal(size=(6, 6)) / 10,
    )
    samples, coarse = random_samples(model, 16), [layer_config(layer_name="coarse", weight_data_type="S4")]
    on, off = (
        sqnr_db(model, solved(model, samples, {"correct_shortcut": flag}, layer_configs=coarse), samples)
        for flag in (True, False)
    )
    assert on > off + 3


def test_an_input_that_never_varied_keeps_its_weight():
    rows = np.random.default_rng(0).normal(size=(32, 3)) * [1, 0, 1]
    plan = solved(linear([[0.5, -0.9, 1.0]]), feeds(rows))
    assert plan.weights["layer"].dequantize()[0, 1] == pytest.approx(-0.9, abs=0.01)


@pytest.mark.parametrize("copies", [1, 5])
def test_one_sample_or_copies_of_it_leave_the_weights_near_their_own(copies):
    weight = np.random.default_rng(0).normal(size=(3, 8))
    plan = solved(linear(weight), random_samples(linear(weight), 1) * copies)
    np.testing.assert_allclose(plan.weights["layer"].dequantize(), weight, atol=0.05)


@pytest.mark.parametrize("gain", [1e-6, 1e6])
def test_the_size_of_the_data_does_not_matter(gain):
    model = linear(np.random.default_rng(0).normal(size=(6, 12)))
    samples = random_samples(model, 64)
    scaled = [{"x": sample["x"] * np.float32(gain)} for sample in samples]
    expected, actual = (
        sqnr_db(model, solved(model, side, weight_bits=4), side) for side in (samples, scaled)
    )
    assert actual == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize(
    ("after", "restored"),
    [("y = Tanh(h)", True), ("s = Add(h, x)  y = Tanh(s)", True), ("y = Add(h, x)", False)],
)
def test_only_before_an_activation_a_channel_gets_back_the_variance_that_least_squares_takes(after, restored):
    model = parse(f"g (float[1,6] x) => (float[1,6] y) {{ h = MatMul(x, w)  {after} }}", w=(6, 6))
    samples = random_samples(model, 512)

    def spread(restore_gain):
        plan = solved(model, samples, {"restore_gain": restore_gain}, weight_bits=2, activation_bits=16)
        return run_torch(model, samples, plan, ["h"])["h"].std(0) / run_torch(model, samples, None, ["h"])[
            "h"
        ].std(0)

    assert spread(0).mean() < 0.99
    assert spread(0.5).mean() == (pytest.approx(1, abs=0.005) if restored else spread(0).mean())


def test_inherited_error_that_cannot_be_predicted_is_left_alone():
    """With as many inputs as samples, a layer could fit the rounding noise of its input exactly."""
    model = linear(np.random.default_rng(0).normal(size=(32, 48)), np.zeros(32))
    samples = random_samples(model, 48)
    constants = {"scarcity_damping": 0, "restore_gain": 0}
    original = next(iter(model.graph)).inputs[1].const_value.numpy()
    trusting, wary = (
        solved(model, samples, constants | {"shrinkage": shrinkage}, weight_bits=16, activation_bits=6)
        .weights["layer"]
        .dequantize()
        for shrinkage in (0, 1)
    )
    assert np.linalg.norm(wary - original) < 0.3 * np.linalg.norm(trusting - original)


def test_before_a_global_mean_few_samples_are_not_learned_by_heart():
    """The same layer is fitted with and without knowing that only its means are read."""
    weight = np.random.default_rng(0).normal(size=(16, 48, 3, 3))
    layer = "[layer] h = Conv <pads = [1, 1, 1, 1]> (x, w)  y = GlobalAveragePool(h)"
    pooled, unpooled = (
        parse(f"g (float[1,48,6,6] x) => (float[1,16,1,1] y{more}) {{ {layer} }}", w=weight)
        for more in ("", ", float[1,16,6,6] h")
    )
    samples, others = random_samples(pooled, 12), random_samples(pooled, 64, seed=2)
    informed, plain = (solved(model, samples, weight_bits=4) for model in (pooled, unpooled))
    informed.groups, informed.tensors, informed.edges = {}, {}, {}
    plain.groups, plain.tensors, plain.edges = {}, {}, {}
    assert sqnr_db(pooled, informed, others) > sqnr_db(pooled, plain, others) + 1


@pytest.mark.parametrize("learning", [{}, {"enable_adaround": True, "finetune_epochs": 1}])
def test_an_rnns_time_steps_get_the_same_codes_which_beat_nearest_rounding(learning):
    model = parse(
        "g (float[8,1,4] x) => (float[8,1,1,24] y) { y = RNN <hidden_size = 24> (x, w, r) }",
        w=(1, 24, 4),
        r=np.random.default_rng(0).normal(size=(1, 24, 24)) / 7,
    )
    samples = random_samples(model, 48)
    plan = solved(model, samples[:32], weight_bits=3, **learning)
    steps = [name for name, layer in plan.weights.items() if layer.codes.shape == (24, 24)]
    assert len(steps) == 7 and len({plan.weights[name].dequantize().tobytes() for name in steps}) == 1
    nearest = calibrated(model, samples[:32], weight_bits=3)
    nearest.weights |= {name: layer for name, layer in plan.weights.items() if name not in steps}
    assert sqnr_db(model, plan, samples[32:]) > sqnr_db(model, nearest, samples[32:]) + 1


def test_a_convolution_that_is_shared_by_two_sizes_keeps_each_ones_bias():
    model = parse(
        "g (float[1,8,8,8] x) => (float[1,8,4,4] y) { h = Conv(x, w, a)  r = Relu(h)  y = Conv(r, w, b) }",
        w=(8, 8, 3, 3),
        a=np.full(8, 1.0),
        b=np.full(8, -3.0),
    )
    samples = random_samples(model, 24)
    plan, nearest = (how(model, samples[:16], weight_bits=4) for how in (solved, calibrated))
    first, second = plan.weights.values()
    assert np.array_equal(first.codes, second.codes)
    np.testing.assert_allclose(first.bias - second.bias, 4, atol=0.01)
    assert sqnr_db(model, plan, samples[16:]) > sqnr_db(model, nearest, samples[16:])


def test_a_clipped_outlier_at_one_token_does_not_ruin_the_weights():
    rng = np.random.default_rng(0)
    w = rng.normal(size=(32, 32))
    model = parse("g (float[1,32,32] x) => (float[1,32,32] y) { h = Abs(x)  [layer] y = MatMul(h, w) }", w=w)
    samples = random_samples(model, 32)
    for sample in samples:
        sample["x"][0, 0, 0] = 60
    plan = solved(model, samples, weight_bits=8, calibration_method="Percentile", observer={"percentile": 99})
    assert plan.tensor_grid("h").scale * 255 < 10
    [layer] = plan.weights.values()
    assert np.abs(layer.dequantize() - w.T).max() < 0.2 and np.abs(layer.bias).max() < 0.2
