"""Convolutions and pools, as unpadded NHWC ones of a size that the core has."""

import math
from functools import partial, reduce
from itertools import product

import numpy as np
import onnx_ir as ir

from qforge.core.graph import attribute, shape_of
from qforge.targets.gx.cores import APUS, LEO, Core, LimitBroken
from qforge.targets.gx.graphdef import Tensor
from qforge.targets.gx.translation import Held, Translate, Translation, channels_last

Pair = tuple[int, int]

_LARGEST_POOL = 15


def _conv(to: Translation, node: ir.Node) -> Held:
    x, (weight, bias) = _image(to, node), to.parameters(node)
    kernel = _dilated(weight, node).transpose(2, 3, 1, 0)
    x = to.emit.pad(x, dict(enumerate(_pads(node), 1)))
    return _held(to, node, to.biased(_grouped(to, node, x, kernel, _pair(node, "strides")), bias))


def _conv_transpose(to: Translation, node: ir.Node) -> Held:
    """Zeros go between the input's values, and the flipped kernel slides over that."""
    emit, x, (weight, bias) = to.emit, _image(to, node), to.parameters(node)
    by_group = np.split(_dilated(weight, node)[:, :, ::-1, ::-1], attribute(node, "group", 1))
    kernel = np.concatenate(by_group, 1).transpose(2, 3, 0, 1)
    geometry = zip((1, 2), _pair(node, "strides"), _pads(node), _output_size(node), strict=True)
    for axis, step, (cropped, _), size in geometry:
        shape, reach = x.shape, kernel.shape[axis - 1] - 1
        rows = emit.reshape(x, (math.prod(shape[: axis + 1]), math.prod(shape[axis + 1 :])))
        rows = emit.pad(rows, {1: (0, (step - 1) * rows.shape[1])})
        x = emit.reshape(rows, (*shape[:axis], shape[axis] * step, *shape[axis + 1 :]))
        x = emit.pad(x, {axis: (reach, max(cropped + size - x.shape[axis], 0))})
        x = emit.slice(x, axis, cropped, size + reach)
    return _held(to, node, to.biased(_grouped(to, node, x, kernel, (1, 1)), bias))


def _grouped(to: Translation, layer: ir.Node, x: Tensor, kernel: np.ndarray, strides: Pair) -> Tensor:
    groups, width = attribute(layer, "group", 1), kernel.shape[2]
    if 1 < groups == kernel.shape[3] == x.shape[3]:
        return _convolve(to, layer, x, kernel.transpose(0, 1, 3, 2), strides, depthwise=True)
    parts = [
        _convolve(to, layer, to.emit.slice(x, 3, group * width, width), part, strides, depthwise=False)
        for group, part in enumerate(np.split(kernel, groups, 3))
    ]
    return to.emit.concat(parts, 3)


def _convolve(
    to: Translation, layer: ir.Node | None, x: Tensor, kernel: np.ndarray, strides: Pair, *, depthwise: bool
) -> Tensor:
    """Splits a kernel that the core lacks into tiles and sums their results.

    A stride that the core lacks is applied afterwards, by subsampling.
    """
    emit = to.emit
    if x.shape[0] > emit.core.largest_batch:
        raise LimitBroken("batch")
    tile, longest_stride = _native_window(emit.core, x, kernel, depthwise)
    reach = [x.shape[1 + n] - kernel.shape[n] for n in (0, 1)]
    sizes = [reach[n] // strides[n] + 1 for n in (0, 1)]
    common = math.gcd(*(strides[n] for n in (0, 1) if sizes[n] > 1)) or 1
    stride = common if common <= longest_stride else 1
    counts = [(sizes[n] - 1) * strides[n] // stride + 1 for n in (0, 1)]
    extra = [-kernel.shape[n] % tile[n] for n in (0, 1)]
    kernel = np.pad(kernel, [(0, extra[0]), (0, extra[1]), (0, 0), (0, 0)])
    x = emit.pad(x, {1: (0, extra[0]), 2: (0, extra[1])})
    corners = product(*(range(0, kernel.shape[n], tile[n]) for n in (0, 1)))
    tiles = {(top, left): kernel[top : top + tile[0], left : left + tile[1]] for top, left in corners}
    terms = []
    for corner in [corner for corner, part in tiles.items() if part.any()] or [(0, 0)]:
        window = x
        for n in (0, 1):
            if (window.shape[1 + n] - tile[n]) // stride + 1 != counts[n] or corner[n]:
                window = emit.slice(window, 1 + n, corner[n], (counts[n] - 1) * stride + tile[n])
        terms.append(_native(to, window, to.kernel(tiles[corner], layer), stride, counts, depthwise))
    total = reduce(partial(emit.binary, "Add"), terms)
    for n in (0, 1):
        total = emit.slice(total, 1 + n, 0, sizes[n], strides[n] // stride)
    return total


def _native_window(core: Core, x: Tensor, kernel: np.ndarray, depthwise: bool) -> tuple[Pair, int]:
    """The size of the tiles to cut this kernel into, and the longest stride that they may take."""
    height, width = kernel.shape[:2]
    if core is APUS and not depthwise:
        return ((height, width), 1) if height == 1 and 1 in (width, x.shape[1]) else ((3, 3), 2)
    if core is APUS or core is LEO:
        side, stride = (255, 255) if core is APUS else (11, 63)
    elif depthwise or x.shape[3] == 1:
        side, stride = 11 if min(height, 11) * min(width, 11) <= 49 else 7, 4
    else:
        side, stride = 15, 15
    return (math.ceil(height / math.ceil(height / side)), math.ceil(width / math.ceil(width / side))), stride


def _native(
    to: Translation, x: Tensor, kernel: Tensor, stride: int, size: list[int], depthwise: bool
) -> Tensor:
    emit, batch, channels = to.emit, x.shape[0], kernel.shape[2 if depthwise else 3]
    op = partial(
        emit.op, "DepthwiseConv2dNative" if depthwise else "Conv2D", padding="VALID", dilations=[1] * 4
    )
    if depthwise and emit.core is LEO:
        inputs = [emit.transpose(x, (0, 3, 1, 2)), kernel]
        planes = op(inputs, (batch, channels, *size), strides=[1, 1, stride, stride], data_format="NCHW")
        return emit.transpose(planes, (0, 2, 3, 1))
    return op([x, kernel], (batch, *size, channels), strides=[1, stride, stride, 1], data_format="NHWC")


def _pool(to: Translation, node: ir.Node) -> Held:
    emit, x = to.emit, _image(to, node)
    window, strides, sizes = _pair(node, "kernel_shape"), _pair(node, "strides"), _output_size(node)
    dilations, pads = _pair(node, "dilations"), _pads(node)
    # For each axis, the input position of every cell of every window.
    cells = [
        np.arange(sizes[n])[:, None] * strides[n] + np.arange(window[n]) * dilations[n] - pads[n][0]
        for n in (0, 1)
    ]
    op = "MaxPool" if node.op_type == "MaxPool" else "AvgPool"
    tiles_input = all(
        np.array_equal(cells[n].ravel(), np.arange(min(cells[n].size, x.shape[1 + n]))) for n in (0, 1)
    )
    if tiles_input and op in emit.core.ops and 1 < max(window) <= _LARGEST_POOL:
        x, size = emit.slice(emit.slice(x, 1, 0, cells[0].size), 2, 0, cells[1].size), [1, *window, 1]
        shape = (x.shape[0], *sizes, x.shape[3])
        return _held(
            to, node, emit.op(op, [x], shape, ksize=size, strides=size, padding="VALID", data_format="NHWC")
        )
    return _held(to, node, _largest(to, x, cells) if op == "MaxPool" else _average(to, node, x, cells))


def _largest(to: Translation, x: Tensor, cells: list[np.ndarray]) -> Tensor:
    """One axis at a time. A cell in the padding repeats one of its window's own, which changes no maximum."""
    for axis, positions in enumerate(cells, 1):
        inside = (positions >= 0) & (positions < x.shape[axis])
        first = positions[np.arange(len(positions)), inside.argmax(1)]
        taps = np.where(inside, positions, first[:, None].clip(0, x.shape[axis] - 1)).T
        x = reduce(to.emit.maximum, [to.emit.take(x, axis, tap) for tap in taps])
    return x


def _average(to: Translation, node: ir.Node, x: Tensor, cells: list[np.ndarray]) -> Tensor:
    """A depthwise convolution, and then a correction for the windows that cross the border."""
    window, pads, shares = _pair(node, "kernel_shape"), _pads(node), []
    for axis, positions in enumerate(cells, 1):
        before, after = pads[axis - 1] if attribute(node, "count_include_pad", 0) else (0, 0)
        shares.append(((positions >= -before) & (positions < x.shape[axis] + after)).mean(1))
        x = to.emit.pad(x, {axis: (pads[axis - 1][0], max(positions.max() + 1 - x.shape[axis], 0))})
    box = _dilated(np.full((x.shape[3], 1, *window), 1 / math.prod(window), np.float32), node)
    mean = _convolve(to, None, x, box.transpose(2, 3, 0, 1), _pair(node, "strides"), depthwise=True)
    share = np.outer(*shares)[None, :, :, None]
    return mean if (share == 1).all() else to.emit.binary("Mul", mean, 1 / np.where(share, share, 1))


def _image(to: Translation, node: ir.Node) -> Tensor:
    """The input in NHWC. A 1-D signal is an image of one row."""
    rank = len(shape_of(node.inputs[0]))
    if rank not in (3, 4):
        raise LimitBroken("window-rank")
    x = to.tensor(node.inputs[0], channels_last(rank))
    return x if rank == 4 else to.emit.reshape(x, (x.shape[0], 1, *x.shape[1:]))


def _held(to: Translation, node: ir.Node, image: Tensor) -> Held:
    shape = shape_of(node.outputs[0])
    order = channels_last(len(shape))
    return Held(to.emit.reshape(image, [shape[axis] for axis in order]), order)


def _pair(node: ir.Node, name: str) -> Pair:
    height, width = [1, 1, *attribute(node, name, ())][-2:]
    return height, width


def _output_size(node: ir.Node) -> Pair:
    *_, height, width = 1, *shape_of(node.outputs[0])[2:]
    return height, width


def _pads(node: ir.Node) -> list[Pair]:
    pads = attribute(node, "pads")
    return [(0, 0), *zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)][-2:]


def _dilated(weight: np.ndarray, node: ir.Node) -> np.ndarray:
    """With two spatial axes, and with the dilation written out as zeros."""
    weight = weight if weight.ndim == 4 else weight[:, :, None]
    (down, across), (height, width) = _pair(node, "dilations"), weight.shape[2:]
    spread = np.zeros((*weight.shape[:2], (height - 1) * down + 1, (width - 1) * across + 1), np.float32)
    spread[:, :, ::down, ::across] = weight
    return spread


RULES: dict[str, Translate] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _pool,
    "AveragePool": _pool,
}
