import torch

import qforge


@qforge.register_observer("Sigma")
class Sigma(qforge.Observer):
    """Keeps what lies within a few standard deviations of the mean."""

    def __init__(self, settings):
        super().__init__(settings)
        self.count = self.total = self.squares = 0.0

    def update(self, values):
        self.count += len(values)
        self.total += values.sum(dtype=torch.float64).item()
        self.squares += values.square().sum(dtype=torch.float64).item()

    def range(self, dtype):
        mean = self.total / self.count
        deviation = max(self.squares / self.count - mean**2, 0) ** 0.5
        reach = self.settings.plugin_settings["sigmas"] * deviation
        return max(self.low, mean - reach), min(self.high, mean + reach)
