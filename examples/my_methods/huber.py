from dataclasses import dataclass

from torch.nn.functional import smooth_l1_loss

import qforge


@qforge.register_method("Huber")
class Huber(qforge.Loss):
    """Squared for small errors and linear for large ones, so that a few outliers do not steer a block."""

    @dataclass
    class Options:
        knee: float = qforge.setting(0.1, "Where it turns linear, in the target's RMS.", minimum=1e-6)

    def compute(self, output, target):
        unit = target.square().mean().sqrt().clamp(min=1e-12)
        return smooth_l1_loss(output / unit, target / unit, beta=self.options.knee)
