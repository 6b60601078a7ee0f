"""Runs graphs on the kernels alone, with no executor in between."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch

from qforge.core.graph import OPSET, constant_of
from qforge.engine.ops import kernel_for
from tests.engine.ops.kernel_rules import as_tuple, check_rules


def calls_of(model, feed):
    """Runs the graph. Returns its outputs, and each (node, kernel, arguments) on the way."""
    computed = {value: torch.from_numpy(feed[value.name].copy()) for value in model.graph.inputs}

    def tensor_of(value):
        if value is None or not value.name:
            return None
        return computed[value] if value in computed else torch.from_numpy(constant_of(value).copy())

    calls = []
    for node in model.graph:
        kernel, arguments = kernel_for(node), [tensor_of(value) for value in node.inputs]
        computed.update(zip(node.outputs, as_tuple(kernel(*arguments)), strict=False))
        calls.append((node, kernel, arguments))
    return [tensor_of(value).numpy() for value in model.graph.outputs], calls


def run(model, feed):
    return calls_of(model, feed)[0]


def run_in_onnx_runtime(model, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(ir.to_proto(model).SerializeToString(), options).run(None, feed)


def one_node(op_type, x, *constants, **attributes):
    """The model y = op(x, *constants) with its shapes inferred. None is an omitted input."""
    names = ["" if data is None else f"constant{i}" for i, data in enumerate(constants)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, ["x", *names], ["y"], "the_node", **attributes)],
        op_type,
        [onnx.helper.make_tensor_value_info("x", onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [onnx.helper.make_empty_tensor_value_info("y")],
        [onnx.numpy_helper.from_array(np.asarray(c), n) for n, c in zip(names, constants, strict=True) if n],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)], ir_version=10)
    return ir.from_proto(onnx.shape_inference.infer_shapes(model, strict_mode=True))


def parse(text, opset=OPSET):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "qforge": 1]>'
    return ir.from_proto(onnx.shape_inference.infer_shapes(onnx.parser.parse_model(header + text)))


def apply(op_type, x, *constants, **attributes):
    return run(one_node(op_type, x, *constants, **attributes), {"x": x})[0]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def check_node(op_type, x, *constants, expected=None, **attributes):
    """Checks a kernel's rules, and its result against `expected` or else ONNX Runtime's."""
    model = one_node(op_type, x, *constants, **attributes)
    if expected is None:
        (expected,) = run_in_onnx_runtime(model, {"x": x})
    (y,), (call,) = calls_of(model, {"x": x})
    np.testing.assert_allclose(
        y, expected, rtol=1e-5, atol=2e-5, strict=True, err_msg=f"{constants} {attributes}"
    )
    check_rules(*call)
