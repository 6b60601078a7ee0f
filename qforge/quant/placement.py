"""Places types for any target, including those whose hardware dictates types or computes in FP16."""

from dataclasses import replace

import onnx_ir as ir

from qforge.config.schema import QuantConfig
from qforge.core import events
from qforge.core.graph import has_weights, name_of, npu_nodes
from qforge.core.op_traits import NORMS
from qforge.core.operands import data_inputs, is_float
from qforge.core.plan import Edge, Grid, IntType
from qforge.core.scheme import Integers, Scheme
from qforge.frontend.calls import inside_call
from qforge.quant.annotate import Annotation, annotate, state_links
from qforge.quant.precision import FP32, Precision, choose_precision

_WIDENING_KEYS = ("highest_mix_precision", "transformer_opt_level", "end_layer_bits")


def place_types(graph: ir.Graph, settings: QuantConfig, scheme: Scheme) -> Annotation:
    if not scheme.dictates_types:
        annotation = annotate(graph, settings, scheme)
    elif scheme.integers == Integers.EVERYWHERE:
        annotation = annotate(graph, *_within(settings, scheme))
        annotation.weight_types = _weight_types(_choose(graph, settings, scheme), settings, scheme)
    else:
        state_links(graph, settings.state_pairs)
        annotation = _annotate_in_half(graph, settings, scheme)
    annotation.plan.datapath = scheme.datapath
    return annotation


def _annotate_in_half(graph: ir.Graph, settings: QuantConfig, scheme: Scheme) -> Annotation:
    precision = _choose(graph, settings, scheme)
    annotation = Annotation(weight_types=_weight_types(precision, settings, scheme))
    plan = annotation.plan
    if scheme.integers == Integers.LAYER_INPUTS:
        for node in annotation.weight_types:
            [source], dtype = data_inputs(node).values(), precision[node].input
            group = plan.edges[Edge(name_of(node), 0)] = f"{source.name} as {dtype}"
            plan.groups[group], annotation.sources[group] = Grid(dtype), [source]
    nodes = npu_nodes(graph)
    written = (*graph.inputs, *(output for node in nodes for output in node.outputs))
    plan.half_tensors = {name_of(value) for value in written if is_float(value)}
    plan.half_edges = {edge for node in nodes for edge in _half_constants(node, annotation)}
    return annotation


def _half_constants(node: ir.Node, annotation: Annotation) -> set[Edge]:
    """The node's constants that are stored in FP16: operands, but not settings such as Resize's scales."""
    plan, name = annotation.plan, name_of(node)
    if node in annotation.weight_types:
        return set() if Edge(name, 0) in plan.edges else {Edge(name, 2)}  # a solver may add a bias
    operands = (
        dict(enumerate(node.inputs)) if has_weights(node) or node.op_type in NORMS else data_inputs(node)
    )
    return {
        Edge(name, index)
        for index, value in operands.items()
        if value is not None and is_float(value) and value.const_value is not None
    }


def wanted_precision(graph: ir.Graph, settings: QuantConfig, scheme: Scheme) -> dict[ir.Node, Precision]:
    """What each node is asked for, leaving aside what the hardware decides."""
    return choose_precision(
        graph, *(_within(settings, scheme) if scheme.dictates_types else (settings, scheme))
    )


def _choose(graph: ir.Graph, settings: QuantConfig, scheme: Scheme) -> dict[ir.Node, Precision]:
    precision = wanted_precision(graph, settings, scheme)
    _warn_of_overruled(settings, scheme, precision)
    return precision


def _within(settings: QuantConfig, scheme: Scheme) -> tuple[QuantConfig, Scheme]:
    """Resets the settings that the hardware overrules, and lifts the scheme's limits on them."""
    defaults = QuantConfig()
    settings = replace(settings, protect=False, **{key: getattr(defaults, key) for key in _WIDENING_KEYS})
    if scheme.weight_type:
        scheme = replace(scheme, weight_bits=Scheme.weight_bits, asymmetric_weights=True)
    if scheme.integers != Integers.LAYER_INPUTS and (scheme.activation_type or scheme.computes_in_half):
        dtype = scheme.activation_type or IntType(max(scheme.activation_bits), signed=True)
        entries = [replace(entry, data_type=None, output_data_type=None) for entry in settings.layer_configs]
        settings = replace(
            settings, activation_bits=dtype.bits, symmetric_activations=dtype.signed, layer_configs=entries
        )
    return settings, scheme


def _weight_types(
    precision: dict[ir.Node, Precision], settings: QuantConfig, scheme: Scheme
) -> dict[ir.Node, IntType]:
    """A layer that is asked for FP32 gets the float type that the chip has, if it has one."""
    types = {}
    for node, wanted in precision.items():
        asks_for_float = scheme.computes_in_half and FP32 in (wanted.input, wanted.weight)
        if not has_weights(node) or inside_call(node) or asks_for_float:
            continue
        dtype = scheme.weight_type(node) if scheme.weight_type else wanted.weight
        if "weight" in wanted.pinned and str(dtype) != str(wanted.weight):
            events.warn(f"quant.layer_configs: {scheme.name} gives {node.name!r} {dtype or 'float'} weights.")
        if dtype is not None and dtype != FP32:
            types[node] = dtype
    asked = settings.weight_bits
    if (
        scheme.weight_type
        and asked != QuantConfig().weight_bits
        and all(t.bits != asked for t in types.values())
    ):
        events.warn(f"quant.weight_bits has no effect: {scheme.name} gives no layer {asked}-bit weights.")
    return types


def _warn_of_overruled(settings: QuantConfig, scheme: Scheme, precision: dict[ir.Node, Precision]) -> None:
    defaults, (used, _) = QuantConfig(), _within(settings, scheme)
    keys = [
        key
        for key in (*_WIDENING_KEYS, "activation_bits", "symmetric_activations", "layer_configs")
        if getattr(settings, key) not in (getattr(defaults, key), getattr(used, key))
    ]
    keys += ["check"] * bool(settings.check)
    if "layer_configs" not in keys and any(
        "output" in wanted.pinned or (wanted.insists and not has_weights(node))
        for node, wanted in precision.items()
    ):
        keys.append("layer_configs")
    if keys:
        events.warn(
            f"{scheme.name} has its own types for activations, and overrules "
            f"{', '.join(f'quant.{key}' for key in keys)} there."
        )
