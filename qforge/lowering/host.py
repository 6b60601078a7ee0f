"""Extracts the nodes that run on the CPU as an ONNX model of their own."""

import onnx
import onnx_ir as ir

from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec, name_of, on_cpu, read_by_host

_LARGEST_MODEL = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def host_inputs(graph: ir.Graph) -> list[ir.Value]:
    """What the host reads from the NPU's part or from the model's inputs."""
    return [value for value in read_by_host(graph) if value.const_value is None]


def host_output_spec(value: ir.Value) -> TensorSpec:
    assert value.dtype is not None
    shape = tuple(size if isinstance(size, int) else -1 for size in value.shape or ())
    return TensorSpec(name_of(value), shape, value.dtype.numpy())


def host_model(model: ir.Model, outputs: list[ir.Value]) -> bytes:
    constants = {name_of(v): v.const_value for v in read_by_host(model.graph) if v.const_value is not None}
    if sum(data.nbytes for data in constants.values()) > _LARGEST_MODEL:
        raise UserError("The model's CPU part has over 2 GB of weights. Cut it off with output_names.")
    graph = onnx.helper.make_graph(
        [ir.serde.serialize_node(node) for node in model.graph if on_cpu(node)],
        "host",
        [ir.serde.serialize_value(value) for value in host_inputs(model.graph)],
        [ir.serde.serialize_value(value) for value in outputs],
        [onnx.numpy_helper.from_array(data.numpy(), name) for name, data in constants.items()],
    )
    return onnx.helper.make_model(
        graph,
        ir_version=model.ir_version,
        opset_imports=[onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()],
        functions=[ir.serde.serialize_function(function) for function in model.functions.values()],
    ).SerializeToString()
