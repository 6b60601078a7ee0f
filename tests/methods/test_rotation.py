import numpy as np
import pytest

from qforge.methods import bases, rotation
from tests.graphs import calibrated, parse, random_samples, sqnr_db
from tests.methods.test_equalizers import assert_same_outputs, equalized, weight_of
from tests.quant.models import SAME

WIDTH = 16


def heavy_tailed(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_t(2, shape)


def after_a_projection(rest, rank=4, **constants):
    """`a` is [1, 16, 4, 4], with no activation after it."""
    shapes = {"w": (WIDTH, 32, 1, 1), "v": (24, WIDTH, 1, 1), "u": (WIDTH, WIDTH, 1, 1), "b": (WIDTH,)}
    unknown = ",".join("?" * rank)
    return parse(
        f"g (float[1,32,4,4] x) => (float[{unknown}] y) {{ [project] a = Conv(x, w, b)  {rest} }}",
        **{n: heavy_tailed(*c) if isinstance(c, tuple) else c for n, c in (shapes | constants).items()},
    )


def rotated(model, **settings):
    return equalized(model, enable_rotation=True, **settings)


LINEAR = {
    "bottleneck": ("y = Conv(a, v)", {}),
    "wide_kernel": (f"y = Conv <{SAME}, strides = [2, 2]> (a, v)", {"v": (8, WIDTH, 3, 3)}),
    "inverted_residual": (
        "e = Conv(a, v)  r = Relu(e)  p = Conv(r, back)  s = Add(a, p)  y = Conv(s, v)",
        {"back": (WIDTH, 24, 1, 1)},
    ),
    "read_and_written_by_one_layer": ("c = Conv(a, u)  s = Sub(c, a)  y = Conv(s, v)", {}),
    "shared_weights": ("c = Conv(a, u)  r = Relu(c)  y = Conv(r, u, b)", {}),
    "transposed": ("t = ConvTranspose <strides = [2, 2]> (a, u)  y = Conv(t, v)", {"u": (16, 16, 2, 2)}),
    "resampled": (
        """p = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (a)
        q = Resize <mode = "linear"> (p, "", by)  s = Add(a, q)  y = Conv(s, v)""",
        {"by": [1.0, 1, 2, 2]},
    ),
    "pooled": ("p = GlobalAveragePool(a)  f = Flatten(p)  y = Gemm(f, v)", {"v": (WIDTH, 24), "rank": 2}),
    "one_output": ("y = Conv(a, v)", {"v": (1, WIDTH, 1, 1)}),
}
NOT_LINEAR = {
    "relu": ("r = Relu(a)  y = Conv(r, v)", {}),
    "relu_on_one_branch": ("r = Relu(a)  c = Conv(r, v)  d = Conv(a, v)  y = Mul(c, d)", {}),
    "max_pool": ("p = MaxPool <kernel_shape = [2, 2]> (a)  y = Conv(p, v)", {}),
    "depthwise_reader": (f"y = Conv <group = {WIDTH}> (a, v)", {"v": (WIDTH, 1, 3, 3)}),
    "grouped_writer": ("c = Conv <group = 2> (x, u)  s = Add(a, c)  y = Conv(s, v)", {"u": (16, 16, 1, 1)}),
    "model_output": ("c = Conv(a, u)  y = Add(a, c)", {}),
}


@pytest.mark.parametrize("case", LINEAR)
def test_channels_are_mixed_and_the_float_output_stays(case):
    model = after_a_projection(LINEAR[case][0], **LINEAR[case][1])
    original = weight_of(model, "project").copy()
    result = rotated(model)
    ratios = weight_of(result, "project") / original
    assert not np.allclose(ratios, ratios[:, :1], rtol=0.1)
    np.testing.assert_array_equal(weight_of(model, "project"), original)
    assert_same_outputs(model, result)


@pytest.mark.parametrize("case", NOT_LINEAR)
def test_nothing_is_mixed_where_an_op_would_notice(case):
    model = after_a_projection(NOT_LINEAR[case][0], **NOT_LINEAR[case][1])
    assert rotated(model) is model


def test_a_norm_cannot_take_the_rotation():
    model = parse(
        "g (float[1,3,16] x) => (float[1,3,8] y) { n = LayerNormalization(x, gain)  y = MatMul(n, v) }",
        gain=heavy_tailed(WIDTH),
        v=heavy_tailed(WIDTH, 8),
    )
    assert rotated(model) is model


@pytest.mark.parametrize("writer", [np.eye(WIDTH, 32), np.zeros((WIDTH, 32))], ids=["selection", "zeros"])
def test_weights_that_round_exactly_are_left_alone(writer):
    model = after_a_projection("y = Conv(a, v)", w=writer[..., None, None], v=np.eye(WIDTH)[..., None, None])
    assert rotated(model) is model


@pytest.mark.parametrize("per_channel", [True, False])
def test_it_helps_weights_with_outliers(per_channel):
    model = after_a_projection("y = Conv(a, v)")
    samples, widths = random_samples(model, 8), {"weight_bits": 4, "per_channel": per_channel}
    before, after = (
        sqnr_db(which, calibrated(which, samples, **widths), samples)
        for which in (model, rotated(model, **widths))
    )
    assert after > before + 3


def test_it_composes_with_the_other_equalisers():
    model = after_a_projection(LINEAR["inverted_residual"][0], **LINEAR["inverted_residual"][1])
    result = rotated(model, enable_equalization=True, enable_smooth_quant=True, enable_balancing=True)
    assert_same_outputs(model, result)


@pytest.mark.parametrize("seed", range(10))
def test_balancing_gives_both_sides_the_same_gram_matrix(seed):
    size = np.random.default_rng(seed).integers(1, 20)
    made, read = (
        rotation._gram([heavy_tailed(size, others, 1, seed=seed)]) + np.eye(size) for others in (3, 30)
    )
    balancing = bases.balancing(made, read, damping=0)
    inverse = np.linalg.inv(balancing)
    np.testing.assert_allclose(balancing @ made @ balancing.T, inverse.T @ read @ inverse, atol=1e-5)
