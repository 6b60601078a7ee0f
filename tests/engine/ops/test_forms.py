"""Forms of ops that ONNX's own cases leave out, most of them checked against ONNX Runtime."""

import itertools

import numpy as np
import pytest
import torch

from qforge.frontend import canonicalize
from tests.engine.ops.kernel_rules import check_rules
from tests.engine.ops.running import apply, calls_of, check_node, normal, one_node, parse, run

X = normal(2, 4, 3, 5)
INTEGERS = np.int32([[7, -7, 3], [-4, 0, 9]])


@pytest.mark.parametrize(
    ("op_type", "x", "constants", "attributes"),
    [
        ("Cast", np.float32([0, 1.9, 65535]), [], {"to": 4}),
        ("Cast", np.uint32([0, 4_000_000_000]), [], {"to": 1}),
        ("Clip", X, [np.float32(1), np.float32(-1)], {}),
        ("Clip", INTEGERS, [np.int32(-5), np.int32(5)], {}),
        ("Div", INTEGERS, [np.int32(2)], {}),
        ("Gather", X, [np.int64(-1)], {"axis": -2}),
        ("Gather", X, [np.int32([[0, -1], [2, 2]])], {"axis": 1}),
        ("GatherND", X, [np.int64([1, -1, 0, -2])], {}),
        ("GroupNormalization", X, [normal(4), normal(4, seed=1)], {"num_groups": 2}),
        ("InstanceNormalization", normal(1, 3, 1), [normal(3), normal(3, seed=1)], {}),
        ("LayerNormalization", X, [normal(3, 5), normal(3, 5, seed=1)], {"axis": 2}),
        ("LayerNormalization", X, [normal(5)], {"epsilon": 0.5}),
        ("LayerNormalization", X, [normal(1, 5), normal(3, 1)], {"axis": -2}),
        ("LRN", X, [], {"size": 3, "alpha": 0.5}),
        ("MatMul", X, [normal(5)], {}),
        ("Pad", X, [[0, 1, -1, 2, 0, 0, 2, -1], np.float32(3)], {}),
        ("Pad", X, [[0, 2, -1, 2, 1, 0, 1, -1]], {"mode": "edge"}),
        ("Pad", X, [[2, 3], None, [-1]], {"mode": "reflect"}),
        ("Pow", X, [np.float32([2])], {}),
        ("Pow", normal(3), [np.float32([[2]])], {}),
        ("PRelu", X, [normal(4, 1, 1)], {}),
        ("PRelu", X, [normal(5)], {}),
        ("ReduceMean", INTEGERS, [[1]], {}),
        ("ReduceProd", X, [[-1, 1]], {"keepdims": 0}),
        ("ReduceSum", np.array(3, np.float32), [], {}),
        ("ScatterND", X, [np.int64([[-1, 0], [0, -2]]), normal(2, 3, 5)], {}),
    ],
)
def test_form_matches_onnx_runtime(op_type, x, constants, attributes):
    check_node(op_type, x, *constants, **attributes)


def test_slice_clamps_as_onnx_defines():
    x, far = np.arange(4), 2**63 - 1
    for start, end, step in itertools.product([-far, -5, -2, 0, 3, far], [-far, -4, -1, 2, far], [-3, -1, 2]):
        first = np.clip(start + 4 * (start < 0), 0, 4 if step > 0 else 3)
        last = np.clip(end + 4 * (end < 0), *((0, 4) if step > 0 else (-1, 3)))
        assert apply("Slice", x, [start], [end], [0], [step]).tolist() == list(range(first, last, step))


def test_bounds_and_pad_values_may_be_computed():
    model = parse("""
        computed (float[3] x, float level) => (float[3] clipped, float[5] padded) <int64[2] pads = {1, 1}> {
            clipped = Clip(x, level)
            padded = Pad(x, pads, level)
        }""")
    (clipped, padded), calls = calls_of(model, {"x": np.float32([1, 3, 5]), "level": np.array(2, np.float32)})
    assert (clipped.tolist(), padded.tolist()) == ([2, 3, 5], [2, 1, 3, 5, 2])
    for call in calls:
        check_rules(*call)


def test_top_k_gives_ties_to_the_lower_index():
    model = parse(
        "top (float[200] x) => (values, indices) <int64[1] k = {4}> { values, indices = TopK(x, k) }"
    )
    assert run(model, {"x": np.float32([0, 1] * 100)})[1].tolist() == [1, 3, 5, 7]


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("ReduceL2", {}), ("LpNormalization", {}), ("GlobalLpPool", {}), ("LpPool", {"kernel_shape": [2]})],
)
def test_a_norm_of_zeros_has_a_finite_gradient(op_type, attributes):
    zeros = np.zeros((1, 2, 4), np.float32)
    (y,), [(_, kernel, (x,))] = calls_of(one_node(op_type, zeros, **attributes), {"x": zeros})
    (gradient,) = torch.autograd.grad(kernel(x.requires_grad_()).sum(), x)
    assert not y.any() and gradient.isfinite().all()


@pytest.mark.parametrize("prepare", [lambda model: model, canonicalize], ids=["as saved", "canonical"])
@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ('Resize(x, "", "", six)', [1, 1, 2, 2, 3, 3]),
        ("Resize(x, nothing, nothing, six)", [1, 1, 2, 2, 3, 3]),
        ('Pad(x, pads, "")', [0, 1, 2, 3, 0, 0]),
        ('Clip(x, "", two)', [1, 2, 2]),
    ],
)
def test_an_omitted_input_keeps_the_others_in_their_places(prepare, node, expected):
    model = parse(f"""
        omitted (float[3] x) => (float[{len(expected)}] y)
            <int64[1] six = {{6}}, int64[2] pads = {{1, 2}}, float two = {{2}}, float[0] nothing = {{}}> {{
            y = {node}
        }}""")
    assert run(prepare(model), {"x": np.float32([1, 2, 3])})[0].tolist() == expected


@pytest.mark.parametrize("opset", [13, 18, 21])
def test_the_opset_that_a_model_was_saved_at_does_not_matter(opset):
    mean = "ReduceMean<axes = [1]>(rows)" if opset < 18 else "ReduceMean(rows, axes)"
    text = f"""
        drift (float[1,1,2,2] x) => (float[1,1,2] y)
            <float[2,1,1,1] w = {{2, -3}}, int64[3] shape = {{1, 4, 2}}, int64[1] axes = {{1}}> {{
            features = Conv(x, w)
            last = Transpose<perm = [0, 2, 3, 1]>(features)
            rows = Reshape(last, shape)
            y = {mean}
        }}"""
    (y,) = run(canonicalize(parse(text, opset)), {"x": np.float32([[[[1, 2], [3, 6]]]])})
    assert y.tolist() == [[[6, -9]]]
