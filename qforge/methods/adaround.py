"""AdaRound, and the two methods that add to it: each weight learns which neighbouring code to take."""

import math

import torch
from torch import Tensor

from qforge.engine.fake_quant import OVERSHOOT, STRETCH, Arithmetic, SoftRound
from qforge.quant.learning.rounding import Progress, WeightRounding
from qforge.quant.method import register_method

_DECIDED = math.log(1 / OVERSHOOT + 1)  # the logit at which the stretched sigmoid reaches 1


@register_method("AdaRound")
class AdaRound(WeightRounding):
    """Learns whether each weight rounds up or down (arXiv:2004.10568)."""

    reads = "finetune.rounding_rate finetune.beta_* finetune.*regularization* finetune.warmup"
    learns_grids = False
    rate_decays = False  # at a falling rate, the last roundings would stay undecided

    def start(self, steps: Tensor) -> list[Tensor]:
        self._floor = steps.floor().clamp(self.layer.lowest, self.layer.highest - 1)
        fraction = (steps - self._floor).clamp(0.01, 0.99)  # at 0 or 1 there is no gradient
        self._logits = torch.logit((fraction + OVERSHOOT) / STRETCH)
        return [self._logits]

    def rate(self) -> float:
        return self.settings.finetune.rounding_rate

    def soft_steps(self, progress: Progress) -> Tensor:
        soft = SoftRound.apply(self._logits, progress.beta, progress.strength, progress.arithmetic)
        if (stiffness := self.stiffness) is not None and soft.requires_grad:
            # Adam ignores a gradient's size, so this equals multiplying the regulariser by the stiffness.
            soft.register_hook(lambda grad: grad / stiffness)
        return self._floor + soft

    def hard_steps(self) -> Tensor:
        return self._floor + (self._logits >= 0)

    def slope(self) -> Tensor:
        sigmoid = self._logits.sigmoid()
        return STRETCH * sigmoid * (1 - sigmoid)

    def curves(self, progress: Progress) -> dict[str, Tensor]:
        """Training needs only the regulariser's gradient, so its value is computed only here."""
        each = 1 - (2 * Arithmetic().soft_round(self._logits) - 1).abs() ** progress.beta
        weighted = each if self.stiffness is None else each * self.stiffness
        return {
            "regularizer": progress.strength * weighted.sum(),
            "undecided": (self._logits.abs() < _DECIDED).float().mean() * self.layer.share,
        }


@register_method("BRECQ")
class Brecq(AdaRound):
    """AdaRound that also learns the activations' scales (arXiv:2102.05426)."""

    learns_grids = True


@register_method("QDrop")
class QDrop(Brecq):
    """BRECQ with activations left in float at random during training (arXiv:2203.05740)."""

    reads = "finetune.drop_probability"
    drops_activations = True
