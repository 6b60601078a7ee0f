"""Convolutions and matrix products.

Conv, ConvTranspose and FullyConnected take any batch size and read their weights from their
arguments, because the quantizers call them directly with weights that change.
"""

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from qforge.core.graph import FUSED_DOMAIN, attribute
from qforge.engine import products
from qforge.engine.compiled import depthwise, winograd
from qforge.engine.ops import layout
from qforge.engine.ops.registry import Kernel, Unsupported, register_function, register_op
from qforge.engine.ops.static import explicit_pads, per_axis, static_shape

register_function("FullyConnected", products.linear, FUSED_DOMAIN)


@register_op("MatMul")
def matmul(node: ir.Node) -> Kernel:
    return lambda a, b: a @ b if a.is_cpu or a.is_floating_point() else _integer_matmul(a, b)


def _integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    """CUDA multiplies no integer matrices. Products of 16-bit digits add up exactly in FP64."""
    places = range(0, 8 * a.element_size(), 16)
    left, right = ([(x.long() >> place & 0xFFFF).double() for place in places] for x in (a, b))
    terms = [
        (x @ y).long() << 16 * (i + j)
        for i, x in enumerate(left)
        for j, y in enumerate(right[: len(left) - i])
    ]
    return sum(terms[1:], terms[0]).to(a.dtype)


@register_op("Einsum")
def einsum(node: ir.Node) -> Kernel:
    equation = attribute(node, "equation")
    return lambda *operands: torch.einsum(equation, *operands)


@register_op("Conv")
def conv(node: ir.Node) -> Kernel:
    rank = _spatial_rank(node)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    strides, dilations = per_axis(node, "strides", 1, rank), per_axis(node, "dilations", 1, rank)
    groups = attribute(node, "group", 1)
    begins, ends = explicit_pads(node, rank)

    outputs, channels, *taps = static_shape(node.inputs[1])
    if set(taps) == {1} and max(strides) > 1 and channels < 16:
        # For these, oneDNN's weight gradient writes past its buffer and crashes the process.
        kept = tuple(slice(None, None, stride) for stride in (1, 1, *strides))
        return lambda x, weight, bias=None: convolve(
            layout.pad(x, begins, ends)[kept], weight, bias, groups=groups
        )
    if winograd.fits(node):
        return winograd.convolve
    if taps == [1, 1] and {groups, *strides} == {1} and not any([*begins, *ends]):
        return products.pointwise

    def padded(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x, pads = (x, begins) if begins == ends else (layout.pad(x, begins, ends), (0,) * rank)
        if rank == 2 and channels == 1 and groups == outputs > 1:
            return depthwise.convolve(x, weight, bias, strides, pads, dilations)
        return convolve(x, weight, bias, strides, pads, dilations, groups)

    return padded


@register_op("ConvTranspose")
def conv_transpose(node: ir.Node) -> Kernel:
    rank = _spatial_rank(node)
    convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[rank - 1]
    strides, dilations = per_axis(node, "strides", 1, rank), per_axis(node, "dilations", 1, rank)
    groups = attribute(node, "group", 1)
    begins, ends = _transposed_crops(node, strides, dilations)

    # torch crops both sides alike, and can give back less than one stride at the end.
    given_back = [begin - end for begin, end in zip(begins, ends, strict=True)]
    if min(begins) >= 0 and all(0 <= n < stride for n, stride in zip(given_back, strides, strict=True)):
        return lambda x, weight, bias=None: convolve(
            x, weight, bias, strides, begins, given_back, groups, dilations
        )

    pads = [-n for n in begins], [-n for n in ends]

    def cropped(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = layout.pad(convolve(x, weight, None, strides, 0, 0, groups, dilations), *pads)
        return y if bias is None else y + bias.reshape(-1, *[1] * rank)

    return cropped


def _transposed_crops(
    node: ir.Node, strides: tuple[int, ...], dilations: tuple[int, ...]
) -> tuple[list[int], list[int]]:
    """How much of the full result is cut off before and after each axis; negative where it grows."""
    rank = len(strides)
    begins, ends = map(list, explicit_pads(node, rank))
    extras = per_axis(node, "output_padding", 0, rank)
    if wanted := attribute(node, "output_shape"):
        sizes, kernel = static_shape(node.inputs[0])[2:], static_shape(node.inputs[1])[2:]
        for axis, length in enumerate(wanted[-rank:]):
            full = strides[axis] * (sizes[axis] - 1) + dilations[axis] * (kernel[axis] - 1) + 1
            surplus = full + extras[axis] - length
            begins[axis] = max(surplus + 1, 0) // 2
            ends[axis] = surplus - begins[axis]
    return begins, [end - extra for end, extra in zip(ends, extras, strict=True)]


def _spatial_rank(node: ir.Node) -> int:
    rank = len(static_shape(node.inputs[1])) - 2
    if not 1 <= rank <= 3:
        raise Unsupported(f"it has {rank} spatial axes, and kernels exist for 1 to 3")
    return rank
