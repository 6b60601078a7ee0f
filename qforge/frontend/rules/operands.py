"""One spelling for ops that ONNX lets exporters write in several ways."""

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, is_read, made_only_for_reader
from qforge.core.errors import UserError
from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.core.op_traits import SOFTMAXES
from qforge.core.origins import describe
from qforge.core.rewriting import Replacement, rule


@rule("CastLike", any_shape=True)
def resolve_cast_like(node: ir.Node, edit: Editor) -> Replacement:
    x, example = node.inputs
    return None if example is None or example.dtype is None else edit.op("Cast", x, to=int(example.dtype))


@rule("Dropout")
def disable_dropout(node: ir.Node, edit: Editor) -> Replacement:
    ratio, training = constant_of(input_at(node, 1)), constant_of(input_at(node, 2))
    if training is not None and training.any() and (ratio is None or ratio.any()):
        raise UserError(f"Node {describe(node)} is in training mode. Export the model in eval mode.")
    x = node.inputs[0]
    kept = [edit.constant(np.ones(shape_of(x), bool)) for mask in node.outputs[1:] if is_read(mask)]
    return [edit.op("Identity", x), *kept]


@rule("MaxPool", "LayerNormalization", any_shape=True)
def drop_unread_outputs(node: ir.Node, edit: Editor) -> Replacement:
    if len(node.outputs) == 1 or any(map(is_read, node.outputs[1:])):
        return None
    return edit.node(node.op_type, node.inputs, dict(node.attributes))


@rule("Resize", "Concat", any_shape=True)
def drop_empty_inputs(node: ir.Node, edit: Editor) -> Replacement:
    """Before opset 13, an input that Resize did not use had to be there, with no elements."""
    inputs = [
        None if value and value.shape is not None and 0 in value.shape else value for value in node.inputs
    ]
    if node.op_type == "Concat":
        inputs = [value for value in inputs if value is not None]
    elif attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize":
        inputs[1] = None
    return edit.copy(node, inputs) if any(inputs[:1]) and inputs != list(node.inputs) else None


@rule("Pad")
def pad_every_axis(node: ir.Node, edit: Editor) -> Replacement:
    pads, axes = constant_of(node.inputs[1]), constant_of(input_at(node, 3))
    if pads is None or axes is None:
        return None
    full = np.zeros((2, len(shape_of(node.inputs[0]))), np.int64)
    full[:, axes] = pads.reshape(2, -1)
    return edit.copy(node, [node.inputs[0], full.ravel(), node.inputs[2]])


@rule("Reshape")
def unflatten_softmax(node: ir.Node, edit: Editor) -> Replacement:
    """Flatten, Softmax and Reshape back, where the rows were just one of the tensor's axes."""
    softmax = made_only_for_reader(node.inputs[0], *SOFTMAXES, "Hardmax")
    flatten = softmax and made_only_for_reader(softmax.inputs[0], "Flatten")
    if not softmax or not flatten or attribute(softmax, "axis", -1) not in (-1, 1):
        return None
    shape = shape_of(flatten.inputs[0])
    spanned = range(len(shape))[attribute(flatten, "axis", 1) :]
    long_axes = [axis for axis in spanned if shape[axis] != 1] or spanned[-1:]
    if shape != shape_of(node.outputs[0]) or len(long_axes) != 1:
        return None
    return edit.copy(softmax, flatten.inputs, axis=long_axes[0])


RULES = [
    resolve_cast_like,
    disable_dropout,
    drop_unread_outputs,
    drop_empty_inputs,
    pad_every_axis,
    unflatten_softmax,
]
