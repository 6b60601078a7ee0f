from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from qforge.core.graph import attribute, constant_of, move_to_cpu, on_cpu
from qforge.core.plan import Edge, Grid, IntType, QuantPlan
from qforge.export.qdq import to_qdq
from qforge.frontend import canonicalize
from tests.export.models import S8, U8, as_written, feed_for, op_types, random_layer, run


def rounded(grid, values):
    return grid.dequantize(grid.quantize(values))


def random_grid(rng, bits=None):
    dtype = IntType(bits or int(rng.integers(2, 17)), bool(rng.integers(2)))
    return Grid(dtype, 2.0 ** (3 - dtype.bits), int(rng.integers(dtype.qmin, dtype.qmax + 1)) // 2)


def node_named(model, name):
    return next(node for node in model.graph if node.name == name)


@pytest.mark.parametrize("bits", range(2, 17))
def test_every_width_rounds_and_saturates_as_the_plan_says(bits):
    rng = np.random.default_rng(bits)
    model = as_written(
        "g (float[3,5,7] x) => (float[3,5,7] y) { a = Abs(x) b = Sub(a, k) y = Add(b, a) }", k=(7,)
    )
    grids = {name: random_grid(rng, bits if name in "xk" else None) for name in "xakry"}
    plan = QuantPlan(grids, {"x": "x", "a": "a", "y": "y"}, {Edge("n_b", 1): "k", Edge("n_y", 1): "r"})
    feed = feed_for(model)

    a = rounded(grids["a"], np.abs(rounded(grids["x"], feed["x"])))
    b = a - rounded(grids["k"], constant_of(model.graph.initializers["k"]))
    expected = rounded(grids["y"], b + rounded(grids["r"], a))
    np.testing.assert_array_equal(run(to_qdq(model, plan), feed)[0], expected)


@pytest.mark.parametrize("seed", range(30))
def test_any_weights_and_bias_reach_the_layer(seed):
    rng = np.random.default_rng(seed)
    model = as_written("g (float[1,3,5] x) => (float[1,5,5] y) { y = Conv(x, w) }", w=(5, 3, 1))
    grid, dtype = random_grid(rng, 8), IntType(2 + seed % 15, signed=bool(seed % 2))
    step = grid.scale if seed % 3 else None
    layer = random_layer((5, 3, 1), 5, rng, dtype, per_channel=seed % 4 > 0, input_scale=step)
    exported = to_qdq(model, QuantPlan({"x": grid}, {"x": "x"}, {}, {"n_y": layer}))
    feed = feed_for(model)

    expected = layer.dequantize()[:, :, 0] @ rounded(grid, feed["x"]) + layer.bias[:, None]
    np.testing.assert_allclose(run(exported, feed)[0], expected, rtol=1e-6, atol=1e-6)
    assert node_named(exported, "n_y").inputs[2].is_initializer() != layer.integer_bias


def test_four_bit_tensors_are_really_typed_and_share_no_zero_point_with_eight():
    model = as_written("g (float[1,3,5] x) => (float[1,3,5] y) { y = Conv(x, w) }", w=(3, 3, 1))
    layer = random_layer((3, 3, 1), 3, np.random.default_rng(0), IntType(4, True, narrow=True))
    grids = {"x": Grid(IntType(4, False), 0.5), "y": Grid(U8, 0.5)}
    exported = to_qdq(model, QuantPlan(grids, {"x": "x", "y": "y"}, {}, {"n_y": layer}))

    reads = [node.inputs for node in exported.graph if node.op_type == "DequantizeLinear"]
    assert [(codes.dtype.name, zero.dtype.name) for codes, _, zero in reads] == [
        ("UINT4", "UINT4"),
        ("INT4", "INT4"),
        ("UINT8", "UINT8"),
    ]
    assert len(reads[1][0].const_value.tobytes()) == 5  # nine weights, packed
    assert "Clip" not in op_types(exported)


@pytest.mark.parametrize(
    ("shape", "form"), [([2, 4], ["Gemm"]), ([1, 2, 4], ["Transpose", "MatMul", "Add"])], ids=["2-D", "3-D"]
)
def test_linear_layers_take_pytorchs_form_with_a_float_bias(shape, form):
    text = f"g (float{shape} x) => (float{shape} y) {{ p = MatMul(x, w) y = Add(p, b) }}"
    model = canonicalize(as_written(text, w=(4, 4), b=(4,)))
    (node,) = model.graph
    layer, grid = random_layer((4, 4), 4, np.random.default_rng(0), input_scale=0.25), Grid(S8, 0.25)
    exported = to_qdq(model, QuantPlan({"x": grid}, {"x": "x"}, {}, {node.name: layer}))
    feed = feed_for(model)

    assert op_types(exported) == ["QuantizeLinear", "DequantizeLinear", "DequantizeLinear", *form]
    assert node_named(exported, node.name).op_type in ("Gemm", "MatMul")
    expected = rounded(grid, feed["x"]) @ layer.dequantize().T + layer.bias
    np.testing.assert_array_equal(run(exported, feed)[0], expected)


def test_an_empty_plan_gives_the_float_model_in_plain_onnx():
    source = as_written(
        """g (float[1,2,4] x) => (float[1,2,4] y) {
            p = MatMul(x, w)  gate = Sigmoid(p)  s = Mul(p, gate)
            square = Pow(s, two)  mean = ReduceMean(square, last)  safe = Add(mean, epsilon)
            root = Sqrt(safe)  unit = Div(s, root)  y = Mul(unit, scale)
        }""",
        w=(4, 4), two=2.0, last=[-1], epsilon=0.5, scale=(4,),
    )  # fmt: skip
    feed = feed_for(source)
    expected = run(source, feed)[0]
    model = canonicalize(source)
    assert op_types(model) == ["FullyConnected", "Silu", "RMSNormalization"]

    exported = to_qdq(model, QuantPlan())
    assert not exported.functions and list(exported.opset_imports.items()) == [("", 21)]
    assert not {"Transpose", "Constant"} & set(op_types(exported))
    np.testing.assert_allclose(run(exported, feed)[0], expected, rtol=1e-5, atol=1e-6)


def test_the_input_model_is_not_changed_and_its_names_are_kept():
    model = as_written(
        "g (float[4] x) => (float[4] a, float[4] y) { a = LeakyRelu(x) y = Add(a, k) }", k=(4,)
    )
    before = ir.to_proto(model).SerializeToString()
    plan = QuantPlan({"g": Grid(U8, 0.1, 9)}, dict.fromkeys("xay", "g"), {Edge("n_y", 1): "g"})
    exported = to_qdq(model, plan)

    assert ir.to_proto(model).SerializeToString() == before
    assert [value.name for value in (*exported.graph.inputs, *exported.graph.outputs)] == ["x", "a", "y"]
    assert attribute(node_named(exported, "n_a"), "alpha") == pytest.approx(0.01)


def test_readers_share_one_requantization_and_equal_grids_need_none():
    model = as_written("g (float[4] x) => (float[4] y) { a = Abs(x) b = Add(x, x) y = Add(a, b) }")
    grids = {"x": Grid(U8, 0.1, 9), "same": Grid(U8, 0.1, 9), "other": Grid(S8, 0.3)}
    edges = {Edge("n_a", 0): "same", Edge("n_b", 0): "other", Edge("n_b", 1): "other"}
    pair = ["QuantizeLinear", "DequantizeLinear"]
    exported = to_qdq(model, QuantPlan(grids, {"x": "x"}, edges))
    assert op_types(exported) == [*pair, "Abs", "Identity", *pair, "Add", "Add"]


def test_equal_constants_are_stored_once_and_scalars_gain_an_axis():
    model = as_written("g (float[4] x) => (float[4] y) { a = Mul(x, j) y = Add(a, k) }", j=0.5, k=0.5)
    exported = to_qdq(model, QuantPlan({"g": Grid(U8, 0.1)}, {}, {Edge("n_a", 1): "g", Edge("n_y", 1): "g"}))
    stored = [constant_of(value).tolist() for value in exported.graph.initializers.values()]
    assert len(stored) == 3 and [5] in stored  # the codes, one scale, one zero point


def test_a_cpu_tail_stays_marked_and_may_read_outer_tensors():
    model = as_written(
        """g (float[4] x, bool c) => (float[4] y) {
            a = Abs(x)
            y = If(c) <then_branch = t () => (float[4] a_float) { a_float = Neg(a) },
                       else_branch = e () => (float[4] a_quantized) { a_quantized = Identity(a) }>
        }"""
    )
    move_to_cpu(model.graph, [model.graph[1]])
    exported = to_qdq(model, QuantPlan({"a": Grid(U8, 0.5)}, {"a": "a"}))
    assert [on_cpu(node) for node in exported.graph] == [False, False, False, True]
    feed = {"x": np.float32([0.2, -0.4, 1.1, 2]), "c": np.array(True)}
    assert run(exported, feed)[0].tolist() == [0, -0.5, -1, -2]


SHARED_BIAS = """g (float[1,2,3] x, float[1,2,3] z) => (float[1,2,3] b0, float[1,2,3] one_bias_quantized) {
    [one] b0 = Conv(x, w, b)  [two] one_bias_quantized = Conv(z, w, b)
}"""


def two_layers_with_one_bias():
    model = as_written(SHARED_BIAS, w=(2, 2, 1), b=(2,))
    layer = random_layer((2, 2, 1), 2, np.random.default_rng(0), input_scale=10 / 1024)
    grids = {"x": Grid(S8, 1 / 1024), "z": Grid(S8, 10 / 1024)}
    return model, layer, QuantPlan(grids, {"x": "x", "z": "z"}, {}, {"one": layer, "two": layer})


def test_layers_that_share_a_bias_each_get_their_own_codes():
    model, layer, plan = two_layers_with_one_bias()
    exported = to_qdq(model, plan)
    one, two = (node_named(exported, name).inputs[2].producer().inputs for name in ("one", "two"))
    np.testing.assert_array_equal(constant_of(one[0]), 10 * constant_of(two[0]))
    np.testing.assert_allclose(constant_of(two[1]) / constant_of(one[1]), 10, rtol=1e-6)
    for output in run(exported, dict.fromkeys("xz", np.zeros((1, 2, 3), np.float32))):
        np.testing.assert_allclose(output[0, :, 0], layer.bias, rtol=1e-6)


def test_new_names_never_take_an_existing_tensors():
    model, layer, plan = two_layers_with_one_bias()
    exported, feed = to_qdq(model, plan), feed_for(model)
    graph = exported.graph
    names = [*graph.initializers, *(value.name for node in graph for value in node.outputs), "x", "z"]
    assert len(set(names)) == len(names) and len({node.name for node in graph}) == len(graph)
    for name, output in zip("xz", run(exported, feed), strict=True):
        expected = layer.dequantize()[:, :, 0] @ rounded(plan.groups[name], feed[name]) + layer.bias[:, None]
        np.testing.assert_allclose(output, expected, atol=1e-6)


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(3, 64, 1), (4, 4, 1), (4, 4, 2), (4, 4, 4)])
def test_conv_transpose_scales_follow_the_output_channels(inputs, outputs, groups):
    shape = (inputs, outputs // groups, 2)
    text = f"""g (float[1,{inputs},3] x) => (float[1,{outputs},4] y) {{
        y = ConvTranspose <group = {groups}> (x, w, b)
    }}"""
    grid = Grid(S8, 0.125)
    layer = random_layer(shape, outputs, np.random.default_rng(3), axis=1, input_scale=grid.scale)
    model = as_written(text, w=shape, b=(outputs,))
    exported, feed = to_qdq(model, QuantPlan({"x": grid}, {"x": "x"}, {}, {"n_y": layer})), feed_for(model)

    by_hand = as_written(text, w=layer.codes * layer.scale[None, :, None], b=layer.bias)
    np.testing.assert_array_equal(run(exported, feed)[0], run(by_hand, {"x": rounded(grid, feed["x"])})[0])


def test_a_bias_of_zeros_is_left_out():
    model = as_written("g (float[1,2,3] x) => (float[1,2,3] y) { y = Conv(x, w, b) }", w=(2, 2, 1), b=(2,))
    layer = replace(random_layer((2, 2, 1), 2, np.random.default_rng(0)), bias=np.zeros(2, np.float32))
    exported = to_qdq(model, QuantPlan(weights={"n_y": layer}))
    assert len(node_named(exported, "n_y").inputs) == 2 and "b" not in exported.graph.initializers
