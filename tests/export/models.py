"""Graphs exactly as written, with no folding, and plans for them that need no torch."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from qforge.graph import input_specs
from qforge.quant.plan import Grid, IntType, LayerWeights

U8, S8, U16 = IntType(8, False), IntType(8, True), IntType(16, False)
NARROW_S8 = IntType(8, True, narrow=True)


def as_written(text, **constants):
    """A node is named `n_<its output>` unless the text names it. A tuple is a random constant's shape."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]>\n{text}')
    rng = np.random.default_rng(0)
    for name, value in constants.items():
        array = rng.normal(size=value) if isinstance(value, tuple) else np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for node in proto.graph.node:
        node.name = node.name or f"n_{node.output[0]}"
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto, strict_mode=True))


def feed_for(model, seed=1):
    rng = np.random.default_rng(seed)
    return {
        spec.name: np.asarray(2 * rng.normal(size=spec.shape)).astype(spec.dtype)
        for spec in input_specs(model)
    }


def run(model, feed):
    """The outputs in ONNX Runtime, of a model that passes ONNX's full check."""
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else onnx.load(model)
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feed)


def op_types(model):
    return [node.op_type for node in model.graph]


def random_layer(shape, channels, rng, dtype=NARROW_S8, axis=0, per_channel=True, input_scale=None):
    """Scales are powers of two, so that small layers are exact in FP32."""
    count = shape[axis] if per_channel else 1
    scale = (2.0 ** rng.integers(-dtype.bits - 1, 2 - dtype.bits, count)).astype(np.float32)
    zero_point = np.zeros(count) if dtype.signed else rng.integers(0, dtype.qmax + 1, count)
    codes = rng.integers(dtype.qmin, dtype.qmax + 1, shape).astype(dtype.storage)
    step = np.resize(scale, channels) * np.float32(input_scale or 1)
    bias = (rng.integers(1, 9, channels) * step).astype(np.float32)
    zero_point = zero_point.astype(dtype.storage)
    return LayerWeights(dtype, codes, scale, zero_point, axis, bias, input_scale is not None)


def plan_for(model, scheme=None, **settings):
    """The quantizer's own placement and weights, with every activation spanning about -8..8."""
    from qforge.config.schema import QuantConfig
    from qforge.quant.annotate import annotate
    from qforge.quant.weights import round_to_nearest
    from qforge.targets.axera.chips import CHIPS

    config = QuantConfig(**settings)
    annotation = annotate(model.graph, config, scheme or CHIPS["AX650"].scheme)
    plan = annotation.plan
    for index, (name, grid) in enumerate(plan.groups.items()):
        half = 1 << (grid.dtype.bits - 1)
        scale = float(np.float32((8 + index / 8) / half))
        plan.groups[name] = Grid(grid.dtype, scale, 0 if grid.dtype.signed else half)
    for node, dtype in annotation.weight_types.items():
        plan.weights[node.name] = round_to_nearest(node, dtype, plan, config)
    return plan
