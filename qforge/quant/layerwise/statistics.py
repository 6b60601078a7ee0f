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
    error_variance: Tensor
    """[groups, channels]"""
    error_covariance: Tensor
    """Of the error with x: [problems, channels, width]."""
    sampling_noise: Tensor
    """One draw of the noise in `error_covariance`: half the difference between two halves of the samples."""


class Accumulator:
    def __init__(self, matrix: LayerMatrix, weight: Tensor, bias: Tensor) -> None:
        self._matrix = matrix
        self._weight = weight
        self._bias = bias.view(matrix.groups, 1, -1)
        self._means: list[tuple[Tensor, Tensor]] = []
        self._origin: Tensor | None = None
        self._xx = weight.new_zeros(len(weight), matrix.width, matrix.width)
        self._ee = weight.new_zeros(matrix.groups, matrix.channels)
        # These are kept apart for the two halves.
        self._counts = [0, 0]
        self._x = weight.new_zeros(2, len(weight), 1, matrix.width)
        self._e = weight.new_zeros(2, *weight.shape[:2], 1)
        self._ex = weight.new_zeros(2, *weight.shape)

    def add_means(self, patches: Tensor, wanted: Tensor) -> None:
        """Each sample's exact means. Sampling is too noisy for a bias, whose error adds up over an image."""
        self._means.append((patches, self._error(patches, wanted)))

    def add(self, patches: Tensor, wanted: Tensor, half: int) -> None:
        """`patches` is used up. `wanted` is what the layer should output for each."""
        error = self._error(patches, wanted)
        self._ee += error.square().sum(1)
        error = self._matrix.by_problem(error).mT
        if self._origin is None:  # sums about a rough mean lose little to cancellation in FP32
            self._origin = patches.mean(1, keepdim=True)
        patches -= self._origin
        self._counts[half] += patches.shape[1]
        self._x[half] += patches.sum(1, keepdim=True)
        self._e[half] += error.sum(2, keepdim=True)
        self._ex[half].baddbmm_(error, patches)
        for start in range(0, self._matrix.width, _PANEL):
            stop = start + _PANEL
            self._xx[:, start:stop, :stop].baddbmm_(patches[..., start:stop].mT, patches[..., :stop])

    def finish(self, pooled_weight: float) -> Statistics:
        """`pooled_weight` adds the covariances of the samples' means to those of the patches."""
        count = sum(self._counts)
        x, e, xx = self._x.sum(0) / count, self._e.sum(0) / count, self._xx.div_(count)
        for start in range(_PANEL, self._matrix.width, _PANEL):
            xx[:, :start, start : start + _PANEL] = xx[:, start : start + _PANEL, :start].mT
        xx.addcmul_(x.mT, x, value=-1)
        halves = [
            (self._ex[half] - self._e[half] * x - e * self._x[half] + e * x * self._counts[half]) / count
            for half in range(2)
        ]

        patches, errors = (torch.cat(parts, 1) for parts in zip(*self._means, strict=True))
        input_mean, error_mean = patches.mean(1), errors.mean(1)
        patches, errors = patches - input_mean[:, None], errors - error_mean[:, None]
        weight = pooled_weight / patches.shape[1]
        ee = self._ee / count - e[:: self._matrix.slices, :, 0].square() + weight * errors.square().sum(1)
        errors = self._matrix.by_problem(errors)
        xx.baddbmm_(patches.mT, patches, alpha=weight)
        for ex, of_errors, of_patches in zip(
            halves, errors.tensor_split(2, 1), patches.tensor_split(2, 1), strict=True
        ):
            ex.baddbmm_(of_errors.mT, of_patches, alpha=weight)
        return Statistics(count, input_mean, xx, error_mean, ee, halves[0] + halves[1], halves[0] - halves[1])

    def _error(self, patches: Tensor, wanted: Tensor) -> Tensor:
        return wanted - self._bias - self._matrix.by_group(patches @ self._weight.mT)
