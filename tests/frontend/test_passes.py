import numpy as np
import onnx
import onnx_ir as ir
import pytest

from qforge.core.errors import CheckFailed, UserError
from qforge.core.graph import input_specs, npu_outputs, on_cpu, shape_of
from qforge.core.rewriting import rule
from qforge.frontend import canonicalize, passes
from tests.frontend.models import build, canonical, equivalent, ops, random_feed, run


def conv_bn():
    text = """g (float[1,2,4,4] x) => (float[1,3,4,4] y) {
        [conv] c = Conv<auto_pad="SAME_UPPER">(x, w)
        [bn] n = BatchNormalization(c, gamma, beta, mean, var)
        i = Identity(n)
        s = Sigmoid(i)
        y = Mul(i, s)
    }"""
    return build(text, w=(3, 2, 3, 3), gamma=(3,), beta=(3,), mean=(3,), var=[1.0, 2.0, 0.5])


def test_it_is_a_pure_function_with_stable_names():
    given = ir.from_proto(conv_bn())
    before = ir.to_proto(given)
    assert ir.to_proto(canonicalize(given)) == ir.to_proto(canonicalize(given))
    assert ir.to_proto(given) == before


def test_disable_onnx_optimization_does_only_what_canonical_form_needs():
    assert ops(equivalent(conv_bn())) == ["Conv", "Silu"]
    plain = equivalent(conv_bn(), onnx_opt={"disable_onnx_optimization": True})
    assert ops(plain) == ["Conv", "Mul", "Add", "Identity", "Sigmoid", "Mul"]
    assert plain.graph[0].attributes["pads"].value == (1, 1, 1, 1)


def test_enable_onnxsim_runs_onnxslim():
    twice = build("g (float[4] x) => (float[4] y) { a = Tanh(x) b = Tanh(x) y = Add(a, b) }")
    assert ops(equivalent(twice)) == ["Tanh", "Tanh", "Add"]
    assert ops(equivalent(twice, onnx_opt={"enable_onnxsim": True})) == ["Tanh", "Add"]


def test_model_check_refuses_what_we_would_put_up_with():
    wrong_output_shape = build("g (float[4] x) => (float[5] y) { y = Relu(x) }")
    assert shape_of(canonical(wrong_output_shape).graph.outputs[0]) == (4,)
    with pytest.raises(UserError, match="model_check"):
        canonical(wrong_output_shape, onnx_opt={"model_check": True})
    assert ops(canonical(conv_bn(), onnx_opt={"model_check": True})) == ["Conv", "Silu"]


@pytest.mark.parametrize("tail", ["y = Neg(r)", "v, i = TopK(r, k) y = Neg(v)"])
def test_the_transformation_check_catches_a_wrong_rule_unless_disabled(monkeypatch, tail):
    wrong = rule("Relu")(lambda node, edit: edit.op("Abs", node.inputs[0]))
    monkeypatch.setattr(passes, "OPTIMIZATIONS", [[wrong]])
    proto = build(f"g (float[16] x) => (float[16] y) {{ r = Relu(x) {tail} }}", k=[16])
    with pytest.raises(CheckFailed, match=r"changed '[yr]'"):
        canonical(proto)
    assert ops(canonical(proto, onnx_opt={"disable_transformation_check": True}))[0] == "Abs"


def test_the_check_says_when_it_cannot_run(heard):
    canonical(build("g (int64[2] x) => (float[2] y) { y = Gather(table, x) }", table=(1,)))
    assert "Skipped the transformation check" in heard.notes[0]


OPEN = """g (float[N,3,H,W] image, int64[N,2] ids) => (float[N,K] y, float[N,2,4] e) {
    shape = Shape(image)
    n = Gather(shape, zero)
    n1 = Unsqueeze(n, axes)
    target = Concat<axis=0>(n1, rest)
    y = Reshape(image, target)
    e = Gather(table, ids)
}"""


def open_model():
    return build(OPEN, zero=0, axes=[0], rest=[-1], table=(9, 4))


def test_open_shapes_give_a_line_that_works_when_typed():
    with pytest.raises(UserError, match="input_shapes=image:1x3x224x224;ids:1x2'"):
        canonical(open_model())
    model = equivalent(open_model(), input_shapes="image:2x3x4x5;ids:2x2")
    assert ops(model) == ["Reshape", "Gather"]
    assert [shape_of(value) for value in model.graph.outputs] == [(2, 60), (2, 2, 4)]


def test_input_shapes_override_static_ones():
    model = canonical(conv_bn(), input_shapes="x:2x2x6x6")
    assert run(model, random_feed(model))[0].shape == shape_of(model.graph.outputs[0]) == (2, 3, 6, 6)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [("X:1x2x4x4", "Did you mean 'x'"), ("x:1x2x4", "3 axes"), ("x:1x5x4x4", "'conv'.*expects 2 channels")],
)
def test_wrong_input_shapes_are_explained(shapes, message):
    with pytest.raises(UserError, match=message):
        canonical(conv_bn(), input_shapes=shapes)


def test_a_reshape_with_the_old_size_baked_in_is_named():
    proto = build("g (float[1,8] x) => (float[2,4] y) { [view] y = Reshape(x, s) }", s=[2, 4])
    with pytest.raises(UserError, match="'view'"):
        canonical(proto, input_shapes="x:2x8")


def test_output_names_cut_anywhere():
    model = canonical(conv_bn(), output_names=["c", "s"])
    assert [value.name for value in model.graph.outputs] == ["c", "s"]
    whole = conv_bn()
    whole.graph.output.extend(onnx.ValueInfoProto(name=name) for name in "cs")
    feed = random_feed(model)
    np.testing.assert_allclose(run(model, feed), run(whole, feed)[1:], atol=1e-5)
    with pytest.raises(UserError, match="whose output is 'n'"):
        canonical(conv_bn(), output_names=["bn"])


def test_initializers_listed_as_inputs_are_constants():
    proto = build("g (float[1,4] x, float[4,2] w) => (float[1,2] y) { y = MatMul(x, w) }", w=(4, 2))
    model = equivalent(proto)
    assert ops(model) == ["FullyConnected"] and [spec.name for spec in input_specs(model)] == ["x"]


def test_local_functions_are_inlined():
    text = """g (float[4] x) => (float[4] y) { a = custom.Leak<slope=0.1>(x) y = custom.Leak<slope=0.3>(a) }
    <domain: "custom", opset_import: ["" : 17]>
    Leak <slope> (u) => (v) { t = LeakyRelu<alpha: float = @slope>(u) v = Softmax(t) }"""
    assert ops(equivalent(build(text, opset=17))) == ["LeakyRelu", "Softmax"] * 2


def test_unsorted_nodes_and_repeated_names_are_repaired():
    proto = build("g (float[4] x) => (float[4] y) { [same] y = Tanh(a) [same] a = Relu(b) b = Neg(x) }")
    assert [node.name for node in canonical(proto).graph] == ["Neg_0", "same", "same_1"]


@pytest.mark.parametrize(
    ("body", "message"),
    [("y = Add(x, ghost)", "'ghost'.*nothing produces it"), ("a = Add(x, y) y = Relu(a)", "cycle")],
)
def test_broken_graphs_are_explained(body, message):
    with pytest.raises(UserError, match=message):
        canonical(build(f"g (float[4] x) => (float[4] y) {{ {body} }}"))


@pytest.mark.parametrize(("bad", "word"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")])
def test_non_finite_weights_are_named(bad, word):
    proto = build("g (float[1,2] x) => (float[1,1] y) { [fc] y = MatMul(x, w) }", w=[[1.0], [bad]])
    with pytest.raises(UserError, match=f"'w' of node 'fc' holds {word}"):
        canonical(proto)


def test_an_infinite_clip_bound_is_no_fault():
    assert ops(
        equivalent(build("g (float[4] x) => (float[4] y) { y = Clip(x, a, b) }", a=0.0, b=np.inf))
    ) == ["Clip"]


def test_quantized_models_need_their_own_model_type():
    text = "g (float[2] x) => (float[2] y) { w = DequantizeLinear(codes, scale) y = Mul(x, w) }"
    proto = build(text, codes=np.int8([1, 2]), scale=0.5)
    with pytest.raises(UserError, match="model_type to QuantONNX"):
        canonical(proto)
    assert ops(canonicalize(ir.from_proto(proto), quantized=True)) == ["DequantizeLinear", "Mul"]


def test_fp16_model_computes_in_fp32_behind_its_declared_types():
    text = """g (float16[1,2,4,4] x) => (float16[1,3,8,8] y, float16[1,3,4,4] c) {
        c = Conv(x, w)
        y = Resize<mode="nearest">(c, , scales)
    }"""
    weights = np.linspace(-1, 1, 6).astype(np.float16).reshape(3, 2, 1, 1)
    model = equivalent(build(text, w=weights, scales=[1.0, 1.0, 2.0, 2.0]), tolerance=5e-3)
    assert ops(model) == ["Cast", "Conv", "Resize", "Cast", "Cast"]
    assert model.graph.inputs[0].dtype == ir.DataType.FLOAT16
    assert {value.dtype for value in model.graph.initializers.values()} == {ir.DataType.FLOAT}
    onnx.checker.check_model(ir.to_proto(model), full_check=True)


def test_fp16_inside_an_fp32_interface_leaves_no_cast():
    text = "g (float[4] x) => (float[4] y) { h = Cast<to=10>(x) s = Mul(h, k) y = Cast<to=1>(s) }"
    assert ops(equivalent(build(text, k=np.float16([1, 2, 3, 4])), tolerance=2e-3)) == ["Mul"]


UNKNOWN = """g (float[N,4] x) => (float[N,4] y) {declared} {{
    [first] a = custom.Magic(x)
    [second] b = Spell(a)
    y = Relu(b)
}}"""


def test_unknown_ops_survive_where_their_shapes_are_declared():
    model = canonical(build(UNKNOWN.format(declared="<float[N,4] a, float[N,4] b>")), input_shapes="x:2x4")
    assert ops(model) == ["Magic", "Spell", "Relu"] and not any(map(on_cpu, model.graph))
    assert shape_of(model.graph.outputs[0]) == (2, 4)


def test_unknown_ops_without_shapes_are_all_listed_and_can_be_cut_off():
    with pytest.raises(UserError, match=r"(?s)'first' \(custom::Magic\).*'second' \(Spell\)"):
        canonical(build(UNKNOWN.format(declared="")), input_shapes="x:2x4")
    tail = build("g (float[4] x) => (float[K] y) { r = Relu(x) y = custom.Magic(r) }")
    assert ops(canonical(tail, output_names=["r"])) == ["Relu"]


def test_a_tail_with_data_dependent_shapes_goes_to_the_cpu(heard):
    text = """g (float[1,6,4] b, float[1,1,6] s) => (float[K,4] y) {
        boxes = Abs(b)
        scores = Sigmoid(s)
        [nms] picked = NonMaxSuppression(boxes, scores, most, overlap)
        index = Gather<axis=1>(picked, two)
        kept = Gather<axis=1>(boxes, index)
        y = Squeeze<axes=[0]>(kept)
    }"""
    proto = build(text, opset=11, most=[3], overlap=[0.5], two=2)
    model = equivalent(proto)
    assert [on_cpu(node) for node in model.graph] == [False, False, True, True, True, True]
    assert [value.name for value in npu_outputs(model.graph)] == ["boxes", "scores"]
    assert "'nms'" in heard.notes[0] and not heard.warnings
    assert ops(canonical(proto, output_names=["boxes", "scores"])) == ["Abs", "Sigmoid"]


def test_a_loop_runs_on_the_cpu_with_its_body_upgraded():
    text = """g (float[2,3] x) => (float[2,3] y) {
        start = Relu(x)
        captured = Tanh(x)
        y = Loop(three, yes, start) <body = step
            (int64 i, bool go, float[2,3] v) => (bool on, float[2,3] next) {
            on = Identity(go)
            mean = ReduceMean<axes=[1]>(captured)
            next = Add(v, mean)
        }>
    }"""
    model = equivalent(build(text, opset=12, three=3, yes=True))
    assert [on_cpu(node) for node in model.graph] == [False, False, True]
    assert [value.name for value in npu_outputs(model.graph)] == ["start", "captured"]


def test_resize_has_the_size_that_runtimes_give_it():
    proto = build("g (float[1,1,40,5] x) => (float[1,1,H,W] y) { y = Resize(x, , s) }", s=[1, 1, 0.7, 1.5])
    assert shape_of(equivalent(proto).graph.outputs[0]) == (1, 1, 28, 7)
