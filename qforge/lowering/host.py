"""Cutting the nodes that run on the host out of the graph, as an ONNX model of their own."""

import onnx
import onnx_ir as ir

from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec, name_of, on_cpu

_LARGEST_MODEL = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def host_inputs(graph: ir.Graph) -> list[ir.Value]:
    """What the host reads from the NPU's part or from the model's inputs."""
    return [value for value in _read_by_host(graph) if value.const_value is None]


def host_output_spec(value: ir.Value) -> TensorSpec:
    assert value.dtype is not None
    shape = tuple(size if isinstance(size, int) else -1 for size in value.shape or ())
    return TensorSpec(name_of(value), shape, value.dtype.numpy())


def host_model(model: ir.Model, inputs: list[ir.Value], outputs: list[ir.Value]) -> bytes:
    constants = {name_of(v): v.const_value for v in _read_by_host(model.graph) if v.const_value is not None}
    if sum(data.nbytes for data in constants.values()) > _LARGEST_MODEL:
        raise UserError("The model's CPU part has over 2 GB of weights. Cut it off with output_names.")
    graph = onnx.helper.make_graph(
        [ir.serde.serialize_node(node) for node in model.graph if on_cpu(node)],
        "host",
        [ir.serde.serialize_value(value) for value in inputs],
        [ir.serde.serialize_value(value) for value in outputs],
        [onnx.numpy_helper.from_array(data.numpy(), name) for name, data in constants.items()],
    )
    return onnx.helper.make_model(
        graph,
        ir_version=model.ir_version,
        opset_imports=[onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()],
        functions=[ir.serde.serialize_function(function) for function in model.functions.values()],
    ).SerializeToString()


def _read_by_host(graph: ir.Graph) -> list[ir.Value]:
    """The outer tensors that host nodes read, also from inside the body of an If or a Loop."""
    read = [
        value
        for node in graph
        if on_cpu(node)
        for inner in ir.traversal.RecursiveGraphIterator([node])  # type: ignore[arg-type]
        for value in inner.inputs
        if value is not None and value.graph is graph
    ]
    return [value for value in dict.fromkeys(read) if not ((node := value.producer()) and on_cpu(node))]
