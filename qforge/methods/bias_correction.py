"""Removes each layer's mean error through its bias."""

from qforge.quant.layerwise.method import LayerMethod, LayerProblem, Rounding
from qforge.quant.method import register_method


@register_method("BiasCorrection")
class BiasCorrection(LayerMethod):
    def fit(self, problem: LayerProblem, current: Rounding) -> Rounding:
        return problem.with_corrected_bias(current)
