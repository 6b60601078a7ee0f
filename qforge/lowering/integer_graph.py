"""Applying the rules node by node, then writing the expressions out as a program."""

from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from qforge.config.inputs import TensorSettings, input_processor, output_processor
from qforge.core.editing import is_read
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec, constant_of, made_on_cpu, name_of, npu_nodes, shape_of
from qforge.core.plan import Grid, QuantPlan
from qforge.lowering.fixed_point import Result, in_half, on_grid, real, reshaped
from qforge.lowering.host import host_inputs, host_model, host_output_spec
from qforge.lowering.primitives import Value, constant, emit, upstream
from qforge.lowering.processors import input_chain, output_chain
from qforge.lowering.rules import RULES, Site, why_unsupported
from qforge.runtime.program import HostPart, Op, Port, Program


def lower(model: ir.Model, plan: QuantPlan, config: TensorSettings | None = None) -> Program:
    """The integer graph. With a config, its input and output processors are compiled in."""
    graph = model.graph
    nodes = npu_nodes(graph)
    refusals = [f"  {node.name} ({node.op_type}): {why}" for node in nodes if (why := why_unsupported(node))]
    if refusals:
        raise UserError("\n".join(["These nodes cannot be compiled:", *refusals]))

    lowering = _Lowering(plan)
    feeds = {value: lowering.add_input(value) for value in graph.inputs}
    for node in nodes:
        lowering.add_node(node)
    from_host = list(filter(made_on_cpu, graph.outputs))
    to_host = host_inputs(graph) if from_host else []
    results = {v: real(lowering.read(v, None)) for v in (*graph.outputs, *to_host) if v not in from_host}

    values = upstream([*feeds.values(), *results.values()])
    names = lowering.name(values)

    def input_port(value: ir.Value) -> Port:
        spec = TensorSpec.of(value)
        return Port(
            spec,
            names[feeds[value]],
            input_chain(input_processor(config, spec.name), spec) if config else None,
        )

    def output_port(value: ir.Value) -> Port:
        spec = host_output_spec(value) if value in from_host else TensorSpec.of(value)
        grid = plan.tensor_grid(spec.name)
        chain = output_chain(output_processor(config, spec.name), spec, grid) if config else None
        return Port(spec, None if value in from_host else names[results[value]], chain)

    host = None
    if from_host:
        sources = {name_of(value): names[results[value]] for value in to_host}
        host = HostPart(host_model(model, from_host), sources)
    return Program(
        inputs=[input_port(value) for value in graph.inputs],
        outputs=[output_port(value) for value in graph.outputs],
        tensors={names[value]: value.tensor for value in values},
        constants={names[value]: value.data for value in values if value.data is not None},
        ops=[
            Op(
                v.kind,
                tuple(names[each] for each in v.inputs),
                names[v],
                v.attributes,
                lowering.nodes.get(v, ""),
            )
            for v in values
            if v.kind is not None
        ],
        layer_outputs=[names[value] for value in values if value.kind and value in lowering.onnx_names],
        host=host,
    )


class _Lowering:
    """Holds the expression for each ONNX tensor.

    What no output needs is never written out, such as the float form of an accumulator that a Relu reads
    directly.
    """

    def __init__(self, plan: QuantPlan) -> None:
        self.plan = plan
        self.onnx_names: dict[Value, str] = {}
        self.nodes: dict[Value, str] = {}
        self._unrounded: dict[ir.Value, Result] = {}
        self._forms: dict[tuple[ir.Value, Grid | None], Value] = {}

    def add_input(self, tensor: ir.Value) -> Value:
        spec = TensorSpec.of(tensor)
        feed = Value(spec.shape, spec.dtype)
        self._store(tensor, feed, "")
        return feed

    def add_node(self, node: ir.Node) -> None:
        results = RULES[node.op_type].lower(Site(node, self.plan, self.read, self.unrounded))
        results = results if isinstance(results, Sequence) else [results]
        for tensor, result in zip(node.outputs, results, strict=False):
            if is_read(tensor):
                self._store(tensor, reshaped(result, shape_of(tensor)), name_of(node))

    def unrounded(self, tensor: ir.Value) -> Result:
        if tensor not in self._unrounded:
            data = constant_of(tensor)
            assert data is not None, f"{tensor.name} is read before it is written"
            self._unrounded[tensor] = constant(data)
        return self._unrounded[tensor]

    def read(self, tensor: ir.Value, grid: Grid | None) -> Value:
        if (tensor, grid) not in self._forms:
            self._forms[tensor, grid] = on_grid(self.unrounded(tensor), grid)
        return self._forms[tensor, grid]

    def name(self, values: Iterable[Value]) -> dict[Value, str]:
        """The ONNX name where there is one; else the node's name and a number."""
        names = dict(self.onnx_names)
        taken = set(names.values())
        counts: Counter[str] = Counter()
        for value in values:
            stem = self.nodes.get(value, "")
            while value not in names:
                counts[stem] += 1
                if (name := f"{stem}#{counts[stem]}") not in taken:
                    names[value] = name
        return names

    def _store(self, tensor: ir.Value, result: Result, node: str) -> None:
        grid = self.plan.tensor_grid(name_of(tensor))
        if name_of(tensor) in self.plan.half_tensors:
            result = in_half(result)
        stored = on_grid(result, grid)
        if stored in self.onnx_names:  # the node changes nothing, but its output has a name of its own
            stored = emit("view", [stored], stored.shape, stored.dtype, stored.grid)
        self.onnx_names[stored] = name_of(tensor)
        self.nodes |= dict.fromkeys(upstream([stored], stop=self.nodes), node)
        self._unrounded[tensor] = stored if grid or isinstance(result, Value) else result
        self._forms[tensor, None] = stored
