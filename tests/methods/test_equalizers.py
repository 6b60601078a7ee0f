import numpy as np
import pytest

from qforge.core.errors import CheckFailed
from qforge.engine.network import Network
from qforge.quant.equalize import regions
from qforge.quant.graph_pass import equalize
from tests.graphs import CPU, calibrated, parse, quant_config, random_samples, run_onnx_runtime, sqnr_db
from tests.quant.models import SAME, every_layer, residual, transformer

EQUALIZERS = {
    "cross_layer": {"enable_equalization": True},
    "smooth_quant": {"enable_smooth_quant": True, "smooth_quant_threshold": 1},
    "balancing": {"enable_balancing": True},
}
each_equalizer = pytest.mark.parametrize("switches", EQUALIZERS.values(), ids=EQUALIZERS)
GAINS = np.array([0.1, 0.5, 1, 6])


def equalized(model, **settings):
    return equalize(Network(model, CPU), random_samples(model, 8), quant_config(**settings)).model


def weight_of(model, node):
    return model.graph.node(node).inputs[1].const_value.numpy()


def assert_same_outputs(before, after):
    samples = random_samples(before, 2, seed=7)
    expected, actual = (run_onnx_runtime(model, samples) for model in (before, after))
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-5 * np.abs(values).max())


def after_an_uneven_layer(rest, rank=4, **constants):
    """`a` is [1, 4, 4, 4], with channels of very different sizes."""
    weight = np.random.default_rng(0).normal(size=(4, 4, 1, 1)) * GAINS[:, None, None, None]
    return parse(
        f"g (float[1,4,4,4] x) => (float[{','.join('?' * rank)}] y) {{ [uneven] a = Conv(x, w, b)  {rest} }}",
        **{"w": weight, "b": GAINS, "v": (4, 4, 1, 1), "u": (4, 4, 1, 1), **constants},
    )


PASSES = {
    "relu": ("r = Relu(a)  y = Conv(r, v)", {}),
    "prelu": ("r = PRelu(a, slope)  y = Conv(r, v)", {"slope": (4, 1, 1)}),
    "depthwise": (f"r = LeakyRelu(a)  y = Conv <group = 4, {SAME}> (r, v)", {"v": (4, 1, 3, 3)}),
    "grouped": ("r = Relu(a)  y = Conv <group = 2> (r, v)", {"v": (6, 2, 1, 1)}),
    "transposed": ("t = ConvTranspose <group = 2> (a, v)  s = Relu(t)  y = Conv(s, u)", {"v": (4, 2, 2, 2)}),
    "residual": ("r = Relu(a)  c = Conv(r, v)  s = Sub(c, r)  y = Conv(s, u)", {}),
    "shared_weights": ("r = Relu(a)  c = Conv(r, w, b)  s = Relu(c)  y = Conv(s, w, b)", {}),
    "doubled_branch": ("c = Conv(x, u)  d = Add(c, c)  s = Add(a, d)  y = Conv(s, v)", {}),
    "resampled": (
        'p = MaxPool <kernel_shape = [2, 2]> (a)  q = Resize <mode = "linear"> (p, "", by)  y = Conv(q, v)',
        {"by": [1.0, 1, 2, 2]},
    ),
    "pooled": ("p = GlobalAveragePool(a)  f = Flatten(p)  y = Gemm(f, v)", {"v": (4, 3), "rank": 2}),
    "unsqueezed": (
        "m = ReduceMean <keepdims = 0> (a, axes)  s = Unsqueeze(m, axes)  y = Conv(s, v)",
        {"axes": [2, 3]},
    ),
    "a_row_as_an_image": (
        "f = Reshape(a, row)  c = Conv(f, u)  r = Relu(c)  s = Unsqueeze(r, axes)  y = Conv(s, v)",
        {"row": [1, 4, 16], "u": (4, 4, 3), "axes": [2]},
    ),
    "mean": (
        "m = ReduceMean <keepdims = 0> (a, axes)  y = Gemm(m, v)",
        {"axes": [-1, 2], "v": (4, 3), "rank": 2},
    ),
}
STOPS = {
    "sigmoid": ("r = Sigmoid(a)  y = Conv(r, v)", {}),
    "second_reader": ("c = Conv(a, v)  y = Mul(c, a)", {}),
    "model_input": ("s = Add(a, x)  y = Conv(s, v)", {}),
    "model_output": ("c = Conv(a, v)  y = Add(a, c)", {}),
    "constant": ("r = Relu(a)  s = Add(r, k)  y = Conv(s, v)", {"k": (1, 4, 4, 4)}),
    "broadcast": ("c = Conv(x, u)  s = Add(a, c)  y = Conv(s, v)", {"u": (1, 4, 1, 1)}),
    "other_axis": ("r = Relu(a)  y = MatMul(r, v)", {"v": (4, 4)}),
    "mean_of_channels": (
        "m = ReduceMean <keepdims = 0> (a, axes)  y = Conv(m, v)",
        {"axes": [1], "v": (4, 4, 1), "rank": 3},
    ),
    "regrouped": ("f = Reshape(a, shape)  y = Conv(f, v)", {"shape": [2, 4, 2, 4]}),
    "flattened": ("f = Flatten(a)  y = Gemm(f, v)", {"v": (64, 3), "rank": 2}),
}


@each_equalizer
@pytest.mark.parametrize("case", PASSES)
def test_channels_are_rescaled_and_the_float_output_stays(case, switches):
    model = after_an_uneven_layer(PASSES[case][0], **PASSES[case][1])
    original = weight_of(model, "uneven").copy()
    result = equalized(model, **switches)
    assert not np.allclose(weight_of(result, "uneven"), original)
    np.testing.assert_array_equal(weight_of(model, "uneven"), original)
    assert_same_outputs(model, result)


@pytest.mark.parametrize("case", STOPS)
def test_nothing_is_rescaled_where_an_op_would_notice(case):
    model = after_an_uneven_layer(STOPS[case][0], **STOPS[case][1])
    assert equalized(model, enable_equalization=True, enable_balancing=True) is model


@each_equalizer
def test_relu6_is_never_swapped_for_relu(switches):
    model = after_an_uneven_layer(
        "r = Clip(a, nought, six)  y = Conv <group = 4> (r, v)", nought=0.0, six=6.0, v=(4, 1, 3, 3)
    )
    assert run_onnx_runtime(model, random_samples(model, 2), ["a"])["a"].max() > 6
    assert_same_outputs(model, equalized(model, **switches))


AFFINE = (
    "h = HardSwish(a)  [factor] m = Mul(k, h)  s = Add(m, k)  p = GlobalAveragePool(s)  c = Conv(p, u)  {}"
)


@pytest.mark.parametrize(
    ("rest", "balanced"),
    [
        ("g = Sigmoid(c)  e = Mul(s, g)  y = Conv(e, v)", True),
        ("e = Mul(s, p)  d = Conv(e, v)  y = Add(d, c)", False),
        ("e = Sigmoid(s)  d = Conv(e, v)  y = Add(d, c)", False),
    ],
)
def test_a_factor_after_an_activation_becomes_one_for_each_channel(rest, balanced):
    v = np.random.default_rng(1).normal(size=(4, 4, 1, 1)) / GAINS[:, None, None]
    model = after_an_uneven_layer(AFFINE.format(rest), k=[0.7], v=v)
    result = equalized(model, enable_balancing=True)
    assert result.graph.node("factor").inputs[0].const_value.size == (4 if balanced else 1)
    assert len(result.graph) == len(model.graph)
    assert_same_outputs(model, result)


def test_a_tensor_that_gains_little_is_not_balanced():
    model = after_an_uneven_layer(PASSES["relu"][0], w=np.eye(4)[..., None, None], b=np.zeros(4))
    assert equalized(model, enable_balancing=True) is model


def test_a_region_crosses_an_unsqueeze():
    model = parse(
        "g (float[1,4,8] x) => (float[1,4,1,8] y) { c = Conv(x, u)  s = Unsqueeze(c, axes)  y = Conv(s, v) }",
        u=(4, 4, 1), axes=[2], v=(4, 4, 1, 1),
    )  # fmt: skip
    assert "Unsqueeze" in [node.op_type for node in model.graph]
    [region] = regions.find_regions(model.graph)
    assert {value.name: axis for value, axis in region.tensors.items()} == {"c": 1, "s": 1}
    assert region.is_linear


def test_a_rewrite_that_changes_the_output_is_caught(monkeypatch):
    monkeypatch.setattr(regions, "COMMUTES_WITH_SCALING", {"Sigmoid"})
    with pytest.raises(CheckFailed, match="changed the float model's output 'y'"):
        equalized(after_an_uneven_layer(STOPS["sigmoid"][0]), enable_equalization=True)


@pytest.mark.parametrize("model", [residual, every_layer, transformer])
def test_all_three_compose(model, heard):
    result = equalized(model(), **{key: value for on in EQUALIZERS.values() for key, value in on.items()})
    assert_same_outputs(model(), result)
    assert [note.split(":")[0] for note in heard.notes] == [
        "Equalization", "SmoothQuant", "Balancing",
    ]  # fmt: skip


def test_smooth_quant_copies_a_weight_that_is_shared_through_identity():
    model = parse(
        """g (float[1,3,4] x) => (float[1,3,4] y, float[1,3,4] z) {
            w1 = Identity(w)  w2 = Identity(w)  n = LayerNormalization(x, gains)
            [smoothed] y = MatMul(n, w1)  [other] z = MatMul(x, w2)
        }""",
        w=(4, 4),
        gains=GAINS,
    )
    result = equalized(model, **EQUALIZERS["smooth_quant"])
    assert_same_outputs(model, result)
    assert not np.allclose(weight_of(result, "smoothed"), weight_of(model, "smoothed"))
    np.testing.assert_array_equal(weight_of(result, "other"), weight_of(model, "other"))


@each_equalizer
def test_a_dead_channel_and_an_unread_one_stay_finite(switches):
    v = np.random.default_rng(0).normal(size=(4, 4, 1, 1))
    v[:, 3] = 0
    model = after_an_uneven_layer(
        "r = Relu(a)  y = Conv(r, v)", w=np.diag([0.0, 1, 2, 3])[..., None, None], b=np.zeros(4), v=v
    )
    assert_same_outputs(model, equalized(model, **switches))


def test_cross_layer_equalisation_gives_both_sides_the_geometric_mean():
    model = after_an_uneven_layer("r = Relu(a)  [reader] y = Conv(r, v)")

    def ranges(model):
        return np.abs(weight_of(model, "uneven")).max((1, 2, 3)), np.abs(weight_of(model, "reader")).max(
            (0, 2, 3)
        )

    result = equalized(model, enable_equalization=True, equalization={"max_gain": 100})
    np.testing.assert_allclose(ranges(result), [np.sqrt(np.prod(ranges(model), 0))] * 2, rtol=1e-5)


@pytest.mark.parametrize("strength", [0.3, 0.8])
def test_smooth_quant_has_the_papers_proportions_over_all_readers(strength):
    model = transformer()
    constants = {"smooth_quant_strength": strength, "equalization": {"max_gain": 100}}
    result = equalized(model, **EQUALIZERS["smooth_quant"], **constants)
    peaks = np.abs(run_onnx_runtime(model, random_samples(model, 8), ["n"])["n"]).max((0, 1, 2))
    ranges = np.abs([weight_of(model, name) for name in ("query", "key", "value")]).max((0, 1))
    ratios = (
        weight_of(model, "norm") / weight_of(result, "norm") / (peaks**strength / ranges ** (1 - strength))
    )
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)


@pytest.mark.parametrize(("threshold", "expected"), [(0, []), (0.5, ["uneven"]), (1, ["even", "uneven"])])
def test_the_smooth_quant_threshold_takes_the_worst_outliers_first(threshold, expected):
    model = after_an_uneven_layer("[even] c = Conv(x, u)  d = Conv(c, v)  e = Conv(a, v)  y = Mul(d, e)")
    result = equalized(model, enable_smooth_quant=True, smooth_quant_threshold=threshold)
    assert [n for n in ("even", "uneven") if (weight_of(result, n) != weight_of(model, n)).any()] == expected


@each_equalizer
def test_no_channel_moves_by_more_than_max_gain(switches):
    model = after_an_uneven_layer(PASSES["relu"][0])
    result = equalized(model, **switches, equalization={"max_gain": 1.5, "balance_strength": 1})
    gains = np.abs(np.log(weight_of(result, "uneven") / weight_of(model, "uneven")))
    assert np.exp(gains.max()) == pytest.approx(1.5, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "widths"),
    [
        ("cross_layer", {"per_channel": False, "weight_bits": 6, "activation_bits": 16}),
        ("smooth_quant", {"activation_bits": 6}),
        ("balancing", {"activation_bits": 6}),
    ],
)
def test_it_helps_when_the_weak_channels_matter_as_much_as_the_strong(name, widths):
    v = np.random.default_rng(1).normal(size=(4, 4, 1, 1)) / GAINS[:, None, None]
    model = after_an_uneven_layer(PASSES["relu"][0], v=v)
    samples = random_samples(model, 8)
    before, after = (
        sqnr_db(which, calibrated(which, samples, **widths), samples)
        for which in (model, equalized(model, **EQUALIZERS[name], **widths))
    )
    assert after > before + 6
