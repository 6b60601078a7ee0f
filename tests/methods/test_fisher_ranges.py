import numpy as np
import pytest
import torch

from qforge.core.plan import IntType
from qforge.engine.network import Network
from qforge.methods.fisher_ranges import Fisher
from qforge.quant.probing import OutputWeights
from qforge.quant.quantize import quantize
from qforge.tasks.parts import Part
from tests.graphs import CPU, GENERIC, calibrated, parse, quant_config, random_samples, sqnr_db

U8 = IntType(8, signed=False)


def loud_and_quiet(loud_counts):
    """`h` has one channel that is a hundred times the others."""
    gains = np.array([100.0, 1, 1, 1])
    return parse(
        "g (float[1,4,200] x) => (float[1,4,200] y) { h = Conv(x, w)  a = Abs(h)  y = Conv(a, v) }",
        w=np.diag(gains)[..., None],
        v=np.diag([loud_counts, 1, 1, 1])[..., None],
    )


def test_it_gives_up_a_loud_channel_that_nothing_depends_on():
    model = loud_and_quiet(1e-5)
    samples, others = random_samples(model, 16), random_samples(model, 16, seed=2)
    by_error, by_effect = (calibrated(model, samples, calibration_method=name) for name in ("MSE", "Fisher"))
    assert sqnr_db(model, by_effect, others) > sqnr_db(model, by_error, others) + 2


def test_it_keeps_a_loud_channel_that_matters():
    model = loud_and_quiet(1.0)
    samples = random_samples(model, 16)
    whole, kept = (calibrated(model, samples, calibration_method=name) for name in ("MinMax", "Fisher"))
    assert kept.tensor_grid("h").scale > 0.9 * whole.tensor_grid("h").scale


@pytest.mark.parametrize("seed", range(4))
def test_its_range_is_near_the_best_that_brute_force_finds(seed):
    rng = np.random.default_rng(seed)
    values = rng.standard_t(3, (32, 4000))
    gradient = rng.normal(size=values.shape) / (1 + values**2)
    observer = Fisher(quant_config())
    observer.observe(torch.tensor(values).float())
    observer.weigh(torch.tensor(values).float(), torch.tensor(gradient).float())

    def cost(low, high):
        cut = [((values - values.clip(*ends)) * gradient).sum(1) for ends in ((low, None), (None, high))]
        blind = 0.003 * np.square(values - values.clip(low, high)).mean()
        return 4 * np.square(cut).sum() + np.square(gradient).sum() * (((high - low) / 255) ** 2 / 12 + blind)

    shares = np.linspace(0.05, 1, 12)
    best = min(cost(values.min() * a, values.max() * b) for a in shares for b in shares)
    assert cost(*observer.range(U8)) < 1.05 * best


def test_without_a_gradient_it_minimises_the_squared_error():
    model = parse(
        "g (float[1,4,500] x) => (int64[1,1,500] y)"
        " { h = Conv(x, w)  a = Abs(h)  y = ArgMax <axis = 1> (a) }",
        w=(4, 4, 1),
    )
    samples = random_samples(model, 8)
    scales = [
        calibrated(model, samples, calibration_method=name, activation_bits=4).tensor_grid("h").scale
        for name in ("Fisher", "MSE", "MinMax")
    ]
    assert scales[0] == pytest.approx(scales[1], rel=0.1)
    assert scales[0] < 0.8 * scales[2]


def test_each_part_of_an_output_counts_against_its_own_variance():
    model = parse(
        "g (float[1,2,200] x) => (float[1,2,200] y) { h = Conv(x, w)  a = Abs(h)"
        "  p = Conv(a, u)  q = Conv(a, v)  y = Concat <axis = 1> (p, q) }",
        w=np.diag([30.0, 1])[..., None], u=[[[1.0], [0]]], v=[[[0], [1.0]]],
    )  # fmt: skip
    network, samples = Network(model, CPU), random_samples(model, 16)
    settings = quant_config(calibration_method="Fisher", activation_bits=5)
    apart = OutputWeights([Part(name, "y", False) for name in "pq"])
    whole, by_part = (
        quantize(network, samples, settings, GENERIC, weights=weights).tensor_grid("a").scale
        for weights in (OutputWeights(), apart)
    )
    assert by_part < 0.8 * whole


def test_the_number_of_gradient_samples_changes_the_ranges():
    model = loud_and_quiet(0.01)
    samples = random_samples(model, 16)
    few, many = (
        calibrated(model, samples, calibration_method="Fisher", observer={"gradient_samples": count}).groups
        for count in (1, 16)
    )
    assert few != many
