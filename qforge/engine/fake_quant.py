"""The quantizers' arithmetic, forward and backward: in plain torch, and compiled for large CPU tensors.

Gradients are spelled out rather than left to autograd, so that each function can be one kernel, here or
on CUDA.
"""

from typing import Any

import torch
from torch import Tensor

from qforge.engine.compiled import passes
from qforge.engine.compiled.kernel import Kernel
from qforge.engine.compiled.language import Array, Code, Number

# AdaRound stretches the sigmoid to (-0.1, 1.1) and clips it, so that it reaches 0 and 1 exactly.
STRETCH, OVERSHOOT = 1.2, 0.1


def round_to_grid(x: Tensor, scale: float, lowest: float, highest: float) -> Tensor:
    """Quantizes and dequantizes. `lowest` and `highest` are centred codes (code − zero point)."""
    if passes.suits(x):
        return passes.mapped(_round, x, torch.float32, scale, lowest, highest)
    # CUDA turns division by a Python number into a product, which rounds ties differently.
    divisor = scale if x.is_cpu else x.new_full((), scale)
    return (x / divisor).round_().clamp_(lowest, highest).mul_(scale)


class Arithmetic:
    """`scale`, `lowest`, `highest`, `beta` and `strength` are tensors, to avoid any sync with the host."""

    def quantize(self, x: Tensor, scale: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
        if x.is_cpu:
            return round_to_grid(x, scale.item(), lowest.item(), highest.item())
        return (x / scale).round_().clamp_(lowest, highest).mul_(scale)

    def quantize_backward(
        self, grad: Tensor, x: Tensor, y: Tensor, scale: Tensor, lowest: Tensor, highest: Tensor, learns: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradient for x and, if the grid `learns`, LSQ's for the scale and LSQ+'s for `lowest`."""
        low, high = (lowest - 0.5) * scale, (highest + 0.5) * scale
        if passes.suits(x):
            grad_x, sums = torch.empty_like(y), y.new_empty(2, passes.parts_of(y))
            tensors = (passes.flat(each, grad_x) for each in (grad, x, y, grad_x))
            _round_backward(passes.parts_of(y), *tensors, sums, low.item(), high.item())
            return (grad_x, sums[0].sum() / scale, sums[1].sum() * scale) if learns else (grad_x, None, None)
        if x.is_cpu:
            grad_x = torch.ops.aten.hardtanh_backward(grad, x, low.item(), high.item())
        else:
            grad_x = torch.where((x > low) & (x < high), grad, 0.0)
        if not learns:
            return grad_x, None, None
        grad_scale = (grad * y).addcmul_(grad_x, x, value=-1).sum() / scale
        return grad_x, grad_scale, (grad - grad_x).sum() * scale

    def soft_round(self, logits: Tensor) -> Tensor:
        if passes.suits(logits):
            return passes.mapped(_soft_round, logits, logits.dtype)
        return logits.sigmoid().mul_(STRETCH).sub_(OVERSHOOT).clamp_(0, 1)

    def soft_round_backward(self, grad: Tensor, soft: Tensor, beta: Tensor, strength: Tensor) -> Tensor:
        """Includes the gradient of the regulariser strength · Σ(1 − |2·soft − 1|^β)."""
        if passes.suits(soft):
            result = torch.empty_like(soft)
            tensors = (passes.flat(each, result) for each in (grad, soft, result))
            _soft_round_backward(passes.parts_of(soft), *tensors, beta.item(), strength.item())
            return result
        centred = soft.mul(2).sub_(1)
        pull = centred.abs().clamp_(min=0.02).log_().mul_(beta - 2).exp_().mul_(centred)  # avoids denormals
        slope = centred.square_().mul_(-0.25 / STRETCH).add_(STRETCH / 4)
        return torch.ops.aten.hardtanh_backward(
            pull.mul_(-2 * beta * strength).add_(grad).mul_(slope), soft, 0, 1
        )


@Kernel
def _round(code: Code, x: Array, y: Array, scale: Number, lowest: Number, highest: Number) -> None:
    for i in code.share(x.shape[0], passes.PART):
        y[i] = (x[i] / scale).round().clamp(lowest, highest) * scale


@Kernel
def _round_backward(
    code: Code, grad: Array, x: Array, y: Array, grad_x: Array, sums: Array, low: Number, high: Number
) -> None:
    of_scale, of_lowest = code.sum(code.zero), code.sum(code.zero)
    for i in code.share(x.shape[0], passes.PART):
        inside = (x[i] > low) & (x[i] < high)
        grad_x[i] = inside.choose(grad[i], 0)
        of_scale.add(grad[i] * (y[i] - inside.choose(x[i], 0)))
        of_lowest.add(inside.choose(0, grad[i]))
    sums[0, code.part], sums[1, code.part] = of_scale.total, of_lowest.total


@Kernel
def _soft_round(code: Code, logits: Array, soft: Array) -> None:
    for i in code.share(logits.shape[0], passes.PART):
        soft[i] = (STRETCH / (1 + (0 - logits[i]).clamp(highest=30).exp()) - OVERSHOOT).clamp(0, 1)


@Kernel
def _soft_round_backward(
    code: Code, grad: Array, soft: Array, result: Array, beta: Number, strength: Number
) -> None:
    for i in code.share(soft.shape[0], passes.PART):
        centred = 2 * soft[i] - 1
        pull = (abs(centred).clamp(0.02).log() * (beta - 2)).exp() * centred
        slope = STRETCH / 4 - centred * centred * (0.25 / STRETCH)
        result[i] = ((soft[i] > 0) & (soft[i] < 1)).choose((grad[i] - 2 * beta * strength * pull) * slope, 0)


class LearnedQuantize(torch.autograd.Function):
    """Rounds to the `levels + 1` multiples of `scale` that start at `lowest`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, lowest: Tensor, levels: int, arithmetic: Arithmetic
    ) -> Tensor:
        highest = lowest + levels
        y = arithmetic.quantize(x, scale, lowest, highest)
        ctx.save_for_backward(x, y, scale, lowest, highest)
        ctx.arithmetic = arithmetic
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gradients = ctx.arithmetic.quantize_backward(grad, *ctx.saved_tensors, any(ctx.needs_input_grad[1:]))
        return *gradients, None, None


class SoftRound(torch.autograd.Function):
    """AdaRound's rectified sigmoid. Its regulariser acts through the gradient and is never summed."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, beta: Tensor, strength: Tensor, arithmetic: Arithmetic) -> Tensor:
        soft = arithmetic.soft_round(logits)
        ctx.save_for_backward(soft, beta, strength)
        ctx.arithmetic = arithmetic
        return soft

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return ctx.arithmetic.soft_round_backward(grad, *ctx.saved_tensors), None, None, None


def round_through(x: Tensor) -> Tensor:
    """Rounds, with the gradient of the identity."""
    return x + (x.round() - x).detach()
