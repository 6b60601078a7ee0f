"""All that the layer-wise methods know of the data: means and covariances of patches and errors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qforge.quant.layerwise.matrix import LayerMatrix

_PANEL = 384  # rows of the covariance updated at a time; those above the diagonal are skipped


@dataclass(frozen=True)
class Statistics:
    """x is a patch of the quantized stream; the error is what the float weights, given x, fall short by."""

    count: int
    input_mean: Tensor
    """[problems, width]"""
    input_covariance: Tensor
    """[problems, width, width]"""
    error_mean: Tensor
    """[groups, channels]"""
    error_covariance: Tensor
    """Of the error with x: [problems, channels, width]."""


class Accumulator:
    def __init__(self, matrix: LayerMatrix, weight: Tensor, bias: Tensor) -> None:
        self._matrix = matrix
        self._weight = weight
        self._bias = bias.view(matrix.groups, 1, -1)
        self._count = 0
        self._means: list[tuple[Tensor, Tensor]] = []
        self._origin: Tensor | None = None
        self._x = torch.zeros_like(weight[:, 0])
        self._xx = weight.new_zeros(len(weight), matrix.width, matrix.width)
        self._e = weight.new_zeros(matrix.groups, matrix.channels)
        self._ex = weight.new_zeros(weight.shape)

    def add_means(self, patches: Tensor, wanted: Tensor) -> None:
        """Each sample's exact means. Sampling is too noisy for a bias, whose error adds up over an image."""
        self._means.append((patches, self._error(patches, wanted)))

    def add(self, patches: Tensor, wanted: Tensor) -> None:
        """`patches` is used up. `wanted` is what the layer should output for each."""
        error = self._error(patches, wanted)
        if self._origin is None:  # sums about a rough mean lose little to cancellation in FP32
            self._origin = patches.mean(1)
        patches -= self._origin[:, None]
        self._count += patches.shape[1]
        self._x += patches.sum(1)
        self._e += error.sum(1)
        self._ex.baddbmm_(self._matrix.by_problem(error).mT, patches)
        for start in range(0, self._matrix.width, _PANEL):
            stop = start + _PANEL
            self._xx[:, start:stop, :stop].baddbmm_(patches[..., start:stop].mT, patches[..., :stop])

    def finish(self, pooled_weight: float) -> Statistics:
        assert self._origin is not None
        x, e, xx, ex = (total.div_(self._count) for total in (self._x, self._e, self._xx, self._ex))
        for start in range(_PANEL, self._matrix.width, _PANEL):
            xx[:, :start, start : start + _PANEL] = xx[:, start : start + _PANEL, :start].mT
        xx.addcmul_(x[:, :, None], x[:, None], value=-1)
        ex.addcmul_(self._matrix.by_problem(e)[:, :, None], x[:, None], value=-1)
        patches, errors = (torch.cat(parts, 1) for parts in zip(*self._means, strict=True))
        x, e = patches.mean(1), errors.mean(1)
        patches, errors = patches - x[:, None], self._matrix.by_problem(errors - e[:, None])
        xx.baddbmm_(patches.mT, patches, alpha=pooled_weight / patches.shape[1])
        ex.baddbmm_(errors.mT, patches, alpha=pooled_weight / patches.shape[1])
        return Statistics(self._count, x, xx, e, ex)

    def _error(self, patches: Tensor, wanted: Tensor) -> Tensor:
        return wanted - self._bias - self._matrix.by_group(patches @ self._weight.mT)
