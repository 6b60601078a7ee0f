"""Small graphs that between them need every rewrite."""

import re
from functools import cache

import numpy as np

from qforge.core.graph import shape_of
from tests.graphs import parse

EVERY_CORE, FLOAT_CORES = ("GRUS", "LEO", "APUS"), ("GRUS", "LEO")


def case(shape, body, cores=EVERY_CORE, **constants):
    return f"g (float{list(shape)} x) => (float[] y) {{ {body} }}", constants, cores


def conv(shape, kernel, attributes="", op="Conv"):
    return case(shape, f"y = {op} {attributes and f'<{attributes}>'} (x, w)", w=kernel)


def pool(op, attributes, shape=(1, 3, 9, 8)):
    return case(shape, f"y = {op} <{attributes}> (x)")


def after_conv(body, cores=EVERY_CORE, **constants):
    """`c` is [1, 4, 5, 6], and held with its channels last."""
    return case((1, 3, 5, 6), f"c = Conv (x, k)\n{body}", cores, k=(4, 3, 1, 1), **constants)


CASES = {
    "conv_padded": conv((1, 3, 8, 9), (4, 3, 3, 3), "pads=[1,2,0,1], strides=[2,2]"),
    "conv_one_channel": conv((1, 1, 20, 12), (4, 1, 13, 5), "strides=[5,2], pads=[2,2,2,2]"),
    "conv_1x1_strided": conv((1, 3, 7, 7), (4, 3, 1, 1), "strides=[2,2]"),
    "conv_dilated": conv((1, 2, 12, 12), (3, 2, 3, 3), "dilations=[4,2]"),
    "conv_grouped": conv((1, 4, 6, 6), (6, 2, 3, 2), "group=2"),
    "conv_depthwise": conv((1, 4, 12, 12), (4, 1, 9, 9), "group=4, strides=[2,1], pads=[1,1,1,1]"),
    "conv_1d": conv((1, 3, 40), (4, 3, 17), "strides=[3], pads=[16,0]"),
    "conv_1d_depthwise": conv((1, 4, 16), (4, 1, 3), "group=4, dilations=[2], strides=[2]"),
    "conv_transpose": conv(
        (1, 4, 3, 4),
        (4, 3, 3, 2),
        "group=2, strides=[2,3], pads=[1,0,1,1], output_padding=[1,1]",
        "ConvTranspose",
    ),
    "max_pool": pool("MaxPool", "kernel_shape=[2,2], strides=[2,2]"),
    "max_pool_overlapping": pool("MaxPool", "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1"),
    "max_pool_1d": pool("MaxPool", "kernel_shape=[2], dilations=[2]", (1, 3, 9)),
    "average_pool": pool("AveragePool", "kernel_shape=[3,2], strides=[3,2]"),
    "average_pool_border": pool(
        "AveragePool", "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1"
    ),
    "leaky_relu": after_conv("y = LeakyRelu <alpha=1.5> (c)"),
    "prelu": after_conv("y = PRelu (c, s)", s=(4, 1, 1)),
    "clip": after_conv("y = Clip (c, low, high)", low=-0.3, high=0.5),
    "hard_swish": after_conv("h = HardSwish (c) a = Abs (h) y = Neg (a)"),
    "elu": after_conv("e = Elu (c) p = Pow (e, n) y = Div (c, p)", FLOAT_CORES, n=2.0),
    "squeeze_excite": after_conv("m = GlobalAveragePool (c) s = Sigmoid (m) y = Mul (s, c)"),
    "broadcast": after_conv("m = ReduceMax (c, axes) d = Sub (m, c) y = Min (d, t)", axes=[1, 3], t=(5, 1)),
    "reduce": after_conv("y = ReduceSum <keepdims=0> (c, axes)", axes=[2]),
    "flatten_dense": after_conv("f = Flatten (c) y = Gemm <transB=1> (f, w, b)", w=(7, 120), b=(7,)),
    "shuffle": after_conv(
        "r = Reshape (c, s) t = Transpose <perm=[2,0,3,1]> (r) y = Flatten (t)", s=[2, 2, 5, 6]
    ),
    "slices": after_conv(
        "s = Slice (c, a, b, axes, steps) g = Gather <axis=1> (s, i) y = Concat <axis=1> (s, g)",
        a=[1, -1],
        b=[9, -9],
        axes=[2, 3],
        steps=[2, -2],
        i=[3, 0, 1],
    ),
    "pads": after_conv(
        'r = Pad <mode="reflect"> (c, p) y = Pad (r, q, v)',
        p=[0, 0, 2, 0, 0, 0, 1, 1],
        q=[0, 1, -1, 0, 0, 0, 0, 2],
        v=0.5,
    ),
    "upsample": after_conv('y = Resize (c, "", s)', s=np.array([1.0, 1, 2, 3])),
    "layer_norm": after_conv("y = LayerNormalization (c, s, b)", FLOAT_CORES, s=(6,), b=(6,)),
    "product": case((2, 3, 4), "t = Transpose <perm=[0,2,1]> (x) y = MatMul (x, t)"),
    "many_rows": case((300, 4), "y = MatMul (x, w)", FLOAT_CORES, w=(4, 3)),
    "gru": case(
        (3, 1, 4),
        "y = GRU <hidden_size=5, linear_before_reset=1> (x, w, r, b)",
        w=(1, 15, 4),
        r=(1, 15, 5),
        b=(1, 30),
    ),
    "lstm": case(
        (3, 1, 4), 'y = LSTM <hidden_size=2, direction="bidirectional"> (x, w, r)', w=(2, 8, 4), r=(2, 8, 2)
    ),
    "softmax": after_conv("y = Softmax <axis=1> (c)", ("LEO",)),
    "log_of_softmax": after_conv("s = Softmax (c) y = Log (s)", ("LEO",)),
}


@cache
def model_of(name):
    text, constants, _ = CASES[name]
    return parse(text, **constants)


@cache
def spotter():
    """Streaming keyword spotting: 1-D convolutions, a GRU with its state, and a Softmax."""
    return parse(
        """g (float[1,8,12] mel, float[1,1,16] state) => (float[] scores, float[] next_state) {
            c = Conv <pads=[2,0]> (mel, w1, b1)
            a = LeakyRelu <alpha=0.1> (c)
            d = Conv <group=16, strides=[2]> (a, w2)
            p = PRelu (d, slope)
            m = MaxPool <kernel_shape=[3], strides=[2]> (p)
            t = Transpose <perm=[2,0,1]> (m)
            all, next_state = GRU <hidden_size=16, linear_before_reset=1> (t, w, r, b, "", state)
            f = Flatten (next_state)
            logits = Gemm <transB=1> (f, w3, b3)
            scores = Softmax (logits)
        }""",
        w1=(16, 8, 3),
        b1=(16,),
        w2=(16, 1, 3),
        slope=(16, 1),
        w=(1, 48, 16),
        r=(1, 48, 16),
        b=(1, 96),
        w3=(12, 16),
        b3=(12,),
    )


@cache
def every_rewrite(core):
    """All the core's cases side by side on one input, so that one run of gxnpuc tries them all."""
    lines, constants, outputs = [], {}, []
    for name, (text, own, cores) in CASES.items():
        if core in cores:
            shape = list(shape_of(model_of(name).graph.inputs[0]))
            own = own | {"zero": [0], "size": [int(np.prod(shape))], "one": [1], "shape": shape}
            body = "cut = Slice (ALL, zero, size, one) x = Reshape (cut, shape)" + text.split("{")[1][:-1]
            tensors = "|".join({*own, *re.findall(r"(\w+) = ", body)})
            lines.append(re.sub(rf"(?<![\w\"])({tensors})\b(?!=)", rf"{name}_\1", body))
            constants |= {f"{name}_{key}": value for key, value in own.items()}
            outputs.append(f"float[] {name}_y")
    return parse(f"g (float[1,1200] ALL) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}", **constants)
