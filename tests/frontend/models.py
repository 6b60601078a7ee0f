"""Raw ONNX models from text, and the checks that every canonical graph must pass."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from qforge.config.schema import BuildConfig, OnnxOptimizeOption
from qforge.core.graph import OPSET, input_specs, on_cpu
from qforge.frontend import ModelSettings, canonicalize


def build(text, opset=21, **constants):
    """A constant given as a tuple is random, of that shape; one given as a list or number is literal."""
    imports = f'"" : {opset}, "custom" : 1'
    proto = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    rng = np.random.default_rng(0)
    for name, value in constants.items():
        array = np.asarray(rng.normal(size=value) / 2 if isinstance(value, tuple) else value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def config(onnx_opt=None, **settings):
    return ModelSettings.of(BuildConfig(onnx_opt=OnnxOptimizeOption(**onnx_opt or {}), **settings))


def canonical(proto, **settings):
    return canonicalize(ir.from_proto(proto), config(**settings))


def run(model, feed):
    """Plain ONNX Runtime, with none of our code in between."""
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else model
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)


def random_feed(model):
    rng = np.random.default_rng(1)
    return {spec.name: np.asarray(2 * rng.normal(size=spec.shape), spec.dtype) for spec in input_specs(model)}


def equivalent(proto, feed=None, tolerance=2e-5, **settings):
    """The canonical model, once it is shown to be canonical and to compute what `proto` does."""
    model = canonical(proto, **settings)
    feed = feed or random_feed(model)
    assert [value.name for value in model.graph.outputs] == [info.name for info in proto.graph.output]
    for actual, expected in zip(run(model, feed), run(proto, feed), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    assert_canonical(model, onnx_opt=settings.get("onnx_opt"))
    return model


def assert_canonical(model, onnx_opt=None):
    graph = model.graph
    values = [*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)]
    assert model.opset_imports[""] == OPSET
    assert len({value.name for value in values}) == len(values)
    assert len({node.name for node in graph}) == len(graph)
    assert all(value.uses() for value in graph.initializers.values())
    assert all(v.shape.is_static() and v.dtype for node in graph if not on_cpu(node) for v in node.outputs)
    if not any(map(on_cpu, graph)):
        onnx.checker.check_model(ir.to_proto(model))
    unchecked = {**(onnx_opt or {}), "disable_transformation_check": True}
    assert ir.to_proto(canonicalize(model, config(unchecked))) == ir.to_proto(model)


def ops(model):
    return [node.op_type for node in model.graph]
