"""What the methods optimise must be what is exported."""

import numpy as np
import pytest

from qforge.export.qdq import to_qdq
from tests.graphs import calibrated, layer_config, random_samples, run_onnx_runtime, run_torch, sqnr_db
from tests.quant.models import assert_sound, every_layer, residual, transformer, two_ways


def assert_equals_onnx_runtime(model, **settings):
    """Sums in another order may tip a rare tie, and later layers pass that on."""
    samples = random_samples(model, 12)
    plan = calibrated(model, samples[:6], **settings)  # so that the others saturate
    assert_sound(plan)
    ours = run_torch(model, samples, plan)
    for name, theirs in run_onnx_runtime(to_qdq(model, plan), samples).items():
        assert np.mean(np.abs(ours[name] - theirs) > 2e-4 * np.abs(theirs).max()) < 0.03


@pytest.mark.parametrize("model", [residual, every_layer, transformer, two_ways])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"symmetric_activations": True, "disable_quant_optimization": True},
        {"enable_solver": True, "weight_bits": 4, "symmetric_weights": False, "calibration_method": "KL"},
        {"enable_easy_quant": True, "per_channel": False, "conv_bias_data_type": "FP32"},
        {"enable_lsq": True, "activation_bits": 4, "finetune_epochs": 5, "finetune": {"holdout": 0}},
    ],
    ids=["minmax", "symmetric", "solver", "easy_quant", "lsq"],
)
def test_it_equals_onnx_runtime_on_the_exported_model(model, settings):
    assert_equals_onnx_runtime(model(), **settings)


@pytest.mark.parametrize("bits", [2, 3, 5, 7, 9, 16])
@pytest.mark.parametrize("symmetric", [True, False])
def test_it_equals_onnx_runtime_at_any_width(bits, symmetric):
    assert_equals_onnx_runtime(
        every_layer(),
        weight_bits=bits,
        activation_bits=bits,
        symmetric_weights=symmetric,
        symmetric_activations=symmetric,
    )


@pytest.mark.parametrize("seed", range(12))
def test_it_equals_onnx_runtime_with_any_mix_of_types(seed):
    rng, model = np.random.default_rng(seed), (residual, every_layer, transformer)[seed % 3]()
    entries = [
        layer_config(layer_name=node.name, **{field: rng.choice(types)})
        for node in model.graph
        for field, types, chance in (
            ("data_type", ["U8", "S8", "U16", "S16", "FP32"], 0.5),
            ("output_data_type", ["U8", "S8", "U16", "S16", "FP32"], 0.2),
            ("weight_data_type", ["S4", "S16", "FP32"], 0.4),
        )
        if rng.random() < chance
    ]
    assert_equals_onnx_runtime(model, layer_configs=entries, enable_solver=seed >= 6)


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("symmetric", [True, False])
def test_each_bit_is_worth_six_decibels(per_channel, symmetric):
    samples = random_samples(residual(), 4)
    shape = {"per_channel": per_channel, "symmetric_weights": symmetric, "symmetric_activations": symmetric}
    widths = [2, 4, 6, 8, 10, 12, 14, 16]
    plans = [calibrated(residual(), samples, weight_bits=n, activation_bits=n, **shape) for n in widths]
    gains = np.diff([sqnr_db(residual(), plan, samples) for plan in plans])
    assert gains.min() > 6
    assert gains[1:].mean() == pytest.approx(12, abs=1)
