"""Graphs exactly as written, with no folding, and plans for them that need no torch."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from qforge.config.schema import QuantConfig
from qforge.core.graph import input_specs
from qforge.core.plan import Grid, IntType, LayerWeights
from qforge.quant.annotate import annotate
from qforge.quant.weights import round_to_nearest
from qforge.targets.axera.chips import CHIPS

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


def detector():
    """YOLO11 in small: SiLU, a split block, attention, upsampling, DFL, and boxes joined with scores."""
    return as_written(
        """g (float[1,3,8,8] image) => (float[1,6,64] found) {
            c1 = Conv <pads = [1, 1, 1, 1]> (image, w1, b1)  g1 = Sigmoid(c1)  fine = Mul(c1, g1)
            left, right = Split <axis = 1, num_outputs = 2> (fine)
            c2 = Conv(right, w2, b2)  r2 = Relu(c2)  s2 = Add(r2, right)
            joined = Concat <axis = 1> (left, s2)
            coarse = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (joined)
            qkv = Conv(coarse, w3)  heads = Reshape(qkv, head_shape)
            q, k, v = Split <axis = 2, num_outputs = 3> (heads)
            qt = Transpose <perm = [0, 1, 3, 2]> (q)  logits = MatMul(qt, k)  scaled = Mul(logits, half)
            weights = Softmax(scaled)  wt = Transpose <perm = [0, 1, 3, 2]> (weights)
            mixed = MatMul(v, wt)  attended = Reshape(mixed, map_shape)  s3 = Add(attended, coarse)
            up = Resize <coordinate_transformation_mode = "asymmetric",
                         nearest_mode = "floor"> (s3, "", twice)
            neck = Concat <axis = 1> (up, joined)
            box_map = Conv(neck, w4)  bins = Reshape(box_map, bin_shape)
            bt = Transpose <perm = [0, 2, 1, 3]> (bins)  p = Softmax <axis = 1> (bt)
            dfl = Conv(p, steps)  sides = Reshape(dfl, side_shape)
            shifted = Sub(anchors, sides)  boxes = Mul(shifted, stride)
            class_map = Conv(neck, w5)  classes = Reshape(class_map, class_shape)  scores = Sigmoid(classes)
            [join] found = Concat <axis = 1> (boxes, scores)
        }""",
        w1=(4, 3, 3, 3), b1=(4,), w2=(2, 2, 1, 1), b2=(2,), w3=(12, 4, 1, 1), w4=(12, 8, 1, 1),
        head_shape=[1, 2, 6, 16], half=0.5, map_shape=[1, 4, 4, 4], twice=[1.0, 1, 2, 2],
        steps=np.arange(3.0).reshape(1, 3, 1, 1), side_shape=[1, 4, 64], anchors=(1, 4, 64), stride=2.0,
        bin_shape=[1, 4, 3, 64], w5=(2, 8, 1, 1), class_shape=[1, 2, 64],
    )  # fmt: skip


def classifier():
    """Each kind of layer, a Relu6, a residual sum, and a norm."""
    return as_written(
        """g (float[1,3,6,6] x) => (float[1,4] y) {
            c1 = Conv(x, w1, b1)  r1 = Clip(c1, nought, six)
            c2 = Conv <group = 4, pads = [1, 1, 1, 1]> (r1, w2, b2)  s = Add(c2, r1)  r2 = Relu(s)
            c3 = ConvTranspose(r2, w3, b3)  pooled = MaxPool <kernel_shape = [2, 2]> (c3)
            rows = Reshape(pooled, row_shape)  p = MatMul(rows, w4)  f = Add(p, b4)
            n = LayerNormalization(f, scale)  m = Mul(n, factor)  flat = Flatten(m)
            y = Gemm <transB = 1> (flat, w5, b5)
        }""",
        w1=(4, 3, 3, 3), b1=(4,), nought=0.0, six=6.0, w2=(4, 1, 3, 3), b2=(4,), w3=(4, 4, 2, 2), b3=(4,),
        row_shape=[1, 4, 16], w4=(16, 5), b4=(5,), scale=(5,), factor=(4, 1), w5=(4, 20), b5=(4,),
    )  # fmt: skip
