import numpy as np
import onnx_ir as ir
import pytest

from qforge.export.plain import make_plain
from qforge.targets.axera.rules import RULES
from qforge.targets.limits import offenders
from tests.export.models import as_written

CONSTANTS = {
    "s": np.float32(0.5),
    "t": np.float32(0.25),
    "nought": np.float32(0),
    "u8": np.uint8(3),
    "s8": np.int8(0),
    "s8_off": np.int8(3),
    "u16": np.uint16(0),
    "s32": np.int32(0),
    "codes": np.int8([[[1], [2]], [[3], [127]]]),
    "lowest": np.int8([[[1], [2]], [[3], [-128]]]),
    "matrix": np.int8([[1, 2], [3, 4]]),
    "scales": np.float32([1e-9, 2e-9]),
    "bias_scales": np.float32([0.5e-9, 1e-9]),
    "zeros": np.int8([0, 0]),
    "bias": np.int32([5, 6]),
    "bias_zeros": np.int32([0, 0]),
    "floats": np.float32([1, 2]),
    "pads": np.int64([0, 0, 1, 0, 0, 1]),
    "mask": np.array([True, False]),
    "minus_infinity": np.float32(-np.inf),
}


def pair(source, result, parameters="s, u8"):
    codes = f"{result}_q = QuantizeLinear({source}, {parameters})"
    return f"{codes} {result} = DequantizeLinear({result}_q, {parameters}) "


X, SIGNED_X, Y = pair("x", "a"), pair("x", "a", "s, s8"), pair("b", "y")
WEIGHT = "w = DequantizeLinear <axis = 0> (codes, scales, zeros) "
CONV = X + WEIGHT + "b = Conv(a, w) "
BIAS = "c = DequantizeLinear <axis = 0> (bias, {}, bias_zeros) "
LINEAR = "w = DequantizeLinear <axis = 0> (matrix, scales, zeros) "


def graph(body, inputs="float[1,2,2] x", outputs="y", plain=True):
    used = body.replace(",", " ").replace("(", " ").replace(")", " ").split()
    model = as_written(
        f"g ({inputs}) => ({outputs}) {{ {body} }}", **{k: v for k, v in CONSTANTS.items() if k in used}
    )
    if plain:
        make_plain(model)
    return model


def find_violations(model):
    return [(rule.name, node.name) for rule, nodes in offenders(model.graph, RULES).items() for node in nodes]


def changed(model, change):
    change(model)
    return model


def attention(parameters):
    return graph(
        SIGNED_X + "l = MatMul(a, a) " + pair("l", "m", parameters) + "n = Softmax(m) "
        + pair("n", "p", "t, s8") + "b = MatMul(p, a) " + Y
    )  # fmt: skip


BREAKS = {
    "standard-ops": lambda: graph(
        "q = QuantizeLinear(x, s, u8) r = MatMulInteger(q, q) y = Cast <to = 1> (r)"
    ),
    "batch-one": lambda: graph(X + "b = Abs(a) " + Y, "float[2,1,1,1] x"),
    "explicit-attributes": lambda: graph(X + "b = LeakyRelu(a) " + Y, plain=False),
    "folded": lambda: graph(X + "k = Relu(floats) b = Add(a, k) " + Y),
    "plain-parameters": lambda: graph(pair("x", "y", "s")),
    "positive-scales": lambda: graph(pair("x", "y", "nought, u8")),
    "typed-codes": lambda: changed(
        graph(CONV + Y), lambda model: setattr(model.graph[0].outputs[0], "dtype", ir.DataType.UINT4)
    ),
    "activation-pair": lambda: graph("q = QuantizeLinear(x, s, u8) y = DequantizeLinear(q, t, u8)"),
    "activation-type": lambda: graph(pair("x", "y", "s, s8_off")),
    "symmetric-weights": lambda: graph(CONV.replace("codes", "lowest") + Y),
    "weight-axis": lambda: graph(CONV.replace("Conv", "ConvTranspose") + Y),
    "lone-weights": lambda: graph(CONV + pair("b", "c") + "d = Conv(c, w) " + pair("d", "y")),
    "weight-type": lambda: graph(CONV.replace("scales, zeros", "s, s8") + Y),
    "bias-scale": lambda: graph(X + WEIGHT + BIAS.format("scales") + "b = Conv(a, w, c) " + Y),
    "linear-form": lambda: graph(X + LINEAR.replace("0", "1") + "b = MatMul(a, w) " + Y),
    "linear-bias": lambda: graph(
        X + LINEAR + BIAS.format("bias_scales") + "b = Gemm <transB = 1> (a, w, c) " + Y, "float[1,2] x"
    ),
    "signed-product": lambda: graph(X + "b = MatMul(a, a) " + Y),
    "no-scalars": lambda: graph(X + "k = DequantizeLinear(u8, s, u8) b = Mul(a, k) " + Y),
    "float-island": lambda: graph("b = Tanh(x) " + Y),
    "conv-output": lambda: graph(CONV + "c = Relu(b) y = Tanh(c)"),
    "fused-relu": lambda: graph(CONV + pair("b", "c") + "d = Relu(c) " + pair("d", "y")),
    "whole-silu": lambda: graph(X + "g = Sigmoid(a) " + pair("g", "h") + "b = Mul(a, h) " + Y),
    "hard-sigmoid": lambda: graph(X + "g = HardSigmoid(a) b = Mul(a, g) " + Y),
    "concat-inputs": lambda: graph(X + pair("x", "c", "t, u8") + "b = Concat <axis = 1> (a, c) " + Y),
    "requantize": lambda: graph(X + pair("a", "y")),
    "split-outputs": lambda: graph(
        X + "b, c = Split <axis = 1, num_outputs = 2> (a) " + Y + pair("c", "z", "t, u8"), outputs="y, z"
    ),
    "moved-data": lambda: graph(X + "b = Transpose(a) " + pair("b", "y", "t, u8")),
    "signed-attention": lambda: attention("s, u8"),
    "gemm-factors": lambda: graph(
        X + LINEAR + "b = Gemm <alpha = 2.0, transB = 1> (a, w) " + Y, "float[1,2] x"
    ),
    "no-padding-op": lambda: graph(X + "b = Pad(a, pads) " + Y),
    "no-lone-identity": lambda: graph(X + "y = Identity(a)"),
    "finite-mask": lambda: graph(X + "b = Where(mask, a, minus_infinity) " + Y),
    "narrow-elu": lambda: graph(pair("x", "a", "s, u16") + "b = Elu(a) " + Y),
}
ALSO_BROKEN = {"standard-ops": {"activation-pair"}, "conv-output": {"float-island"}}


@pytest.mark.parametrize("name", [rule.name for rule in RULES])
def test_breaking_a_rule_is_noticed_by_that_rule(name):
    assert {rule for rule, _ in find_violations(BREAKS[name]())} == {
        name,
        *ALSO_BROKEN.get(name, ()),
    }


KEEPS = {
    "conv with bias and relu": lambda: graph(
        X + WEIGHT + BIAS.format("bias_scales") + "d = Conv(a, w, c) b = Relu(d) " + Y
    ),
    "conv with a float output": lambda: graph(CONV + "y = Sigmoid(b)"),
    "linear": lambda: graph(X + LINEAR + "v = Transpose(w) p = MatMul(a, v) b = Add(p, floats) " + Y),
    "silu": lambda: graph(X + "g = Sigmoid(a) b = Mul(a, g) " + Y),
    "attention": lambda: attention("s, s8"),
    "requantization": lambda: graph(X + "b = Identity(a) " + pair("b", "y", "t, s8")),
    "float concat": lambda: graph(X + pair("x", "c", "t, u8") + "y = Concat <axis = 1> (a, c)"),
}


@pytest.mark.parametrize("name", KEEPS)
def test_axeras_own_forms_break_no_rule(name):
    assert find_violations(KEEPS[name]()) == []


def test_every_violation_is_returned_with_its_node():
    model = graph(X + "c = HardSigmoid(a) d = HardSigmoid(a) b = Add(c, d) " + pair("b", "y", "nought, u8"))
    assert find_violations(model) == [
        ("positive-scales", "n_y_q"),
        ("positive-scales", "n_y"),
        ("hard-sigmoid", "n_c"),
        ("hard-sigmoid", "n_d"),
    ]
