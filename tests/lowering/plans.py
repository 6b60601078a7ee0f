"""Models and min-max plans made without the frontend or the quantizer, so any placement can be tried."""

import numpy as np
import onnx
import onnx_ir as ir

from qforge.core.graph import constant_of, has_weights, input_at, input_specs, npu_nodes, shape_of
from qforge.core.plan import Edge, Grid, IntType, LayerWeights, QuantPlan
from qforge.frontend.reference import ReferenceSession

U4, U8, U16 = (IntType(bits, signed=False) for bits in (4, 8, 16))
S4, S8, S16 = (IntType(bits, signed=True) for bits in (4, 8, 16))
_FLOAT_CONSTANTS = ("Clip", "Resize", "Pad", "Pow", "PRelu", "Normalization")


def proto_of(text, **constants):
    """From ONNX text. A constant given as a tuple is random, of that shape."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]>\n{text}')
    rng = np.random.default_rng(0)
    for name, value in constants.items():
        array = rng.normal(size=value) / 2 if isinstance(value, tuple) else np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for index, node in enumerate(proto.graph.node):
        node.name = f"{node.op_type}_{index}"
    return proto


def model_of(text, **constants):
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto_of(text, **constants), strict_mode=True))


def sample_for(model, seed=0):
    """Off centre, so that zero points are neither 0 nor in the middle."""
    rng = np.random.default_rng(seed)
    return {
        spec.name: rng.uniform(*(-1, 3) if spec.dtype.kind == "f" else (0, 3), spec.shape).astype(spec.dtype)
        for spec in input_specs(model)
    }


def grid_for(values, dtype):
    low, high = min(float(np.min(values)), 0), max(float(np.max(values)), 1e-6)
    if dtype.signed:
        return Grid(dtype, float(np.float32(max(-low, high) / dtype.qmax)))
    scale = float(np.float32((high - low) / dtype.qmax))
    return Grid(dtype, scale, round(-low / scale))


def weights_for(node, dtype, per_channel=True):
    weight, axis = constant_of(node.inputs[1]), int(node.op_type == "ConvTranspose")
    slices = np.moveaxis(weight, axis, 0) if per_channel else weight[None]
    grids = [grid_for(each, dtype) for each in slices]
    codes = np.stack([grid.quantize(each) for grid, each in zip(grids, slices, strict=True)])
    bias = constant_of(input_at(node, 2))
    channels = shape_of(node.outputs[0])[-1 if node.op_type == "FullyConnected" else 1]
    return LayerWeights(
        dtype,
        np.moveaxis(codes, 0, axis) if per_channel else codes[0],
        np.float32([grid.scale for grid in grids]),
        np.int32([grid.zero_point for grid in grids]),
        axis,
        np.zeros(channels, np.float32) if bias is None else bias,
        integer_bias=False,
    )


def plan_for(model, sample, activations=U8, weights=S8, floats=(), shared=(), per_channel=True):
    """Gives each float tensor its own grid, except the `floats`; those in `shared` have one between them."""
    nodes = npu_nodes(model.graph)
    outputs = [value.name for node in nodes for value in node.outputs]
    values = sample | ReferenceSession(model, outputs).run(sample)
    plan = QuantPlan()
    for name, array in values.items():
        if array.dtype == np.float32 and name not in floats:
            members = shared if name in shared else [name]
            plan.tensors[name] = members[0]
            plan.groups[members[0]] = grid_for(
                np.concatenate([values[m].ravel() for m in members]), activations
            )
    for node in nodes:
        for index, value in enumerate(node.inputs):
            data = constant_of(value)
            if value is not None and value.name in plan.tensors:
                plan.edges[Edge(node.name, index)] = plan.tensors[value.name]
            elif has_weights(node) or node.op_type.endswith(_FLOAT_CONSTANTS) or value.name in floats:
                continue
            elif data is not None and data.dtype == np.float32:
                plan.edges[Edge(node.name, index)] = value.name
                plan.groups[value.name] = grid_for(data, activations)
        if weights and has_weights(node):
            plan.weights[node.name] = weights_for(node, weights, per_channel)
    return plan
