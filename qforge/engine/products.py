"""Matrix products that take oneDNN's way where torch's own, through MKL, is half as fast."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from qforge.engine.compiled import passes

_THINNEST, _FEWEST_TERMS = 16, 1 << 22  # below these, oneDNN's set-up and copies cost what it gains


@cache
def prefers_onednn() -> bool:
    """MKL uses AVX-512 only on Intel's processors."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.backends.mkldnn.is_available():
        return False
    from llvmlite import binding as llvm

    return llvm.get_host_cpu_name().startswith("znver")


def is_quicker(tensor: Tensor, *sizes: int) -> bool:
    """Whether a product with these three sizes, of tensors like this one, goes through oneDNN."""
    is_large = min(sizes) >= _THINNEST and math.prod(sizes) >= _FEWEST_TERMS
    return is_large and passes.is_plain(tensor) and prefers_onednn()


def _in_onednn(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """It takes `b` by rows or by columns, but is very slow if there are gaps between them."""
    b = b.contiguous().T if b.stride(1) == 1 else b.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(passes.by_rows(a), b, bias, "none", [], "")


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, or two equal batches of them. It has no gradient."""
    if not is_quicker(a, *a.shape[-2:], b.shape[-1]):
        return a @ b
    if a.ndim == 2:
        return _in_onednn(a, b)
    products = list(map(_in_onednn, a, b))
    return products[0][None] if len(products) == 1 else torch.stack(products)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total.baddbmm_`, or for two matrices `total.addmm_`. It has no gradient."""
    if not is_quicker(a, *a.shape[-2:], b.shape[-1]):
        return total.addmm_(a, b) if total.ndim == 2 else total.baddbmm_(a, b)
    for each, left, right in [(total, a, b)] if total.ndim == 2 else zip(total, a, b, strict=True):
        each += _in_onednn(left, right)
    return total


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not is_quicker(x, math.prod(x.shape[:-1]), *weight.shape):
        return functional.linear(x, weight, bias)
    return _Linear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A plain 1×1 convolution. Torch gives a small batch to MKL, image by image."""
    pixels, matrix = x.movedim(1, -1), weight[:, :, 0, 0]
    if not is_quicker(x, math.prod(pixels.shape[:-1]), *matrix.shape):
        return torch.conv2d(x, weight, bias)
    return linear(pixels, matrix, bias).movedim(-1, 1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _in_onednn(x, weight.T, bias if bias is None else bias.contiguous())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            multiply(grad, weight) if of_x else None,
            multiply(grad.T, x) if of_weight else None,
            grad.sum(0) if of_bias else None,
        )
