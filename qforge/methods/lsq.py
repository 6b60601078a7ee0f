"""LSQ+ (arXiv:1902.08153 and 2004.09576): learns weights, steps and zero points, straight through."""

from torch import Tensor

from qforge.quant.learning.rounding import CURVATURE_PER_STIFFNESS, Progress, WeightRounding
from qforge.quant.method import register_method


@register_method("LSQ")
class Lsq(WeightRounding):
    """The weights are held in steps, so a change of scale alone does not shuffle their codes."""

    reads = "finetune.weight_rate finetune.offset_rate finetune.*regularization* finetune.warmup"
    learns_zero_points = True

    def start(self, steps: Tensor) -> list[Tensor]:
        self._latent = steps
        return [self._latent]

    def rate(self) -> float:
        return self.settings.finetune.weight_rate

    def soft_steps(self, progress: Progress) -> Tensor:
        shortfall = self.hard_steps() - self._latent.detach()
        steps = self._latent + shortfall
        if (stiffness := self.stiffness) is not None and steps.requires_grad:
            # Left alone, weights gather at the borders between codes and flip to and fro (arXiv:2203.11086).
            # Pulled to its code by its own curvature, a weight crosses only if that lowers the loss.
            pull = CURVATURE_PER_STIFFNESS * progress.strength
            steps.register_hook(lambda grad: (grad / stiffness).addcmul_(shortfall, pull, value=-1))
        return steps

    def hard_steps(self) -> Tensor:
        return self._latent.detach().round().clamp_(self.layer.lowest, self.layer.highest)

    def slope(self) -> float:
        return 1.0
