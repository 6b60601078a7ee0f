"""Loads `config.input` and prepares it for the target, at its main input shapes or at any others."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qforge.config.schema import BuildConfig, ModelType
from qforge.core.editing import Editor
from qforge.core.errors import UserError
from qforge.core.graph import constant_of, has_weights, input_at, name_of, npu_nodes, shape_of
from qforge.core.plan import QuantPlan
from qforge.engine.custom_ops import load_model
from qforge.frontend import ModelSettings
from qforge.lowering.compiler import InputShapes
from qforge.pipeline.protecting import protected
from qforge.quant.imported import import_qdq
from qforge.targets.target import Target


class Loaded(NamedTuple):
    model: ir.Model
    """Canonical, and rewritten to the target's limits."""
    unprotected: ir.Model
    """`model` before its decoding was moved to the CPU, and before the target's rewrites."""
    plan: QuantPlan | None = None
    """Set if the model came with its scales."""
    equalized: ir.Model | None = None
    """The graph that `plan` describes, if a saved build's graph passes changed the constants of `model`."""


def load_input(config: BuildConfig, target: Target, shapes: InputShapes | None = None) -> Loaded:
    if not config.input:
        raise UserError("No model was given: set `input` to an ONNX file.")
    path, settings = Path(config.input), ModelSettings.of(config)
    if shapes:
        # That file is written only for the main shapes.
        options = replace(settings.onnx_opt, save_tensors_data=False)
        settings = replace(settings, input_shapes={**settings.input_shapes, **shapes}, onnx_opt=options)
    if config.model_type == ModelType.QuantONNX:
        model, plan = import_qdq(path, settings, target.adapt)
        return Loaded(model, model, plan)
    model = load_model(path, settings, fenced=target.scheme.runs_custom_ops)
    return Loaded(target.adapt(protected(model, config, target.scheme)), model)


def at_shapes(
    config: BuildConfig,
    target: Target,
    original: ir.Model,
    equalized: ir.Model,
    plan: QuantPlan,
    shapes: InputShapes,
) -> tuple[ir.Model, QuantPlan]:
    """Loads the model at other shapes. Node names stay the same, so the plan and the weights still fit."""
    loaded = load_input(config, target, shapes)
    if loaded.plan is None:
        _require_same_layers(original.graph, loaded.model.graph)
        _carry_over_graph_passes(original, equalized, loaded.model)
    return loaded.model, loaded.plan or plan


def _require_same_layers(main_graph: ir.Graph, other_graph: ir.Graph) -> None:
    def layers(graph: ir.Graph) -> dict[str, object]:
        return {
            name_of(node): (
                node.op_type,
                [value.name for value in node.outputs],
                [value.name for value in node.inputs if value is not None and value.const_value is None],
                has_weights(node) and shape_of(node.inputs[1]),
            )
            for node in npu_nodes(graph)
        }

    main, other = layers(main_graph), layers(other_graph)
    if differing := [name for name in main | other if main.get(name) != other.get(name)]:
        raise UserError(
            f"the optimized graph differs at the node {differing[0]!r}, so the main shapes' scales "
            "do not apply. Build this shape by itself, with input_shapes."
        )


def _carry_over_graph_passes(original: ir.Model, equalized: ir.Model, model: ir.Model) -> None:
    before, after = ({node.name: node for node in each.graph} for each in (original, equalized))
    edit = Editor(model)
    for node in npu_nodes(model.graph):
        for index, new in enumerate(after[node.name].inputs):
            was, now = constant_of(input_at(before[node.name], index)), constant_of(new)
            if now is None or now is was or (was is not None and np.array_equal(was, now)):
                continue
            given = constant_of(input_at(node, index))
            if before.keys() != after.keys() or (was is not None and not np.array_equal(was, given)):  # type: ignore[arg-type]
                raise UserError(
                    f"a graph pass changed the node {node.name!r} in a way that holds for the main shapes "
                    "alone. Build from the ONNX file, with the extra shapes set."
                )
            node.resize_inputs(max(len(node.inputs), index + 1))
            node.replace_input_with(index, edit.at(node).constant(now, like=new))
