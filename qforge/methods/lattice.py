"""Integer vectors q that make (q − t)ᵀ H (q − t) small, for many targets t and many H at once.

Targets are [problems, width, vectors], in steps; bounds are [problems, vectors]. Both routines visit
one coordinate at a time, and put off its effect on all but a panel of the others to one matrix product.
"""

import torch
from torch import Tensor

_PANEL = 64


def round_with_feedback(target: Tensor, factor: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
    """GPTQ, as Babai's nearest plane: with H = factor·factorᵀ it needs no inverse.

    Goes from the last coordinate to the first, each making up for the errors of those before it.
    """
    feedback = factor / factor.diagonal(dim1=1, dim2=2)[:, None]
    steps, error = target.clone(), torch.empty_like(target)
    for stop in range(target.shape[1], 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        panel = steps[:, start:stop]
        panel += feedback[:, stop:, start:stop].mT @ error[:, stop:]
        for j in reversed(range(start, stop)):
            torch.sub(target[:, j], steps[:, j].round_().clamp_(lowest, highest), out=error[:, j])
            panel[:, : j - start].addcmul_(feedback[:, j, start:j, None], error[:, None, j])
    return steps


def descend(steps: Tensor, target: Tensor, hessian: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
    """One sweep that moves each coordinate to its best integer given all the others."""
    coupling = hessian / hessian.diagonal(dim1=1, dim2=2)[..., None]
    steps, error = steps.clone(), steps - target
    for stop in range(target.shape[1], 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        slope = coupling[:, start:stop] @ error
        for j in reversed(range(start, stop)):
            best = (steps[:, j] - slope[:, j - start]).round_().clamp_(lowest, highest)
            slope[:, : j - start].addcmul_(coupling[:, start:j, j, None], (best - steps[:, j])[:, None])
            steps[:, j] = best
        error[:, start:stop] = steps[:, start:stop] - target[:, start:stop]
    return steps
