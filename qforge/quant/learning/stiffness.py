"""Puts the rounding regulariser in each weight's own units, so that one strength suits every layer.

Along one weight the loss is a parabola of curvature H. Adding (H/8)·(1 − (2h − 1)²) makes it a straight
line between the two codes: a weaker term leaves the weight undecided, a stronger one pins it where it is.
"""

import torch
from torch import Tensor

from qforge.quant.learning.objective import Objective
from qforge.quant.learning.parameters import CURVATURE_PER_STIFFNESS
from qforge.quant.learning.training import Batch, BlockModel


def set_stiffness(model: BlockModel, batches: list[Batch], objective: Objective) -> None:
    """H is the mean squared gradient of random directions in the block's outputs."""
    layers = model.layers.values()
    latents = [layer.latent.requires_grad_() for layer in layers]
    totals = [torch.zeros_like(latent) for latent in latents]
    for batch in batches:
        probe = objective.probe(model(batch))
        for total, gradient in zip(
            totals, torch.autograd.grad(probe, latents, materialize_grads=True), strict=True
        ):
            total.addcmul_(gradient, gradient)
    for layer, total in zip(layers, totals, strict=True):
        layer.latent.requires_grad_(False)
        layer.stiffness = _smoothed(total / layer.slope() ** 2) / (CURVATURE_PER_STIFFNESS * len(batches))


def _smoothed(curvature: Tensor) -> Tensor:
    """A few probes are too noisy for single weights: take a factor for each row and one for each column."""
    mean = curvature.mean().clamp(min=1e-30)
    rows = curvature.mean(list(range(1, curvature.ndim)), keepdim=True)
    return (
        torch.empty_like(curvature)
        .copy_(rows * (curvature.mean(0, keepdim=True) / mean))
        .clamp_(min=mean * 1e-4)
    )
