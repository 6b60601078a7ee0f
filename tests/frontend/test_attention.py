import numpy as np
import pytest

from qforge.core.graph import constant_of
from qforge.frontend.attention import MASK_MAGNITUDE, find_attention
from tests.frontend.models import build, canonical, equivalent, ops, random_feed
from tests.graphs import calibrated, run_torch

ATTENTION = """g (float[1,4,8] q, float[1,8,4] k, float[1,4,8] v, int64[1,1,4] keep) => (float[1,4,8] y) {{
    [scores] raw = MatMul(q, k)
    [scale] logits = Div(raw, root)
    kept = Cast<to=1>(keep)
    {masking}
    [softmax] p = Softmax(masked)
    {guard}
    [context] y = MatMul(safe, v)
}}"""
GUARD = "nan = IsNaN(p) safe = Where(nan, zero, p)"
MASKINGS = {
    "added": "masked = Add(logits, causal)",
    "multiplied": "off = Sub(one, kept) bias = Mul(off, lowest) masked = Add(logits, bias)",
    "negated": "off = Sub(kept, one) bias = Mul(off, highest) masked = Add(logits, bias)",
    "filled": "on = Cast<to=9>(keep) masked = Where(on, logits, lowest)",
    "selected": "on = Cast<to=9>(keep) bias = Where(on, zero, lowest) masked = Add(logits, bias)",
}


def attention(masking, sentinel=-1e9, guard=GUARD):
    causal = np.triu(np.full((4, 4), sentinel, np.float32), 1)
    numbers = {"root": 8**0.5, "one": 1.0, "zero": 0.0, "lowest": sentinel, "highest": -sentinel}
    return build(ATTENTION.format(masking=masking, guard=guard), causal=causal, **numbers)


@pytest.mark.parametrize(
    ("form", "sentinel"),
    [
        (form, sentinel)
        for form in MASKINGS
        for sentinel in (-np.inf, -3.4e38, -65504.0, -1e9, -10000.0)
        if np.isfinite(sentinel) or form not in ("multiplied", "negated")  # 0 * inf is NaN to begin with
    ],
)
def test_mask_sentinels_become_one_finite_value(form, sentinel):
    proto = attention(MASKINGS[form], sentinel)
    feed = {**random_feed(canonical(proto)), "keep": np.array([[[1, 1, 0, 0]]])}
    model = equivalent(proto, feed)
    (found,) = find_attention(model.graph)
    (name,) = found.mask_constants
    assert np.abs(constant_of(model.graph.initializers[name])).max() == MASK_MAGNITUDE
    assert (found.scores.name, found.softmax.name, found.context.name) == ("scores", "softmax", "context")
    assert [node.op_type for node in found.between] == ["Div", "Where" if form == "filled" else "Add"]
    may_mask_a_row = sentinel == -np.inf and form != "added"
    assert "IsNaN" not in ops(model) and [node.op_type for node in found.after] == ["Mul"] * may_mask_a_row


def test_a_sentinel_keeps_its_value_for_readers_that_are_not_masks():
    proto = attention(MASKINGS["filled"], guard="safe = Identity(p) floor = Max(v, lowest)")
    proto.graph.output.add(name="floor")
    model = canonical(proto)
    assert constant_of(model.graph.outputs[1].producer().inputs[1]) == np.float32(-1e9)
    assert find_attention(model.graph)[0].mask_constants == ("lowest_1",)


def test_a_large_scale_on_the_logits_is_no_mask():
    model = equivalent(attention("masked = Mul(logits, highest)", -1e5))
    assert find_attention(model.graph)[0].mask_constants == ()


def test_a_low_temperature_is_no_mask():
    model = canonical(
        build("g (float[4] x) => (y) { r = Relu(x) t = Mul(r, sharp) y = Softmax(t) }", sharp=1e6)
    )
    assert constant_of(model.graph.initializers["sharp"]) == 1e6


def test_a_mask_is_not_folded_into_a_bias_and_a_classifier_is_not_attention():
    text = "g (float[1,4] x) => (float[1,3] y) { z = MatMul(x, w) m = Add(z, mask) y = Softmax(m) }"
    model = equivalent(build(text, w=(4, 3), mask=[0, -1e9, 0]))
    assert ops(model) == ["FullyConnected", "Add", "Softmax"] and find_attention(model.graph) == []
    assert constant_of(model.graph.initializers["mask"]).tolist() == [0, -MASK_MAGNITUDE, 0]


@pytest.mark.parametrize("call", ["Attention<is_causal=1>(q, k, v)", "Attention(q, k, v, keep)"])
def test_the_standard_attention_op_is_decomposed_into_what_we_recognise(call):
    text = f"g (float[1,4,3,8] q, float[1,2,3,8] k, float[1,2,3,8] v, bool[3,3] keep) => (y) {{ y = {call} }}"
    proto = build(text, 23)
    model = equivalent(proto, {**random_feed(canonical(proto)), "keep": np.tri(3, dtype=bool)})
    (found,) = find_attention(model.graph)
    assert len(found.after) == ("keep" in call) and len(found.mask_constants) == 1
    assert "Equal" not in ops(model)


PADDED = "on = Cast<to=9>(keep) bias = Where(on, zero, lowest) "
SHAPE = "shape = Constant<value_ints=[1, 4, 4]>() "


@pytest.mark.parametrize(
    ("masking", "empty"),
    [
        (MASKINGS["filled"], 4),
        (MASKINGS["selected"], 4),
        (PADDED + "both = Add(bias, causal) masked = Add(logits, both)", 2),
        (PADDED + SHAPE + "all = Expand(bias, shape) some = Add(logits, causal) masked = Add(some, all)", 2),
        (PADDED + "rows = Transpose<perm=[0, 2, 1]>(bias) masked = Add(logits, rows)", 2),
    ],
)
def test_a_row_that_is_wholly_masked_still_gives_zeros(masking, empty):
    proto = attention(masking, -np.inf)
    feed = random_feed(canonical(proto))
    padded_on_the_left = feed | {"keep": np.array([[[0] * empty + [1] * (4 - empty)]])}
    model = equivalent(proto, padded_on_the_left)
    plan = calibrated(model, [feed | {"keep": np.array([[[1, 1, 1, 0]]])}])
    rows = run_torch(model, [padded_on_the_left], plan)["y"].reshape(4, 8)
    assert rows.any(1).tolist() == [False] * empty + [True] * (4 - empty)
