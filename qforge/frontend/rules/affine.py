"""Constant scales and shifts: folded into a neighbouring layer where that is exact, else merged."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, is_read, made_only_for_reader
from qforge.core.errors import UserError
from qforge.core.graph import attribute, constant_of, has_weights, input_at, shape_of
from qforge.core.op_traits import ARITHMETIC, CONVOLUTIONS, LAYERS, NORMS, ROW_NORMS
from qforge.core.operands import guards_a_divisor
from qforge.core.origins import describe
from qforge.core.rewriting import Replacement, rule
from qforge.frontend.attention import is_mask_of

_CHANNEL_AXIS = dict.fromkeys(LAYERS | NORMS, 1) | dict.fromkeys(ROW_NORMS | {"FullyConnected"}, -1)
_ONE, _ZERO = np.ones((), np.float32), np.zeros((), np.float32)


@dataclass(frozen=True)
class _Affine:
    """x * scale + shift, of the shape of x."""

    x: ir.Value
    scale: np.ndarray
    shift: np.ndarray

    @classmethod
    def of(cls, node: ir.Node | None) -> "_Affine | None":
        if node is None:
            return None
        a, b = node.inputs
        x, operand = (b, a) if constant_of(b) is None else (a, b)
        data = constant_of(operand)
        if x is None or data is None or data.dtype != np.float32 or is_mask_of(operand, node):
            return None
        if shape_of(x) != shape_of(node.outputs[0]) or (node.op_type == "Div" and x is b):
            return None
        with np.errstate(all="ignore"):
            match node.op_type:
                case "Mul" | "Div":
                    scale, shift = data if node.op_type == "Mul" else 1 / data, _ZERO
                case "Add":
                    scale, shift = _ONE, data
                case _:
                    scale, shift = (_ONE, -data) if x is a else (-_ONE, data)
        return cls(x, scale, shift) if np.isfinite(scale).all() and np.isfinite(shift).all() else None

    @classmethod
    def feeding(cls, value: ir.Value | None) -> "_Affine | None":
        """The scale or shift that produces the tensor, if only one node reads it."""
        return cls.of(made_only_for_reader(value, *ARITHMETIC))

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    def per_channel(self, axis: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The scale and the shift as vectors along `axis`; None if they vary along another."""
        shape = shape_of(self.x)
        for data in (self.scale, self.shift):
            if data.size != ((1,) * (len(shape) - data.ndim) + data.shape)[axis]:
                return None
        return np.broadcast_to(self.scale.ravel(), shape[axis]), np.broadcast_to(
            self.shift.ravel(), shape[axis]
        )


@rule("BatchNormalization")
def expand_batch_normalization(node: ir.Node, edit: Editor) -> Replacement:
    """Expands it into a Mul and an Add, which the folding rules then treat like any others."""
    if attribute(node, "training_mode", 0) or any(map(is_read, node.outputs[1:])):
        raise UserError(f"Node {describe(node)} is in training mode. Export the model in eval mode.")
    x, *parameters = node.inputs
    arrays = [data for value in parameters if (data := constant_of(value)) is not None]
    if len(arrays) != 4:
        return None
    gamma, beta, mean, variance = (data.astype(np.float64) for data in arrays)
    with np.errstate(all="ignore"):  # what is not finite is reported, by name, at the end
        scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        shift = beta - mean * scale
    shape = [1, *scale.shape] + [1] * (len(shape_of(x)) - 1 - scale.ndim)
    scaled = edit.op("Mul", x, edit.constant(scale.astype(np.float32).reshape(shape), like=parameters[0]))
    return edit.op("Add", scaled, edit.constant(shift.astype(np.float32).reshape(shape), like=parameters[1]))


@rule(*ARITHMETIC)
def fold_into_layer_before(node: ir.Node, edit: Editor) -> Replacement:
    step = _Affine.of(node)
    layer = step and made_only_for_reader(step.x, *_CHANNEL_AXIS)
    if not step or not layer or len(layer.outputs) > 1 or guards_a_divisor(node):
        return None
    x, weight, bias = layer.inputs[0], layer.inputs[1], input_at(layer, 2)
    weights, biases = constant_of(weight), _ZERO if bias is None else constant_of(bias)
    vectors = step.per_channel(_CHANNEL_AXIS[layer.op_type])
    if vectors is None or weights is None or biases is None:
        return None
    scale, shift = vectors
    if layer.op_type in NORMS and weights.shape != scale.shape:
        return None
    if layer.op_type == "RMSNormalization" and step.shifts:
        return None
    if step.scales:
        weight = edit.constant(_scale_outputs(layer, weights, scale), like=weight)
    if bias is not None or step.shifts:
        addend = next(value for value in node.inputs if value is not step.x)
        bias = edit.constant(biases * scale + shift, like=bias or addend)
    return edit.copy(layer, [x, weight, bias])


@rule(*LAYERS)
def fold_into_layer_after(layer: ir.Node, edit: Editor) -> Replacement:
    step = _Affine.feeding(layer.inputs[0])
    vectors = step and step.per_channel(_CHANNEL_AXIS[layer.op_type])
    weight, bias = layer.inputs[1], input_at(layer, 2)
    weights, biases = constant_of(weight), _ZERO if bias is None else constant_of(bias)
    if not step or not vectors or weights is None or biases is None:
        return None
    if step.shifts and _has_borders(layer):
        return None
    scale, shift = vectors
    if step.shifts:
        response = _scale_inputs(layer, weights, shift).reshape(len(weights), -1).sum(1, np.float64)
        bias = edit.constant((biases + response).astype(np.float32), like=bias)
    if step.scales:
        weight = edit.constant(_scale_inputs(layer, weights, scale), like=weight)
    return edit.copy(layer, [step.x, weight, bias])


@rule(*CONVOLUTIONS)
def fold_scale_past_shift(layer: ir.Node, edit: Editor) -> Replacement:
    """Rewrites a * x + b as a * (x + b / a), to fold a into a layer whose padding keeps b from folding."""
    second = _Affine.feeding(layer.inputs[0])
    first = second and _Affine.feeding(second.x)
    weights = constant_of(layer.inputs[1])
    if not second or not first or weights is None or not has_weights(layer) or second.scales or first.shifts:
        return None
    if first.scale.size != 1 or abs(first.scale.item()) < 1e-6:
        return None
    factor = first.scale.reshape(())
    shifted = edit.op(
        "Add", first.x, second.shift / factor, like=made_only_for_reader(layer.inputs[0], "Add")
    )
    return edit.copy(
        layer, [shifted, edit.constant(weights * factor, like=layer.inputs[1]), input_at(layer, 2)]
    )


@rule(*ARITHMETIC)
def merge_affine_chain(node: ir.Node, edit: Editor) -> Replacement:
    """Any run of scales and shifts is one Mul and one Add."""
    chain, length = _Affine.of(node), 1
    if chain is None:
        return None
    largest = max(chain.scale.size, chain.shift.size)
    while earlier := _Affine.feeding(chain.x):
        parts = (chain.scale, chain.shift, earlier.scale, earlier.shift)
        largest = max(largest, earlier.scale.size, earlier.shift.size)
        if np.broadcast(*parts).size > largest:
            break
        chain = _Affine(earlier.x, earlier.scale * chain.scale, earlier.shift * chain.scale + chain.shift)
        length += 1
    if length == 1 or length <= chain.scales + chain.shifts:
        return None
    y = edit.op("Mul", chain.x, chain.scale) if chain.scales else chain.x
    return edit.op("Add", y, chain.shift) if chain.shifts else y


def _has_borders(layer: ir.Node) -> bool:
    """Whether some outputs see fewer inputs than others."""
    return layer.op_type == "ConvTranspose" or any(attribute(layer, "pads", ()))


def _scale_outputs(layer: ir.Node, weights: np.ndarray, factors: np.ndarray) -> np.ndarray:
    along = _along_second_axis if layer.op_type == "ConvTranspose" else _along_first_axis
    return along(weights, factors)


def _scale_inputs(layer: ir.Node, weights: np.ndarray, factors: np.ndarray) -> np.ndarray:
    along = _along_first_axis if layer.op_type == "ConvTranspose" else _along_second_axis
    return along(weights, factors)


def _along_first_axis(weights: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return weights * factors.reshape([-1] + [1] * (weights.ndim - 1))


def _along_second_axis(weights: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """That axis holds one group's channels; the groups lie along the first."""
    width = weights.shape[1]
    groups = len(factors) // width
    grouped = weights.reshape(groups, len(weights) // groups, width, -1)
    return (grouped * factors.reshape(groups, 1, width, 1)).reshape(weights.shape)


FOLDING_RULES = [fold_into_layer_before, fold_into_layer_after, fold_scale_past_shift, merge_affine_chain]
