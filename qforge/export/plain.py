"""From our canonical ops to plain ONNX that a vendor's importer reads without guessing."""

from functools import cache

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, operand, remove_dead_code
from qforge.core.graph import DQ, FUSED_DOMAIN, Q, attribute, constant_of, input_at, shape_of
from qforge.core.inference import schema_of
from qforge.core.op_traits import WINDOWED

_IR_VERSION = 10  # the first with 4-bit types, and the newest that Pulsar2 is known to write


def make_plain(model: ir.Model) -> None:
    """Inlines the fused ops and writes out every attribute, in place."""
    edit = Editor(model)
    for node in list(model.graph):
        if node.domain == FUSED_DOMAIN and node.op_type == "FullyConnected":
            edit.at(node).replace(_expand_fully_connected(node, edit))
        elif node.domain == FUSED_DOMAIN:
            edit.at(node).replace(_inline(node, edit, model.functions[node.op_identifier()]))
    for node in model.graph:
        node.attributes.update({a.name: a for a in omitted_attributes(node)})
    for identifier in [key for key in model.functions if key[0] == FUSED_DOMAIN]:
        del model.functions[identifier]
    model.opset_imports.pop(FUSED_DOMAIN, None)
    remove_dead_code(model.graph)
    model.ir_version, model.producer_name, model.producer_version = _IR_VERSION, "qforge", None


def omitted_attributes(node: ir.Node) -> list[ir.Attr]:
    """The attributes that the node leaves to their defaults, with those values."""
    if node.domain != "" or node.op_type in (Q, DQ):
        return []
    by_rank = [ir.AttrInt64s(name, values) for name, values in _defaults_by_rank(node).items()]
    return [a for a in (*_schema_defaults(node.op_type), *by_rank) if a.name not in node.attributes]


@cache
def _schema_defaults(op_type: str) -> list[ir.Attr]:
    declared = schema.attributes if (schema := schema_of(op_type)) else {}
    defaults = [declared[name].default_value for name in sorted(declared)]
    return [ir.serde.deserialize_attribute(default) for default in defaults if default.name]


def _defaults_by_rank(node: ir.Node) -> dict[str, list[int]]:
    source = input_at(node, 0)
    if source is None or source.shape is None:
        return {}
    rank = source.shape.rank()
    if node.op_type == "Transpose" and rank:
        return {"perm": list(reversed(range(rank)))}
    if node.op_type not in WINDOWED or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return {}
    defaults = {"strides": [1] * (rank - 2), "dilations": [1] * (rank - 2), "pads": [0] * 2 * (rank - 2)}
    if (weight := input_at(node, 1)) is not None and weight.shape is not None:
        defaults["kernel_shape"] = list(shape_of(weight)[2:])
    if node.op_type == "ConvTranspose":
        defaults["output_padding"] = [0] * (rank - 2)
    return defaults


def _expand_fully_connected(node: ir.Node, edit: Editor) -> ir.Value:
    """The two forms that PyTorch gives a Linear. Pulsar2 fails on a MatMul that reads a DQ directly."""
    source, weight, bias = node.inputs[0], operand(node, 1), input_at(node, 2)
    if len(shape_of(source)) == 2:
        return edit.op("Gemm", source, weight, bias, transB=1)
    values = constant_of(weight)
    columns = edit.transpose(weight, [1, 0]) if values is None else values.T
    product = edit.op("MatMul", source, columns, like=node)
    return product if bias is None else edit.op("Add", product, bias)


def _inline(call: ir.Node, edit: Editor, function: ir.Function) -> ir.Value | None:
    values = {formal: input_at(call, index) for index, formal in enumerate(function.inputs)}
    given = {**function.attributes, **call.attributes}
    for node in function:
        attributes = {
            name: (given[found.ref_attr_name] if found.ref_attr_name else found).value
            for name, found in node.attributes.items()
        }
        if node.op_type == "Constant":
            ((kind, data),) = attributes.items()
            values[node.outputs[0]] = edit.constant(np.array(data, "float32" if "float" in kind else "int64"))
        else:
            values[node.outputs[0]] = edit.op(
                node.op_type, *(values[x] for x in node.inputs if x), **attributes
            )
    return values[function.outputs[0]]
