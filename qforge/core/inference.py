"""Types and shapes, a node at a time, so that each node sees the constants folded before it."""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from qforge.core.errors import UserError
from qforge.core.fused_ops import is_fused
from qforge.core.graph import OPSET, attribute, constant_of, input_at, name_of, shape_of
from qforge.core.origins import describe

IR_VERSION = 10  # the first with metadata on nodes
_LONGEST_INTEGER_ARGUMENT = 4096  # shapes, axes and split sizes; anything longer is data
_LONGEST_FLOAT_ARGUMENT = 16  # Resize's scales, Range's limits


@cache
def schema_of(op_type: str, opset: int = OPSET) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def newest_schema_of(op_type: str) -> OpSchema | None:
    return schema_of(op_type, onnx.defs.onnx_opset_version())


def is_known(node: ir.Node) -> bool:
    """Whether we know what the op means, even if we cannot run it."""
    return is_fused(node) or (node.domain == "" and newest_schema_of(node.op_type) is not None)


def is_static(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.shape is not None and value.shape.is_static()


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [found.value for found in node.attributes.values() if found.type == ir.AttributeType.GRAPH]


def nested_nodes(node: ir.Node) -> Iterator[ir.Node]:
    for graph in subgraphs_of(node):
        yield from graph.all_nodes()


def values_read(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the tensors of its own graph that its subgraphs capture."""
    captured = [v for inner in nested_nodes(node) for v in inner.inputs if v and v.graph is node.graph]
    return [value for value in node.inputs if value is not None] + captured


def forget_shapes(graph: ir.Graph) -> None:
    """Drops the shapes that we can work out again. Exporters leave stale and symbolic ones."""
    for node in graph.all_nodes():
        if is_known(node):
            for value in node.outputs:
                value.shape = None


def infer_outputs(node: ir.Node) -> None:
    """Sets what can be known of the outputs' types and shapes."""
    if not is_known(node) or any(value.type is None for value in values_read(node)):
        return
    if is_fused(node):
        _infer_fused(node)
        return
    try:
        types = _infer_standard(node)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        if subgraphs_of(node):  # a branch that is never taken need not fit the inputs' shapes
            return
        raise _misfit(node, str(error).splitlines()[0]) from error
    for value in node.outputs:
        if (found := types.get(name_of(value))) is not None and found.WhichOneof("value"):
            value.type = ir.serde.deserialize_type_proto_for_type(found)
            value.shape = ir.serde.deserialize_type_proto_for_shape(found)
            if value.shape is not None and any(isinstance(size, int) and size < 0 for size in value.shape):
                raise _misfit(node, f"its output would have the shape {value.shape}")
    if node.op_type == "Resize":
        _round_as_runtimes_do(node)
    elif node.op_type == "Reshape":
        _check_element_count(node)


def type_proto(value: ir.Value) -> onnx.TypeProto:
    return ir.serde.serialize_value(value).type


def _infer_standard(node: ir.Node) -> dict[str, onnx.TypeProto]:
    schema = schema_of(node.op_type, max(node.version or OPSET, OPSET)) or newest_schema_of(node.op_type)
    assert schema is not None
    read = values_read(node)
    return onnx.shape_inference.infer_node_outputs(
        schema,
        ir.serde.serialize_node(node),
        {name_of(value): type_proto(value) for value in read},
        {
            name_of(value): _argument(node, value.const_value)
            for value in read
            if value.const_value is not None and _may_decide_a_shape(value.const_value)
        },
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )


def _round_as_runtimes_do(resize: ir.Node) -> None:
    """Runtimes multiply in FP32, where 40 * 0.7 is 28. ONNX's inference uses FP64, and gets 27."""
    x, y, scales = resize.inputs[0], resize.outputs[0], constant_of(input_at(resize, 2))
    if x is not None and is_static(x) and scales is not None and scales.size:
        sizes = np.array(shape_of(x), np.float32)
        sizes[list(attribute(resize, "axes", range(len(sizes))))] *= scales
        y.shape = ir.Shape([int(size) for size in sizes])


def _check_element_count(reshape: ir.Node) -> None:
    """ONNX's inference skips this check, yet it is where a model with a hard-coded input size breaks."""
    x, y = values_read(reshape)[0], reshape.outputs[0]
    if is_static(x) and is_static(y) and math.prod(shape_of(x)) != math.prod(shape_of(y)):
        raise _misfit(reshape, f"the target shape {y.shape} has another number of elements")


def _argument(node: ir.Node, tensor: ir.TensorProtocol) -> onnx.TensorProto:
    # INT32 is valid for `axes`, but ONNX's inference cannot read it.
    if node.op_type == "Pad" and tensor.dtype == ir.DataType.INT32:
        tensor = ir.Tensor(tensor.numpy().astype(np.int64))
    return ir.serde.serialize_tensor(tensor)


def _may_decide_a_shape(tensor: ir.TensorProtocol) -> bool:
    return tensor.size <= (
        _LONGEST_INTEGER_ARGUMENT if tensor.dtype.is_integer() else _LONGEST_FLOAT_ARGUMENT
    )


def _infer_fused(node: ir.Node) -> None:
    x, *parameters = values_read(node)
    y = node.outputs[0]
    y.type = ir.TensorType(ir.DataType.FLOAT)
    if x.shape is None:
        return
    dims = list(x.shape)
    if node.op_type == "FullyConnected":
        assert parameters[0].shape is not None
        width, depth = parameters[0].shape
        if isinstance(dims[-1], int) and dims[-1] != depth:
            raise _misfit(node, f"its weights expect {depth} features")
        dims[-1] = width
    y.shape = ir.Shape(dims)


def _misfit(node: ir.Node, reason: str) -> UserError:
    inputs = ", ".join(f"{value.name} {value.shape}" for value in values_read(node))
    return UserError(f"Node {describe(node)} does not fit its inputs ({inputs}): {reason}")
