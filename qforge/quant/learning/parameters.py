"""A block's trainable stand-ins for the plan's weights and grids, and the way back into the plan."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from qforge.core.plan import Grid, LayerWeights
from qforge.engine.fake_quant import OVERSHOOT, STRETCH, Arithmetic, LearnedQuantize, SoftRound, round_through
from qforge.engine.network import in_conv_order

CURVATURE_PER_STIFFNESS = 8
_SHORT_OF_A_TIE = 0.49  # nearer, and FP32 makes a tie of it at 16 bits


@dataclass
class Annealing:
    """The rounding regulariser's state. Tensors, updated in place, so that a captured step follows them."""

    beta: Tensor
    strength: Tensor


class LearnedLayer:
    """Weights = steps · scale. Scales learn as logarithms, so they stay positive and need one rate."""

    latent: Tensor
    stiffness: Tensor | None = None
    """Multiplies the regulariser of each weight."""

    def __init__(self, layer: LayerWeights, ideal: Tensor, output_spread: Tensor, leaning: float) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(array, dtype=torch.float32, device=ideal.device)

        along_axis = [-1 if axis == layer.axis else 1 for axis in range(ideal.ndim)]
        self._layer = layer
        self._scale = tensor(layer.scale).view(along_axis)
        self._zero_point = tensor(layer.zero_point).view(along_axis)
        self._lowest, self._highest = layer.dtype.qmin - self._zero_point, layer.dtype.qmax - self._zero_point
        self._bias, self._bias_unit = tensor(layer.bias), output_spread
        self.log_gain = torch.zeros_like(self._scale)
        self.bias_shift = torch.zeros_like(self._bias)
        steps = in_conv_order(tensor(layer.codes) - self._zero_point)
        # Leaning towards the ideal, but never so far that it would round to another code.
        lean = (in_conv_order(ideal) / self._scale - steps).clamp(-_SHORT_OF_A_TIE, _SHORT_OF_A_TIE)
        self._start(steps, lean * leaning)

    def _start(self, steps: Tensor, lean: Tensor) -> None:
        raise NotImplementedError

    def steps(self, annealing: Annealing, arithmetic: Arithmetic) -> Tensor:
        raise NotImplementedError

    def whole_steps(self) -> Tensor:
        raise NotImplementedError

    def slope(self) -> Tensor | float:
        """Of the steps against `latent`."""
        return 1.0

    def weight_and_bias(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        return steps * (self._scale * self.log_gain.exp()), self._bias + self.bias_shift * self._bias_unit

    @torch.no_grad()
    def result(self) -> LayerWeights:
        return replace(
            self._layer,
            codes=(self.whole_steps() + self._zero_point)
            .cpu()
            .numpy()
            .astype(self._layer.dtype.storage, order="C"),
            scale=(self._scale * self.log_gain.exp()).flatten().cpu().numpy(),
            bias=(self._bias + self.bias_shift * self._bias_unit).cpu().numpy(),
        )


class RoundingLayer(LearnedLayer):
    """AdaRound: each weight lies between two neighbouring codes, and learns which of them to take."""

    def _start(self, steps: Tensor, lean: Tensor) -> None:
        self._floor = (steps + lean).floor().clamp(self._lowest, self._highest - 1)
        fraction = (steps + lean - self._floor).clamp(0.01, 0.99)  # at 0 or 1 there is no gradient
        self.latent = torch.logit((fraction + OVERSHOOT) / STRETCH)

    def steps(self, annealing: Annealing, arithmetic: Arithmetic) -> Tensor:
        soft = SoftRound.apply(self.latent, annealing.beta, annealing.strength, arithmetic)
        if (stiffness := self.stiffness) is not None and soft.requires_grad:
            soft.register_hook(lambda grad: grad / stiffness)  # to Adam, the same as scaling the regulariser
        return self._floor + soft

    def whole_steps(self) -> Tensor:
        return self._floor + (self.latent >= 0)

    def slope(self) -> Tensor:
        sigmoid = self.latent.sigmoid()
        return STRETCH * sigmoid * (1 - sigmoid)

    def penalty(self, annealing: Annealing) -> Tensor:
        """The regulariser, in the loss's units. Training needs only its gradient."""
        each = 1 - (2 * Arithmetic().soft_round(self.latent) - 1).abs() ** annealing.beta
        return annealing.strength * (each if self.stiffness is None else each * self.stiffness).sum()

    def undecided(self) -> Tensor:
        """How many roundings are neither 0 nor 1 yet."""
        return (self.latent.abs() < math.log(1 / OVERSHOOT + 1)).sum()


class FreeLayer(LearnedLayer):
    """LSQ. The weights are held in steps, so a change of scale alone does not shuffle their codes."""

    def _start(self, steps: Tensor, lean: Tensor) -> None:
        self.latent = steps + lean

    def steps(self, annealing: Annealing, arithmetic: Arithmetic) -> Tensor:
        shortfall = self.whole_steps() - self.latent.detach()
        steps = self.latent + shortfall
        if (stiffness := self.stiffness) is not None and steps.requires_grad:
            # Left alone, weights gather at the borders between codes and flip to and fro (arXiv:2203.11086).
            # Pulled to its code by its own curvature, a weight crosses only if that lowers the loss.
            pull = CURVATURE_PER_STIFFNESS * annealing.strength
            steps.register_hook(lambda grad: (grad / stiffness).addcmul_(shortfall, pull, value=-1))
        return steps

    def whole_steps(self) -> Tensor:
        return self.latent.detach().round().clamp_(self._lowest, self._highest)


class LearnedGrid:
    def __init__(self, grid: Grid, device: torch.device) -> None:
        self._grid = grid
        self._levels = grid.dtype.qmax - grid.dtype.qmin
        self.log_gain = torch.zeros((), device=device)
        self.offset = torch.zeros((), device=device)
        """The zero point's move, as a share of the whole range."""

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
