import numpy as np
import pytest

from qforge.analysis.distribution import Draw, Histogram, activation_distribution, weight_distribution
from qforge.analysis.layers import find_layers, layer_errors
from qforge.analysis.survey import survey_layers
from qforge.core.plan import Grid, IntType, LayerWeights, QuantPlan
from qforge.engine.network import Network
from qforge.export.qdq import to_qdq
from tests.analysis.builds import sqnr
from tests.graphs import CPU, calibrated, parse, random_samples, run_onnx_runtime


def test_the_walk_agrees_with_whole_runs():
    model = parse(
        """g (float[1,4,6,6] x) => (float[1,4,6,6] s, float[1,2,6,6] y) {
            c = Conv <pads = [1, 1, 1, 1]> (x, w)  r = Relu(c)  s = Add(r, x)
            half, unused = Split <axis = 1, num_outputs = 2> (s)  y = Mul(half, half)
        }""",
        w=(4, 4, 3, 3),
    )
    samples, network = random_samples(model, 3), Network(model, CPU)
    plan = calibrated(model, samples)
    survey = survey_layers(network, plan, samples)

    exact, rounded = run_onnx_runtime(model, samples), run_onnx_runtime(to_qdq(model, plan), samples)
    accumulated = {error.output.name: error.similarity.sqnr_db for error in survey.accumulated}
    for name, values in exact.items():
        assert accumulated[name] == pytest.approx(sqnr(values, rounded[name]), abs=0.1)
        assert (survey.draws[name].least, survey.draws[name].most) == pytest.approx(
            (values.min(), values.max()), rel=1e-4, abs=1e-6
        )
    alone = layer_errors(network, plan, find_layers(network.nodes, plan), samples[:1], alone=True)
    assert [e.similarity.sqnr_db for e in survey.own] == pytest.approx(
        [e.similarity.sqnr_db for e in alone], abs=0.01
    )


@pytest.mark.parametrize(("length", "surveyed"), [(500_000, 4), (500_001, 2)])
def test_a_large_model_is_surveyed_on_fewer_samples(length, surveyed):
    model = parse(f"g (float[{length}] x) => (float[{length}] y) {{ y = Relu(x) }}")
    survey = survey_layers(Network(model, CPU), QuantPlan(), random_samples(model, 4))
    assert survey.samples == surveyed == survey.accumulated[0].similarity.count / length


def test_a_draw_keeps_the_outlier_that_it_misses_and_drops_what_is_not_finite():
    values = np.zeros(100_000, np.float32)
    values[[7, 8, 9]] = 50, np.nan, -np.inf
    draw = Draw.of(values, 16)
    assert (draw.values.tolist(), draw.least, draw.most) == ([0] * 16, 0, 50)
    assert Draw.of(values[8:10], 16) is None


def test_an_activation_is_counted_as_numpy_does_and_clipped_beyond_half_a_step():
    values = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    found = activation_distribution(Draw.of(values, 1000), Grid(IntType(4, signed=False), 0.25, 4))
    assert found.exact.counts.tolist() == np.histogram(values, found.exact.edges)[0].tolist()
    assert (found.rounded.start, found.rounded.end) == (-1, 2.75)
    assert found.clipped == pytest.approx(np.mean((values < -1.125) | (values > 2.875)), abs=0.001)


@pytest.mark.parametrize("value", [0.0, -3.0, 3e38])
def test_a_constant_has_a_histogram(value):
    histogram = Histogram.of(np.full(5, value, np.float32), value, value)
    assert histogram.start < value < histogram.end and histogram.counts.max() == 5


@pytest.mark.parametrize("axis", [0, 1])
def test_each_channel_of_weights_is_measured_by_its_own_scale(axis):
    codes, scale = np.array([[-7, 7, 9], [7, -7, 0]]), np.array([1, 100], np.float32)
    weight, stored = (np.moveaxis(each, 0, axis) for each in (codes * scale[:, None], codes.clip(-7, 7)))
    layer = LayerWeights(IntType(4, True, True), stored, scale, np.zeros(2, int), axis, np.zeros(2), True)
    found = weight_distribution(weight, layer)
    assert (found.exact.start, found.exact.end, found.clipped) == (-7, 9, 1 / 6)
