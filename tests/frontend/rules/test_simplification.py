"""Constant folding, decided branches and sequences, no-ops, and omitted operands."""

import numpy as np
import pytest

from qforge.core.errors import UserError
from qforge.core.graph import input_at
from tests.frontend.models import build, canonical, equivalent, ops

CONSTANTS = {
    "one": 1.0, "zeros": [0.0] * 4, "wide_ones": [[[[1.0]]]], "shape": [2, 3, 4], "flat": [6, 4],
    "first": [0], "last": [-1], "far": [99], "before": [-99], "no_pads": [0] * 6,
    "shift_pads": [0, 0, 1, 0, 0, -1], "two": 2, "index": 1, "sizes": [1, 2],
    "never": [False] * 4, "nothing": np.zeros((2, 0, 4), np.float32),
}  # fmt: skip


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Identity(x) b = Dropout(a) c = Cast<to=1>(b) d = Relu(c) y = Mul(d, one)", "Relu"),
        ("a = Add(zeros, x) b = Div(a, one) c = Relu(b) y = Sub(c, zeros)", "Relu"),
        ("a = Reshape(x, shape) b = Expand(a, shape) c = Pad(b, no_pads) y = Relu(c)", "Relu"),
        ("a = Slice(x, first, far) b = Concat<axis=1>(a, nothing) y = Relu(b)", "Relu"),
        ("a = Transpose<perm=[1,2,0]>(x) b = Transpose<perm=[2,0,1]>(a) y = Relu(b)", "Relu"),
        ("a = Transpose<perm=[1,2,0]>(x) y = Transpose(a)", "Transpose"),
        ("a = Flatten(x) b = Unsqueeze(a, first) y = Reshape(b, flat)", "Reshape"),
        ("r = Relu(x) y = Where(never, one, r)", "Relu"),
        ("y = Mul(x, one)", "Identity"),
        ("y = Shape(x)", "Identity"),
        ("y = Sub(zeros, x)", "Sub"),
        ("y = Mul(x, wide_ones)", "Mul"),
        ("y = Slice(x, last, before, first, last)", "Slice"),
        ("y = Pad(x, shift_pads)", "Pad"),
        ("n = Size(x) f = CastLike(n, x) r = Log(f) y = Mul(x, r)", "Mul"),
        ("s = Shape<start=-2>(x) c = ConstantOfShape<value=float[1]{3}>(s) t = Trilu(c) y = Add(x, t)",
         "Add"),
        ("s = SplitToSequence<axis=2>(x, two) y = SequenceAt(s, index)", "Slice"),
        ("s = SplitToSequence<axis=1>(x, sizes) y = SequenceAt(s, index)", "Slice"),
        ("s = SplitToSequence<axis=1, keepdims=0>(x) y = SequenceAt(s, two)", "Slice Squeeze"),
        ("r = Relu(x) s = SequenceConstruct(x) t = SequenceInsert(s, r) y = ConcatFromSequence<axis=1>(t)",
         "Relu Concat"),
    ],
)  # fmt: skip
def test_only_what_does_something_is_left(body, expected):
    assert ops(equivalent(build(f"g (float[2,3,4] x) => (y) {{ {body} }}", **CONSTANTS))) == expected.split()


def test_two_outputs_of_one_tensor_keep_both_names():
    model = equivalent(build("g (float[4] x) => (a, b) { r = Relu(x) a = Identity(r) b = Identity(r) }"))
    assert ops(model) == ["Relu", "Identity"]


@pytest.mark.parametrize(("size", "expected"), [(3, ["Add", "Unsqueeze", "Neg"]), (2, ["Tanh", "Neg"])])
def test_if_on_a_shape_becomes_the_branch_that_is_taken(size, expected):
    text = """g (float[N] x) => (y) {
        n = Size(x)
        odd = Equal(n, three)
        chosen = If(odd) <
            then_branch = a () => (t) <float[3] k = {1, 2, 3}> { u = Add(x, k) t = Unsqueeze<axes=[0]>(u) },
            else_branch = b () => (t) {
                t = If(yes) <then_branch = c () => (u) { u = Tanh(x) },
                             else_branch = d () => (u) { u = Exp(x) }>
            }>
        y = Neg(chosen)
    }"""
    proto = build(text, 12, three=3, yes=True)
    assert ops(equivalent(proto, input_shapes=f"x:{size}")) == expected


def test_a_constant_that_cannot_be_computed_is_named():
    proto = build("g (float[2] x) => (y) { [pick] k = Gather(t, i) y = Add(x, k) }", t=(3,), i=7)
    with pytest.raises(UserError, match="'pick'"):
        canonical(proto)


def test_a_weight_shared_through_identity_is_copied_before_it_changes():
    text = """g (float[1,4] x) => (a, b, c) {
        w1 = Identity(w) w2 = Identity(w)
        p = MatMul(x, w1) a = Mul(p, three)
        b = MatMul(x, w2)
        r = Relu(x) c = MatMul(r, w)
    }"""
    model = equivalent(build(text, w=(4, 2), three=3.0))
    scaled, second, third = (node.inputs[1] for node in model.graph if node.op_type == "FullyConnected")
    assert "Identity" not in ops(model) and second is third and scaled is not second


def test_a_copied_bias_does_not_take_the_name_of_an_activation():
    text = """g (float[1,2,3,3] x) => (y) {
        b0 = Conv(x, w, b) b_1 = Mul(b0, three) w_1 = Relu(b_1) b_2 = Conv(w_1, w, b) y = Tanh(b_2)
    }"""
    model = equivalent(build(text, w=(2, 2, 1, 1), b=(2,), three=3.0))
    assert [node.outputs[0].name for node in model.graph] == ["b_1", "w_1", "b_2", "y"]
    assert len(model.graph.initializers) == 4


@pytest.mark.parametrize(
    ("opset", "body", "present"),
    [
        (13, "y = Resize(x, , , sizes)", [True, False, False, True]),
        (11, "y = Resize(x, nothing, nothing, sizes)", [True, False, False, True]),
        (13, 'y = Pad(x, pads, "")', [True, True, False, False]),
        (18, "y = Pad(x, two_pads, , axes)", [True, True, False, False]),
        (13, "y = Clip(x, , one)", [True, False, True, False]),
    ],
)
def test_an_omitted_input_keeps_its_position_and_is_no_tensor(opset, body, present):
    constants = {
        "sizes": [1, 1, 4, 6],
        "pads": [0, 0, 1, 1] * 2,
        "two_pads": [1, 2],
        "axes": np.int32([-1]),
        "one": 1.0,
    }
    proto = build(
        f"g (float[1,1,2,3] x) => (y) {{ {body} }}", opset, nothing=np.zeros(0, np.float32), **constants
    )
    (node,) = canonical(proto).graph
    assert [input_at(node, index) is not None for index in range(4)] == present


def test_optional_outputs_that_nothing_reads_are_dropped():
    (node,) = equivalent(build("g (float[1,1,4] x) => (y) { y, where = MaxPool<kernel_shape=[2]>(x) }")).graph
    assert len(node.outputs) == 1


def test_dropout_in_training_mode_is_refused():
    with pytest.raises(UserError, match="training mode"):
        canonical(build("g (float[4] x) => (y) { y = Dropout(x, ratio, yes) }", ratio=0.5, yes=True))
