"""Scales the rounding regulariser by each weight's curvature, so that one strength suits every layer.

As a weight moves from one code (h = 0) to the next (h = 1), the loss follows a parabola of curvature H.
Adding (H/8)·(1 − (2h − 1)²) turns that into a straight line. A weaker term would leave the weight between the
codes, and a stronger one would pin it to the code where it started.
"""

import torch
from torch import Tensor

from qforge.quant.learning.loss import BlockLoss
from qforge.quant.learning.rounding import CURVATURE_PER_STIFFNESS
from qforge.quant.learning.training import Batch, BlockModel


def set_stiffness(model: BlockModel, batches: list[Batch], loss: BlockLoss) -> None:
    """H is estimated as the mean squared gradient of random projections of the block's outputs."""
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
    """A few probes are too noisy for single weights, so this fits one factor per row and one per column."""
    mean = curvature.mean().clamp(min=1e-30)
    rows = curvature.mean(list(range(1, curvature.ndim)), keepdim=True)
    return (
        torch.empty_like(curvature)
        .copy_(rows * (curvature.mean(0, keepdim=True) / mean))
        .clamp_(min=mean * 1e-4)
    )
