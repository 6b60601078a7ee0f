"""A depthwise convolution's gradient for its weights, for which oneDNN has a quick kernel only up to 3×3."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qforge.engine.compiled import passes
from qforge.engine.compiled.kernel import Kernel
from qforge.engine.compiled.language import Array, Code, Number

_PARTS = 16  # whatever the threads, so that the sums have one order


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *window: Sequence[int]) -> Tensor:
    """`window` is the strides, the padding and the dilations along both axes."""
    if weight.requires_grad and x.numel() >= passes.PART and passes.is_plain(x):
        return _Convolution.apply(x, weight, bias, window)
    return _in_torch(x, weight, bias, window)


def _in_torch(x: Tensor, weight: Tensor, bias: Tensor | None, window: Sequence[Sequence[int]]) -> Tensor:
    strides, padding, dilations = window
    return torch.conv2d(x, weight, bias, strides, padding, dilations, len(weight))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, window: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.window = window
        return _in_torch(x, weight, bias, window)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, _, of_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        for_x, *_ = torch.ops.aten.convolution_backward(
            grad, x, weight, None, *ctx.window, False, [0, 0], len(weight), [of_x, False, False]
        )
        sums = x.new_zeros(_PARTS, *weight.shape[2:], len(weight))
        images = (each.movedim(1, -1).contiguous() for each in (x, grad))
        rows = math.ceil(len(grad) * grad.shape[2] / _PARTS)
        _add_rows(_PARTS, *images, sums, rows, *(number for pair in ctx.window for number in pair))
        return for_x, sums.sum(0).movedim(-1, 0)[:, None], grad.sum((0, 2, 3)) if of_bias else None, None


@Kernel
def _add_rows(code: Code, x: Array, grad: Array, sums: Array, rows: Number, *window: Number) -> None:
    """A part is `rows` rows of the output."""
    down, across, top, left, tall, wide = window
    images, height, width, channels = grad.shape
    for row in code.share(images * height, rows):
        for i in code.range(0, sums.shape[1]):
            read_row = row % height * down + i * tall - top
            for j in code.range(0, ((read_row > -1) & (read_row < x.shape[1])).choose(sums.shape[2], 0)):
                for column in code.range(0, width):
                    read = column * across + j * wide - left
                    for c in code.range(0, ((read > -1) & (read < x.shape[2])).choose(channels, 0)):
                        pixel = x[row // height, read_row, read, c]
                        sums[code.part, i, j, c] += grad[row // height, row % height, column, c] * pixel
