"""What a registered method is told, and what becomes of its answer."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import qforge
from qforge.core.errors import UserError
from tests.graphs import calibrated, layer_config, parse, random_samples, run_torch
from tests.quant.models import assert_sound, every_layer, linear, residual


@qforge.register_method("test_callback")
class Callback(qforge.LayerMethod):
    def fit(self, problem, current):
        return self.settings.plugin_settings["fit"](problem, current) or current


def fitted_by(fit, model, samples, **settings):
    return calibrated(
        model, samples, extra_methods=["test_callback"], plugin_settings={"fit": fit}, **settings
    )


def test_methods_see_each_quantized_layer_once_in_order():
    seen = []
    entries = [layer_config(layer_name="first", weight_data_type="FP32")]
    samples = random_samples(residual(), 2)
    fitted_by(lambda problem, _: seen.append(problem.name), residual(), samples, layer_configs=entries)
    assert seen == ["stem", "second", "head"]


def test_a_method_starts_from_the_built_in_ones_answer():
    samples = random_samples(every_layer(), 4)
    alone = calibrated(every_layer(), samples, enable_solver=True, symmetric_weights=False)
    followed = fitted_by(lambda *_: None, every_layer(), samples, enable_solver=True, symmetric_weights=False)
    for name, layer in alone.weights.items():
        np.testing.assert_array_equal(followed.weights[name].dequantize(), layer.dequantize())


@pytest.mark.parametrize("width", [6, 400])
def test_statistics_are_numpys_moments_of_the_quantized_stream_against_the_float_one(width):
    model = parse(
        "g (float[1,9,4] x) => (float[1,9,3] y) { h = MatMul(x, w)  t = Sigmoid(h) [last] y = MatMul(t, v) }",
        w=(4, width),
        v=(width, 3),
    )
    samples, problems = random_samples(model, 8), {}
    constants = {"columns": 10**6, "max_columns_per_input": 10**6, "pooled_weight": 0}
    plan = fitted_by(
        lambda p, _: problems.update({p.name: p}), model, samples, weight_bits=3, solver=constants
    )
    x = run_torch(model, samples, plan, ["t"])["t"].reshape(-1, width).astype(float)
    error = run_torch(model, samples)["y"].reshape(-1, 3) - x @ problems["last"].weight[0].numpy().T
    moments, statistics = np.cov(x.T, error.T, bias=True), problems["last"].statistics
    assert statistics.count == 72
    np.testing.assert_allclose(statistics.input_mean[0], x.mean(0), atol=1e-5)
    np.testing.assert_allclose(statistics.error_mean[0], error.mean(0), atol=1e-5)
    np.testing.assert_allclose(statistics.input_covariance[0], moments[:width, :width], atol=1e-5)
    np.testing.assert_allclose(statistics.error_covariance[0], moments[width:, :width], atol=1e-5)


@pytest.mark.parametrize("max_inputs", [8192, 5])
@pytest.mark.parametrize("method", ["enable_bias_correction", "enable_solver", "enable_easy_quant"])
def test_no_channel_is_left_with_a_mean_error(method, max_inputs):
    model, samples = every_layer(), random_samples(every_layer(), 8)
    unclipped = [layer_config(start_tensor_names=["DEFAULT"], data_type="FP32")]
    settings = {"weight_bits": 3, "layer_configs": unclipped, "solver": {"max_inputs": max_inputs}}

    def worst_mean_error(**switch):
        plan = calibrated(model, samples, **settings, **switch)
        exact, rounded = (run_torch(model, samples, which, ["c2", "y"]) for which in (None, plan))
        means = (rounded["c2"] - exact["c2"]).mean((0, 1, 3, 4)), (rounded["y"] - exact["y"]).mean((0, 1, 2))
        return np.abs(np.concatenate(means)).max()

    assert worst_mean_error(**{method: True}) < 1e-3 < 1e-2 < worst_mean_error()


@pytest.mark.parametrize(
    "slip",
    [
        lambda r: replace(r, steps=r.steps + 0.5),
        lambda r: replace(r, steps=r.steps * 2),
        lambda r: replace(r, scale=-r.scale),
        lambda r: replace(r, bias=r.bias * torch.nan),
    ],
    ids=["fraction", "overflow", "negative_scale", "nan_bias"],
)
def test_a_methods_slip_is_refused_by_name(slip):
    with pytest.raises(ValueError, match="Callback on stem"):
        fitted_by(lambda _, current: slip(current), residual(), random_samples(residual(), 2))


def test_a_bias_that_a_method_makes_huge_still_fits():
    model = linear([[1, 0.5]])
    plan = fitted_by(
        lambda _, current: replace(current, bias=current.bias + 1e7), model, random_samples(model)
    )
    assert_sound(plan)
    assert plan.weights["layer"].integer_bias
    assert plan.weights["layer"].bias == pytest.approx(1e7)


def test_an_unknown_method_points_to_plugins():
    with pytest.raises(UserError, match=r"no 'test_calback'.*plugins.*'test_callback'"):
        calibrated(residual(), random_samples(residual(), 1), extra_methods=["test_calback"])
