"""From the canonical graph to the frozen GraphDef that gxnpuc imports."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from qforge.core.editing import is_read
from qforge.core.graph import name_of, npu_nodes, npu_outputs, on_cpu, shape_of
from qforge.core.plan import QuantPlan
from qforge.targets.gx import arithmetic, movement, windows
from qforge.targets.gx.cores import Core, LimitBroken
from qforge.targets.gx.emitter import Emitter
from qforge.targets.gx.graphdef import Tensor
from qforge.targets.gx.translation import Held, Kernel, Translate, Translation, channels_last, plain

RULES: dict[str, Translate] = {**arithmetic.RULES, **movement.RULES, **windows.RULES}


@dataclass(frozen=True)
class Frozen:
    proto: Any
    inputs: dict[str, Held]
    """By ONNX name, as are `outputs`."""
    outputs: dict[str, Held]
    tensors: dict[str, str]
    """For each TensorFlow node that computes an ONNX tensor, that tensor's name."""
    kernels: dict[str, Kernel]
    failures: dict[ir.Node, str]
    """The limit that each node breaks. With any, `proto` is of no use."""


def freeze(
    graph: ir.Graph,
    core: Core,
    plan: QuantPlan | None = None,
    state_pairs: Mapping[str, str] | None = None,
    divides_first: Collection[ir.Node] = (),
) -> Frozen:
    """Without a plan this serves as the check of the limits, so that check always matches the export."""
    emit, failures = Emitter(core), {}
    to = Translation(emit, plan or QuantPlan(), divides_first)
    names = {value: emit.reserve(name_of(value)) for value in (*graph.inputs, *npu_outputs(graph))}
    for value in graph.inputs:
        rank = len(shape_of(value))
        order = channels_last(rank) if _is_image(value) else plain(rank)
        to.held[value] = Held(
            emit.placeholder(names[value], [shape_of(value)[axis] for axis in order]), order
        )
    for node in npu_nodes(graph):
        emit.scope = name_of(node)
        try:
            results = _translate(to, node)
        except LimitBroken as broken:
            failures[node] = f"on {core.name}, {broken}"
            shapes = [shape_of(value) if value.shape is not None else () for value in node.outputs]
            results = [Held(Tensor("", shape), plain(len(shape))) for shape in shapes]
        to.held.update(zip(node.outputs, results, strict=False))
    inputs, outputs = {name_of(value): to.held[value] for value in graph.inputs}, {}
    for value in npu_outputs(graph):
        fed = inputs.get((state_pairs or {}).get(name_of(value), ""))
        held, emit.scope = to.held[value], name_of(value)
        order = fed.order if fed and len(fed.order) == len(held.order) else held.order
        x = emit.transpose(held.tensor, [held.order.index(axis) for axis in order])
        outputs[name_of(value)] = Held(emit.add("Identity", [x], x.shape, names[value]), order)
    live = _prune(emit.proto, [held.tensor.name for held in outputs.values()])
    named = [*((name_of(value), held) for value, held in reversed(to.held.items())), *outputs.items()]
    return Frozen(
        emit.proto,
        {name: held for name, held in inputs.items() if held.tensor.name in live},
        outputs,
        {emit.source_of(held.tensor).name: name for name, held in named},
        {name: kernel for name, kernel in to.kernels.items() if name in live},
        failures,
    )


def _translate(to: Translation, node: ir.Node) -> list[Held]:
    if node.op_type not in RULES:
        raise LimitBroken("listed-op")
    if any(value.dtype != ir.DataType.FLOAT for value in node.outputs if is_read(value)):
        raise LimitBroken("float-data")
    result = RULES[node.op_type](to, node)
    results = result if isinstance(result, list) else [result]
    if any(map(is_read, node.outputs[len(results) :])):
        raise LimitBroken("listed-op", "only its first output can be computed")
    return results


def _is_image(start: ir.Value) -> bool:
    """Whether a convolution or pool reads it, with nothing between that gives its axes another meaning."""
    frontier, seen = [start], set[ir.Node]()
    while frontier:
        for node in set(frontier.pop().consumers()) - seen:
            seen.add(node)
            if on_cpu(node):
                continue
            if node.op_type in windows.RULES:
                return len(shape_of(start)) > 2
            if node.op_type not in ("Reshape", "Transpose", "FullyConnected", "MatMul"):
                frontier += [v for v in node.outputs if v.shape and len(v.shape) == len(shape_of(start))]
    return False


def _prune(proto: Any, outputs: list[str]) -> set[str]:
    """Drops what no output needs, such as the transposes that reordered weights made needless."""
    live = set(outputs)
    for index in reversed(range(len(proto.node))):
        if proto.node[index].name in live:
            live.update(proto.node[index].input)
        else:
            del proto.node[index]
    return live
