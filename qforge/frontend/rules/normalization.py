"""Recognising LayerNormalization and RMSNormalization that an exporter wrote out in arithmetic.

They are fused with a scale of ones. The model's own scale and bias follow as Mul and Add, and are
folded in like those after any other layer.
"""

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, made_by, made_only_for_reader
from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.core.rewriting import Replacement, rule


@rule("Div", "Mul")
def fuse_normalization(node: ir.Node, edit: Editor) -> Replacement:
    """d / sqrt(mean(d²) + epsilon), where d is x, or for LayerNormalization x - mean(x)."""
    a, b = node.inputs
    if node.op_type == "Div":
        candidates = [(a, _under_root(b))]
    else:
        candidates = [(a, _under_inverse_root(b)), (b, _under_inverse_root(a))]
    for numerator, radicand in candidates:
        mean_square, epsilon = _without_epsilon(radicand)
        mean = made_only_for_reader(mean_square, "ReduceMean")
        deviation = mean and _squared(mean.inputs[0])
        axes = mean and _kept_axes(mean)
        if not numerator or not deviation or not axes or shape_of(numerator) != shape_of(node.outputs[0]):
            continue
        x = _before_centring(numerator, axes)
        if x is not None and x is _before_centring(deviation, axes):
            return _normalize("LayerNormalization", x, axes, epsilon, edit)
        if numerator is deviation and len(axes) == 1:
            return _normalize("RMSNormalization", numerator, axes, epsilon, edit)
    return None


def _normalize(op_type: str, x: ir.Value, axes: list[int], epsilon: float, edit: Editor) -> ir.Value:
    shape = shape_of(x)
    axes_last = [axis for axis in range(len(shape)) if axis not in axes] + axes
    ones = np.ones([shape[axis] for axis in axes], np.float32)
    axis = -len(axes) if op_type == "LayerNormalization" else None
    y = edit.op(op_type, edit.transpose(x, axes_last), ones, epsilon=epsilon, axis=axis)
    return edit.transpose(y, np.argsort(axes_last).tolist())


def _scalar(value: ir.Value | None) -> float | None:
    data = constant_of(value)
    return float(data.item()) if data is not None and data.size == 1 else None


def _base_of_power(value: ir.Value | None, exponent: float) -> ir.Value | None:
    power = made_only_for_reader(value, "Pow")
    return power.inputs[0] if power and _scalar(power.inputs[1]) == exponent else None


def _under_root(value: ir.Value | None) -> ir.Value | None:
    root = made_only_for_reader(value, "Sqrt")
    return root.inputs[0] if root else _base_of_power(value, 0.5)


def _under_inverse_root(value: ir.Value | None) -> ir.Value | None:
    inverse = made_only_for_reader(value, "Reciprocal", "Div")
    if inverse and (inverse.op_type == "Reciprocal" or _scalar(inverse.inputs[0]) == 1):
        return _under_root(inverse.inputs[-1])
    return _base_of_power(value, -0.5)


def _without_epsilon(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    if add := made_only_for_reader(value, "Add"):
        for rest, addend in (add.inputs, add.inputs[::-1]):
            if (epsilon := _scalar(addend)) is not None:
                return rest, epsilon
    return value, 0.0


def _squared(value: ir.Value | None) -> ir.Value | None:
    product = made_only_for_reader(value, "Mul")
    return (
        product.inputs[0] if product and product.inputs[0] is product.inputs[1] else _base_of_power(value, 2)
    )


def _kept_axes(mean: ir.Node) -> list[int] | None:
    """The axes that a ReduceMean averages over, if it keeps them with length 1."""
    axes = constant_of(input_at(mean, 1))
    if axes is None or not attribute(mean, "keepdims", 1):
        return None
    return sorted((axes % len(shape_of(mean.inputs[0]))).tolist())


def _before_centring(value: ir.Value, axes: list[int]) -> ir.Value | None:
    """x, if the tensor is x - mean(x) over these axes."""
    difference = made_by(value, "Sub")
    mean = difference and made_by(difference.inputs[1], "ReduceMean")
    if difference and mean and mean.inputs[0] is difference.inputs[0] and _kept_axes(mean) == axes:
        return mean.inputs[0]
    return None
