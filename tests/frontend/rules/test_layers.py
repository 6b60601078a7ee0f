"""Padding, products with weights, and what folds into them."""

import itertools

import numpy as np
import pytest

from qforge.core.errors import UserError
from qforge.core.graph import attribute, has_weights, shape_of
from qforge.frontend import original_names, original_op_types
from tests.frontend.models import build, canonical, equivalent, ops, random_feed, run

CONSTANTS = {
    "w": (6, 2, 3, 3), "b": (6,), "up": (4, 3, 2, 2), "fc": (5, 6), "row": (5,), "out_row": (6,),
    "ins": (1, 4, 1, 1), "ins2": (4, 1, 1), "outs": (6, 1, 1), "plane": (3, 3), "a": 1.7, "c": [-0.4],
    "four": (4,), "six": (6,), "var4": [0.5, 1.0, 2.0, 3.0], "var6": [0.5, 1.0, 2.0] * 2,
    "border": [0, 0, 1, 0, 0, 0, 2, 1], "deeper": [0, 0, 1, 0, 1, 0, 0, 0],
}  # fmt: skip
CONV = "Conv<group=2>"
PADDED = "Conv<group=2, pads=[1,1,1,1]>"
UP = "ConvTranspose<group=2, strides=[2,2]>"


def image_model(body, **constants):
    return build(f"g (float[1,4,5,5] x) => (y) {{ {body} }}", **{**CONSTANTS, **constants})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"t = {CONV}(x, w) y = BatchNormalization(t, six, b, out_row, var6)", "Conv"),
        (f"t = {UP}(x, up, b) y = BatchNormalization(t, six, b, out_row, var6)", "ConvTranspose"),
        (f"t = {PADDED}(x, w, b) u = Mul(a, t) v = Add(u, c) s = Div(v, outs) y = Sub(outs, s)", "Conv"),
        ("t = MatMul(x, fc) u = Add(out_row, t) y = Mul(u, six)", "FullyConnected"),
        ("t = InstanceNormalization(x, four, var4) u = Mul(t, ins) y = Add(u, c)", "InstanceNormalization"),
        (f"t = Sub(x, ins2) u = Div(t, ins) y = {CONV}(u, w)", "Conv"),
        ("t = Mul(x, row) u = Add(t, c) y = MatMul(u, fc)", "FullyConnected"),
        (f"t = Mul(x, ins) y = {UP}(t, up)", "ConvTranspose"),
        (f"t = Mul(x, a) u = Add(t, c) y = {PADDED}(u, w, b)", "Add Conv"),
        (f"t = Add(x, c) y = {UP}(t, up)", "Add ConvTranspose"),
        (f"t = Mul(x, ins) u = Add(t, c) y = {PADDED}(u, w)", "Mul Add Conv"),
        (f"t = {CONV}(x, w) y = Add(t, plane)", "Conv Add"),
        (f"t = {CONV}(x, w) y = Div(a, t)", "Conv Div"),
        (f"t = {CONV}(x, w) u = Mul(t, a) y = Max(t, u)", "Conv Mul Max"),
        ("y = BatchNormalization(x, four, four, four, var4)", "Mul Add"),
        ("t = Add(x, c) u = Mul(t, ins) v = Sub(u, a) y = Div(v, a)", "Mul Add"),
        ("t = Mul(x, ins) y = Mul(t, row)", "Mul Mul"),
        (f"t = Pad(x, border) y = {PADDED}(t, w)", "Conv"),
        (f"t = Pad(x, border, a) y = {CONV}(t, w)", "Pad Conv"),
        (f't = Pad<mode="reflect">(x, border) y = {CONV}(t, w)', "Pad Conv"),
        (f"t = Pad(x, deeper) y = {CONV}(t, w)", "Pad Conv"),
        ("k = ReduceMax<keepdims=0>(x) bias = Mul(k, b) y = Conv<group=2>(x, w, bias)",
         "ReduceMax Mul Conv Reshape Add"),
    ],
)  # fmt: skip
def test_neighbours_fold_into_a_layer_only_where_that_is_exact(body, expected):
    assert ops(equivalent(image_model(body), tolerance=2e-4)) == expected.split()


def test_a_folded_layer_keeps_its_names_and_records_what_went_in():
    body = f"[pad] p = Pad(x, border) [conv] t = {CONV}(p, w, b) "
    body += "[bn] y = BatchNormalization(t, six, six, six, var6)"
    (conv,) = equivalent(image_model(body)).graph
    assert (conv.name, [value.name for value in conv.inputs]) == ("conv", ["x", "w", "b"])
    assert sorted(zip(original_names(conv), original_op_types(conv), strict=True)) == [
        ("bn", "BatchNormalization"), ("conv", "Conv"), ("pad", "Pad"),
    ]  # fmt: skip


def test_batch_normalization_that_cannot_be_right_is_named():
    with pytest.raises(UserError, match="'bn' holds NaN"):
        canonical(image_model("[bn] y = BatchNormalization(x, four, four, four, var4)", var4=[-1.0] * 4))
    with pytest.raises(UserError, match="training mode"):
        canonical(image_model("y, m, v = BatchNormalization<training_mode=1>(x, four, four, four, var4)"))


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize(
    "call",
    [
        "Conv<{}, strides=[2,1]>(x, even)",
        "ConvTranspose<{}, strides=[2,2]>(x, odd)",
        "MaxPool<{}, kernel_shape=[2,4], strides=[1,2]>(x)",
        "AveragePool<{}, kernel_shape=[2,2]>(x)",
    ],
)
def test_auto_pad_becomes_explicit(call, mode):
    body = "y = " + call.format(f'auto_pad="{mode}"')
    (node,) = equivalent(image_model(body, even=(3, 4, 2, 2), odd=(4, 1, 3, 3))).graph
    assert "auto_pad" not in node.attributes and len(attribute(node, "pads")) == 4


def test_output_shape_becomes_padding():
    body = "y = ConvTranspose<strides=[2,2], output_shape=[12,10]>(x, odd)"
    (node,) = equivalent(image_model(body, odd=(4, 1, 3, 3))).graph
    assert "output_shape" not in node.attributes and shape_of(node.outputs[0]) == (1, 1, 12, 10)


@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "])
@pytest.mark.parametrize("geometry", ["[2,2], pads=[1,1,1,1]", "[2,2], pads=[1,0,1,0]"])
def test_ceil_mode_has_no_window_outside_the_input(pool, geometry):
    proto = image_model(f"y = {pool}ceil_mode=1, strides=[2,2], kernel_shape={geometry}>(x)")
    model = equivalent(proto)
    assert shape_of(model.graph.outputs[0]) == run(proto, random_feed(model))[0].shape == (1, 4, 3, 3)


@pytest.mark.parametrize("constant_b", [True, False])
@pytest.mark.parametrize("bias", [None, (), (1,), (4,), (1, 4), (2, 1), (2, 4)])
def test_gemm_in_every_form(constant_b, bias):
    for turn_a, turn_b, (alpha, beta) in itertools.product((0, 1), (0, 1), [(1.0, 1.0), (0.5, -2.0)]):
        a, b = "3,2" if turn_a else "2,3", (4, 3) if turn_b else (3, 4)
        inputs = f"float[{a}] a" + ("" if constant_b else f", float[{b[0]},{b[1]}] b")
        gemm = f"Gemm<transA={turn_a}, transB={turn_b}, alpha={alpha}, beta={beta}>"
        text = f"g ({inputs}) => (y) {{ [layer] y = {gemm}(a, b{'' if bias is None else ', c'}) }}"
        model = equivalent(build(text, c=bias or 0.7, **({"b": b} if constant_b else {})))
        layer = model.graph.node("layer")
        assert layer.op_type == ("FullyConnected" if constant_b else "MatMul")
        if constant_b:
            assert has_weights(layer) and [shape_of(v) for v in layer.inputs[1:]] in (
                [(4, 3)],
                [(4, 3), (4,)],
            )
            assert ("Add" in ops(model)) == (bias in [(2, 1), (2, 4)])


@pytest.mark.parametrize(
    ("x", "product", "w", "expected"),
    [
        ("3", "x, w", (3, 4), "FullyConnected"),
        ("2,5,3", "x, w", (3,), "FullyConnected Reshape"),
        ("5,3", "x, w", (1, 1, 3, 4), "FullyConnected Reshape"),
        ("2,3,5", "w, x", (4, 3), "Transpose FullyConnected Transpose"),
        ("2,5,3", "x, w", (2, 3, 4), "MatMul"),
    ],
)
def test_matmul_with_a_constant(x, product, w, expected):
    assert (
        ops(equivalent(build(f"g (float[{x}] x) => (y) {{ y = MatMul({product}) }}", w=w)))
        == expected.split()
    )


def test_einsum_with_a_constant_is_a_layer_and_a_diagonal_stays():
    text = 'g (float[2,3,3] x) => (y) {{ y = Einsum<equation="{}">({}) }}'
    assert "FullyConnected" in ops(equivalent(build(text.format("btd,hdk->bthk", "x, w"), w=(2, 3, 4))))
    assert ops(equivalent(build(text.format("bii->bi", "x")))) == ["Einsum"]


@pytest.mark.parametrize("seed", range(25))
def test_random_einsums_match_numpy(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abcde", (2, 3, 4, 1, 5), strict=True))
    terms = ["".join(rng.permutation(list(sizes))[: rng.integers(1, 5)]) for _ in range(rng.integers(1, 4))]
    used = sorted(set("".join(terms)))
    result = "".join(rng.permutation(used)[: rng.integers(0, len(used) + 1)])
    dots, leading = ("...", [2]) if seed % 3 == 0 else ("", [])
    equation = ",".join(dots + term for term in terms) + (f" -> {dots}{result}" if seed % 4 else "")
    inputs = [f"float{leading + [sizes[label] for label in term]} x{i}" for i, term in enumerate(terms)]
    names = ", ".join(f"x{i}" for i in range(len(terms)))
    model = canonical(
        build(f'g ({", ".join(inputs)}) => (y) {{ y = Einsum<equation="{equation}">({names}) }}')
    )
    feed = random_feed(model)
    assert "Einsum" not in ops(model)
    np.testing.assert_allclose(run(model, feed)[0], np.einsum(equation, *feed.values()), rtol=1e-3, atol=1e-3)


def test_a_dilated_pool_is_padded_as_the_standard_says(heard):
    model = canonical(
        image_model('y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[2,2], dilations=[2,2]>(x)')
    )
    assert attribute(model.graph[0], "pads") == (1, 1, 1, 1) and "pads" in heard.notes[0]
