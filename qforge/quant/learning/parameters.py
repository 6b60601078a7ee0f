"""Trainable copies of a block's weights and grids, which can be turned back into entries of the plan."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qforge.core.plan import Grid, LayerWeights
from qforge.engine.fake_quant import Arithmetic, LearnedQuantize, round_through
from qforge.engine.network import in_conv_order

_SHORT_OF_A_TIE = 0.49  # any nearer to 0.5, and FP32 would round it to a tie for 16-bit codes


class LearnedLayer:
    """Weights = centred codes · scale · gain. The gain is learned as a logarithm, so it stays positive."""

    def __init__(self, layer: LayerWeights, output_spread: Tensor, share: float) -> None:
        self._layer, self._bias_unit = layer, output_spread
        along_axis = [-1 if axis == layer.axis else 1 for axis in range(layer.codes.ndim)]
        self._scale = self._tensor(layer.scale).view(along_axis)
        self._zero_point = self._tensor(layer.zero_point).view(along_axis)
        self._bias = self._tensor(layer.bias)
        self.lowest, self.highest = layer.dtype.qmin - self._zero_point, layer.dtype.qmax - self._zero_point
        self.share = share
        """This layer's share of the block's weights."""
        self.log_gain = torch.zeros_like(self._scale)
        self.bias_shift = torch.zeros_like(self._bias)
        self.trained: list[Tensor] = []
        """The weight rounding's own parameters."""

    def steps_towards(self, ideal: Tensor, leaning: float) -> Tensor:
        """The centred codes, moved towards the ideal weights but not so far as to round differently."""
        steps = in_conv_order(self._tensor(self._layer.codes) - self._zero_point)
        lean = (in_conv_order(ideal) / self._scale - steps).clamp(-_SHORT_OF_A_TIE, _SHORT_OF_A_TIE)
        return steps + lean * leaning

    def weight_and_bias(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        return steps * (self._scale * self.log_gain.exp()), self._bias + self.bias_shift * self._bias_unit

    def result(self, steps: Tensor) -> LayerWeights:
        """The codes are still floats, so that they can be checked before they would wrap around."""
        scale, bias = self.weight_and_bias(torch.ones_like(self._scale))
        codes = steps + self._zero_point
        return replace(
            self._layer,
            codes=codes.cpu().numpy(),
            scale=scale.flatten().cpu().numpy(),
            bias=bias.cpu().numpy(),
        )

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self._bias_unit.device)


class LearnedGrid:
    def __init__(self, grid: Grid, device: torch.device) -> None:
        self._grid = grid
        self._levels = grid.dtype.qmax - grid.dtype.qmin
        self.log_gain = torch.zeros((), device=device)
        self.offset = torch.zeros((), device=device)
        """How far the zero point has moved, as a share of the whole range."""

    def round(self, x: Tensor, arithmetic: Arithmetic) -> Tensor:
        lowest = self._grid.dtype.qmin - self._zero_point()
        return LearnedQuantize.apply(x, self._scale(), lowest, self._levels, arithmetic)

    def result(self) -> Grid:
        return replace(self._grid, scale=self._scale().item(), zero_point=int(self._zero_point().item()))

    def _scale(self) -> Tensor:
        return self._grid.scale * self.log_gain.exp()

    def _zero_point(self) -> Tensor:
        moved = round_through(self._grid.zero_point + self.offset * self._levels)
        return moved.clamp(self._grid.dtype.qmin, self._grid.dtype.qmax)
