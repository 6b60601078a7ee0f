"""Rewrites a model in an opset that Huawei's ATC and Rockchip's toolkit both read.

ATC's parser looks each op up by its exact opset, with no fallback. No standard op is registered above 18,
and ReduceL1 and ReduceL2 stop at 17. Rockchip's toolkit refuses anything above 19.
"""

import math

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, integers, operand, remove_dead_code
from qforge.core.fused_ops import is_fused
from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.core.inference import is_known, schema_of
from qforge.core.rewriting import Replacement, apply_rules, rule
from qforge.targets.rewrites import REWRITES

OLDER_OPSET = 17
_IR_VERSION = 8  # of the ONNX release that brought that opset
_EXPANDED = ("Gelu", "GroupNormalization", "Mish")
_OLD_SAMPLING_MODES = {"linear": "bilinear", "cubic": "bicubic"}


def has_older_form(node: ir.Node) -> bool:
    """Whether `expand_newer_ops` and `downgrade` can express the node."""
    coordinates = attribute(node, "coordinate_transformation_mode")
    match node.op_type:
        case "AveragePool":
            return set(attribute(node, "dilations", [1])) == {1}
        case "GridSample":
            return len(shape_of(node.inputs[0])) == 4
        case "ScatterElements" | "ScatterND":
            return attribute(node, "reduction") not in ("max", "min")
        case "Resize":
            return not (
                attribute(node, "antialias")
                or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
                or coordinates == "half_pixel_symmetric"
                or (coordinates == "tf_crop_and_resize" and "axes" in node.attributes)
            )
    if _takes_axes_as_attribute(node):
        given = input_at(node, 1)
        axes = np.empty(0) if given is None else constant_of(given)
        is_idle = axes is not None and not axes.size and attribute(node, "noop_with_empty_axes")
        return axes is not None and not is_idle and operand(node).dtype != ir.DataType.BOOL
    return is_fused(node) or node.op_type in _EXPANDED or schema_of(node.op_type, OLDER_OPSET) is not None


def expand_newer_ops(model: ir.Model) -> None:
    """Expands the ops that the older opset lacks, in place. The model stays in our own opset."""
    apply_rules(
        model, [_gelu, _mish, _group_normalization, _wrapping_pad, _resize_every_axis, _split_by_sizes]
    )


def downgrade(model: ir.Model) -> None:
    """Converts, in place, a plain model whose newer ops have been expanded."""
    for node in model.graph:
        node.metadata_props.clear()
        if not is_known(node) or (schema := schema_of(node.op_type, OLDER_OPSET)) is None:
            continue
        if _takes_axes_as_attribute(node):
            if (axes := constant_of(input_at(node, 1))) is not None and axes.size:
                node.attributes["axes"] = ir.AttrInt64s("axes", axes.tolist())
            node.resize_inputs(1)
        if node.op_type == "GridSample" and (mode := _OLD_SAMPLING_MODES.get(attribute(node, "mode"))):
            node.attributes["mode"] = ir.AttrString("mode", mode)
        for name in node.attributes.keys() - schema.attributes.keys():  # all are at their defaults by now
            del node.attributes[name]
    remove_dead_code(model.graph)
    model.opset_imports[""], model.ir_version = OLDER_OPSET, _IR_VERSION


def _takes_axes_as_attribute(node: ir.Node) -> bool:
    return node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"


@rule("Gelu")
def _gelu(node: ir.Node, edit: Editor) -> Replacement:
    """As PyTorch exports it to this opset."""
    op, x = edit.op, operand(node)
    if attribute(node, "approximate") == "tanh":
        cubic = op("Add", x, op("Mul", op("Mul", x, op("Mul", x, x)), 0.044715))
        step = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = op("Erf", op("Div", x, math.sqrt(2)))
    return op("Mul", op("Mul", x, op("Add", step, 1)), 0.5)


@rule("Mish")
def _mish(node: ir.Node, edit: Editor) -> Replacement:
    return edit.op("Mul", operand(node), edit.op("Tanh", edit.op("Softplus", operand(node))))


_group_normalization = rule("GroupNormalization")(REWRITES["GroupNormalization"])


@rule("Pad")
def _wrapping_pad(node: ir.Node, edit: Editor) -> Replacement:
    return REWRITES["Pad"](node, edit) if attribute(node, "mode") == "wrap" else None


@rule("Resize")
def _resize_every_axis(node: ir.Node, edit: Editor) -> Replacement:
    if (axes := attribute(node, "axes")) is None:
        return None
    shape = shape_of(node.outputs[0])
    if (given := constant_of(input_at(node, 2))) is None:
        return edit.like(operand(node), None, None, list(shape), axes=None)
    scales = np.ones(len(shape), np.float32)
    scales[list(axes)] = given
    return edit.like(operand(node), None, scales, axes=None)


@rule("Split")
def _split_by_sizes(node: ir.Node, edit: Editor) -> Replacement:
    if input_at(node, 1) is not None:
        return None
    sizes = integers(shape_of(part)[attribute(node, "axis", 0)] for part in node.outputs)
    return edit.copy(node, [operand(node), sizes], num_outputs=None)
