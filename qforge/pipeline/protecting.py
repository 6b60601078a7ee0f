"""Protection in a build: moves the decoding to the CPU, and reports everything that protection did."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from qforge.config.schema import BuildConfig, ModelType, QuantConfig
from qforge.core import events
from qforge.core.graph import move_to_cpu, name_of, npu_nodes, on_cpu, shape_of
from qforge.core.plan import QuantPlan
from qforge.core.rewriting import apply_rules
from qforge.core.scheme import Scheme
from qforge.lowering import why_unsupported
from qforge.lowering.settings import batch_limit
from qforge.quant.auto.search import Outcome
from qforge.quant.equalize.added_nodes import before_graph_passes, is_added
from qforge.quant.placement import place_types, wanted_precision
from qforge.quant.precision import FP32
from qforge.quant.protection.decoding import float_decoding, wide_decoding
from qforge.quant.protection.magnitudes import magnitude_as_one_op, squared_pair
from qforge.quant.protection.meanings import embeddings
from qforge.quant.protection.structure import DECODING, USUAL_BITS, structural_needs, widens
from qforge.quant.tables import scaling_rows
from qforge.quant.weights import round_to_nearest, settle_bias
from qforge.targets.generic.c import wants_c
from qforge.targets.target import Target


def protected(model: ir.Model, config: BuildConfig, scheme: Scheme) -> ir.Model:
    """An equivalent graph in the form that quantizes best. It is a copy if anything had to change."""
    settings = config.quant
    if not settings.protect or settings.activation_bits < USUAL_BITS:
        return model
    # The user's entries may name the nodes that this would replace.
    if not (scheme.dictates_types or settings.layer_configs) and any(map(squared_pair, model.graph)):
        model = model.clone()
        apply_rules(model, [magnitude_as_one_op])
    has_narrow_weights = settings.weight_bits <= USUAL_BITS and not settings.highest_mix_precision
    if widens(settings, scheme) and has_narrow_weights and (lookups := embeddings(model.graph)):
        model = model.clone()
        apply_rules(model, [scaling_rows(set(map(name_of, lookups)))])
    return _with_decoding_on_cpu(model, config, scheme)


def _with_decoding_on_cpu(model: ir.Model, config: BuildConfig, scheme: Scheme) -> ir.Model:
    settings = config.quant
    has_float = scheme.computes_in_half or (scheme.float_ops is None and not scheme.dictates_types)
    must_stay_whole = (  # none of these works with a CPU tail
        batch_limit(config.compiler) > 1
        or wants_c(config)
        or config.output_processors
        or any(processor.src_extra_shapes for processor in config.input_processors)
    )
    nodes = float_decoding(model.graph, settings.state_pairs)
    if max(scheme.activation_bits) <= USUAL_BITS and not scheme.dictates_types:
        nodes += wide_decoding(model.graph, settings.state_pairs)
    if has_float or must_stay_whole or not nodes:
        return model
    with events.muted():  # the preflight has already warned about the user's entries
        precision = wanted_precision(model.graph, before_graph_passes(settings), scheme)
    if any(precision[node].pinned for node in nodes):
        return model
    moved, names = model.clone(), set(map(name_of, nodes))
    move_to_cpu(moved.graph, {node for node in moved.graph if node.name in names})
    return moved


def account(
    unprotected: ir.Model, model: ir.Model, outcome: Outcome, settings: QuantConfig, target: Target
) -> dict[str, Any]:
    """What was widened or moved and why, and the latency without it. Empty if nothing was."""
    scheme = target.scheme
    with events.muted():
        is_another = any(on_cpu(node) or is_added(node) for node in model.graph)
        unprotected = target.adapt(unprotected) if is_another else model
    given = {node.name for node in unprotected.graph if on_cpu(node)}
    moved = [name_of(node) for node in model.graph if on_cpu(node) and node.name not in given]
    changes = {("the CPU", DECODING): moved, **_by_structure(model.graph, settings, scheme)}
    wider = "FP16" if scheme.computes_in_half else "wider types"
    changes[wider, "what was measured to lose the most"] = outcome.widened
    split = [name_of(node) for node in model.graph if is_added(node) and node.op_type == "Conv"]
    changes["layers of their own", "channels of very different sizes"] = split
    listed = [
        {"form": form, "reason": reason, "nodes": nodes} for (form, reason), nodes in changes.items() if nodes
    ]
    if not (listed and scheme.latency_ms) or any(map(why_unsupported, npu_nodes(unprotected.graph))):
        return {"changes": listed} if listed else {}
    uniform = _uniform_plan(unprotected, outcome.plan, before_graph_passes(settings), scheme)
    return {"changes": listed, "unprotected_latency_ms": scheme.latency_ms(unprotected, uniform)}


def _by_structure(graph: ir.Graph, settings: QuantConfig, scheme: Scheme) -> dict[tuple[str, str], list[str]]:
    """The protected nodes, by the form that they got and the reason. Those the user set are left out."""
    needs, changes = structural_needs(graph, settings, scheme), defaultdict(list)
    precision = wanted_precision(graph, settings, scheme) if needs else {}
    for need in needs:
        for node in need.nodes:
            wanted = precision[node]
            bits = max(wanted.input.bits, wanted.output.bits if wanted.output else 0)
            if "input" not in wanted.pinned and bits > USUAL_BITS:
                changes["float" if wanted.input == FP32 else f"{bits} bits", need.reason].append(
                    name_of(node)
                )
    return {key: list(dict.fromkeys(names)) for key, names in changes.items()}


def widths_are_the_users(config: BuildConfig) -> bool:
    """Whether the user chose the widths, as for a baseline. A broken verdict is then not an error."""
    settings, auto = config.quant, config.quant.auto
    types = [
        t for e in settings.layer_configs for t in (e.data_type, e.output_data_type, e.weight_data_type) if t
    ]
    return (
        config.model_type != ModelType.ONNX
        or not settings.protect
        or (settings.weight_bits, settings.activation_bits) != (USUAL_BITS, USUAL_BITS)
        or any(dtype != "FP32" for dtype in types)
        or (settings.enable_auto and {auto.max_size_mb, auto.max_latency_ms, auto.max_wide_macs} != {None})
    )


def _uniform_plan(model: ir.Model, protected: QuantPlan, settings: QuantConfig, scheme: Scheme) -> QuantPlan:
    """A plan with the types of `quant.protect=false`. Its scales are arbitrary: latency ignores them."""
    annotation = place_types(model.graph, replace(settings, protect=False), scheme)
    plan = annotation.plan
    for name, grid in plan.groups.items():  # but a zero point other than 0 can cost a subtraction
        has_zero_point = not grid.dtype.signed and bool((protected.tensor_grid(name) or grid).zero_point)
        plan.groups[name] = replace(grid, scale=1 / grid.dtype.qmax, zero_point=int(has_zero_point))
    for node, dtype in annotation.weight_types.items():
        layer = protected.weights.get(name_of(node))
        if layer is None or (layer.dtype, layer.codes.shape) != (dtype, shape_of(node.inputs[1])):
            layer = round_to_nearest(node, dtype, QuantPlan(), settings)
        plan.weights[name_of(node)] = settle_bias(node, replace(layer, bias=0 * layer.bias), plan, settings)
    return plan
