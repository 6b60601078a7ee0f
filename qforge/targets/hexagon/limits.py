"""What Qualcomm's compiler refuses, runs in float or gets wrong, as found by running its simulator."""

import math

import onnx_ir as ir

from qforge.core.editing import operand
from qforge.core.graph import attribute, constant_of, has_weights, input_at, shape_of
from qforge.core.limits import Limit
from qforge.core.op_traits import COMPARISONS, CONVOLUTIONS, COPIES, NORMS, op_set
from qforge.core.operands import is_float
from qforge.core.pooling import windows_of
from qforge.core.resizing import is_plain_nearest, only_repeats, resized_axes

_MOST_AXES = 5
_ON_WHOLE_NUMBERS = COPIES | COMPARISONS | op_set("""
    Abs Add And ArgMax ArgMin Cast Clip CumSum Div Max Min Mod Mul Not Or ReduceSum Sub Where Xor
""")  # fmt: skip
_OPS = _ON_WHOLE_NUMBERS | op_set("""
    Asin Atan AveragePool Ceil Conv ConvTranspose Cos Elu Exp Floor FullyConnected Gelu GlobalAveragePool
    GlobalMaxPool GridSample HardSigmoid HardSwish InstanceNormalization LayerNormalization LeakyRelu Log
    LogSoftmax LpNormalization LRN MatMul MaxPool Neg Pad Pow PRelu ReduceMax ReduceMean ReduceMin Relu
    Resize RMSNormalization Round Sigmoid Sign Sin Softmax Sqrt Tanh TopK
""")  # fmt: skip
FOUR_AXES_ELEMENTWISE = op_set("Asin Atan Ceil Cos Elu Floor Gelu HardSwish Log Neg Round Sign Sin Sqrt Tanh")
FOUR_AXES_ALONG_ONE = op_set("CumSum LayerNormalization LogSoftmax LpNormalization")
_FOUR_AXES = (
    FOUR_AXES_ELEMENTWISE | FOUR_AXES_ALONG_ONE | op_set("ArgMax ArgMin InstanceNormalization MaxPool TopK")
)
_PLACINGS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


def _rank(node: ir.Node) -> int:
    return len(shape_of(node.inputs[0]))


def _few_axes(node: ir.Node) -> bool:
    tensors = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    return all(len(shape_of(value)) <= _MOST_AXES for value in tensors)


def _constant_settings(node: ir.Node) -> bool:
    return all(value is None or value.const_value is not None for value in node.inputs[1:])


def _undilated(node: ir.Node) -> bool:
    return set(attribute(node, "dilations", [1])) == {1}


def _within_padding(pool: ir.Node) -> bool:
    return all(axis.overhang <= axis.end for axis in windows_of(pool))


def _resizes_images(node: ir.Node) -> bool:
    least_rank = 4 if attribute(node, "mode", "nearest") == "nearest" else 3
    return _rank(node) >= least_rank and all(axis.index >= 2 for axis in resized_axes(node))


def _plain_indices(node: ir.Node) -> bool:
    indices = constant_of(node.inputs[1])
    return not attribute(node, "axis") or (indices is not None and indices.size == 1)


def _known_padding(node: ir.Node) -> bool:
    mode = attribute(node, "mode", "constant")
    return mode == "constant" or (mode != "wrap" and _rank(node) <= 4)


def _known_places(node: ir.Node) -> bool:
    """The NPU works the scale out from the sizes, where ONNX uses the one that is given."""
    placing = attribute(node, "coordinate_transformation_mode", "half_pixel")
    return placing in _PLACINGS and all(
        math.isclose(axis.scale * axis.size, len(axis.sources), rel_tol=1e-6) for axis in resized_axes(node)
    )


def _known_nearest(node: ir.Node) -> bool:
    """Other roundings compile, and pick other pixels."""
    if attribute(node, "mode", "nearest") != "nearest":
        return True
    way = attribute(node, "nearest_mode"), attribute(node, "coordinate_transformation_mode", "half_pixel")
    is_default = way == (None, "half_pixel") or way == ("round_prefer_floor", "half_pixel")
    return is_plain_nearest(node) and (way == ("floor", "asymmetric") or (is_default and only_repeats(node)))


def _fractional_exponent(node: ir.Node) -> bool:
    """The NPU's Pow gets a negative base wrong. Its Sqrt and Div are also more exact."""
    exponent = constant_of(node.inputs[1])
    if exponent is None or exponent.size > 1:
        return False
    return exponent.item() > 0 and exponent.item() % 1 != 0 and exponent.item() != 0.5


# fmt: off
LIMITS = (
    Limit("known-op", "the op must be one that the NPU runs in integers", lambda node: node.op_type in _OPS),
    Limit("rank", f"no tensor may have more than {_MOST_AXES} axes", _few_axes),
    Limit("whole-rank", "a result of 64-bit integers may have at most 4 axes",
          lambda node: node.outputs[0].dtype != ir.DataType.INT64 or len(shape_of(node.outputs[0])) <= 4),
    Limit("real-numbers", "the input must be float, not whole numbers",
          lambda node: is_float(node.inputs[0]), tuple(sorted(_OPS - _ON_WHOLE_NUMBERS))),
    Limit("whole-remainder", "the inputs must be whole numbers, and fmod 0",
          lambda node: not is_float(node.inputs[0]) and not attribute(node, "fmod"), ("Mod",)),
    Limit("short-table", "the data may not be 64-bit integers",
          lambda node: node.outputs[0].dtype != ir.DataType.INT64, ("Gather", "Transpose")),
    Limit("plain-indices", "beyond the first axis, the index must be one constant number", _plain_indices,
          ("Gather",)),
    Limit("two-operands", "there must be two inputs", lambda node: len(node.inputs) == 2, ("Max", "Min")),
    Limit("constant-settings", "all inputs but the first must be constants", _constant_settings,
          ("Clip", "CumSum", "Pad", "Resize", "Slice", *sorted(NORMS))),
    Limit("constant-weights", "a bias needs constant weights",
          lambda node: has_weights(node) or input_at(node, 2) is None, tuple(sorted(CONVOLUTIONS))),
    Limit("no-dilation", "dilations must be 1", _undilated, ("AveragePool", "ConvTranspose", "MaxPool")),
    Limit("one-group", "group must be 1", lambda node: attribute(node, "group", 1) == 1, ("ConvTranspose",)),
    Limit("whole-windows", "no window may reach past the padding", _within_padding, ("AveragePool",)),
    Limit("four-axes", "the input may have at most 4 axes",
          lambda node: _rank(node) <= 4, tuple(sorted(_FOUR_AXES))),
    Limit("flat-dilation", "a 3-D convolution may not be dilated",
          lambda node: _rank(node) <= 4 or _undilated(node), ("Conv",)),
    Limit("no-booleans", "the inputs may not be booleans",
          lambda node: operand(node).dtype != ir.DataType.BOOL, ("Equal",)),
    Limit("plain-sum", "exclusive and reverse must be 0",
          lambda node: not attribute(node, "exclusive") and not attribute(node, "reverse"), ("CumSum",)),
    Limit("first-extreme", "select_last_index must be 0",
          lambda node: not attribute(node, "select_last_index"), ("ArgMax", "ArgMin")),
    Limit("euclidean", "p must be 2", lambda node: attribute(node, "p", 2) == 2, ("LpNormalization",)),
    Limit("pad-mode", "the mode must be constant or, on at most 4 axes, edge or reflect", _known_padding,
          ("Pad",)),
    Limit("fractional-exponent", "the exponent must be one constant, positive fraction other than 0.5",
          _fractional_exponent, ("Pow",)),
    Limit("last-axis", "only the last axis may be normalized",
          lambda node: attribute(node, "axis", -1) in (-1, _rank(node) - 1), ("LayerNormalization",)),
    Limit("real-reduction", "noop_with_empty_axes must be 0",
          lambda node: not attribute(node, "noop_with_empty_axes"),
          ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")),
    Limit("resize-axes", "only the axes after batch and channels may be resized",
          _resizes_images, ("Resize",)),
    Limit("resize-filter", "antialias and exclude_outside must be 0",
          lambda node: not attribute(node, "antialias") and not attribute(node, "exclude_outside"),
          ("Resize",)),
    Limit("resize-places", f"the scales must give whole sizes, and the mode be one of {', '.join(_PLACINGS)}",
          _known_places, ("Resize",)),
    Limit("resize-rounding", "nearest_mode must be PyTorch's floor, or the default with a whole factor",
          _known_nearest, ("Resize",)),
    Limit("sampling-mode", "the mode must be linear or nearest",
          lambda node: attribute(node, "mode") != "cubic", ("GridSample",)),
)
# fmt: on
