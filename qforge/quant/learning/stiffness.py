"""Puts the rounding regulariser in each weight's own units, so that one strength suits every layer.

Along one weight the loss is a parabola of curvature H. Adding (H/8)·(1 − (2h − 1)²) makes it a straight
line between the two codes: a weaker term leaves the weight undecided, a stronger one pins it where it is.
"""

import torch
from torch import Tensor

from qforge.quant.learning.loss import BlockLoss
from qforge.quant.learning.rounding import CURVATURE_PER_STIFFNESS
from qforge.quant.learning.training import Batch, BlockModel


def set_stiffness(model: BlockModel, batches: list[Batch], loss: BlockLoss) -> None:
    """H is the mean squared gradient of random directions in the block's outputs."""
    slopes = {each: slope for each in model.roundings.values() if (slope := each.slope()) is not None}
    if not slopes:
        return
    latents = [rounding.layer.trained[0].requires_grad_() for rounding in slopes]
    totals = [torch.zeros_like(latent) for latent in latents]
    for batch in batches:
        outputs = model(batch)
        gradients = torch.autograd.grad(loss.probe(outputs), latents, materialize_grads=True)
        for total, gradient in zip(totals, gradients, strict=True):
            total.addcmul_(gradient, gradient)
    with torch.no_grad():
        ratio = loss.against_squared_error(outputs, batch.targets)
    for (rounding, slope), latent, total in zip(slopes.items(), latents, totals, strict=True):
        latent.requires_grad_(False)
        rounding.stiffness = _smoothed(total * ratio / slope**2) / (CURVATURE_PER_STIFFNESS * len(batches))


def _smoothed(curvature: Tensor) -> Tensor:
    """A few probes are too noisy for single weights: take a factor for each row and one for each column."""
    mean = curvature.mean().clamp(min=1e-30)
    rows = curvature.mean(list(range(1, curvature.ndim)), keepdim=True)
    return (
        torch.empty_like(curvature)
        .copy_(rows * (curvature.mean(0, keepdim=True) / mean))
        .clamp_(min=mean * 1e-4)
    )
