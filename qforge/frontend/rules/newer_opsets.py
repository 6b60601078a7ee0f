"""From the opsets after ours down to it."""

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from qforge.core.editing import Editor
from qforge.core.errors import UserError
from qforge.core.graph import OPSET, attribute, shape_of
from qforge.core.inference import newest_schema_of, schema_of, type_proto
from qforge.core.origins import describe
from qforge.core.rewriting import Replacement, rule


@rule("Swish", any_shape=True)
def expand_swish(node: ir.Node, edit: Editor) -> Replacement:
    x, alpha = node.inputs[0], attribute(node, "alpha", 1.0)
    if alpha == 1:
        return edit.op("Silu", x)
    return edit.op("Mul", x, edit.op("Sigmoid", edit.op("Mul", x, np.array([alpha], np.float32))))


@rule("RMSNormalization")
def map_rms_normalization(node: ir.Node, edit: Editor) -> Replacement:
    if node.domain != "":
        return None
    x, scale = node.inputs
    assert x is not None
    shape, epsilon = shape_of(x), attribute(node, "epsilon", 1e-5)
    axis = attribute(node, "axis", -1) % len(shape)
    if axis == len(shape) - 1 and shape_of(scale) == shape[-1:]:
        return edit.op("RMSNormalization", x, scale, epsilon=epsilon)
    width = math.prod(shape[axis:])
    rows = edit.reshape(x, [*shape[:axis], width])
    normalized = edit.op("RMSNormalization", rows, np.ones(width, np.float32), epsilon=epsilon, like=node)
    return edit.op("Mul", edit.reshape(normalized, shape), scale)


@rule("Log1p", "Expm1", any_shape=True)
def expand_shifted_log_or_exp(node: ir.Node, edit: Editor) -> Replacement:
    x, one = node.inputs[0], np.array(1, np.float32)
    if node.op_type == "Log1p":
        return edit.op("Log", edit.op("Add", x, one))
    return edit.op("Sub", edit.op("Exp", x), one)


@rule("GatherND", "ScatterND", any_shape=True)
def widen_indices(node: ir.Node, edit: Editor) -> Replacement:
    data, indices, *updates = node.inputs
    if indices is None or indices.dtype != ir.DataType.INT32 or attribute(node, "reduction") == "mean":
        return None
    return edit.copy(node, [data, edit.op("Cast", indices, to=int(ir.DataType.INT64)), *updates])


@rule(any_shape=True)
def lower_to_our_opset(node: ir.Node, edit: Editor) -> Replacement:
    """Drops new attributes left at their defaults; else inlines the op's definition in the standard."""
    if (node.version or OPSET) <= OPSET:
        return None
    theirs, ours = (
        schema_of(node.op_type, node.version) or newest_schema_of(node.op_type),
        schema_of(node.op_type),
    )
    assert theirs is not None
    if ours is not None:
        added = [
            name for name in node.attributes if name in theirs.attributes.keys() - ours.attributes.keys()
        ]
        defaults_only = all(_is_default(node, theirs, name) for name in added)
        if defaults_only and len(node.inputs) <= ours.max_input and not _has_new_behaviour(node, ours):
            return edit.copy(node, **dict.fromkeys(added)) if added else None
    if definition := _definition(node, theirs):
        return _inline(definition, node, theirs, edit)
    if ours is not None:
        raise UserError(
            f"Node {describe(node)} uses a feature of opset {node.version} that opset {OPSET} lacks."
        )
    return None


def _has_new_behaviour(node: ir.Node, ours: OpSchema) -> bool:
    """What later opsets allow or changed, without a new attribute or input to show for it."""
    for formal, value in zip(ours.inputs, node.inputs, strict=False):
        dtype = value.dtype if value is not None and isinstance(value.type, ir.TensorType) else None
        if dtype is not None and f"tensor({dtype.name.lower()})" not in formal.types:
            return True
    match node.op_type:
        case "Gemm":
            return any(
                value and value.shape is not None and len(value.shape) != 2 for value in node.inputs[:2]
            )
        case "ScatterElements" | "ScatterND":
            return attribute(node, "reduction") == "mean"
        case "Mod":
            return node.outputs[0].dtype == ir.DataType.FLOAT and not attribute(node, "fmod", 0)
        case "HammingWindow":
            return (node.version or OPSET) >= 29  # whose coefficients differ
    return False


def _default(schema: OpSchema, name: str) -> ir.Attr | None:
    proto = schema.attributes[name].default_value
    return ir.serde.deserialize_attribute(proto) if proto.type else None


def _is_default(node: ir.Node, schema: OpSchema, name: str) -> bool:
    default = _default(schema, name)
    return default is not None and default.value == attribute(node, name)


def _definition(node: ir.Node, schema: Any) -> onnx.FunctionProto | None:
    """`schema` is an `OpSchema`, whose type stub lacks these members."""
    if schema.has_function:
        return schema.function_body
    if not schema.has_context_dependent_function or any(v and v.type is None for v in node.inputs):
        return None
    types = [(type_proto(value) if value else onnx.TypeProto()).SerializeToString() for value in node.inputs]
    body = schema.get_context_dependent_function(ir.serde.serialize_node(node).SerializeToString(), types)
    return onnx.FunctionProto.FromString(body) if body else None


def _inline(function: onnx.FunctionProto, call: ir.Node, schema: OpSchema, edit: Editor) -> Replacement:
    values = dict(zip(function.input, call.inputs, strict=False))
    if any(found.type == found.GRAPH for step in function.node for found in step.attribute):
        return None
    for step in function.node:
        attributes = {
            found.name: _bound(found, call, schema)
            if found.ref_attr_name
            else ir.serde.deserialize_attribute(found)
            for found in step.attribute
        }
        inputs = [values.get(name) for name in step.input]
        outputs = edit.node(step.op_type, inputs, attributes, len(step.output), version=call.version)
        values.update(zip(step.output, outputs, strict=True))
    return [values.get(name) for name in function.output]


def _bound(reference: onnx.AttributeProto, call: ir.Node, schema: OpSchema) -> ir.Attr | None:
    found = call.attributes.get(reference.ref_attr_name) or _default(schema, reference.ref_attr_name)
    return None if found is None else ir.Attr(reference.name, found.type, found.value)


RULES = [expand_swish, map_rms_normalization, expand_shifted_log_or_exp, widen_indices, lower_to_our_opset]
