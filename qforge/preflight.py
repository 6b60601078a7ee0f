"""All that can be found wrong with a model and its config before any data is read."""

import importlib
from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from qforge import lowering
from qforge.config.schema import BuildConfig
from qforge.engine import ops
from qforge.errors import UserError
from qforge.frontend import load_model
from qforge.graph import TensorSpec, input_specs, name_of, npu_nodes
from qforge.lowering.processors import check_processor_names, input_chain, output_chain
from qforge.quant.annotate import annotate
from qforge.quant.layerwise.method import method_class
from qforge.quant.observers import observer_class
from qforge.quant.plan import Grid, IntType
from qforge.targets import Target, select_target


@dataclass(frozen=True)
class Prepared:
    target: Target
    model: ir.Model
    """Canonical, and rewritten to the target's limits."""


def prepare(config: BuildConfig) -> Prepared:
    _import_plugins(config)
    target = select_target(config)
    model = target.adapt(load_model(config))
    _refuse_unsupported(config, model, target)
    _check_processors(config, model)
    annotate(model.graph, config.quant, target.scheme)
    return Prepared(target, model)


def _import_plugins(config: BuildConfig) -> None:
    for module in config.plugins:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UserError(f"plugins: cannot import {module!r}: {error}.") from error
    observer_class(config.quant.calibration_method)
    for name in config.quant.extra_methods:
        method_class(name)


def _refuse_unsupported(config: BuildConfig, model: ir.Model, target: Target) -> None:
    on_target = target.unsupported(model)
    found = defaultdict(list)
    for node in npu_nodes(model.graph):
        if (
            reason := ops.why_unsupported(node)
            or lowering.why_unsupported(node)
            or on_target.get(name_of(node))
        ):
            found[node.op_type, reason].append(repr(node.name))
    if found:
        lines = [f"  {op_type} ({', '.join(names)}): {reason}" for (op_type, reason), names in found.items()]
        count = sum(map(len, found.values()))
        raise UserError(
            "\n".join([f"{config.input} has {count} unsupported node{'s' * (count > 1)}:", *lines])
        )
    if not npu_nodes(model.graph) or not model.graph.inputs:
        raise UserError(
            f"{config.input} has nothing to quantize: no op that an NPU runs depends on an input."
        )


def _check_processors(config: BuildConfig, model: ir.Model) -> None:
    graph = model.graph
    check_processor_names(config, [name_of(v) for v in graph.inputs], [name_of(v) for v in graph.outputs])
    for spec in input_specs(model):
        input_chain(config, spec)
    for output in graph.outputs:
        if output.shape is not None and output.shape.is_static():
            output_chain(config, TensorSpec.of(output), Grid(IntType(8, signed=False)))
