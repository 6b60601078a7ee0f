"""Small graphs for Rockchip's chips, and the way from one to its hand-off."""

import numpy as np

from qforge.config import BuildConfig
from qforge.config.rockchip import RockchipConfig
from qforge.config.schema import DataFormat
from qforge.export.qdq import to_qdq
from qforge.pipeline.protecting import protected
from qforge.targets import select_target
from qforge.targets.target import Handoff
from tests.graphs import calibrated, parse, random_samples

ACTIVATIONS = ["Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Sigmoid", "Softplus", "Tanh"]


def config_for(chip="RK3588", python="none", **settings):
    config = BuildConfig(target_hardware=chip, rockchip=RockchipConfig(python=str(python)), **settings)
    config.calibration.format = DataFormat.Numpy
    return config


def planned(model, config=None, samples=None):
    """The target, and what it is handed."""
    target = select_target(config := config or config_for())
    model = target.adapt(protected(model, config, target.scheme))
    assert target.unsupported(model) == {}
    samples = samples or random_samples(model, 4)
    plan = calibrated(model, samples, target.scheme)
    return target, Handoff(config, model, plan, to_qdq(model, plan), samples)


def branches(bodies, shape=(1, 8, 12, 12), **constants):
    """One output for each body. It reads `a`, from a Conv of its own, or `x`, and `$` is its name."""
    lines = [
        f"{name}_a = Conv(x, {name}_w, b) {body.replace('(a', f'({name}_a').replace('$', name)}"
        for name, body in bodies.items()
    ]
    outputs = ", ".join(f"float[] {name}" for name in bodies)
    weights = {f"{name}_w": (8, 8, 1, 1) for name in bodies}
    return parse(
        f"g (float{list(shape)} x) => ({outputs}) {{ {' '.join(lines)} }}", b=(8,), **weights, **constants
    )


def every_form():
    """Each fusion and each rewrite, and the ops of common CNNs."""
    bodies = {
        **{name.lower(): f"$ = {name}(a)" for name in ACTIVATIONS},
        "silu": "$_s = Sigmoid(a) $ = Mul(a, $_s)",
        "depthwise": "$_c = Conv <group = 8> (x, own) $_s = Sigmoid($_c) $ = Mul($_c, $_s)",
        "depthwise_skip": "$_c = Conv <group = 8, pads = [1, 1, 1, 1]> (x, own) $ = Add($_c, x)",
        "multiplied": "$_c = Conv <group = 8> (x, doubled) $ = Tanh($_c)",
        "grouped": "$_c = Conv <group = 2> (x, halves) $ = Tanh($_c)",
        "skip": "$ = Add(a, x)",
        "two": "$_r = Relu(x) $_c = Conv($_r, w) $_s = Add(a, $_c) $ = Relu($_s)",
        "siblings": "$_c = Conv(x, w) $ = Add(a, $_c)",
        "product": "$ = Mul(a, x)",
        "pool": "$ = MaxPool <kernel_shape = [13, 13], pads = [6, 6, 6, 6]> (a)",
        "average": "$ = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (a)",
        "mean": "$ = ReduceMean(a, sides)",
        "large": "$_r = Resize(a, , twice) $ = GlobalAveragePool($_r)",
        "joined": "$_r = Relu(x) $ = Concat <axis = 1> (a, $_r)",
        "up": "$ = ConvTranspose <strides = [2, 2]> (a, spread)",
        "dense": "$_f = Flatten(a) $ = Gemm <transB = 1> ($_f, rows)",
    }
    twice = np.array([1, 1, 2, 2.0])
    grouped = {"own": (8, 1, 3, 3), "doubled": (16, 1, 3, 3), "halves": (8, 4, 3, 3)}
    return branches(
        bodies, w=(8, 8, 1, 1), sides=[2, 3], twice=twice, spread=(8, 8, 2, 2), rows=(10, 1152), **grouped
    )


def encoder():
    return parse(
        """g (float[1,12,16] x) => (float[] y) {
            n = LayerNormalization(x, gain, b)
            q = MatMul(n, w1)  k = MatMul(n, w2)  v = MatMul(n, w3)  t = Transpose <perm = [0, 2, 1]> (k)
            s = MatMul(q, t)  p = Softmax(s)  c = MatMul(p, v)  r = Add(x, c)
            h = MatMul(r, w1)  e = Add(h, b)  u = Gelu(e)  y = MatMul(u, w2)
        }""",
        gain=np.ones(16),
        b=(16,),
        **dict.fromkeys(["w1", "w2", "w3"], (16, 16)),
    )


def recurrent():
    return parse(
        """g (float[1,1,8] x) => (float[] y) {
            y = GRU <hidden_size = 8, linear_before_reset = 1> (x, w, r, b, , x)
        }""",
        w=(1, 24, 8),
        r=(1, 24, 8),
        b=(1, 48),
    )


def detector():
    """The head of YOLOv5: one Sigmoid for boxes and scores, then anchors."""
    return parse(
        """g (float[1,8,4,4] x) => (float[] y) {
            head = Conv(x, w)  rows = Reshape(head, shape)  turned = Transpose <perm = [0, 2, 1]> (rows)
            s = Sigmoid(turned)  box, scores = Split <axis = 2> (s, sizes)
            placed = Mul(box, anchors)  y = Concat <axis = 2> (placed, scores)
        }""",
        w=(7, 8, 1, 1),
        shape=[1, 7, 16],
        sizes=[4, 3],
        anchors=np.arange(64.0).reshape(1, 16, 4),
    )
