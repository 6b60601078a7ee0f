import numpy as np
import pytest

from tests.graphs import calibrated, layer_config, parse, random_samples, run_torch
from tests.quant.models import linear

CONSTANTS = {"candidates": 9, "smallest_scale": 0.4, "largest_scale": 1.2, "columns": 10**6}
RATIOS = [1, *np.linspace(0.4, 1.2, 8)]


def cosine(a, b):
    return np.sum(a * b) / np.linalg.norm(a) / np.linalg.norm(b)


def test_each_weight_scale_is_the_candidate_with_the_best_cosine():
    weight = np.random.default_rng(0).laplace(size=(8, 24))
    model = linear(weight)
    samples = random_samples(model, 64)
    plan = calibrated(
        model, samples, enable_easy_quant=True, easy_quant=CONSTANTS, weight_bits=3, activation_bits=4
    )
    exact, rounded = (run_torch(model, samples, which, ["x"])["x"][:, 0] for which in (None, plan))
    exact, rounded = exact - exact.mean(0), rounded - rounded.mean(0)
    for row, ours in zip(weight, plan.weights["layer"].dequantize(), strict=True):
        scales = np.abs(row).max() / 3 * np.array(RATIOS)
        best = max(cosine(exact @ row, rounded @ np.rint(row / scale).clip(-4, 3)) for scale in scales)
        assert cosine(exact @ row, rounded @ ours) == pytest.approx(best, abs=1e-5)


def test_a_shared_input_scale_is_the_best_candidate_for_all_its_readers():
    rng = np.random.default_rng(0)
    v, w = rng.normal(size=(2, 8, 4))
    model = parse(
        """g (float[1,16,8] x) => (float[1,16,4] y, float[1,16,4] z) {
            [cosh] e = Cosh(x)  y = MatMul(e, v)  z = MatMul(e, w)
        }""",
        v=v,
        w=w,
    )
    samples = random_samples(model, 8)
    settings = {"activation_bits": 3, "layer_configs": [layer_config(layer_name="cosh", data_type="FP32")]}
    before = calibrated(model, samples, **settings)
    after = calibrated(model, samples, enable_easy_quant=True, easy_quant=CONSTANTS, **settings)
    e = run_torch(model, samples, None, ["e"])["e"]

    def score(scale):
        return sum(cosine(e @ weight, np.rint(e / scale).clip(0, 7) @ weight) for weight in (v, w))

    best = max(before.tensor_grid("e").scale * np.array(RATIOS), key=score)
    assert after.tensor_grid("e").scale == pytest.approx(best)
    assert after.tensor_grid("e") != before.tensor_grid("e")
    assert after.tensor_grid("y") == before.tensor_grid("y")
