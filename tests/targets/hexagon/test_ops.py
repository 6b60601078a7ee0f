"""Each form of each op goes through Qualcomm's compiler and simulator, or is refused by a named limit."""

import ctypes
import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from qforge.config.hexagon import HexagonConfig
from qforge.config.schema import BuildConfig
from qforge.export.qdq import to_qdq
from qforge.frontend import canonicalize
from qforge.targets.hexagon import compile_script
from qforge.targets.hexagon.target import HexagonTarget
from qforge.targets.simulator_check import check_simulator
from qforge.targets.target import Handoff, ToolRun
from tests.graphs import calibrated, layer_config, random_samples, run_onnx_runtime

IMAGE, TOKENS, IDS = "float[1,8,6,6] x", "float[1,10,16] x", "int64[1,6] i"
PAIR = f"{IMAGE}, float[1,8,6,6] z"
VIDEO = "float[1,4,3,4,4] x"
LAYER = {"w": (8, 8, 1, 1), "b": (8,)}


def case(body, inputs=IMAGE, **constants):
    return pytest.param((body, inputs, constants), id=body[:70])


def model_of(body, inputs, constants):
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> g ({inputs}) => (y) {{{body}}}'
    )
    rng = np.random.default_rng(0)
    for name, value in constants.items():
        array = rng.normal(size=value) / 2 if isinstance(value, tuple) else np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return canonicalize(ir.from_proto(onnx.shape_inference.infer_shapes(proto)))


def samples_of(model):
    rng = np.random.default_rng(0)
    return [
        {name: x if x.dtype.kind == "f" else rng.integers(0, 4, x.shape, x.dtype) for name, x in each.items()}
        for each in random_samples(model, 2)
    ]


def target_for(arch=73):
    return HexagonTarget(BuildConfig(hexagon=HexagonConfig(arch=arch)))


@pytest.fixture(scope="module")
def loaded_once():
    """Each session would otherwise load Qualcomm's 100 MB again."""
    return ctypes.CDLL(pytest.importorskip("onnxruntime_qnn").get_qnn_htp_path())


@pytest.fixture
def on_npu(loaded_once, tmp_path):
    """Checks a graph's compiled file as a build does. Returns its plan and the compiler's op types."""

    def check(graph, arch=73, **settings):
        target, original = target_for(arch), model_of(*graph)
        model, samples = target.adapt(original), samples_of(original)
        assert not target.unsupported(model)
        before, after = (run_onnx_runtime(each, samples)["y"] for each in (original, model))
        np.testing.assert_allclose(after, before, rtol=1e-4, atol=1e-5)

        plan = calibrated(model, samples, target.scheme, **settings)
        build = Handoff(BuildConfig(), model, plan, to_qdq(model, plan), samples)
        target.write_handoff(build, tmp_path)
        files = [tmp_path / f"{number}.npz" for number in range(len(samples))]
        for path, sample in zip(files, samples, strict=True):
            compile_script.save_tensors(path, sample)
        compile_script.build(tmp_path / "qualcomm", tmp_path)
        simulated = list(map(compile_script.load_tensors, files))
        found = check_simulator(build, ToolRun("qnn", simulated=simulated))
        assert found["gap"] <= found["tolerance"]

        [compiled] = json.loads((tmp_path / compile_script.TRACE_FILE).read_text())["subgraph_traces"]
        ops = [op["dst_qnn_op_type"] for op in compiled["op_mappings"]]
        assert ops.count("Dequantize") <= 1 + ops.count("Cast") + ops.count("TopK"), "an op runs in float"
        return plan, ops

    return check


def chain(op_types, start="x"):
    names = [start, *(f"t{n}" for n in range(len(op_types.split()) - 1)), "y"]
    return " ".join(f"{b} = {op}({a})" for op, a, b in zip(op_types.split(), names, names[1:], strict=False))


# fmt: off
LAYERS = [
    case("y = Conv <pads = [1,1,1,1]> (x, w, b)", w=(8, 8, 3, 3), b=(8,)),
    case("y = Conv <group = 8, strides = [2,2]> (x, w, b)", w=(8, 1, 3, 3), b=(8,)),
    case("y = ConvTranspose <strides = [2,2]> (x, w, b)", w=(8, 4, 2, 2), b=(4,)),
    case("a = MatMul(x, w) c = Add(a, b) y = Relu(c)", TOKENS, w=(16, 8), b=(8,)),
]
BY_ARCHITECTURE = [
    case("y = MatMul(x, z)", PAIR),
    case("y = LayerNormalization(x, s, b)", TOKENS, s=(16,), b=(16,)),
    case("y = InstanceNormalization(x, s, b)", s=(8,), b=(8,)),
    case("q = Mul(x, x) m = ReduceMean(q, a) e = Add(m, k) r = Sqrt(e) n = Div(x, r) y = Mul(n, s)",
         TOKENS, a=[-1], k=1e-5, s=(16,)),
]
NATIVE = [
    *(case(f"y = {op}(x)") for op in ("Gelu", "HardSwish", "Softmax", "LogSoftmax", "LpNormalization")),
    case(chain("Sigmoid Sin Asin Atan Neg Elu LeakyRelu")),
    case(chain("Tanh Exp Cos Abs Sqrt HardSigmoid GlobalAveragePool")),
    case("a = Sub(x, z) b = Sigmoid(z) c = Div(a, b) y = Max(c, x)", PAIR),
    case("y = Conv(x, w, b)", TOKENS, w=(8, 10, 3), b=(8,)),
    case("y = Gemm(x, w, b)", "float[1,16] x", w=(16, 8), b=(8,)),
    case("m = MaxPool <kernel_shape = [3,3], strides = [2,2], ceil_mode = 1> (x) y = ReduceSum(m, a)", a=[1]),
    case('y = Resize <mode = "linear"> (x, "", s)', s=[1, 1, 1.5, 1.5]),
    case('y = Resize <nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"> (x, "", s)',
         s=[1, 1, 1.5, 1.5]),
    case('p = Pad <mode = "reflect"> (x, n) y = DepthToSpace <blocksize = 2> (p)',
         n=[0, 0, 1, 2, 0, 0, 2, 1]),
    case("t = Tanh(x) a, unread = Split <axis = 1, num_outputs = 2> (t) y = Tanh(a)"),
    case("t = Gather(table, i) s = Softmax(t) y = CumSum(s, a)", IDS, table=(20, 8), a=1),
    case("v, i = TopK(x, k) y = GatherElements <axis = 3> (z, i)", PAIR, k=[2]),
    case("f = Cast <to = 1> (i) e = Equal(i, k) y = Where(e, x, f)", f"{IMAGE}, {IDS}", k=1),
    case("g = Tanh(z) y = GridSample(x, g)", f"{IMAGE}, float[1,4,4,2] z"),
    case("y = LRN <size = 3> (x)"),
]
GIVEN_ANOTHER_FORM = [
    case("a = Conv(x, w, b) y = Clip(a, low, high)", **LAYER, low=0.2, high=1.0),
    case("a = Conv(x, w, b) c = Clip(a, low, high) y = Concat <axis = 1> (c, x)", **LAYER, low=0.0, high=0.5),
    case("a = Conv(x, w, b) r = Relu(a) y = Concat <axis = 1> (r, x)", **LAYER),
    case("f = Cast <to = 1> (i) m = Max(x, f) y = Sub(m, f)", f"{IMAGE}, {IDS}"),
    case("e = Equal(i, zero) f = Cast <to = 1> (e) m = Mul(f, mask) a = Add(x, m) y = Softmax(a)",
         f"{IMAGE}, {IDS}", zero=0, mask=-1e4),
    case("f = Cast <to = 1> (i) far = Add(f, k) near = Add(x, far) y = Sub(near, far)",
         f"{IMAGE}, {IDS}", k=200.0),
    case("f = Floor(x) c = Cast <to = 7> (f) n = Add(c, one) y = Cast <to = 1> (n)", one=1),
    case("y = PRelu(x, s)", s=(8, 1, 1)),
    case("s = Sigmoid(x) a = Add(s, k) y = Log(a)", k=1.0),
    case("s = Sigmoid(x) m = Mul(s, k) y = Log(m)", k=4e6),
    case("s = Sigmoid(x) y = Pow(s, k)", k=0.3),
]
REWRITTEN = [
    *(case(f"y = {op}(x)") for op in ("Mish", "Softplus", "Selu", "Softsign")),
    case(chain("Sigmoid Reciprocal")),
    case(chain("HardSigmoid Tan Sigmoid Acos")),
    case("s = Sigmoid(x) y = Mul(x, s)"),
    case("y = Pow(x, k)", k=5.0),
    case("s = Sigmoid(x) y = Pow(s, negative)", negative=-0.5),
    case("y = Min(x, z, k)", PAIR, k=0.1),
    case("y = ReduceL2 <keepdims = 0> (x, a)", a=[1]),
    case("y = GroupNormalization <num_groups = 2> (x, s, b)", s=(8,), b=(8,)),
    case("y = LayerNormalization <axis = 2> (x, s, b)", s=(6, 6), b=(6, 6)),
    case("y = ConvTranspose <group = 4, dilations = [2,2]> (x, w, b)", w=(8, 3, 2, 2), b=(12,)),
    case("y = AveragePool <ceil_mode = 1, count_include_pad = 1, strides = [2,2], kernel_shape = [3,3]> (x)"),
    case('y = Resize(x, "", s)', s=[1, 1, 1.5, 1.5]),
    case("r = Reshape(x, s) t = Transpose <perm = [0,1,4,2,5,3]> (r) y = Reshape(t, u)",
         s=[1, 2, 2, 2, 6, 6], u=[1, 2, 12, 12]),
    case("y = ScatterND(x, i, u)", i=[[0, 1], [0, -1]], u=(2, 6, 6)),
    case("y = ScatterElements <axis = 1> (x, i, u)", i=np.ones((1, 1, 6, 6), int), u=(1, 1, 6, 6)),
    case("g = Gather(table, i) t = Transpose(g) y = Neg(t)", IDS, table=[5, 6, 7, 8]),
    case("c = Cast <to = 9> (i) e = Equal(c, m) y = Where(e, x, k)", f"{IMAGE}, {IDS}",
         m=np.eye(6) > 0, k=0.0),
    case("t = Tanh(x) g = Gather <axis = 3> (t, i) y = Tanh(g)", f"{IMAGE}, {IDS}"),
    case("t = Tanh(x) g = Gather <axis = -1> (t, i) y = Tanh(g)", i=[[5, 0], [-1, 2]]),
    case("t = Tanh(x) g = Gather <axis = 1> (t, i) y = Tanh(g)", f"{TOKENS}, int64 i"),
    case("g = Gelu(x) n = LayerNormalization(g, s, b) y = CumSum(n, a)", VIDEO, s=(4,), b=(4,), a=2),
    case("n = InstanceNormalization(x, s, b) y = LogSoftmax <axis = -2> (n)", VIDEO, s=(4,), b=(4,)),
    case('y = Pad <mode = "reflect"> (x, p)', VIDEO, p=[0, 0, 1, 1, 1, 0, 0, 1, 1, 1]),
    case('y = Resize <mode = "linear"> (x, "", uneven)', uneven=[1, 1, 1.3, 0.7]),
    case('y = Resize <mode = "cubic", antialias = 1> (x, "", s)', s=[1, 1, 0.5, 0.5]),
]
REFUSED = {
    "known-op": case("y = Erf(x)"),
    "rank": case("r = Reshape(x, s) y = Sigmoid(r)", s=[2, 4, 2, 3, 2, 3]),
    "whole-rank": case("a = ArgMax <axis = 1> (x) y = Reshape(a, s)", s=[1, 1, 2, 3, 6]),
    "no-dilation": case("y = MaxPool <kernel_shape = [2,2], dilations = [2,2]> (x)"),
    "four-axes": case("y = MaxPool <kernel_shape = [2,2,2]> (x)", VIDEO),
    "flat-dilation": case("y = Conv <dilations = [2,1,1]> (x, w)", VIDEO, w=(4, 4, 2, 2, 2)),
    "plain-sum": case("y = CumSum <reverse = 1> (x, a)", a=3),
    "euclidean": case("y = LpNormalization <p = 1> (x)"),
    "whole-remainder": case("y = Mod <fmod = 1> (x, k)", k=0.7),
}
# fmt: on


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("graph", [*LAYERS, *BY_ARCHITECTURE, *NATIVE, *GIVEN_ANOTHER_FORM, *REWRITTEN])
def test_the_simulator_computes_our_plan(on_npu, graph, bits):
    plan, _ = on_npu(graph, activation_bits=bits)
    assert {grid.dtype.bits for grid in plan.groups.values()} <= {8, 16}


@pytest.mark.parametrize("arch", [68, 69])
@pytest.mark.parametrize("graph", BY_ARCHITECTURE)
def test_older_architectures_get_no_product_of_two_wide_factors(on_npu, graph, arch):
    plan, _ = on_npu(graph, arch, activation_bits=16)
    assert not any(grid.dtype.signed for grid in plan.groups.values())


@pytest.mark.parametrize("bits", [4, 16])
@pytest.mark.parametrize("graph", LAYERS)
def test_weights_of_other_widths(on_npu, graph, bits):
    plan, _ = on_npu(graph, weight_bits=bits)
    assert [layer.dtype.bits for layer in plan.weights.values()] == [bits]


@pytest.mark.parametrize("bits", [8, 16])
def test_symmetric_activations(on_npu, bits):
    body = "a = Conv <group = 8> (x, w) r = Relu(a) m = MatMul(r, x) y = Softmax(m)"
    plan, _ = on_npu((body, IMAGE, {"w": (8, 1, 1, 1)}), activation_bits=bits, symmetric_activations=True)
    assert all(grid.dtype.signed for grid in plan.groups.values())


MIXED = """[first] a = Conv(x, w, b) r = Relu(a) [second] c = Conv(r, w, b) [gate] s = Sigmoid(c)
    [side] d = Conv(x, w) [join] j = Concat <axis = 2> (s, d) [product] m = MatMul(j, r)
    [last] y = Add(m, j)"""


@pytest.mark.parametrize("dtype", ["U16", "FP32"])
@pytest.mark.parametrize("name", ["first", "second", "gate", "join", "product", "last"])
def test_one_wide_node_among_narrow_ones(on_npu, name, dtype):
    _, ops = on_npu((MIXED, IMAGE, LAYER), layer_configs=[layer_config(layer_name=name, data_type=dtype)])
    assert "Convert" in ops


@pytest.mark.parametrize(("limit", "graph"), [(name, *each.values) for name, each in REFUSED.items()])
def test_what_it_cannot_run_is_named_before_the_work(limit, graph):
    target = target_for()
    reasons = target.unsupported(target.adapt(model_of(*graph))).values()
    assert reasons and all(f"[{limit}]" in reason for reason in reasons)
