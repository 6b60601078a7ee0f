"""What Pulsar2 cannot compile, or may not.

Axera's lists err in both directions. So a limit is fatal only where the documentation rules a form
out or a build is known to stop; where a list is merely silent, or one report says otherwise, it warns.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.core.limits import Limit
from qforge.core.resizing import only_repeats
from qforge.targets.axera.chips import CHIPS, Chip
from qforge.targets.limits import longest_axis

_KNOWN_OPS = frozenset().union(*(chip.ops for chip in CHIPS.values()))
_CAST_TYPES = {ir.DataType[name] for name in ("UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "FLOAT")}
_REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
_LARGEST_INT32 = 2**31 - 1  # Pulsar2 holds shapes in 32 bits; the hardware's own limits are unpublished


def _setting(name: str, *allowed: Any, default: Any = None) -> Callable[[ir.Node], bool]:
    """The attribute is one of `allowed`, of which the first is also its default unless told."""
    return lambda node: attribute(node, name, allowed[0] if default is None else default) in allowed


def _rank(node: ir.Node, index: int = 0) -> int:
    return len(shape_of(node.inputs[index]))


def _undilated(node: ir.Node) -> bool:
    return set(attribute(node, "dilations", [1])) == {1}


def _on_last_axis(node: ir.Node) -> bool:
    return attribute(node, "axis", -1) in (-1, _rank(node) - 1)


def _output_padding_within_pads(node: ir.Node) -> bool:
    rank = _rank(node) - 2
    ends = attribute(node, "pads", [0] * 2 * rank)[rank:]
    return all(extra <= end for extra, end in zip(attribute(node, "output_padding", ()), ends, strict=False))


def _scalar_exponent(node: ir.Node) -> bool:
    exponent = constant_of(node.inputs[1])
    return exponent is not None and exponent.size == 1


def _slope_per_channel(node: ir.Node) -> bool:
    return _rank(node) != 4 or shape_of(node.inputs[1]) == (1, shape_of(node.inputs[0])[1], 1, 1)


def _listed_cast(node: ir.Node) -> bool:
    ends_fp16_model = node.outputs[0].dtype == ir.DataType.FLOAT16 and node.outputs[0].is_graph_output()
    return ends_fp16_model or node.outputs[0].dtype in _CAST_TYPES  # the hand-off leaves such a Cast out


def _known_rounding(node: ir.Node) -> bool:
    """Axera lists one rounding. Its own YOLO examples have another, with which PyTorch repeats values."""
    rounding = attribute(node, "nearest_mode")
    if attribute(node, "mode", "nearest") != "nearest" or rounding == "round_prefer_ceil":
        return True
    is_pytorchs = (rounding, attribute(node, "coordinate_transformation_mode")) == ("floor", "asymmetric")
    return is_pytorchs and only_repeats(node)


def _no_unit_factor_at_output(node: ir.Node) -> bool:
    factors = map(constant_of, node.inputs[node.op_type == "Div" :])
    return not node.outputs[0].is_graph_output() or not any(f is not None and np.all(f == 1) for f in factors)


# fmt: off
_SHARED = (
    longest_axis(_LARGEST_INT32),
    Limit("known-op", "the op must be on one of Axera's operator lists",
          lambda node: node.op_type in _KNOWN_OPS),
    Limit("first-extreme", "select_last_index must be 0",
          _setting("select_last_index", 0), ("ArgMax", "ArgMin")),
    Limit("count-padding", "count_include_pad must be 1",
          _setting("count_include_pad", 1, default=0), ("AveragePool",)),
    Limit("inference-form", "training_mode must be 0",
          _setting("training_mode", 0), ("BatchNormalization",)),
    Limit("no-dilation", "dilations must be 1", _undilated, ("ConvTranspose", "MaxPool")),
    Limit("no-output-shape", "output_shape must not be set",
          lambda node: not attribute(node, "output_shape"), ("ConvTranspose",)),
    Limit("output-padding", "output_padding must not exceed the padding at the end",
          _output_padding_within_pads, ("ConvTranspose",)),
    Limit("plain-sum", "exclusive and reverse must be 0",
          lambda node: not attribute(node, "exclusive") and not attribute(node, "reverse"), ("CumSum",)),
    Limit("flat-indices", "the indices must have rank 1", lambda node: _rank(node, 1) == 1, ("Gather",)),
    Limit("last-axis", "only the last axis may be normalized",
          _on_last_axis, ("LayerNormalization", "LpNormalization")),
    Limit("row-major", "storage_order must be 0", _setting("storage_order", 0), ("MaxPool",)),
    Limit("constant-padding", "the mode must be constant, with no axes input",
          lambda node: _setting("mode", "constant")(node) and input_at(node, 3) is None, ("Pad",)),
    Limit("scalar-exponent", "the exponent must be one constant number", _scalar_exponent, ("Pow",)),
    Limit("channel-slope", "a 4-D input needs a slope of shape (1, C, 1, 1)", _slope_per_channel, ("PRelu",)),
    Limit("real-reduction", "noop_with_empty_axes must be 0",
          _setting("noop_with_empty_axes", 0), _REDUCTIONS),
    Limit("resize-mode", "the mode must be nearest or linear",
          _setting("mode", "nearest", "linear"), ("Resize",)),
    Limit("fixed-sampling", "sampling_ratio must not be 0",
          lambda node: bool(attribute(node, "sampling_ratio")), ("RoiAlign",)),

    Limit("cast-type", "Axera lists casts only to FP32 and to integers of 8 to 32 bits",
          _listed_cast, ("Cast",), fatal=False),
    Limit("resize-rounding",
          "nearest_mode must be round_prefer_ceil, or PyTorch's floor with a whole factor",
          _known_rounding, ("Resize",), fatal=False),
    Limit("failed-alone", "the op is listed, but a graph of it alone is reported not to build",
          lambda node: False, ("LpNormalization", "Xor"), fatal=False),
    Limit("matrix-product", "a Mul of vectors is reported not to build",
          lambda node: len(shape_of(node.outputs[0])) != 1, ("Mul",), fatal=False),
    Limit("unit-factor", "an output that is a product with exactly 1 is reported not to build",
          _no_unit_factor_at_output, ("Mul", "Div"), fatal=False),
)
_OWN = {
    "AX620E": (
        Limit("sine", "Sin failed to build in Pulsar2 3.3", lambda node: False, ("Sin",), fatal=False),
        Limit("batched-lp-norm", "a 2-D input is reported not to build",
              lambda node: _rank(node) != 2, ("LpNormalization",), fatal=False),
    ),
}
# fmt: on


def limits_of(chip: Chip) -> tuple[Limit, ...]:
    listed = Limit(
        "listed-op",
        "the op is listed for other Axera chips, but not for this one",
        lambda node: False,
        tuple(sorted(_KNOWN_OPS - chip.ops)),
        fatal=False,
    )
    modes = chip.depth_to_space_modes
    block_order = Limit(
        "block-order", f"the mode must be {' or '.join(modes)}", _setting("mode", *modes), ("DepthToSpace",)
    )
    return (*_SHARED, block_order, *([listed] if listed.op_types else []), *_OWN.get(chip.name, ()))
