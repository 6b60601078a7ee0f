"""Windows with their geometry written out, so that no later stage derives padding again."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, made_only_for_reader
from qforge.core.errors import UserError
from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.core.op_traits import POOLS, WINDOWED
from qforge.core.origins import describe
from qforge.core.rewriting import Replacement, rule


@dataclass(frozen=True)
class _Window:
    """One entry for each spatial axis; `pads` has a row for the starts and one for the ends."""

    size: np.ndarray
    kernel: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    pads: np.ndarray

    @classmethod
    def of(cls, node: ir.Node) -> "_Window":
        size = shape_of(node.inputs[0])[2:]
        return cls(
            np.array(size),
            np.array(attribute(node, "kernel_shape") or shape_of(node.inputs[1])[2:]),
            np.array(attribute(node, "strides", [1] * len(size))),
            np.array(attribute(node, "dilations", [1] * len(size))),
            np.array(attribute(node, "pads", [0, 0] * len(size))).reshape(2, -1),
        )

    @property
    def extent(self) -> np.ndarray:
        return (self.kernel - 1) * self.dilations + 1

    def span(self, steps: np.ndarray) -> np.ndarray:
        """The length that so many windows cover."""
        return (steps - 1) * self.strides + self.extent


@rule(*WINDOWED)
def make_padding_explicit(node: ir.Node, edit: Editor) -> Replacement:
    """Writes out `kernel_shape`, `strides` and `pads`; for a convolution, also `dilations` and `group`."""
    is_pool = node.op_type in POOLS
    if not is_pool:
        _check_channels(node)
    required = {"kernel_shape", "strides", "pads", *(() if is_pool else ("dilations", "group"))}
    if required <= node.attributes.keys() and not {"auto_pad", "output_shape"} & node.attributes.keys():
        return None
    window, mode = _Window.of(node), attribute(node, "auto_pad", "NOTSET")
    pads = window.pads if mode == "NOTSET" else 0 * window.pads
    changes = (
        {} if is_pool else {"dilations": window.dilations.tolist(), "group": attribute(node, "group", 1)}
    )
    if node.op_type == "ConvTranspose":
        extra = np.array(attribute(node, "output_padding", [0] * len(window.size)))
        if wanted := attribute(node, "output_shape"):
            excess = window.span(window.size) + extra - wanted[-len(window.size) :]
            changes["output_padding"] = (extra + np.maximum(-excess, 0)).tolist()
            pads = _halves(excess, mode)
        elif mode.startswith("SAME"):
            pads = _halves(window.span(window.size) + extra - window.size * window.strides, mode)
    elif mode.startswith("SAME"):
        pads = _halves(window.span(-(-window.size // window.strides)) - window.size, mode)
        changes["ceil_mode"] = None
    geometry = {"kernel_shape": window.kernel, "strides": window.strides, "pads": pads.ravel()}
    changes |= {name: values.tolist() for name, values in geometry.items()}
    return edit.copy(node, auto_pad=None, output_shape=None, **changes)


def _halves(total: np.ndarray, mode: str) -> np.ndarray:
    total = np.maximum(total, 0)
    smaller, larger = total // 2, total - total // 2
    return np.stack([smaller, larger] if mode == "SAME_UPPER" else [larger, smaller])


def _check_channels(node: ir.Node) -> None:
    """ONNX's shape inference lets a wrong channel count through."""
    shape, weight = shape_of(node.inputs[0]), shape_of(node.inputs[1])
    channels = weight[1] * attribute(node, "group", 1) if node.op_type == "Conv" else weight[0]
    if shape[1] != channels:
        raise UserError(f"Node {describe(node)} expects {channels} channels, but its input is {list(shape)}.")
    if 0 in shape_of(node.outputs[0]):
        raise UserError(f"The input of node {describe(node)}, {list(shape)}, is smaller than its kernel.")


@rule(*POOLS)
def drop_window_outside_input(node: ir.Node, edit: Editor) -> Replacement:
    """With ceil_mode, runtimes skip a last window that starts past the input; our opset's shapes count it."""
    if not attribute(node, "ceil_mode", 0):
        return None
    window = _Window.of(node)
    steps = -(-(window.size + window.pads.sum(0) - window.extent) // window.strides) + 1
    outside = (steps - 1) * window.strides >= window.size + window.pads[0]
    if not outside.any():
        return None
    x, size, pads = node.inputs[0], window.size, window.pads
    ends = np.maximum(window.span(steps - outside) - size - pads[0], 0)
    if attribute(node, "count_include_pad", 0) and (ends > pads[1]).any():
        # The divisor counts the stated padding but not what ceil_mode adds, so the stated padding gets its
        # own Pad.
        stated = np.stack([pads[0], np.minimum(pads[1], ends)])
        x = edit.op("Pad", x, np.pad(stated, [(0, 0), (2, 0)]).ravel())
        added = [0] * len(size) + (ends - stated[1]).tolist()
        return edit.copy(node, [x], ceil_mode=0, count_include_pad=0, pads=added)
    return edit.copy(node, ceil_mode=0, pads=[*pads[0].tolist(), *ends.tolist()])


@rule("Conv")
def fold_pad_into_conv(node: ir.Node, edit: Editor) -> Replacement:
    pad = made_only_for_reader(node.inputs[0], "Pad")
    if pad is None or attribute(pad, "mode", "constant") != "constant" or input_at(pad, 3) is not None:
        return None
    pads = constant_of(pad.inputs[1])
    fill = np.zeros(1) if input_at(pad, 2) is None else constant_of(pad.inputs[2])
    if pads is None or fill is None or fill.any() or (pads < 0).any() or pads.reshape(2, -1)[:, :2].any():
        return None
    total = _Window.of(node).pads + pads.reshape(2, -1)[:, 2:]
    return edit.copy(node, [pad.inputs[0], *node.inputs[1:]], pads=total.ravel().tolist())
