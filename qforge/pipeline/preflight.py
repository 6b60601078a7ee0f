"""The checks of a model and its config that can be made before any data is read."""

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from qforge import lowering
from qforge.analysis.node_types import check_types
from qforge.analysis.user_metric import UserMetric, load_metric
from qforge.config.inputs import input_processor, output_processor
from qforge.config.schema import BuildConfig, ModelType, PrecisionAnalysisMode
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec, input_specs, name_of, npu_nodes
from qforge.core.messages import counted
from qforge.core.plan import Grid, IntType, QuantPlan
from qforge.core.scheme import Integers, Scheme
from qforge.core.user_code import import_users_module
from qforge.engine import ops
from qforge.lowering.compiler import check_compiler_settings
from qforge.lowering.hardware import Hardware
from qforge.lowering.processors import check_processor_names, input_chain, output_chain
from qforge.models import resolve_model
from qforge.pipeline.loading import Loaded, load_input
from qforge.pipeline.saved_build import RESTARTS, load_build, with_saved_preprocessing
from qforge.pipeline.unused import warn_about_unused_settings
from qforge.quant.annotate import state_links
from qforge.quant.auto.goal import read_goal
from qforge.quant.equalize.added_nodes import before_graph_passes
from qforge.quant.method import check_methods
from qforge.quant.placement import place_types
from qforge.targets import select_target
from qforge.targets.generic.c import wants_c
from qforge.targets.target import Target
from qforge.tasks import check_task_name


@dataclass(frozen=True)
class Prepared:
    config: BuildConfig
    """The config, completed from the model or from the saved build."""
    target: Target
    loaded: Loaded
    metric: UserMetric | None
    hardware: Hardware | None
    """What our own program is scheduled for; None if the build has none."""


def prepare(config: BuildConfig) -> Prepared:
    config = with_saved_preprocessing(resolve_model(config))
    _import_plugins(config)
    check_task_name(config.eval.task)
    metric = load_metric(config.eval.metric) if config.eval.metric else None
    target = select_target(config)
    if config.quant.enable_auto and config.model_type == ModelType.ONNX:
        if target.scheme.dictates_types and target.scheme.integers != Integers.LAYER_INPUTS:
            raise UserError(
                f"quant=auto: {target.scheme.name} has no mix of types to choose. Use quant=solve."
            )
        read_goal(config.quant, target.scheme, has_metric=metric is not None)
    saved, earlier = load_build(config) if config.model_type in RESTARTS else (None, None)
    warn_about_unused_settings(config, earlier, has_program=target.hardware is not None)
    loaded = saved or load_input(config, target)
    model = loaded.model
    if loaded.plan:
        _refuse_foreign_types(config, loaded.plan, target.scheme)
    hardware = _hardware_to_lower_for(config, model, target)
    _refuse_unsupported(config, model, target, lowered=hardware is not None)
    _check_processors(config, model)
    check_compiler_settings(config, model)
    if loaded.plan:
        state_links(model.graph, config.quant.state_pairs)
    else:
        settings = before_graph_passes(config.quant)
        annotation = place_types(model.graph, settings, target.scheme)
        if config.quant.check and not target.scheme.dictates_types:
            check_types(model.graph, annotation.plan, settings, target.scheme, annotation.weight_types)
    return Prepared(config, target, loaded, metric, hardware)


def _hardware_to_lower_for(config: BuildConfig, model: ir.Model, target: Target) -> Hardware | None:
    """None if there is to be no program. A vendor's compiler may still take ops that we cannot lower."""
    quant, name = config.quant, target.scheme.name
    simulates = quant.precision_analysis and quant.precision_analysis_mode == PrecisionAnalysisMode.NPUBackend
    is_needed = wants_c(config) or simulates
    if target.hardware is None and is_needed:
        raise UserError(f"{name} has no integer program, which compiler.emit_c and the NPUBackend mode need.")
    reason = next(filter(None, map(lowering.why_unsupported, npu_nodes(model.graph))), None)
    if reason and target.hardware and not (is_needed or target.needs_program):
        events.note(f"There will be no .qfx, with its processors and its latency estimate: {reason}.")
        return None
    return target.hardware


def _refuse_foreign_types(config: BuildConfig, plan: QuantPlan, scheme: Scheme) -> None:
    if (plan.datapath, bool(plan.half_tensors)) != (scheme.datapath, scheme.computes_in_half):
        raise UserError(
            f"{config.input} was quantized for another arithmetic than that of {scheme.name}. "
            "Give the float model, with model_type ONNX."
        )
    for kind, offered, found in (
        ("activations", scheme.activation_bits, plan.groups),
        ("weights", scheme.weight_bits, plan.weights),
    ):
        for name, rounded in found.items():
            if rounded.dtype.bits not in offered:
                raise UserError(
                    f"{config.input} has {rounded.dtype} {kind} at {name!r}, "
                    f"but {scheme.name} has only {', '.join(map(str, offered))} bits."
                )


def _import_plugins(config: BuildConfig) -> None:
    for module in config.plugins:
        import_users_module("plugins", module)
    check_methods(config.quant)


def _refuse_unsupported(config: BuildConfig, model: ir.Model, target: Target, *, lowered: bool) -> None:
    on_target = target.unsupported(model)
    found = defaultdict(list)
    for node in npu_nodes(model.graph):
        if (
            reason := ops.why_unsupported(node)
            or (lowered and lowering.why_unsupported(node))
            or on_target.get(name_of(node))
        ):
            found[node.op_type, reason].append(repr(node.name))
    if found:
        lines = [f"  {op_type} ({', '.join(names)}): {reason}" for (op_type, reason), names in found.items()]
        count = sum(map(len, found.values()))
        raise UserError("\n".join([f"{config.input} has {counted(count, 'unsupported node')}:", *lines]))
    if not npu_nodes(model.graph) or not model.graph.inputs:
        raise UserError(
            f"{config.input} has nothing to quantize: no op that an NPU runs depends on an input."
        )


def _check_processors(config: BuildConfig, model: ir.Model) -> None:
    graph = model.graph
    check_processor_names(config, [name_of(v) for v in graph.inputs], [name_of(v) for v in graph.outputs])
    for spec in input_specs(model):
        input_chain(input_processor(config, spec.name), spec)
    for output in graph.outputs:
        if output.shape is not None and output.shape.is_static():
            spec = TensorSpec.of(output)
            output_chain(output_processor(config, spec.name), spec, Grid(IntType(8, signed=False)))
