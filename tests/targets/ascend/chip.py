"""Runs a deploy file as Huawei's documents describe the chip, from that file alone."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qforge.frontend.reference import start_session

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def attributes(node):
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def run_deploy(path, sample, custom=None, known=None):
    """Every tensor. Nodes read those in `known` in place of the ones computed here."""
    model = onnx.load(path)
    constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    tensors = {name: _half(x) for name, x in sample.items()}
    offsets, opset = {}, model.opset_import[0]
    for node in model.graph.node:
        readable = constants | tensors | (known or {})
        inputs, given = [readable[name] if name else None for name in node.input], attributes(node)
        if node.op_type == "AscendQuant":
            codes = np.rint(inputs[0] * np.float32(given["scale"])) + given["offset"]
            results, offsets[node.output[0]] = [np.clip(codes, -128, 127).astype(np.int8)], given["offset"]
        elif node.op_type == "AscendDequant":
            assert inputs[0].dtype == np.int32 and inputs[1].dtype == np.uint64 and inputs[1].ndim == 1
            scale = (inputs[1] & np.uint64(0xFFFFE000)).astype(np.uint32).view(np.float32)
            results = [inputs[0].astype(np.float32) * scale.reshape(-1, *[1] * (inputs[0].ndim - 2))]
        elif node.op_type in LAYERS and node.input[0] in offsets:
            assert [x.dtype for x in inputs] == [np.int8, np.int8, np.int32][: len(inputs)]
            x, weight, *bias = (each.astype(np.float32) for each in inputs)
            [total] = _standard(node, opset, [x - np.float32(offsets[node.input[0]]), weight, *bias])
            assert np.abs(total).max() < 2**24, "not exact in FP32"
            results = [total.astype(np.int32)]
        elif node.op_type in (custom or {}):
            results = custom[node.op_type](*inputs, **given)
        else:
            results = _standard(node, opset, inputs)
        tensors.update(zip(node.output, map(_half, results), strict=True))
    return tensors


def _half(x):
    return x.astype(np.float16).astype(np.float32) if x.dtype.kind == "f" else x


def _standard(node, opset, inputs):
    feed = {name: np.asarray(x) for name, x in zip(node.input, inputs, strict=True) if name}
    typed = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for n, x in feed.items()
    ]
    graph = helper.make_graph([node], "one", typed, [onnx.ValueInfoProto(name=name) for name in node.output])
    return start_session(helper.make_model(graph, opset_imports=[opset]), 1).run(None, feed)
