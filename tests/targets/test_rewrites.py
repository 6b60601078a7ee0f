import numpy as np
import onnx_ir as ir
import pytest

from qforge.config.schema import BuildConfig
from qforge.core.graph import on_cpu, shape_of
from qforge.frontend import canonicalize, original_names
from qforge.targets import select_target
from qforge.targets.limits import offenders
from qforge.targets.rewrites import REWRITES
from tests.export.models import as_written, feed_for, op_types, run

IMAGE, PAIR, ROWS = "float[2,4,5,6] x", "float[3,4] x, float[3,4] z", "float[3,4] x"
POSITIVE = np.float32([0.5, 1, 2, 3])


def case(body, inputs=IMAGE, chip="AX620E", **constants):
    return pytest.param(body, inputs, chip, constants, id=f"{chip} {body[4:64]}")


def pool(attributes):
    return case(f"y = AveragePool <kernel_shape = [3, 2], {attributes}> (x)")


CASES = [
    case("y = Neg(x)"),
    case("y = Neg(x)", "float[4] x"),
    case("y = Neg(x)", "int32[2,4] x"),
    case("y = Reciprocal(x)"),
    case("y = Floor(x)"),
    case("y = Cos(x)", chip="AX615"),
    case("y = Sign(x)"),
    case("y = Softsign(x)"),
    case("y = Selu(x)"),
    case("y = Selu <alpha = 2.0, gamma = 3.0> (x)"),
    case("y = Celu <alpha = 2.0> (x)"),
    case("y = ThresholdedRelu <alpha = 0.5> (x)"),
    case("y = Sum(x, z, x)", PAIR),
    case("y = Sum(x)"),
    case("y = Mean(x, z, x)", PAIR),
    case("y = Pow(x, e)", ROWS, e=[3.0] * 4),
    case("y = Pow(b, x)", ROWS, b=POSITIVE),
    case("y = Mul(x, z)", "float[4] x, float[4] z"),
    case("y = Mul(one, x)", one=1.0),
    case("y = Div(x, one)", one=[1.0]),
    case("y = PRelu(x, s)", s=(4, 1, 1)),
    case("y = PRelu(x, s)", s=(6,)),
    case("y = PRelu(x, s)", s=[0.3]),
    case("y = Trilu(x)"),
    case("y = Trilu <upper = 0> (x, k)", k=-1),
    case("r = Sqrt(x) y = IsNaN(r)", chip="AX650"),
    case("y = Or(x, z)", "bool[9] x, bool[9] z", "AX650"),
    case("a = Less(x, z) b = Less(x, k) y = Xor(a, b)", PAIR, "AX650", k=0.0),
    case("y = Tile(x, r)", r=[1, 2, 1, 3]),
    case("y = Tile(x, r)", r=[1, 1, 1, 1]),
    case('y = Resize(x, "", s)', s=[1.0, 1, 1.5, 0.5]),
    case('y = Resize <nearest_mode = "floor"> (x, "", s)', s=[1.0, 1, 2, 2]),
    case(
        'y = Resize <nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"> (x, "", "", s)',
        s=[2, 4, 9, 12],
    ),
    case('y = Pad <mode = "reflect"> (x, p)', p=[0, 0, 2, 1, 0, 0, 3, 0]),
    case('y = Pad <mode = "edge"> (x, p)', p=[0, 1, -1, 7, 0, 0, 2, -2]),
    case('y = Pad <mode = "wrap"> (x, p)', p=[0, 0, 0, 1, 0, 0, 0, 2]),
    case("y = Gather <axis = 1> (x, i)", i=-1),
    case("y = Gather <axis = -2> (x, i)", i=[[0, 4], [2, 2]]),
    case("y = Gather(table, x)", "int64[2,3] x", table=(20, 4)),
    case('y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)', "float[2,12,3,5] x"),
    case("y = ReduceMin(x, a)", a=[1, -1]),
    case("y = ReduceMin <keepdims = 0> (x)"),
    case("y = ReduceSum <keepdims = 0> (x, a)", chip="AX615", a=[0, 2]),
    case("y = ReduceL1(x, a)", chip="AX615", a=[1]),
    case("y = ReduceSumSquare(x, a)", a=[1]),
    *(case(f"y = Reduce{op} <noop_with_empty_axes = 1> (x, a)", a=[2]) for op in ("Mean", "Max", "L2")),
    case("y = ArgMax <axis = 2, select_last_index = 1> (x)", "int32[2,4,9] x"),
    case("y = ArgMin <keepdims = 0, select_last_index = 1> (x)", "int32[9,4] x"),
    case("y = LogSoftmax <axis = 2> (x)"),
    case("m = Add(x, mask) y = LogSoftmax(m)", ROWS, mask=[-1e9, 0, 200, -1e9]),
    case("y = LayerNormalization <axis = 2, epsilon = 0.1> (x, s, b)", s=(5, 6), b=(5, 6)),
    case("y = GroupNormalization <num_groups = 2, epsilon = 0.1> (x, s, b)", s=(4,), b=(4,)),
    case("y = LpNormalization <axis = 1, p = 1> (x)"),
    case("y = LpNormalization(x)", ROWS),
    pool("strides = [3, 2]"),
    pool("strides = [2, 2], pads = [0, 0, 1, 1]"),
    pool("strides = [2, 3], pads = [1, 1, 0, 0], ceil_mode = 1"),
    pool("dilations = [2, 1], pads = [2, 1, 1, 0]"),
    case("y = MaxPool <kernel_shape = [2, 2], storage_order = 1> (x)"),
    case("y = ConvTranspose <dilations = [2, 3], pads = [1, 0, 0, 1]> (x, w, b)", w=(4, 3, 2, 2), b=(3,)),
    case("y = ConvTranspose <strides = [2, 3], output_padding = [1, 2], group = 2> (x, w)", w=(4, 3, 3, 2)),
]


def model_of(body, inputs, **constants):
    model = as_written(f"g ({inputs}) => (y) {{ {body} }}", **constants)
    source, output = model.graph.inputs[0], model.graph.outputs[0]
    if "GroupNormalization" in body:  # for which ONNX infers nothing
        output.type, output.shape = source.type, source.shape
    return model


def assert_adapted(model, chip):
    target, feed = select_target(BuildConfig(target_hardware=chip)), feed_for(model)
    before = ir.to_proto(model).SerializeToString()
    assert offenders(model.graph, target.limits)
    adapted = target.adapt(model)

    assert ir.to_proto(model).SerializeToString() == before
    assert {limit.name for limit in offenders(adapted.graph, target.limits)} <= {"failed-alone"}
    (expected,), (found,) = run(model, feed), run(adapted, feed)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5)
    assert adapted.graph.outputs[0].name == "y"
    for node in adapted.graph:
        assert not on_cpu(node) and all(v.dtype is not None and v.shape.is_static() for v in node.outputs)
    assert len({node.name for node in adapted.graph}) == len(adapted.graph)
    return adapted


@pytest.mark.parametrize(("body", "inputs", "chip", "constants"), CASES)
def test_rewrite_fits_the_chip_and_agrees_with_onnx_runtime(body, inputs, chip, constants):
    assert_adapted(model_of(body, inputs, **constants), chip)


def test_every_rewrite_has_a_case():
    bodies = " ".join(param.values[0] for param in CASES).replace("(", " ").split()
    assert set(REWRITES) - set(bodies) == {"RMSNormalization"}


def test_rms_normalization_becomes_a_layer_normalization_that_keeps_its_origin():
    body = """square = Pow(x, two)  mean = ReduceMean(square, last)  safe = Add(mean, epsilon)
              root = Sqrt(safe)  unit = Div(x, root)  y = Mul(unit, scale)"""
    model = canonicalize(model_of(body, IMAGE, two=2.0, last=[-1], epsilon=0.5, scale=(6,)))
    assert op_types(model) == ["RMSNormalization"]
    adapted = assert_adapted(model, "AX620E")
    assert op_types(adapted) == ["Mul", "Concat", "LayerNormalization", "Slice"]
    assert all("n_root" in original_names(node) for node in adapted.graph)


def test_every_new_node_answers_to_the_old_name():
    adapted = assert_adapted(canonicalize(model_of("y = Softsign(x)", IMAGE)), "AX650")
    assert len(adapted.graph) == 3 and all("n_y" in original_names(node) for node in adapted.graph)
    assert shape_of(adapted.graph[0].outputs[0]) == (2, 4, 5, 6)


@pytest.mark.parametrize(
    ("body", "inputs", "constants"),
    [
        ("y = Pow(x, z)", PAIR, {}),
        ("y = Pow(b, x)", ROWS, {"b": -2.0}),
        ('y = Einsum <equation = "ii->i"> (x)', "float[3,3] x", {}),
        ("y = MaxPool <kernel_shape = [2, 2], dilations = [2, 2]> (x)", IMAGE, {}),
        ("y = ReduceMax <noop_with_empty_axes = 1> (x)", IMAGE, {}),
    ],
)
def test_a_node_without_an_exact_form_is_left_whole_and_reported(body, inputs, constants):
    model, target = model_of(body, inputs, **constants), select_target(BuildConfig())
    adapted = target.adapt(model)
    assert op_types(adapted) == op_types(model) and list(target.unsupported(adapted)) == ["n_y"]


def test_an_op_that_the_chip_has_is_not_rewritten():
    model = model_of("y = Tile(x, r)", IMAGE, r=[1, 2, 1, 3])
    assert op_types(select_target(BuildConfig(target_hardware="AX650")).adapt(model)) == ["Tile"]
