from dataclasses import replace

import torch

import qforge


@qforge.register_method("shrink")
class Shrink(qforge.LayerMethod):
    """Gives each channel the weight scale that changes its output least."""

    def fit(self, problem, current):
        def with_scale(scale):
            steps = problem.round(problem.weight, scale, current.zero_point)
            return replace(current, steps=steps, scale=scale)

        def output_error(scale):
            change = problem.dequantize(with_scale(scale)) - problem.weight
            return problem.collect((change @ problem.statistics.input_covariance * change).sum(2))

        ratios = self.settings.plugin_settings["ratios"]
        scales = torch.stack([(current.scale * ratio).maximum(problem.least_scale) for ratio in ratios])
        best = torch.stack([output_error(scale) for scale in scales]).argmin(0, keepdim=True)
        return problem.with_corrected_bias(with_scale(scales.gather(0, best)[0]))
