"""Decides which tensors are quantized, which share a grid, and their types. Scales come later."""

from collections import defaultdict
from dataclasses import dataclass, field

import onnx_ir as ir

from qforge.config.schema import QuantConfig
from qforge.core.errors import UserError
from qforge.core.graph import has_weights, name_of, npu_nodes, on_cpu, shape_of
from qforge.core.messages import require_known
from qforge.core.op_traits import ABSORBS_CLAMP, CLAMPS, SHARES_GRID
from qforge.core.operands import data_inputs, is_float, sole_reader
from qforge.core.plan import Edge, Grid, IntType, QuantPlan
from qforge.core.scheme import Scheme
from qforge.core.walking import leaders
from qforge.quant.precision import FP32, Precision, choose_precision


@dataclass
class Annotation:
    plan: QuantPlan = field(default_factory=QuantPlan)
    """The plan without its weights, and with every scale at 1 until it is calibrated."""
    sources: dict[str, list[ir.Value]] = field(default_factory=dict)
    """For each group, the tensors and constants whose values its range must cover."""
    weight_types: dict[ir.Node, IntType] = field(default_factory=dict)
    calibrated: bool = False
    """Whether calibration has set the scales."""


def annotate(graph: ir.Graph, settings: QuantConfig, scheme: Scheme) -> Annotation:
    precision = choose_precision(graph, settings, scheme)
    fused = set() if settings.disable_quant_optimization else _fused_tensors(precision)
    annotation = Annotation()
    plan = annotation.plan

    def group(name: str, dtype: IntType, sources: list[ir.Value]) -> str:
        plan.groups[name] = Grid(dtype)
        annotation.sources[name] = sources
        return name

    for node, wanted in precision.items():
        result = node.outputs[0]
        if scheme.stays_unrounded and wanted.input != FP32 and scheme.stays_unrounded(result):
            group(name_of(result), wanted.input, [result])
            fused.add(result)

    for members in _sharing_classes(graph, settings.state_pairs):
        dtype = _class_type(members, precision, fused, default=IntType(settings.activation_bits, False))
        if scheme.one_type_an_op:
            dtype = _computed_type(members, dtype, precision, fused, scheme)
        if dtype != FP32 and members[0] not in fused:
            name = group(name_of(members[0]), dtype, _sources(members))
            plan.tensors.update({name_of(member): name for member in members})

    for node, wanted in precision.items():
        if has_weights(node) and wanted.weight != FP32:
            annotation.weight_types[node] = wanted.weight
        runs_in = (_result_type(node, plan, fused) if scheme.one_type_an_op else None) or wanted.input
        for index, value in data_inputs(node).items():
            edge, tensor = Edge(name_of(node), index), name_of(value)
            is_wide_factor = (node.op_type, index) == ("MatMul", 1) and runs_in.bits > 8
            reads = scheme.wide_factor if scheme.wide_factor and is_wide_factor else runs_in
            if _shares(node):
                if shared := plan.tensors.get(name_of(node.outputs[0])):
                    plan.edges[edge] = shared
            elif value not in fused and reads != FP32:
                written = plan.tensor_grid(tensor)
                if written and written.dtype == reads:
                    plan.edges[edge] = plan.tensors[tensor]
                else:
                    plan.edges[edge] = group(f"{tensor} as {reads}", reads, [value])
    return annotation


def _shares(node: ir.Node | None) -> bool:
    return node is not None and node.op_type in SHARES_GRID and is_float(node.outputs[0]) and not on_cpu(node)


def _fused_tensors(precision: dict[ir.Node, Precision]) -> set[ir.Value]:
    """The tensors between a layer and its Relu or Clip, which the hardware never writes."""
    return {
        node.outputs[0]
        for node, wanted in precision.items()
        if node.op_type in ABSORBS_CLAMP
        and (clamp := sole_reader(node.outputs[0])) in precision
        and clamp is not None
        and clamp.op_type in CLAMPS
        and all(bound is None or bound.const_value is not None for bound in clamp.inputs[1:])
        and (wanted.input == FP32) == (precision[clamp].input == FP32)
    }


def _sharing_classes(graph: ir.Graph, state_pairs: dict[str, str]) -> list[list[ir.Value]]:
    """The sets of tensors that must share a grid. Cycles and the order of the links do not matter."""
    nodes = npu_nodes(graph)
    tensors = [v for v in (*graph.inputs, *(out for node in nodes for out in node.outputs)) if is_float(v)]
    links = [[*data_inputs(node).values(), *node.outputs] for node in nodes if _shares(node)]
    links += state_links(graph, state_pairs)
    floats, classes = set(tensors), defaultdict(list)
    leader_of = leaders(tensors, ([value for value in link if value in floats] for link in links))
    for value in tensors:
        classes[leader_of[value]].append(value)
    return list(classes.values())


def state_links(graph: ir.Graph, state_pairs: dict[str, str]) -> list[list[ir.Value]]:
    """Each state output with the input that it feeds."""
    outputs, inputs = ({name_of(value): value for value in side} for side in (graph.outputs, graph.inputs))
    for output, fed in state_pairs.items():
        for name, side, known in ((output, "output", outputs), (fed, "input", inputs)):
            require_known(name, known, f"quant.state_pairs: the model has no {side}")
        if shape_of(outputs[output]) != shape_of(inputs[fed]):
            raise UserError(
                f"quant.state_pairs: {output!r} has shape {list(shape_of(outputs[output]))},"
                f" but {fed!r} takes {list(shape_of(inputs[fed]))}."
            )
    return [[outputs[output], inputs[fed]] for output, fed in state_pairs.items()]


def _class_type(
    members: list[ir.Value], precision: dict[ir.Node, Precision], fused: set[ir.Value], default: IntType
) -> IntType:
    """The output type set for a producer, else the widest that a reader needs, else the producer's."""
    producers = _producers(members, fused)
    readers = [
        use.node
        for member in members
        for use in member.uses()
        if use.node in precision and use.idx in data_inputs(use.node)
    ]
    choices = (
        [dtype for node in producers if (dtype := precision[node].output)],
        [precision[node].input for node in readers if not _shares(node) or precision[node].insists],
        [
            dtype if dtype == FP32 else IntType(dtype.bits, dtype.signed and node.op_type != "MatMul")
            for node in producers
            if (dtype := precision[node].input)
        ],
        [default] if readers else [FP32],
    )
    return _widest(next(filter(None, choices)))


def _computed_type(
    members: list[ir.Value],
    needed: IntType,
    precision: dict[ir.Node, Precision],
    fused: set[ir.Value],
    scheme: Scheme,
) -> IntType:
    """The type in which a class's producers run, where an op has only one.

    A producer widens for its readers, and then converts its own inputs, so the width spreads no further.
    One whose type the user set keeps it, and its readers convert.
    """
    computing = [node for node in _producers(members, fused) if not _shares(node) and data_inputs(node)]
    types = [precision[node].input for node in computing]
    if not any(precision[node].pinned & {"input", "output"} == {"input"} for node in computing):
        types.append(needed)
    dtype, op_types = _widest(types), {node.op_type for node in computing}
    if op_types & scheme.wide_ops:
        return IntType(max(scheme.activation_bits), dtype.signed)
    if op_types & scheme.narrow_ops:
        return IntType(min(dtype.bits, 8), dtype.signed)
    weights = [precision[node].weight.bits for node in computing if has_weights(node)]
    return IntType(max([dtype.bits, *weights]), dtype.signed)


def _result_type(node: ir.Node, plan: QuantPlan, fused: set[ir.Value]) -> IntType | None:
    clamp = sole_reader(node.outputs[0]) if node.outputs[0] in fused else None
    grid = plan.tensor_grid((clamp or node).outputs[0].name or "")
    return grid.dtype if grid else None


def _producers(members: list[ir.Value], fused: set[ir.Value]) -> list[ir.Node]:
    """With a fused clamp comes the node that absorbs it."""
    nodes = [node for member in members if (node := member.producer()) is not None]
    return nodes + [before for node in nodes for v in node.inputs if v in fused and (before := v.producer())]


def _widest(types: list[IntType]) -> IntType:
    return max(types, key=lambda dtype: (dtype.bits, not dtype.signed))


def _sources(members: list[ir.Value]) -> list[ir.Value]:
    """Where a class's values come from: its computed members, and the constants joined to them."""
    sources = []
    for member in members:
        node = member.producer()
        if node is not None and _shares(node):
            constants = [value for value in data_inputs(node).values() if value.const_value is not None]
            # A Pad brings its fill value in, and cubic interpolation overshoots.
            sources += [*constants, member] if node.op_type in ("Pad", "Resize") else constants
        else:
            sources.append(member)
    return sources
