"""The same quantized model at other input shapes: `src_extra_shapes`, and batches under `disable_ir_fix`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qforge.config.inputs import input_processor, parse_input_shapes
from qforge.config.schema import BuildConfig, ModelType
from qforge.core.errors import UserError
from qforge.core.graph import constant_of, has_weights, input_specs, name_of, npu_nodes, shape_of
from qforge.core.plan import QuantPlan
from qforge.frontend import load_model
from qforge.lowering.integer_graph import lower
from qforge.quant.imported import import_qdq
from qforge.runtime.program import Program

InputShapes = dict[str, tuple[int, ...]]


def extra_shapes(config: BuildConfig, model: ir.Model) -> list[InputShapes]:
    """The shapes of groups 1, 2 and so on. An input that lists none keeps its main shape."""
    listed = {}
    for spec in input_specs(model):
        if shapes := [tuple(each.shape) for each in input_processor(config, spec.name).src_extra_shapes]:
            listed[spec.name] = shapes
        if wrong := next((shape for shape in shapes if len(shape) != len(spec.shape)), None):
            raise UserError(
                f"src_extra_shapes: {list(wrong)} is no shape for {spec.name!r}, which is {list(spec.shape)}."
            )
    if len(set(map(len, listed.values()))) > 1:
        counts = ", ".join(f"{name!r} has {len(shapes)}" for name, shapes in listed.items())
        raise UserError(f"src_extra_shapes: each input needs as many shapes as the others, but {counts}.")
    return [dict(zip(listed, shapes, strict=True)) for shapes in zip(*listed.values(), strict=True)]


def require_source_model(config: BuildConfig, setting: str) -> None:
    if config.model_type not in (ModelType.ONNX, ModelType.QuantONNX):
        raise UserError(f"{setting} needs the ONNX model itself: a saved build has its shapes built in.")


@dataclass(frozen=True)
class Quantized:
    """A model with its plan, and what it takes to read that model again."""

    config: BuildConfig
    original: ir.Model
    """The canonical graph as `adapt` left it."""
    model: ir.Model
    """What `plan` describes: `original`, unless an equaliser changed its constants."""
    plan: QuantPlan
    adapt: Callable[[ir.Model], ir.Model]
    """The target's."""

    def lower_at(self, shapes: InputShapes) -> Program:
        """Runs the frontend again. Its names are stable, so one plan and one set of weights serve."""
        shapes = parse_input_shapes(self.config.input_shapes) | shapes
        text = ";".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
        options = replace(self.config.onnx_opt, save_tensors_data=False)
        config = replace(self.config, input_shapes=text, onnx_opt=options)
        if config.model_type == ModelType.QuantONNX:
            return lower(*import_qdq(config, self.adapt), config)
        model = self.adapt(load_model(config))
        self._require_same_layers(model.graph)
        self._carry_over_equalization(model.graph)
        return lower(model, self.plan, config)

    def _require_same_layers(self, graph: ir.Graph) -> None:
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

        main, other = layers(self.original.graph), layers(graph)
        if differing := [name for name in main | other if main.get(name) != other.get(name)]:
            raise UserError(
                f"the optimized graph differs at the node {differing[0]!r}, so the main shapes' scales "
                "do not apply. Build this shape by itself, with input_shapes."
            )

    def _carry_over_equalization(self, graph: ir.Graph) -> None:
        if self.model is self.original:
            return
        before, after = ({node.name: node for node in each.graph} for each in (self.original, self.model))
        for node in npu_nodes(graph):
            for index, (old, new) in enumerate(
                zip(before[node.name].inputs, after[node.name].inputs, strict=True)
            ):
                was, now = constant_of(old), constant_of(new)
                if was is not None and now is not None and now is not was and not np.array_equal(was, now):
                    assert new is not None
                    changed = ir.Value(
                        name=new.name, type=new.type, shape=new.shape, const_value=new.const_value
                    )
                    node.replace_input_with(index, changed)
