"""From opset 7 and later up to ours. These rules need no shapes, so they also reach into subgraphs.

ONNX's own converter would serialise the whole model, and it renames tensors.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, integers
from qforge.core.errors import UserError
from qforge.core.graph import OPSET, attribute, input_at
from qforge.core.origins import describe
from qforge.core.rewriting import Replacement, Rewrite, Rule, apply_rules
from qforge.frontend.structure import opset_of

_UPGRADES: list[Rule] = []
_REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"]


def upgrade_opset(model: ir.Model) -> None:
    """Declares our opset. Nodes from a newer one keep it as their `version`, for `newer_opsets`."""
    opset = opset_of(model)
    if opset != OPSET:
        for node in model.graph.all_nodes():
            node.version = opset if node.domain == "" else None
        apply_rules(model, _UPGRADES, infer=False)
    model.opset_imports[""] = OPSET


def _changed_in(opset: int, *op_types: str) -> Callable[[Rewrite], Rewrite]:
    """Registers the rewrite that takes these ops from before `opset` all the way to ours."""

    def register(rewrite: Rewrite) -> Rewrite:
        def if_older(node: ir.Node, edit: Editor) -> Replacement:
            return rewrite(node, edit) if (node.version or OPSET) < opset else None

        _UPGRADES.append(Rule(if_older, op_types, any_shape=True))
        return rewrite

    return register


def _as_input(node: ir.Node, name: str, dtype: type = np.int64) -> np.ndarray | None:
    value = attribute(node, name)
    return None if value is None else np.array(value, dtype)


def _as_input_like(node: ir.Node, name: str, edit: Editor) -> ir.Value | None:
    value = _as_input(node, name, np.float32)
    return None if value is None else edit.op("CastLike", value, node.inputs[0])


@_changed_in(9, "BatchNormalization")
def drop_spatial_flag(node: ir.Node, edit: Editor) -> Replacement:
    return edit.copy(node, spatial=None)


@_changed_in(10, "Slice")
def move_slice_bounds_to_inputs(node: ir.Node, edit: Editor) -> Replacement:
    bounds = [_as_input(node, name) for name in ("starts", "ends", "axes")]
    return edit.copy(node, [node.inputs[0], *bounds], starts=None, ends=None, axes=None)


@_changed_in(10, "TopK")
def move_k_to_input(node: ir.Node, edit: Editor) -> Replacement:
    return edit.copy(node, [node.inputs[0], integers([attribute(node, "k")])], k=None)


@_changed_in(11, "Clip")
def move_clip_bounds_to_inputs(node: ir.Node, edit: Editor) -> Replacement:
    bounds = [_as_input_like(node, name, edit) for name in ("min", "max")]
    return edit.copy(node, [node.inputs[0], *bounds], min=None, max=None)


@_changed_in(11, "Pad")
def move_pads_to_input(node: ir.Node, edit: Editor) -> Replacement:
    inputs = [node.inputs[0], _as_input(node, "pads"), _as_input_like(node, "value", edit)]
    return edit.copy(node, inputs, pads=None, value=None)


@_changed_in(11, "Upsample", "Resize")
def spell_out_old_resize(node: ir.Node, edit: Editor) -> Replacement:
    scales = input_at(node, 1) or _as_input(node, "scales", np.float32)
    mode = attribute(node, "mode", "nearest").replace("bilinear", "linear")
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return edit.node("Resize", [node.inputs[0], None, scales], {"mode": mode, **rounding})


@_changed_in(OPSET, "Scatter")
def rename_scatter(node: ir.Node, edit: Editor) -> Replacement:
    return edit.node("ScatterElements", node.inputs, dict(node.attributes))


@_changed_in(12, "Dropout")
def drop_dropout_ratio(node: ir.Node, edit: Editor) -> Replacement:
    return edit.copy(node, ratio=None)


@_changed_in(13, "Resize")
def replace_tensorflow_nearest(node: ir.Node, edit: Editor) -> Replacement:
    """floor((x + 0.5) / scale) is half_pixel's (x + 0.5) / scale - 0.5, rounded half up."""
    if attribute(node, "coordinate_transformation_mode") != "tf_half_pixel_for_nn":
        return None
    if attribute(node, "mode", "nearest") != "nearest" or attribute(node, "nearest_mode") != "floor":
        raise UserError(
            f"Node {describe(node)}: tf_half_pixel_for_nn is supported only with nearest_mode floor."
        )
    return edit.copy(node, coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")


@_changed_in(13, "Squeeze", "Unsqueeze", "ReduceSum")
@_changed_in(18, *(f"Reduce{kind}" for kind in _REDUCTIONS))
def move_axes_to_input(node: ir.Node, edit: Editor) -> Replacement:
    return edit.copy(node, [node.inputs[0], _as_input(node, "axes")], axes=None)


@_changed_in(13, "Softmax", "LogSoftmax", "Hardmax")
def flatten_for_softmax(node: ir.Node, edit: Editor) -> Replacement:
    """Older Softmaxes span every axis from `axis` on. `unflatten_softmax` tidies up the usual case."""
    x, axis = node.inputs[0], attribute(node, "axis", 1)
    if axis == -1:
        return None
    rows = edit.op(node.op_type, edit.op("Flatten", x, axis=axis), axis=-1, like=node)
    return edit.op("Reshape", rows, edit.op("Shape", x))


@_changed_in(16, "RoiAlign")
def keep_unshifted_roi_align(node: ir.Node, edit: Editor) -> Replacement:
    return edit.copy(node, coordinate_transformation_mode="output_half_pixel")


@_changed_in(18, "Split")
def state_split_sizes(node: ir.Node, edit: Editor) -> Replacement:
    sizes = input_at(node, 1) or _as_input(node, "split")
    parts = len(node.outputs) if sizes is None else None
    return edit.copy(node, [node.inputs[0], sizes], split=None, num_outputs=parts)


@_changed_in(20, "GridSample")
def rename_grid_sample_mode(node: ir.Node, edit: Editor) -> Replacement:
    return edit.copy(node, mode=attribute(node, "mode", "bilinear").removeprefix("bi"))


@_changed_in(20, "DFT")
def move_dft_axis_to_input(node: ir.Node, edit: Editor) -> Replacement:
    axis = np.array(attribute(node, "axis", 1), np.int64)
    return edit.copy(node, [node.inputs[0], input_at(node, 1), axis], axis=None)


@_changed_in(21, "GroupNormalization")
def spread_group_parameters(node: ir.Node, edit: Editor) -> Replacement:
    """The scale and the bias used to have one value a group; now they have one a channel."""
    x, *parameters = node.inputs
    group_size = edit.op(
        "Div", edit.op("Shape", x, start=1, end=2), integers([attribute(node, "num_groups")])
    )
    grid = edit.op("Concat", integers([1]), group_size, axis=0)
    columns = [
        edit.op("Expand", edit.op("Reshape", values, integers([-1, 1])), grid) for values in parameters
    ]
    return edit.copy(node, [x, *(edit.op("Reshape", column, integers([-1])) for column in columns)])
