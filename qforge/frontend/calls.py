"""Replaces a custom op's call by the standard ops that it stands for, and puts it back for a vendor's file.

A call that must come back is fenced by a Cast on each input and output. No equaliser or grid reaches
through one, so the ops between the fences compute the same function to the end of the build.
"""

import base64
from collections import defaultdict

import onnx
import onnx_ir as ir

from qforge.core.editing import remove_dead_code
from qforge.core.graph import move_to_cpu, name_of, on_cpu
from qforge.core.naming import Namespace, all_nodes, all_values
from qforge.core.origins import record_origins

_CALLER = "qforge.call"  # on every node of the body: the call's name
_PORT = "qforge.call.port"  # on a fence: "input 0", "output 1"
_SAVED = "qforge.call.node"  # on the output fences: the call itself


def inside_call(node: ir.Node) -> bool:
    return _CALLER in node.metadata_props


def inline_calls(model: ir.Model, bodies: dict[ir.Node, ir.Model], *, fenced: bool) -> None:
    """Each body is canonical, and takes the inputs that its call does not leave out."""
    node_names, value_names = Namespace(all_nodes(model)), Namespace(all_values(model))
    for call, body in bodies.items():
        graph = body.clone().graph
        nodes, results, constants = list(graph), list(graph.outputs), list(graph.initializers.values())
        graph.outputs.clear()
        graph.initializers.clear()
        graph.remove(nodes)
        arguments = {index: value for index, value in enumerate(call.inputs) if value is not None}
        entries = [_fence(value, f"input {index}") for index, value in arguments.items()] if fenced else []
        exits = [_fence(value, f"output {index}") for index, value in enumerate(results)]
        actuals = [entry.outputs[0] for entry in entries] or arguments.values()
        for formal, actual in zip(graph.inputs, actuals, strict=True):
            for reader, index in list(formal.uses()):
                reader.replace_input_with(index, actual)
        nodes = [*entries, *nodes, *exits]

        for value in (*constants, *(output for node in nodes for output in node.outputs)):
            value.name = value_names.fresh(f"{call.name}/{value.name}")
        for value in constants:
            model.graph.register_initializer(value)
        for node in nodes:
            node.name = node_names.fresh(f"{call.name}/{node.op_type}")
            node.metadata_props.update({_CALLER: name_of(call)} if fenced else {})
        record_origins(nodes, [call])
        saved = base64.b64encode(ir.serde.serialize_node(call).SerializeToString()).decode()
        model.graph.insert_before(call, nodes)
        for old, fence in zip(call.outputs, exits, strict=True):
            if fenced:
                fence.metadata_props[_SAVED] = saved
            else:
                fence.op_type = "Identity"
                fence.attributes.clear()
            old.replace_all_uses_with(fence.outputs[0], replace_graph_outputs=True)
            fence.outputs[0].name = old.name
        if on_cpu(call):
            move_to_cpu(model.graph, nodes)
        model.graph.remove(call, safe=True)


def restore_calls(graph: ir.Graph) -> list[ir.Node]:
    """Undoes a fenced `inline_calls` in place, and returns the calls."""
    fences: dict[str, dict[str, ir.Node]] = defaultdict(dict)
    for node in filter(inside_call, graph):
        if port := node.metadata_props.get(_PORT):
            fences[node.metadata_props[_CALLER]][port] = node
    calls = [_restore(graph, ports) for ports in fences.values()]
    if calls:
        remove_dead_code(graph)
    return calls


def _restore(graph: ir.Graph, fences: dict[str, ir.Node]) -> ir.Node:
    first = fences["output 0"]
    saved = onnx.NodeProto.FromString(base64.b64decode(first.metadata_props[_SAVED]))
    inputs = [fences[f"input {index}"].inputs[0] if name else None for index, name in enumerate(saved.input)]
    call = ir.Node(
        saved.domain,
        saved.op_type,
        inputs,
        [ir.serde.deserialize_attribute(attribute) for attribute in saved.attribute],
        num_outputs=len(saved.output),
        name=saved.name,
        metadata_props={entry.key: entry.value for entry in saved.metadata_props},
    )
    graph.insert_before(first, call)
    graph.opset_imports.setdefault(call.domain, 1)
    for index, new in enumerate(call.outputs):
        old = fences[f"output {index}"].outputs[0]
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name = old.name
    return call


def _fence(value: ir.Value, port: str) -> ir.Node:
    assert value.dtype is not None
    result = ir.Value(name=port.replace(" ", "_"), type=value.type, shape=value.shape)
    return ir.node("Cast", [value], {"to": int(value.dtype)}, outputs=[result], metadata_props={_PORT: port})
