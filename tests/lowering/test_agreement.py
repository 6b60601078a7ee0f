"""Every kind of layer against the Q/DQ model in ONNX Runtime."""

import numpy as np
import pytest

from qforge.core.plan import Edge, IntType
from qforge.export.qdq import to_qdq
from qforge.frontend import canonicalize
from qforge.frontend.reference import ReferenceSession
from qforge.lowering import lower, lowering_methods
from qforge.lowering.ops.activations import FORMULAS
from qforge.runtime.simulator import run
from tests.layer_agreement import assert_layers_agree, layer_disagreements
from tests.lowering.plans import S4, S8, S16, U4, U8, U16, grid_for, model_of, plan_for, sample_for

IMAGE = "float[2,4,11,12] x"
TWO = f"{IMAGE}, float[2,4,11,12] z"


def graph(inputs, body, output="float[] y", **constants):
    return lambda: model_of(f"g ({inputs}) => ({output}) {{ {body} }}", **constants)


def fused(inputs, body, **constants):
    return lambda: canonicalize(graph(inputs, body, **constants)())


LAYERS = {
    "conv": graph(
        IMAGE, "y = Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(x, w, b)", w=(6, 4, 3, 3), b=(6,)
    ),
    "conv_1d": graph("float[1,4,90] x", "y = Conv<pads=[2,2], group=2>(x, w)", w=(6, 2, 5)),
    "conv_3d": graph(
        "float[1,2,5,6,7] x", "y = Conv<pads=[1,1,1,0,1,1]>(x, w, b)", w=(4, 2, 2, 3, 3), b=(4,)
    ),
    "depthwise": graph(IMAGE, "y = Conv<pads=[1,1,1,1], group=4>(x, w, b)", w=(8, 1, 3, 3), b=(8,)),
    "conv_transpose": graph(
        IMAGE,
        "y = ConvTranspose<group=2, strides=[2,3], pads=[3,0,1,1], output_padding=[1,2], "
        "dilations=[1,2]>(x, w, b)",
        w=(4, 3, 3, 2),
        b=(6,),
    ),
    "fully_connected": fused("float[3,20,16] x", "p = MatMul(x, w)  y = Add(p, b)", w=(16, 12), b=(12,)),
}
OTHERS = {
    "conv_of_activations": graph(f"{IMAGE}, float[3,4,3,3] w, float[3] b", "y = Conv(x, w, b)"),
    "add": graph(TWO, "y = Add(x, z)"),
    "add_constant": graph(IMAGE, "y = Add(c, x)", c=(4, 1, 1)),
    "sub": graph(TWO, "y = Sub(x, z)"),
    "mul": graph(f"{IMAGE}, float[2,4,1,1] z", "y = Mul(x, z)"),
    "mean": graph(f"{TWO}, float[12] v", "s = Sum(x, z, v)  y = Mean(s, z, v)"),
    "div": graph(
        TWO, "p = Add(z, c)  q = Div(x, p)  r = Div(q, c)  y = Div(c, p)", "float[] y, float[] r", c=3.0
    ),
    "pow": graph(IMAGE, "p = Pow(x, two)  y = Pow(p, e)", two=2.0, e=0.3),
    "mod": graph(IMAGE, "y = Mod<fmod=1>(x, c)", c=0.7),
    "max_min": graph(TWO, "p = Max(x, z, c)  y = Min(p, z)", c=(12,)),
    "relu_clip": graph(IMAGE, "p = Relu(x)  y = Clip(p, low, high)", low=0.4, high=2.0),
    "prelu": graph(IMAGE, "y = PRelu(x, slope)", slope=(4, 1, 1)),
    "silu": fused(IMAGE, "s = Sigmoid(x)  y = Mul(x, s)"),
    "where": graph(TWO, "m = Greater(x, z)  y = Where(m, x, c)", c=-2.5),
    "cast": graph(IMAGE, "i = Cast<to=6>(x)  y = Cast<to=1>(i)"),
    "matmul": graph(f"{IMAGE}, float[4,12,9] z", "y = MatMul(x, z)"),
    "matmul_vector": graph("float[12] v, float[40,12,9] z", "y = MatMul(v, z)"),
    "einsum": graph(TWO, 'y = Einsum<equation="b...ik,b...jk->jb...i">(x, z)'),
    "einsum_three": graph(f"{TWO}, float[11,11] v", 'y = Einsum<equation="bcik,bcjl,jj->cikb">(x, z, v)'),
    "einsum_sum": graph(IMAGE, 'y = Einsum<equation="bcij->jib">(x)'),
    "softmax": graph(IMAGE, "y = Softmax<axis=2>(x)"),
    "log_softmax": graph(IMAGE, "y = LogSoftmax(x)"),
    "layer_norm": graph(IMAGE, "y = LayerNormalization(x, s, b)", s=(12,), b=(12,)),
    "layer_norm_2d": graph(IMAGE, "y = LayerNormalization<axis=2, epsilon=0.5>(x, s)", s=(11, 12)),
    "rms_norm": fused(
        IMAGE,
        "p = Mul(x, x)  m = ReduceMean(p, last)  e = Add(m, eps)  r = Sqrt(e)  n = Div(x, r)  y = Mul(n, s)",
        last=[-1],
        eps=1e-6,
        s=(12,),
    ),
    "group_norm": graph(
        IMAGE, "y = GroupNormalization<num_groups=2>(x, s, b)", "float[2,4,11,12] y", s=(4,), b=(4,)
    ),
    "instance_norm": graph(IMAGE, "y = InstanceNormalization(x, s, b)", s=(4,), b=(4,)),
    "lrn": graph(IMAGE, "y = LRN<size=3, alpha=0.5>(x)"),
    "lp_norm": graph(IMAGE, "y = LpNormalization<axis=1>(x)"),
    "max_pool": graph(
        IMAGE, "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)"
    ),
    "average_pool": graph(IMAGE, "y = AveragePool<kernel_shape=[3,3], pads=[0,1,2,1]>(x)"),
    "average_pool_with_pads": graph(
        IMAGE, "y = AveragePool<kernel_shape=[3,2], pads=[1,1,1,1], count_include_pad=1>(x)"
    ),
    "global_pools": graph(
        "float[2,300,3,4] x", "a = GlobalAveragePool(x)  m = GlobalMaxPool(x)  y = Sub(a, m)"
    ),
    "reductions": graph(
        "float[4,20,3,30] x",
        "s = ReduceSum(x, axes)  m = ReduceMean(x, axes)  n = ReduceMin(x, axes)  y = ReduceL2(x, axes)",
        "float[] s, float[] m, float[] n, float[] y",
        axes=[0, 2],
    ),
    "cumsum": graph(IMAGE, "y = CumSum<exclusive=1, reverse=1>(x, axis)", axis=2),
    "top_k": graph(IMAGE, "y, i = TopK<axis=2>(x, k)", k=[5]),
    "concat": graph(TWO, "e = Exp(z)  y = Concat<axis=1>(x, e, c)", c=(2, 1, 11, 12)),
    "split": graph(
        IMAGE, "a, b = Split<axis=3>(x, sizes)  y = Transpose(b)", "float[] a, float[] y", sizes=[5, 7]
    ),
    "slice": graph(
        IMAGE, "y = Slice(x, starts, ends, axes, steps)", starts=[-2], ends=[0], axes=[2], steps=[-3]
    ),
    "pad": graph(IMAGE, "p = Pad(x, pads)  y = Pad(p, pads, c)", pads=[0, 0, 1, -1, 0, 1, 0, 2], c=1.7),
    "pad_reflect": graph(IMAGE, 'y = Pad<mode="reflect">(x, pads)', pads=[0, 0, 2, 1, 0, 0, 0, 3]),
    "trilu": graph(IMAGE, "y = Trilu(x, k)", k=1),
    "gather": graph("int64[5,9] i", "y = Gather(table, i)", table=(3, 20)),
    "gather_elements": graph(f"{IMAGE}, int64[2,4,9,12] i", "y = GatherElements<axis=2>(x, i)"),
    "scatter": graph(f"{TWO}, int64[2,4,11,12] i", 'y = ScatterElements<axis=1, reduction="max">(x, i, z)'),
    "resize_nearest": graph(IMAGE, "y = Resize(x, , , sizes)", sizes=[2, 4, 26, 7]),
    "resize_cubic": graph(IMAGE, 'y = Resize<mode="cubic">(x, , , sizes)', sizes=[2, 4, 17, 19]),
    "grid_sample": graph(f"{IMAGE}, float[2,9,9,2] g", "t = Sin(g)  y = GridSample(x, t)"),
}
INTO_DOMAIN = {"Log": "Exp", "Sqrt": "Exp", "Reciprocal": "Exp", "Tan": "Sin", "Asin": "Tanh", "Acos": "Tanh"}


@pytest.mark.parametrize("dtype", [U8, S8, U4, IntType(3, signed=True)], ids=str)
@pytest.mark.parametrize("name", [*LAYERS, *OTHERS])
def test_layers_agree(name, dtype):
    model = (LAYERS | OTHERS)[name]()
    sample = sample_for(model)
    plan = plan_for(model, sample, dtype)
    # Few bits make exact ties common, and ONNX Runtime settles those by its rounding errors.
    assert_layers_agree(model, plan, [sample, sample_for(model, 1)], 0.01 if dtype.bits == 8 else 0.1)


@pytest.mark.parametrize("name", [*LAYERS, *OTHERS])
def test_16_bit_layers_differ_by_one_code_at_most(name):
    model = (LAYERS | OTHERS)[name]()
    sample = sample_for(model)
    assert_layers_agree(model, plan_for(model, sample, U16, S16), [sample], share=0.05)


@pytest.mark.parametrize("dtype", [U8, S16], ids=str)
@pytest.mark.parametrize("op_type", sorted(set(FORMULAS) - {"Silu"}))
def test_tables_agree(op_type, dtype):
    into_domain = INTO_DOMAIN.get(op_type, "Neg")
    model = graph(IMAGE, f"p = {into_domain}(x)  y = {op_type}(p)")()
    sample = sample_for(model)
    plan = plan_for(model, sample, dtype)
    assert_layers_agree(model, plan, [sample])
    assert [op.kind for op in lower(model, plan).ops if op.node] == ["lookup", "lookup"]


@pytest.mark.parametrize(
    ("weights", "per_channel"), [(S4, True), (U8, True), (U8, False), (S16, False), (None, True)]
)
@pytest.mark.parametrize("name", LAYERS)
def test_every_form_of_weights(name, weights, per_channel):
    model = LAYERS[name]()
    sample = sample_for(model)
    assert_layers_agree(model, plan_for(model, sample, U8, weights, per_channel=per_channel), [sample])


@pytest.mark.parametrize("floats", [["y"], ["x"], ["x", "y"]], ids="_".join)
@pytest.mark.parametrize(
    "name", [*LAYERS, "add", "mul", "softmax", "layer_norm", "average_pool", "pad", "concat"]
)
def test_either_side_of_a_layer_may_be_float(name, floats):
    model = (LAYERS | OTHERS)[name]()
    sample = sample_for(model)
    plan = plan_for(model, sample, weights=U8, floats=floats)
    if "y" in floats:
        expected = ReferenceSession(to_qdq(model, plan)).run(sample)["y"]
        np.testing.assert_allclose(run(lower(model, plan), sample)["y"], expected, rtol=1e-4, atol=1e-4)
    else:
        assert_layers_agree(model, plan, [sample])


@pytest.mark.parametrize("mode", ["half_pixel", "asymmetric", "align_corners"])
def test_linear_resize_on_a_shared_grid_settles_ties_as_the_qdq_model(mode):
    body = f'y = Resize<mode="linear", coordinate_transformation_mode="{mode}">(x, , scales)'
    model = graph(IMAGE, body, scales=[1.0, 1, 2, 2])()
    sample = sample_for(model)
    assert_layers_agree(model, plan_for(model, sample, shared=["x", "y"]), [sample])


def test_an_edge_on_another_grid_requantizes_for_that_reader_only():
    model = graph(TWO, "p = Mul(x, z)  a = Abs(p)  y = Neg(p)", "float[] a, float[] y")()
    sample = sample_for(model)
    plan = plan_for(model, sample)
    plan.groups["coarse"] = grid_for([-4.3, 4.3], S4)
    plan.edges[Edge("Neg_2", 0)] = "coarse"
    assert_layers_agree(model, plan, [sample])
    results = run(lower(model, plan), sample)
    assert len(np.unique(results["y"])) <= 16 < len(np.unique(results["a"]))


def test_the_comparison_notices_a_wrong_layer(monkeypatch):
    model = OTHERS["add"]()
    sample = sample_for(model)
    plan = plan_for(model, sample)
    monkeypatch.setattr("tests.layer_agreement.lower", lambda *_: lower(OTHERS["sub"](), plan))
    assert layer_disagreements(model, plan, [sample])["y"].share > 0.5


@pytest.mark.parametrize("name", [*LAYERS, *OTHERS])
def test_ops_said_to_be_integer_have_no_float_inside(name):
    model = (LAYERS | OTHERS)[name]()
    program = lower(model, plan_for(model, sample_for(model)))
    methods = lowering_methods()
    plain = {node.name for node in model.graph if methods[node.op_type] in ("integer", "data movement")}
    floats = {op.node for op in program.ops if program.tensors[op.output].dtype.kind == "f"}
    assert not plain & floats or name == "conv_of_activations"  # whose bias is not a constant
