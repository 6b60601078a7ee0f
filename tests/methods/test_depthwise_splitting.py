from dataclasses import replace

import numpy as np
import pytest

from qforge.engine.network import Network
from qforge.quant.auto.costs import macs
from qforge.quant.graph_pass import equalize
from tests.graphs import (
    CPU,
    GENERIC,
    calibrated,
    parse,
    quant_config,
    random_samples,
    run_onnx_runtime,
    sqnr_db,
)

MIDDLES = {
    "SiLU": "s = Sigmoid(h)  a = Mul(h, s)",
    "HardSwish and an affine": "s = HardSwish(h)  m = Mul(s, k)  a = Add(m, k)",
    "Relu": "a = Relu(h)",
}
ENDS = {
    "a convolution": "y = Conv(e, v)",
    "squeeze and excitation": "p = GlobalAveragePool(e)  q = Conv(p, v)  r = Relu(q)  t = Conv(r, u)"
    "  g = Sigmoid(t)  z = Mul(e, g)  y = Conv(z, v)",
    "a Softmax": "z = Softmax <axis = 1> (e)  y = Conv(z, v)",
    "a constant for each channel": "z = PRelu(e, slopes)  y = Conv(z, v)",
}


def mobile_block(middle="SiLU", end="a convolution", contrast=200.0):
    """Every third channel is far stronger than the rest, and the depthwise layer evens them out again."""
    rng = np.random.default_rng(0)
    gains = np.where(np.arange(12) % 3, 1, contrast).reshape(-1, 1, 1, 1)
    return parse(
        "g (float[1,4,12,12] x) => (float[1,4,6,6] y) { h = Conv(x, w, b)"
        f"  {MIDDLES[middle]}  d = Conv <group = 12, pads = [1, 1, 1, 1], strides = [2, 2]> (a, depthwise, b)"
        f"  e = Tanh(d)  {ENDS[end]} }}",
        w=rng.normal(size=(12, 4, 1, 1)) * gains / 2,
        depthwise=rng.normal(size=(12, 1, 3, 3)) / gains / 3,
        b=(12,), v=(4, 12, 1, 1), u=(12, 4, 1, 1), slopes=(12, 1, 1), k=0.5,
    )  # fmt: skip


def split(model, scheme=GENERIC, **settings):
    settings = quant_config(enable_splitting=True, **settings)
    return equalize(Network(model, CPU), random_samples(model, 8), settings, scheme).model


@pytest.mark.parametrize("end", list(ENDS)[:2])
@pytest.mark.parametrize("middle", list(MIDDLES)[:2])
def test_the_parts_compute_the_same_with_the_same_macs_and_round_far_better(middle, end):
    model = mobile_block(middle, end)
    parts, samples, others = split(model), random_samples(model, 16), random_samples(model, 8, seed=2)
    expected, found = (run_onnx_runtime(each, others)["y"] for each in (model, parts))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert sum(map(macs, parts.graph)) == sum(map(macs, model.graph))
    before, after = (sqnr_db(each, calibrated(each, samples), others) for each in (model, parts))
    assert after > before + 10


@pytest.mark.parametrize(
    "unsuitable",
    [{"middle": "Relu"}, {"end": "a Softmax"}, {"end": "a constant for each channel"}, {"contrast": 1.0}],
    ids=str,
)
def test_what_balancing_can_mend_or_minds_the_order_or_is_fine_stays_whole(unsuitable):
    model = mobile_block(**unsuitable)
    assert split(model) is model


def test_under_protection_only_a_chip_without_wider_types_splits():
    model = mobile_block()
    assert split(model, protect=True) is model
    assert split(model, replace(GENERIC, activation_bits=(8,)), protect=True) is not model
