import math

import pytest

from qforge.core.graph import attribute
from qforge.frontend import original_op_types
from tests.frontend.models import build, equivalent, ops

CONSTANTS = {
    "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": [6.0], "zero": 0.0, "top": 6.0, "sixth": 1 / 6,
    "root2": math.sqrt(2), "k": math.sqrt(2 / math.pi), "cubic": 0.044715, "eps": 0.01, "minus_half": -0.5,
    "last": [-1], "middle": [1], "both": [1, 2], "gamma": (4,), "beta": (4,),
}  # fmt: skip
ERF = "u = Div(x, root2) e = Erf(u) g = Add(e, one)"
TANH = "v = Mul(u, k) t = Tanh(v) g = Add(one, t) h = Mul(x, half) y = Mul(h, g)"


def fused(body, outputs="y"):
    return equivalent(build(f"g (float[2,3,4] x) => ({outputs}) {{ {body} }}", **CONSTANTS))


@pytest.mark.parametrize(
    ("body", "op_type", "approximate"),
    [
        ("s = Sigmoid(x) y = Mul(s, x)", "Silu", None),
        ("n = Neg(x) e = Exp(n) d = Add(e, one) y = Div(x, d)", "Silu", None),
        ("s = HardSigmoid<alpha=0.1666667>(x) y = Mul(x, s)", "HardSwish", None),
        ("a = Add(x, three) c = Clip(a, zero, top) m = Mul(x, c) y = Div(m, six)", "HardSwish", None),
        ("a = Add(x, three) c = Clip(a, zero, top) m = Mul(c, sixth) y = Mul(m, x)", "HardSwish", None),
        ("a = Add(x, three) c = Clip(a, zero, top) y = Div(c, six)", "HardSigmoid", None),
        ("s = Softplus(x) t = Tanh(s) y = Mul(x, t)", "Mish", None),
        (f"{ERF} m = Mul(x, g) y = Mul(m, half)", "Gelu", "none"),
        (f"{ERF} m = Mul(half, g) y = Mul(x, m)", "Gelu", "none"),
        (f"p = Pow(x, three) c = Mul(p, cubic) u = Add(x, c) {TANH}", "Gelu", "tanh"),
        (f"p = Mul(x, x) c = Mul(p, cubic) d = Add(c, one) u = Mul(x, d) {TANH}", "Gelu", "tanh"),
    ],
)
def test_activations_are_recognised_however_they_are_spelt(body, op_type, approximate):
    (node,) = fused(body).graph
    assert (node.op_type, attribute(node, "approximate")) == (op_type, approximate)
    assert len(original_op_types(node)) == body.count(" = ")


@pytest.mark.parametrize(
    "body",
    [
        "s = HardSigmoid(x) y = Mul(x, s)",
        "m = Mul(x, root2) s = Sigmoid(m) y = Mul(x, s)",
        "r = Relu(x) s = Sigmoid(r) y = Mul(x, s)",
        "u = Div(x, gamma) e = Erf(u) g = Add(e, one) m = Mul(x, g) y = Mul(m, half)",
        "a = Add(x, three) c = Clip(a, zero) m = Mul(x, c) y = Div(m, six)",
    ],
)
def test_near_misses_are_left_alone(body):
    assert len(fused(body).graph) == body.count(" = ")


def test_a_second_reader_of_the_final_tensor_does_not_block_fusion():
    assert ops(fused("s = Sigmoid(x) y = Mul(x, s) z = ReduceSum(y)", "y, z")) == ["Silu", "ReduceSum"]
    assert ops(fused("s = Sigmoid(x) y = Mul(x, s) z = ReduceSum(s)", "y, z")) == [
        "Sigmoid",
        "Mul",
        "ReduceSum",
    ]
    text = "g (float[1,2,3,3] x) => (y, z) { c = Conv(x, w) y = Add(c, b) z = ReduceSum(y) }"
    assert ops(equivalent(build(text, w=(2, 2, 1, 1), b=(2, 1, 1)))) == ["Conv", "ReduceSum"]


def spread(of, axes):
    return f"p = Pow({of}, two) v = ReduceMean(p, {axes}) e = Add(v, eps)"


def centred(axes, variance_axes=None):
    return f"m = ReduceMean(x, {axes}) d = Sub(x, m) {spread('d', variance_axes or axes)} r = Sqrt(e)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{centred('last')} n = Div(d, r) s = Mul(n, gamma) y = Add(s, beta)", "LayerNormalization"),
        (f"{centred('last')} again = Sub(x, m) y = Div(again, r)", "LayerNormalization"),
        (f"{centred('both')} y = Div(d, r)", "LayerNormalization"),
        (f"{centred('middle')} y = Div(d, r)", "Transpose LayerNormalization Transpose"),
        (f"{centred('middle', 'last')} y = Div(d, r)", "ReduceMean Sub RMSNormalization"),
        (
            f"{spread('x', 'last')} r = Sqrt(e) i = Div(one, r) n = Mul(x, i) y = Mul(gamma, n)",
            "RMSNormalization",
        ),
        (f"{spread('x', 'last')} r = Sqrt(e) i = Reciprocal(r) y = Mul(i, x)", "RMSNormalization"),
        (
            f"{spread('x', 'last')} i = Pow(e, minus_half) n = Mul(x, i) y = Add(n, beta)",
            "RMSNormalization Add",
        ),
    ],
)
def test_normalizations_are_recognised(body, expected):
    assert ops(fused(body)) == expected.split()
