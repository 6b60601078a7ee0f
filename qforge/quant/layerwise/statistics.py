"""All that the layer-wise methods know of the data: means and covariances of patches and errors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qforge.engine.compiled.passes import by_rows
from qforge.engine.compiled.winograd import weight_gradient
from qforge.engine.products import add_product, is_quicker, multiply
from qforge.quant.layerwise.matrix import LayerMatrix
from qforge.quant.layerwise.shifts import ShiftedProducts

_UNSEEN = 10  # the weight of the mean patches that unseen samples would have, against those of the seen ones
_PANEL = 192  # rows of the covariance updated at a time; those above the diagonal are skipped


@dataclass(frozen=True)
class Statistics:
    """x is a patch of the layer's quantized input. The error is y − (W·x + b), with float y, W and b."""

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
    mean_variance: Tensor
    """Of the inputs, without what `input_covariance` assumes of unseen samples: [problems, 1]."""


class Accumulator:
    def __init__(
        self, matrix: LayerMatrix, weight: Tensor, bias: Tensor, shifted: ShiftedProducts | None = None
    ) -> None:
        """With `shifted` it takes whole images, and otherwise sampled patches."""
        self.shifted = shifted
        self._matrix = matrix
        self._weight = weight
        self._bias = bias.view(matrix.groups, 1, -1)
        self._panel = _PANEL if weight.is_cpu else matrix.width  # on a GPU, launches cost more than products
        self._means: list[tuple[Tensor, Tensor]] = []
        self._origin: Tensor | None = None
        self._xx = weight.new_zeros(0 if shifted else len(weight), matrix.width, matrix.width)
        self._ee = weight.new_zeros(matrix.groups, matrix.channels)
        # These sums are kept separately for the two halves of the samples, to estimate the sampling noise.
        self._counts = [0, 0]
        self._x = weight.new_zeros(2, len(weight), 1, matrix.width)
        self._e = weight.new_zeros(2, *weight.shape[:2], 1)
        self._ex = weight.new_zeros(2, *weight.shape)

    def add_means(self, patches: Tensor, wanted: Tensor) -> None:
        """Adds each sample's exact means. Sampling is too noisy for a bias, whose error is in every pixel."""
        self._means.append((patches, self._error(patches, wanted)))

    def add(self, patches: Tensor, wanted: Tensor, half: int) -> None:
        """`patches` is overwritten. `wanted` is what the layer should output for each."""
        error = self._error(patches, wanted)
        self._ee += error.square().sum(1)
        error = self._matrix.by_problem(error).mT
        if self._origin is None:  # subtracting a rough mean first avoids cancellation in FP32
            self._origin = patches.mean(1, keepdim=True)
        patches -= self._origin
        inputs = by_rows(patches.mT) if is_quicker(patches, *patches.shape[1:], _PANEL) else patches.mT
        self._counts[half] += patches.shape[1]
        self._x[half].add_(patches.sum(1, keepdim=True))
        self._e[half].add_(error.sum(2, keepdim=True))
        add_product(self._ex[half], error, patches)
        for start in range(0, self._matrix.width, self._panel):
            stop = start + self._panel
            add_product(self._xx[:, start:stop, :stop], inputs[:, start:stop], inputs[:, :stop].mT)

    def add_images(self, x: Tensor, error: Tensor, half: int) -> None:
        """Every patch of a batch of the layer's input. `error` has the shape of its output."""
        assert self.shifted
        self._x[half] += self._matrix.mean_patches(x).sum(1, keepdim=True) * self._matrix.positions
        x, error = x.flatten(0, 1), error.flatten(0, 1)
        self._counts[half] += error[:, 0].numel()
        self._ee += error.square().sum((0, 2, 3))
        self._e[half] += error.sum((0, 2, 3))[:, None]
        self._ex[half] += self._matrix.from_weight(weight_gradient(x, error))
        self.shifted.add(x.movedim(1, -1))

    def finish(self, pooled_weight: float, is_pooled: bool = False) -> Statistics:
        """`pooled_weight` adds the covariances of the samples' means to those of the patches.

        `is_pooled` says that the layer reaches the model's outputs only through a mean over all positions.
        """
        count = sum(self._counts)
        xx = self.shifted.total()[None] if self.shifted else self._xx
        for start in () if self.shifted else range(self._panel, self._matrix.width, self._panel):
            xx[:, :start, start : start + _PANEL] = by_rows(xx[:, start : start + _PANEL, :start].mT)
        x, e = self._x.sum(0) / count, self._e.sum(0) / count
        halves = self._ex.addcmul_(self._e, x, value=-1).addcmul_(e, self._x, value=-1)
        for ex, own_count in zip(halves, self._counts, strict=True):
            ex.addcmul_(e, x, value=own_count)
        halves /= count

        patches, errors = (torch.cat(parts, 1) for parts in zip(*self._means, strict=True))
        input_mean, error_mean = patches.mean(1), errors.mean(1)
        patches, errors = patches - input_mean[:, None], errors - error_mean[:, None]
        weight = pooled_weight / patches.shape[1]
        ee = self._ee / count - e[:: self._matrix.slices, :, 0].square() + weight * errors.square().sum(1)
        errors = self._matrix.by_problem(errors)
        xx.baddbmm_(torch.cat([patches * weight, -x], 1).mT, torch.cat([patches, x], 1), beta=1 / count)
        variance = xx.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
        if is_pooled and self._matrix.taps > 1 and self._matrix.slices == 1:
            _add_even_patches(xx, self._matrix.taps, _UNSEEN * weight * patches.square().sum((1, 2)))
        for ex, of_errors, of_patches in zip(
            halves, errors.tensor_split(2, 1), patches.tensor_split(2, 1), strict=True
        ):
            ex.baddbmm_(of_errors.mT, of_patches, alpha=weight)
        return Statistics(
            count, input_mean, xx, error_mean, ee, halves[0] + halves[1], halves[0] - halves[1], variance
        )

    def _error(self, patches: Tensor, wanted: Tensor) -> Tensor:
        return wanted - self._bias - self._matrix.by_group(multiply(patches, self._weight.mT))


def _add_even_patches(covariance: Tensor, taps: int, total_variance: Tensor) -> None:
    """Adds patches that are the same at every tap, with the channels' covariance as it is at one tap.

    The mean patches of unseen samples are like that. The seen ones are too few to cover all the channels, and
    a wide layer would fit them alone.
    """
    blocks = covariance.view(len(covariance), taps, -1, taps, covariance.shape[2] // taps)
    at_each_tap = blocks.diagonal(dim1=1, dim2=3)
    channels = at_each_tap.sum(3)
    shares = at_each_tap.diagonal(dim1=1, dim2=2).sum(2)  # smaller for the taps that read padding
    pairs = shares[:, :, None] * shares[:, None] / shares.square().sum(1)[:, None, None]
    pairs = (pairs * (total_variance / shares.sum(1))[:, None, None]).nan_to_num_(0, 0, 0)
    blocks.addcmul_(pairs[:, :, None, :, None], channels[:, None, :, None, :])
