"""Loading a model whose custom ops have a torch function each, by tracing those into standard ops.

From then on they need no special care: ONNX Runtime, the Q/DQ file and the simulator all run the trace.
"""

from pathlib import Path

import onnx_ir as ir
import torch

from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.fused_ops import define_fused_ops
from qforge.core.graph import name_of, shape_of
from qforge.core.inference import is_known, is_static
from qforge.core.origins import describe
from qforge.engine.ops import kernel_for, supported_ops
from qforge.engine.ops.registry import TORCH_TYPES, Kernel
from qforge.frontend import ModelSettings, canonicalize
from qforge.frontend.calls import inline_calls
from qforge.frontend.interface import fix_input_shapes
from qforge.frontend.loading import read_model
from qforge.frontend.passes import as_configured, rewrite
from qforge.frontend.structure import flatten
from qforge.models.libraries import quiet_exporter


def load_model(path: Path, settings: ModelSettings, *, fenced: bool = False) -> ir.Model:
    """The canonical graph of a float model. If `fenced`, `restore_calls` can put each custom op back."""
    model = read_model(path)
    if not any(map(_is_custom, model.graph.all_nodes())):
        return canonicalize(model, settings)

    model = flatten(model)
    bodies = _trace_in_order(as_configured(model, settings))
    # Done now, since later it would drop the shapes that are set below.
    fix_input_shapes(model.graph, settings.input_shapes)
    for node in model.graph:
        if node.name in bodies:
            _take_shapes(node, bodies[node.name])
    model = canonicalize(model, settings)
    inline_calls(
        model, {node: bodies[node.name] for node in model.graph if node.name in bodies}, fenced=fenced
    )
    define_fused_ops(model)
    return model


def _is_custom(node: ir.Node) -> bool:
    return not is_known(node) and f"{node.domain}::{node.op_type}".removeprefix("::") in supported_ops()


def _trace_in_order(model: ir.Model) -> dict[str, ir.Model]:
    """Traces one op at a time, since its output shapes decide the input shapes of the next."""
    for node in filter(_is_custom, model.graph):
        for value in node.outputs:
            value.shape = None
    bodies: dict[str, ir.Model] = {}
    traces: dict[str, ir.Model] = {}
    while True:
        rewrite(model, optimize=False)
        waiting = [node for node in filter(_is_custom, model.graph) if node.name not in bodies]
        ready = [node for node in waiting if all(is_static(value) for value in node.inputs if value)]
        if not ready:
            return bodies
        for node in ready:
            if (key := _signature(node)) not in traces:
                traces[key] = _trace(node)
            bodies[name_of(node)] = traces[key]
            _take_shapes(node, traces[key])


def _signature(node: ir.Node) -> str:
    attributes = [ir.serde.serialize_attribute(each).SerializeToString() for each in node.attributes.values()]
    inputs = [value and (value.dtype, shape_of(value)) for value in node.inputs]
    return repr((node.domain, node.op_type, attributes, inputs, len(node.outputs)))


def _take_shapes(node: ir.Node, body: ir.Model) -> None:
    for value, result in zip(node.outputs, body.graph.outputs, strict=True):
        value.type, value.shape = result.type, result.shape


class _Call(torch.nn.Module):
    def __init__(self, kernel: Kernel, given: list[bool]) -> None:
        super().__init__()
        self._kernel, self._given = kernel, given

    def forward(self, *tensors: torch.Tensor) -> object:
        remaining = iter(tensors)
        return self._kernel(*(next(remaining) if given else None for given in self._given))


def _trace(node: ir.Node) -> ir.Model:
    events.note(f"Tracing the torch function of {describe(node)}.")
    call = _Call(kernel_for(node), [value is not None for value in node.inputs]).eval()
    examples = tuple(
        torch.ones(shape_of(value), dtype=TORCH_TYPES[value.dtype])
        for value in node.inputs
        if value and value.dtype
    )
    try:
        with quiet_exporter():
            exported = torch.onnx.export(call, examples, dynamo=True, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise UserError(
            f"The torch function of {describe(node)} cannot be traced to ONNX: {cause}"
        ) from error
    assert exported is not None
    body = canonicalize(ir.from_proto(exported.model_proto))
    if len(body.graph.outputs) != len(node.outputs):
        raise UserError(
            f"The torch function of {describe(node)} gives {len(body.graph.outputs)} distinct tensors, "
            f"but the node has {len(node.outputs)} outputs."
        )
    return body
