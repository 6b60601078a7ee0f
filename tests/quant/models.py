"""The networks that the quantizer's tests share. Nothing may change them, so each is built once."""

from functools import cache

import numpy as np

from qforge.core.plan import Edge
from tests.graphs import parse

SAME = "pads = [1, 1, 1, 1]"


@cache
def residual():
    return parse(
        f"""g (float[1,3,6,6] x) => (float[1,4,6,6] y) {{
            [stem] c0 = Conv <{SAME}> (x, w0, b0)  [relu0] r0 = Relu(c0)
            [first] c1 = Conv <{SAME}> (r0, w1, b1)  [relu1] r1 = Relu(c1)
            [second] c2 = Conv <{SAME}> (r1, w2, b2)  [add] s = Add(c2, r0)  [relu2] r2 = Relu(s)
            [head] y = Conv(r2, w3, b3)
        }}""",
        w0=(6, 3, 3, 3), b0=(6,), w1=(6, 6, 3, 3), b1=(6,), w2=(6, 6, 3, 3), b2=(6,),
        w3=(4, 6, 1, 1), b3=(4,),
    )  # fmt: skip


@cache
def every_layer():
    """Depthwise, grouped, transposed and fully connected layers, some with no bias, and a sharing group."""
    return parse(
        f"""g (float[2,4,5,5] x) => (float[2,6,3] y) {{
            [grouped] c0 = Conv <group = 2, strides = [2, 1], pads = [1, 0, 0, 1]> (x, w0)
            r0 = Clip(c0, nought, six)
            [depthwise] c1 = Conv <group = 6, {SAME}> (r0, w1, b1)
            joined = Concat <axis = 1> (c1, r0)
            [transposed] c2 = ConvTranspose <group = 2, strides = [2, 2]> (joined, w2, b2)
            gate = Sigmoid(c2)  silu = Mul(c2, gate)
            pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (silu)
            rows = Reshape(pooled, row_shape)
            [linear] y = MatMul(rows, w3)
        }}""",
        w0=(6, 2, 3, 3), nought=0.0, six=6.0, w1=(6, 1, 3, 3), b1=(6,), w2=(12, 3, 2, 2), b2=(6,),
        row_shape=[2, 6, 8], w3=(8, 3),
    )  # fmt: skip


@cache
def transformer():
    return parse(
        """g (float[1,5,8] x) => (float[1,5,8] y) {
            [norm] n = LayerNormalization(x, gain, shift)
            [query] q = MatMul(n, wq)  [key] k = MatMul(n, wk)  [value] v = MatMul(n, wv)
            kt = Transpose <perm = [0, 2, 1]> (k)
            [scores] logits = MatMul(q, kt)  [mask] masked = Add(logits, causal)
            [softmax] p = Softmax(masked)  [context] mixed = MatMul(p, v)
            [project] o = MatMul(mixed, wo)  [sum] s = Add(o, x)
            [last_norm] m = LayerNormalization(s, gain, shift)
            [expand] h = MatMul(m, w1)  [gelu] a = Gelu(h)  [shrink] y = MatMul(a, w2)
        }""",
        gain=np.linspace(0.5, 1.5, 8), shift=(8,), wq=(8, 8), wk=(8, 8), wv=(8, 8), wo=(8, 8), w1=(8, 12),
        w2=(12, 8), causal=np.triu(np.full((5, 5), -1e4), 1),
    )  # fmt: skip


@cache
def two_ways():
    """Two inputs and two outputs, one of which is also read further on."""
    return parse(
        f"""g (float[1,3,4,4] a, float[1,2,4,4] b) => (float[1,4,4,4] y, float[1,3,4,4] z) {{
            [left] ca = Conv <{SAME}> (a, wa, ba)  [right] cb = Conv <{SAME}> (b, wb, bb)
            y = Add(ca, cb)  r = Relu(y)  [head] z = Conv(r, wz)
        }}""",
        wa=(4, 3, 3, 3), ba=(4,), wb=(4, 2, 3, 3), bb=(4,), wz=(3, 4, 1, 1),
    )  # fmt: skip


def linear(weight, bias=None):
    """y = x·weightᵀ + bias, in a node named `layer`."""
    outputs, inputs = np.shape(weight)
    return parse(
        f"g (float[1,{inputs}] x) => (float[1,{outputs}] y) {{ [layer] y = Gemm <transB = 1> (x, w, b) }}",
        w=np.array(weight, float),
        b=np.zeros(outputs) if bias is None else np.array(bias, float),
    )


def feeds(rows):
    """A sample for each row, for a model whose input `x` is [1, width]."""
    return [{"x": np.array(row, np.float32)[None]} for row in rows]


def assert_sound(plan):
    """What every exporter relies on."""
    for grid in plan.groups.values():
        assert 0 < grid.scale < np.inf
        assert grid.scale == float(np.float32(grid.scale))
        assert grid.dtype.qmin <= grid.zero_point <= grid.dtype.qmax
    for node, layer in plan.weights.items():
        assert layer.codes.dtype == layer.zero_point.dtype == layer.dtype.storage
        assert layer.scale.dtype == layer.bias.dtype == np.float32
        assert layer.dtype.qmin <= layer.codes.min() <= layer.codes.max() <= layer.dtype.qmax
        assert (layer.scale > 0).all()
        assert np.isfinite([*layer.scale, *layer.bias]).all()
        if layer.integer_bias:
            input_scale = plan.edge_grid(Edge(node, 0)).scale
            codes = layer.bias_codes(input_scale)
            assert np.abs(codes).max() < 2**31
            np.testing.assert_allclose(codes * layer.bias_scale(input_scale), layer.bias, rtol=1e-6)
