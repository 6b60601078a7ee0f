"""FlexRound (arXiv:2306.00317): each weight learns a divisor, so a large one can move by several codes."""

from dataclasses import dataclass

import qforge


@qforge.register_method("FlexRound")
class FlexRound(qforge.WeightRounding):
    @dataclass
    class Options:
        rate: float = qforge.setting(10.0, "Rate of the log-divisors, times finetune_lr.", minimum=0)

    def start(self, steps):
        self.steps = steps
        # One for each weight, for each output channel and for each input channel: S2, s3 and s4.
        rows, columns, *taps = steps.shape
        shapes = [steps.shape, (rows, 1, *[1] * len(taps)), (1, columns, *[1] * len(taps))]
        self.log_divisors = [steps.new_zeros(shape) for shape in shapes]
        return self.log_divisors

    def rate(self):
        return self.options.rate

    def soft_steps(self, progress):
        divided = self.divided()
        return divided + (divided.round() - divided).detach()

    def hard_steps(self):
        return self.divided().round()

    def divided(self):
        """The layer's own gain, which qforge trains, is the paper's s1."""
        divisor = (self.layer.log_gain + sum(self.log_divisors)).exp()
        return (self.steps / divisor).clamp(self.layer.lowest, self.layer.highest)
