"""Making a model one flat, sorted, fully named graph, before any rule reads it."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from qforge.core.errors import UserError
from qforge.core.graph import FUSED_DOMAIN
from qforge.core.inference import IR_VERSION, values_read
from qforge.core.naming import all_nodes, make_names_unique
from qforge.core.origins import describe
from qforge.frontend.loading import load_tensors

_OLDEST_OPSET = 7  # older ones broadcast differently; ONNX's own converter brings them this far


def flatten(model: ir.Model) -> ir.Model:
    """A copy that shares the weights. Our own fused ops stay calls; other functions are inlined."""
    model = _from_ancient_opset(model) if opset_of(model) < _OLDEST_OPSET else _sorted_copy(model)
    model.ir_version = IR_VERSION
    load_tensors(model)
    _inline_functions(model)
    graph = model.graph
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    graph.outputs[:] = list(dict.fromkeys(graph.outputs))
    for node in all_nodes(model):
        _drop_exporter_notes(node)
    make_names_unique(model)
    return model


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", onnx.defs.onnx_opset_version()))


def _sorted_copy(model: ir.Model) -> ir.Model:
    for reader, values in [(None, model.graph.outputs), *((n, values_read(n)) for n in all_nodes(model))]:
        for value in values:
            if value.producer() is None and not (value.is_initializer() or value.is_graph_input()):
                role = f"read by node {describe(reader)}" if reader else "an output of the model"
                raise UserError(f"Tensor {value.name!r} is {role}, but nothing produces it.")
    try:
        model.graph.sort()
    except ValueError as error:
        raise UserError("The model's nodes form a cycle.") from error
    return model.clone()


def _from_ancient_opset(model: ir.Model) -> ir.Model:
    try:
        proto = onnx.version_converter.convert_version(ir.serde.serialize_model(model), _OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise UserError(
            f"The model has opset {opset_of(model)} and could not be upgraded ({error}). "
            "Export it again with opset 11 or newer."
        ) from error
    return _sorted_copy(ir.serde.deserialize_model(proto))


def _inline_functions(model: ir.Model) -> None:
    if any(function.domain != FUSED_DOMAIN for function in model.functions.values()):
        try:
            InlinePass(criteria=lambda function: function.domain != FUSED_DOMAIN)(model)
        except (ValueError, ir.passes.PassError, ir.passes.PreconditionError) as error:
            raise UserError(
                f"The model's local functions cannot be inlined: {error.__cause__ or error}"
            ) from error


def _drop_exporter_notes(node: ir.Node) -> None:
    """Drops stack traces and the like, which can be larger than the model and hold the author's paths."""
    node.doc_string = None
    for key in [key for key in node.metadata_props if not key.startswith("qforge.")]:
        del node.metadata_props[key]
