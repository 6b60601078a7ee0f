"""What a layer-wise method is given and returns."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from qforge.core.graph import Samples
from qforge.core.plan import IntType, QuantPlan
from qforge.engine.network import Network
from qforge.quant.layerwise.matrix import LayerMatrix
from qforge.quant.layerwise.statistics import Statistics
from qforge.quant.method import Method


@dataclass(frozen=True)
class Rounding:
    """A layer's integer weights while they are being chosen."""

    steps: Tensor
    """The centred codes (code − zero point), as floats: [problems, channels, width]."""
    scale: Tensor
    """One for each output channel, or fewer where channels must share."""
    zero_point: Tensor
    bias: Tensor
    ideal: Tensor
    """The unrounded weights that the codes approximate. Learned rounding starts from them."""


@dataclass(frozen=True)
class LayerProblem:
    name: str
    dtype: IntType
    matrix: LayerMatrix
    weight: Tensor
    """The float weights: [problems, channels, width]."""
    bias: Tensor
    least_scale: Tensor
    """The smallest usable scales. Below them the bias would overflow."""
    statistics: Statistics
    snap: Callable[[Tensor], Tensor] = torch.clone
    """The nearest scales, at or above the given ones, that the hardware has."""
    feeds_activation: bool = True
    """Whether a Relu or the like comes next, perhaps after a residual sum."""

    def adopt(self, fitted: Tensor, current: Tensor) -> Tensor:
        """As `towards`, but only where the fit gave a finite scale at which the bias still fits."""
        usable = (fitted > self.least_scale) & (fitted < torch.inf)
        return torch.where(usable, self.towards(fitted, current), current)

    def towards(self, wanted: Tensor, current: Tensor) -> Tensor:
        """For fixed codes: the hardware's scales next to `wanted`, where they are nearer than `current`."""
        snapped = self.snap(wanted)
        if snapped is wanted:  # the hardware has every scale
            return wanted
        return torch.where((snapped - wanted).abs() <= (current - wanted).abs(), snapped, current)

    def round(self, weight: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        """The centred codes nearest to `weight`."""
        lowest, highest = self.bounds(zero_point)
        return (weight / self.spread(scale)[..., None]).round_().clamp_(lowest[..., None], highest[..., None])

    def dequantize(self, rounding: Rounding) -> Tensor:
        return rounding.steps * self.spread(rounding.scale)[..., None]

    def with_corrected_bias(self, rounding: Rounding) -> Rounding:
        """The same weights, with the bias that makes the mean output error zero."""
        lost = ((self.weight - self.dequantize(rounding)) @ self.statistics.input_mean[..., None])[..., 0]
        return replace(
            rounding, bias=self.bias + (self.statistics.error_mean + self.matrix.by_group(lost)).flatten()
        )

    def bounds(self, zero_point: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest centred code of each channel."""
        zero = self.spread(zero_point)
        return self.dtype.qmin - zero, self.dtype.qmax - zero

    def spread(self, by_scale: Tensor) -> Tensor:
        """From one value for each scale to [problems, channels]. Any axes in front are kept."""
        matrix, front = self.matrix, by_scale.shape[:-1]
        sharing = matrix.groups * matrix.channels // by_scale.shape[-1]
        by_group = (by_scale.tile(sharing) if sharing > 1 else by_scale).reshape(*front, matrix.groups, 1, -1)
        return by_group.expand(*front, -1, matrix.slices, -1).flatten(-3, -2)

    def collect(self, by_channel: Tensor, reduce: Callable[[Tensor, int], Tensor] = torch.sum) -> Tensor:
        """The reverse of `spread`: the total over all that share each scale."""

        def total(values: Tensor) -> Tensor:
            return reduce(values, -2) if values.shape[-2] > 1 else values.squeeze(-2)

        by_group = total(by_channel.unflatten(-2, (self.matrix.groups, -1)))
        return total(by_group.reshape(*by_channel.shape[:-2], -1, len(self.least_scale)))


class LayerMethod(Method):
    """Layers come in execution order, each after all before it have been quantized."""

    reads = (
        "crops.* solver.*columns* solver.max_inputs solver.quick_bits solver.quick_inputs "
        "solver.pooled_weight solver.correct_shortcut"
    )
    starts_afresh: ClassVar[bool] = False
    """Whether `fit` ignores `current`, so that the layer methods before it need not run."""

    def refine_grids(
        self, network: Network, plan: QuantPlan, samples: Samples, fixed: Collection[str], seed: int
    ) -> None:
        """May change the activations' grids, except the `fixed` groups, before any weight is rounded."""

    def fit(self, problem: LayerProblem, current: Rounding) -> Rounding:
        """Improves on `current`, which is nearest rounding or the previous method's answer."""
        raise NotImplementedError
