"""LSQ+ (arXiv:1902.08153, 2004.09576): learns the weights, the scales and the zero points."""

from torch import Tensor

from qforge.quant.learning.rounding import CURVATURE_PER_STIFFNESS, Progress, WeightRounding
from qforge.quant.method import register_method


@register_method("LSQ")
class Lsq(WeightRounding):
    """Weights are held in units of their scale, so changing the scale alone leaves their codes."""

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
            # Left alone, weights gather at the borders between codes and oscillate (arXiv:2203.11086). So
            # each is pulled to its code in proportion to its curvature, and crosses only if that lowers the
            # loss.
            pull = CURVATURE_PER_STIFFNESS * progress.strength
            steps.register_hook(lambda grad: (grad / stiffness).addcmul_(shortfall, pull, value=-1))
        return steps

    def hard_steps(self) -> Tensor:
        return self._latent.detach().round().clamp_(self.layer.lowest, self.layer.highest)

    def slope(self) -> float:
        return 1.0
