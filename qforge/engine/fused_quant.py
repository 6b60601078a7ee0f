"""`Arithmetic` as Triton kernels: one pass over memory where plain torch takes five to ten.

A kernel sees its tensors as flat memory, so all of a call's tensors are given the same dense layout.
Scalars are read on the device and sizes are plain arguments, so each kernel is compiled once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qforge.engine.fake_quant import OVERSHOOT, STRETCH, Arithmetic

_BLOCK = tl.constexpr(1024)
_STRETCH, _OVERSHOOT = tl.constexpr(STRETCH), tl.constexpr(OVERSHOOT)
_NO_FRACTION = tl.constexpr(1.5 * 2**23)  # FP32 holds only integers here: adding it rounds, ties to even

# Triton reads annotations as argument types, so the kernels have none.
# mypy: allow-untyped-defs


@triton.jit
def _this_block(count):
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    return at, at < count


@triton.jit(do_not_specialize=["count"])
def _quantize(x_ptr, scale_ptr, lowest_ptr, highest_ptr, y_ptr, count):
    at, valid = _this_block(count)
    scale = tl.load(scale_ptr)
    centred = tl.div_rn(tl.load(x_ptr + at, valid, 0.0), scale)  # Triton's `/` is approximate
    centred = tl.clamp(centred, tl.load(lowest_ptr), tl.load(highest_ptr), tl.PropagateNan.ALL)
    tl.store(y_ptr + at, (centred + _NO_FRACTION - _NO_FRACTION) * scale, valid)


@triton.jit(do_not_specialize=["count"])
def _quantize_backward(grad_ptr, x_ptr, y_ptr, scale_ptr, lowest_ptr, highest_ptr, out_ptr, sums_ptr, count):
    at, valid = _this_block(count)
    grad, x, scale = tl.load(grad_ptr + at, valid, 0.0), tl.load(x_ptr + at, valid, 0.0), tl.load(scale_ptr)
    inside = (x > (tl.load(lowest_ptr) - 0.5) * scale) & (x < (tl.load(highest_ptr) + 0.5) * scale)
    tl.store(out_ptr + at, tl.where(inside, grad, 0.0), valid)
    if sums_ptr is not None:  # a sum for each block, as atomic adds would differ from run to run
        error = tl.load(y_ptr + at, valid, 0.0) - tl.where(inside, x, 0.0)
        block, blocks = tl.program_id(0), tl.num_programs(0)
        tl.store(sums_ptr + block, tl.div_rn(tl.sum(grad * error, 0), scale))
        tl.store(sums_ptr + blocks + block, tl.sum(tl.where(inside, 0.0, grad), 0) * scale)


@triton.jit(do_not_specialize=["count"])
def _soft_round(logits_ptr, soft_ptr, count):
    at, valid = _this_block(count)
    stretched = _STRETCH / (1 + tl.exp(-tl.load(logits_ptr + at, valid, 0.0))) - _OVERSHOOT
    tl.store(soft_ptr + at, tl.clamp(stretched, 0.0, 1.0, tl.PropagateNan.ALL), valid)


@triton.jit(do_not_specialize=["count"])
def _soft_round_backward(grad_ptr, soft_ptr, beta_ptr, strength_ptr, out_ptr, count):
    at, valid = _this_block(count)
    soft, beta = tl.load(soft_ptr + at, valid, 0.0), tl.load(beta_ptr)
    centred = 2 * soft - 1
    pull = tl.exp(tl.log(tl.maximum(tl.abs(centred), 0.02)) * (beta - 2)) * centred
    slope = _STRETCH / 4 - centred * centred * (0.25 / _STRETCH)
    total = tl.load(grad_ptr + at, valid, 0.0) - 2 * beta * tl.load(strength_ptr) * pull
    tl.store(out_ptr + at, tl.where((soft > 0) & (soft < 1), total * slope, 0.0), valid)


class FusedArithmetic(Arithmetic):
    """For FP32 tensors, which is all that the engine trains."""

    def quantize(self, x: Tensor, scale: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
        y = torch.empty_like(x)
        _launch(_quantize, y, _laid_out_as(y, x), scale, lowest, highest, y)
        return y

    def quantize_backward(
        self, grad: Tensor, x: Tensor, y: Tensor, scale: Tensor, lowest: Tensor, highest: Tensor, learns: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        grad_x = torch.empty_like(y)
        sums = y.new_empty(2, _blocks(y)) if learns else None
        tensors = (_laid_out_as(grad_x, tensor) for tensor in (grad, x, y))
        _launch(_quantize_backward, grad_x, *tensors, scale, lowest, highest, grad_x, sums)
        if sums is None:
            return grad_x, None, None
        grad_scale, grad_lowest = sums.sum(1)
        return grad_x, grad_scale, grad_lowest

    def soft_round(self, logits: Tensor) -> Tensor:
        soft = torch.empty_like(logits)
        _launch(_soft_round, soft, _laid_out_as(soft, logits), soft)
        return soft

    def soft_round_backward(self, grad: Tensor, soft: Tensor, beta: Tensor, strength: Tensor) -> Tensor:
        result = torch.empty_like(soft)
        tensors = (_laid_out_as(result, tensor) for tensor in (grad, soft))
        _launch(_soft_round_backward, result, *tensors, beta, strength, result)
        return result


def _blocks(tensor: Tensor) -> int:
    return triton.cdiv(tensor.numel(), _BLOCK.value)


def _launch(kernel: Any, over: Tensor, *arguments: Tensor | None) -> None:
    kernel[(_blocks(over),)](*arguments, over.numel())


def _laid_out_as(dense: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, copied only if its elements lie elsewhere in memory than those of `dense`."""
    strides = zip(dense.shape, dense.stride(), tensor.stride(), strict=True)
    if all(size == 1 or wanted == actual for size, wanted, actual in strides):
        return tensor
    return torch.empty_like(dense).copy_(tensor)
