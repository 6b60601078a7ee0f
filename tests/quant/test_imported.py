import numpy as np
import onnx_ir as ir
import pytest
from onnxruntime import quantization as ort

from qforge.config.schema import BuildConfig, DataType, LayerConfig
from qforge.core.errors import UserError
from qforge.core.graph import constant_of, has_weights
from qforge.core.plan import Edge, Grid, QuantPlan
from qforge.core.scheme import Scheme
from qforge.export.portable import portable
from qforge.export.qdq import to_qdq
from qforge.frontend import ModelSettings, canonicalize, save_model
from qforge.quant.imported import import_qdq
from qforge.targets import select_target
from tests.export.models import U8, as_written, classifier, detector, feed_for, op_types, plan_for, run

PARAMETERS = {"s": 0.5, "t": 0.3, "z": np.uint8(9)}


def imported(model, folder, adapt=None):
    if isinstance(model, ir.Model):
        save_model(model, folder / "given.onnx")
        model = folder / "given.onnx"
    return import_qdq(model, ModelSettings(), adapt)


def assert_same_outputs(given, model, plan, tolerance=0.0):
    exported = to_qdq(model, plan)
    for seed in range(3):
        feed = feed_for(model, seed)
        for found, expected in zip(run(exported, feed), run(given, feed), strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def quantized_by_onnx_runtime(model, folder, **options):
    class Samples(ort.CalibrationDataReader):
        feeds = iter([feed_for(model, seed) for seed in range(4)])

        def get_next(self):
            return next(self.feeds, None)

    save_model(model, folder / "float.onnx")
    ort.quantize_static(folder / "float.onnx", folder / "ort.onnx", Samples(), **options)
    return folder / "ort.onnx"


@pytest.mark.parametrize("build", [classifier, detector])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weight_bits": 4, "activation_bits": 4},
        {"activation_bits": 16},
        {"conv_bias_data_type": DataType.FP32, "per_channel": False},
        {"scheme": Scheme("generic"), "weight_bits": 5, "activation_bits": 6, "symmetric_weights": False},
        {"layer_configs": [LayerConfig(op_type="Add", data_type=DataType.FP32)]},
        {
            "layer_configs": [
                LayerConfig(op_type="Conv", data_type=DataType.U16, output_data_type=DataType.S8)
            ]
        },
    ],
    ids=["default", "4 bits", "16 bits", "float bias", "odd widths", "island", "requantized"],
)
def test_our_own_export_comes_back_bit_for_bit(tmp_path, build, settings):
    source = canonicalize(build())
    first = plan_for(source, **settings)
    given = to_qdq(source, first)
    model, plan = imported(portable(given, first), tmp_path)
    assert plan.groups == imported(given, tmp_path)[1].groups

    assert_same_outputs(given, model, plan)
    assert plan.weights.keys() == first.weights.keys() == {n.name for n in model.graph if has_weights(n)}
    for name, layer in first.weights.items():
        np.testing.assert_array_equal(plan.weights[name].codes, layer.codes)
        np.testing.assert_array_equal(plan.weights[name].scale, layer.scale)
    if not settings:
        assert op_types(model) == op_types(source)


@pytest.mark.parametrize("build", [classifier, detector])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "activation_type": ort.QuantType.QUInt8},
        {"activation_type": ort.QuantType.QUInt8, "weight_type": ort.QuantType.QUInt8},
        {"activation_type": ort.QuantType.QUInt16, "extra_options": {"UseQDQContribOps": True}},
        {"per_channel": True, "extra_options": {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}},
    ],
    ids=["per tensor", "per channel", "unsigned weights", "contrib ops", "float weights"],
)
def test_onnx_runtimes_models_keep_their_results(tmp_path, build, options):
    path = quantized_by_onnx_runtime(build(), tmp_path, **options)
    model, plan = imported(path, tmp_path)
    # A float sum in another order can move a 16-bit code.
    assert_same_outputs(path, model, plan, 5e-3 if "UseQDQContribOps" in str(options) else 0)
    assert len(plan.weights) == (5 if build is classifier else 6)
    assert not {"QuantizeLinear", "DequantizeLinear"} & set(op_types(model))


def test_relus_that_onnx_runtime_dropped_return_to_the_float_graph(tmp_path):
    source = classifier()
    path = quantized_by_onnx_runtime(source, tmp_path, per_channel=True)
    assert not {"Relu", "Clip"} & set(op_types(ir.load(path)))
    model, plan = imported(path, tmp_path)

    assert [op for op in op_types(model) if op in ("Relu", "Clip")] == ["Clip", "Relu"]
    assert plan.weights["n_c1"].integer_bias
    feed = feed_for(source)
    (expected,), (found,) = run(source, feed), run(to_qdq(model, QuantPlan()), feed)
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def test_a_scale_after_a_layer_is_not_folded_into_its_integer_weights(tmp_path):
    given = as_written(
        """g (float[1,2,3] x) => (y) {
            w = DequantizeLinear(codes, s)  c = Conv(x, w)  m = Mul(c, t)
            q = QuantizeLinear(m, s, z)  d = DequantizeLinear(q, s, z)  y = Mul(d, t)
        }""",
        codes=np.int8([[[1], [-128]], [[3], [4]]]),
        **PARAMETERS,
    )
    model, plan = imported(given, tmp_path)
    assert op_types(model) == ["Conv", "Mul", "Mul"] and not plan.weights["n_c"].dtype.narrow
    assert constant_of(model.graph[0].inputs[1]).ravel().tolist() == [0.5, -64, 1.5, 2]
    assert_same_outputs(given, model, plan)


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("y", "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"),
        ("a, y", "a = Abs(x) q = QuantizeLinear(a, s, z) y = DequantizeLinear(q, s, z)"),
        ("y, d", "a = Abs(x) q = QuantizeLinear(a, s) y = DequantizeLinear(q, s) d = DequantizeLinear(q, s)"),
        ("y", "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Sub(x, d)"),
        (
            "y",
            """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
               r = QuantizeLinear(d, t, z) e = DequantizeLinear(r, t, z) y = Sum(x, d, e)""",
        ),
    ],
    ids=["input to output", "both sides are outputs", "two outputs", "one reader rounds", "rounded twice"],
)  # fmt: skip
def test_a_pair_that_only_some_readers_see(tmp_path, outputs, body):
    given = as_written(f"g (float[9] x) => ({outputs}) {{ {body} }}", **PARAMETERS)
    model, plan = imported(given, tmp_path)
    assert ", ".join(value.name for value in model.graph.outputs) == outputs
    assert_same_outputs(given, model, plan)


def test_the_plan_follows_a_targets_rewrites(tmp_path):
    given = as_written(
        """g (float[2,3] x) => (y) {
            q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = Gather(d, first)
        }""",
        first=0,
        **PARAMETERS,
    )
    model, plan = imported(given, tmp_path, select_target(BuildConfig()).adapt)
    assert op_types(model) == ["Gather", "Reshape"]
    assert plan.edge_grid(Edge("n_y", 0)) == plan.tensor_grid("y") == Grid(U8, 0.5, 9)
    assert_same_outputs(given, model, plan)


def test_operator_form_is_refused_with_the_way_out(tmp_path):
    path = quantized_by_onnx_runtime(classifier(), tmp_path, quant_format=ort.QuantFormat.QOperator)
    with pytest.raises(UserError, match=r"operator form.*QLinearConv.*QuantFormat.QDQ"):
        imported(path, tmp_path)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Abs(x)", "Set model_type to ONNX"),
        ("y = QuantizeLinear(x, s, z)", "'n_y'.*must go to a DequantizeLinear"),
        ("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, t, z)", "'n_y'.*another scale"),
        ("q = QuantizeLinear(x, two) y = DequantizeLinear(q, two)", "'n_q'.*2 scales"),
        ("q = QuantizeLinear(x, minus) y = DequantizeLinear(q, minus)", "'n_q'.*not a positive number"),
        ("q = Cast <to = 2> (x) y = DequantizeLinear(q, s, z)", "'n_y'.*no QuantizeLinear made"),
        (
            "m = ReduceMax <keepdims = 0> (x) q = QuantizeLinear(x, m) y = DequantizeLinear(q, m)",
            "computes its",
        ),
        ("w = DequantizeLinear <axis = 0> (codes, two) y = ConvTranspose(x, w)", "'n_y'.*output channels"),
        ("w = DequantizeLinear <axis = 2> (codes, two) y = Conv(x, w)", "'n_w'.*do not fit axis 2"),
    ],
)
def test_what_a_plan_cannot_hold_is_refused_by_node(tmp_path, body, message):
    constants = {"two": [0.5, 0.25], "minus": -1.0, "codes": np.ones((2, 2, 1), np.int8), **PARAMETERS}
    with pytest.raises(UserError, match=message):
        imported(as_written(f"g (float[1,2,3] x) => (y) {{ {body} }}", **constants), tmp_path)
