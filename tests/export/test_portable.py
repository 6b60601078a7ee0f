"""ONNX Runtime under its default options, against itself with optimisation off."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from qforge.config.schema import DataType
from qforge.core.graph import move_to_cpu
from qforge.core.scheme import Integers, Scheme
from qforge.export.portable import portable
from qforge.export.qdq import to_qdq
from qforge.targets.axera.chips import CHIPS
from tests.export.models import run
from tests.graphs import calibrated, layer_config, parse, random_samples

IMAGE, ROWS, TOKENS = "1,8,6,6", "16,64", "1,16,64"
CONV, DENSE = "Conv <pads = [1, 1, 1, 1]> (x, kernel, large_bias)", "p = MatMul(x, matrix)"
CONSTANTS = {
    "kernel": (8, 8, 3, 3), "large_bias": np.arange(8) / 2, "matrix": (64, 64), "bias": (64,),
    "low": 0.0, "high": 1.5, "axes": [1],
}  # fmt: skip
GRAPHS = {
    "conv": (IMAGE, f"c = {CONV} y = Clip(c, low, high)", IMAGE),
    "transposed": (IMAGE, f"y = {CONV.replace('Conv', 'ConvTranspose')}", IMAGE),
    "gemm": (ROWS, f"{DENSE} y = Add(p, bias)", ROWS),
    "matmul": (TOKENS, "y = MatMul(x, matrix)", TOKENS),
    "biased matmul": (TOKENS, f"{DENSE} y = Add(p, bias)", TOKENS),
    "attention": (
        TOKENS,
        "a = Tanh(x) t = Transpose <perm = [0, 2, 1]> (a) p = MatMul(x, t) s = Softmax(p) y = MatMul(s, a)",
        TOKENS,
    ),
    "pool": (IMAGE, "y = AveragePool <kernel_shape = [3, 3]> (x)", "1,8,4,4"),
    "dilated pool": (IMAGE, "y = AveragePool <kernel_shape = [3, 3], dilations = [2, 2]> (x)", "1,8,2,2"),
    "overhanging pool": (
        IMAGE,
        "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1> (x)",
        "1,8,3,3",
    ),
    "extremes": (IMAGE, "m = MaxPool <kernel_shape = [3, 3]> (x) y = ReduceMax(m, axes)", "1,1,4,4"),
    "tail": (IMAGE, f"c = {CONV} [host] y = Softmax(c)", IMAGE),
}


def everywhere(**types):
    entry = layer_config(start_tensor_names=["DEFAULT"], end_tensor_names=["DEFAULT"], **types)
    return {"layer_configs": [entry]}


MIXES = {
    "8 bits": {},
    "AX650": {"scheme": CHIPS["AX650"].scheme},
    "per tensor": {"per_channel": False},
    "asymmetric weights": {"symmetric_weights": False},
    "signed": {"symmetric_activations": True},
    "4-bit activations": {"activation_bits": 4},
    "4-bit weights": {"weight_bits": 4},
    "odd widths": {"activation_bits": 3, "weight_bits": 7, "symmetric_activations": True},
    "16 bits": {"activation_bits": 16},
    "16 and 4 bits": {"activation_bits": 16, "weight_bits": 4},
    "float bias": {"conv_bias_data_type": DataType.FP32},
    "float weights": everywhere(weight_data_type="FP32"),
    "float inputs": everywhere(data_type="FP32"),
    "float outputs": everywhere(output_data_type="FP32"),
    "FP16 between layers": {"scheme": Scheme("layers", integers=Integers.LAYER_INPUTS)},
    "FP16": {"scheme": Scheme("half", integers=Integers.NOWHERE)},
}


def exported(graph, mix):
    source, body, result = GRAPHS[graph]
    model = parse(f"g (float[{source}] x) => (float[{result}] y) {{ {body} }}", **CONSTANTS)
    move_to_cpu(model.graph, [node for node in model.graph if node.name == "host"])
    samples = random_samples(model, 2)
    plan = calibrated(model, samples, **MIXES[mix])
    return to_qdq(model, plan), plan, samples[0]


def optimised(model, feed, path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(path)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return session.run(None, feed)[0], onnx.load(path).graph


@pytest.mark.parametrize("mix", MIXES)
def test_the_default_options_give_the_answers_of_the_file_as_written(mix, tmp_path):
    for graph in GRAPHS:
        qdq, plan, feed = exported(graph, mix)
        model, (expected,) = portable(qdq, plan), run(qdq, feed)
        np.testing.assert_array_equal(run(model, feed)[0], expected, graph)

        found, fused = optimised(model, feed, tmp_path / "optimised.onnx")
        error, largest = np.abs(found - expected), np.abs(expected).max()
        # Another order of summation may settle a near tie the other way.
        assert (error > 1e-5 * largest).mean() < 0.02, graph
        assert error.max() <= max(1.01 * getattr(plan.tensor_grid("y"), "scale", 0), 1e-3 * largest), graph
        # This holds on a processor with VNNI too, where nothing would saturate.
        signed = {each.name for each in fused.initializer if each.data_type == onnx.TensorProto.INT8}
        kernels = [node for node in fused.node if node.op_type.startswith(("QL", "QGemm", "MatMulInteger"))]
        assert not signed & {name for node in kernels for name in node.input}, graph


@pytest.mark.parametrize(
    ("graph", "kernel"),
    [("conv", "QLinearConv"), ("gemm", "QGemm"), ("matmul", "QLinearMatMul"), ("pool", "QLinearAveragePool")],
)
def test_eight_bits_still_run_on_the_integer_kernels(graph, kernel, tmp_path):
    qdq, plan, feed = exported(graph, "8 bits")
    _, fused = optimised(portable(qdq, plan), feed, tmp_path / "optimised.onnx")
    assert kernel in [node.op_type for node in fused.node]
