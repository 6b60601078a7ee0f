"""Computing in FP32 whatever floats the model was saved in, behind its declared input and output types."""

import numpy as np
import onnx_ir as ir

from qforge.core.editing import made_by
from qforge.core.graph import attribute, name_of
from qforge.core.inference import is_known
from qforge.core.naming import Namespace, all_nodes, all_values

_FP32 = ir.DataType.FLOAT
_OTHER_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type", "softmax_precision")


def compute_in_fp32(model: ir.Model) -> None:
    graph = model.graph
    other_inputs = [value for value in graph.inputs if value.dtype in _OTHER_FLOATS]
    other_outputs = [value for value in graph.outputs if value.dtype in _OTHER_FLOATS and value.producer()]
    node_names, value_names = Namespace(all_nodes(model)), Namespace(all_values(model))

    for value in other_inputs:
        if not all(_casts_to_fp32(reader) for reader in value.consumers()):
            wide = ir.Value(name=value_names.fresh(f"{value.name}_fp32"))
            for reader, index in list(value.uses()):
                reader.replace_input_with(index, wide)
            graph.insert_before(graph[0], _cast(value, wide, _FP32, node_names))

    for value in other_outputs:
        if made_by(value, "Cast") is None or value.uses():
            assert value.dtype is not None
            narrow = ir.Value(name=value.name, type=ir.TensorType(value.dtype))
            value.name = value_names.fresh(f"{value.name}_fp32")
            graph.outputs[graph.outputs.index(value)] = narrow
            graph.append(_cast(value, narrow, value.dtype, node_names))

    ends = {*graph.inputs, *graph.outputs}
    for value in all_values(model):
        if value.dtype in _OTHER_FLOATS and value not in ends:
            value.dtype = _FP32
            if value.const_value is not None:
                value.const_value = _widened(value.const_value)
    for node in all_nodes(model):
        if is_known(node) and not (node.op_type == "Cast" and node.outputs[0] in ends):
            _widen_attributes(node)


def _casts_to_fp32(node: ir.Node) -> bool:
    return node.op_type == "Cast" and attribute(node, "to") == _FP32


def _cast(source: ir.Value, result: ir.Value, to: ir.DataType, names: Namespace) -> ir.Node:
    name = names.fresh(f"{name_of(source if to == _FP32 else result)}/Cast")
    return ir.node("Cast", [source], {"to": int(to)}, outputs=[result], name=name)


def _widened(tensor: ir.TensorProtocol) -> ir.Tensor:
    with np.errstate(over="ignore"):  # the lowest double, as a mask, becomes -inf
        return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _widen_attributes(node: ir.Node) -> None:
    for name, found in list(node.attributes.items()):
        if name in _TYPE_ATTRIBUTES and found.value in _OTHER_FLOATS:
            node.attributes[name] = ir.AttrInt64(name, int(_FP32))
        elif found.type == ir.AttributeType.TENSOR and found.value.dtype in _OTHER_FLOATS:
            node.attributes[name] = ir.AttrTensor(name, _widened(found.value))
