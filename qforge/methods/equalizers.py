"""Two ways to pick a factor for each channel. The layers that write it divide, and its readers multiply."""

import math

import numpy as np
import onnx_ir as ir
import torch

from qforge.core.graph import has_weights
from qforge.quant.equalize.regions import Region
from qforge.quant.graph_pass import GraphPass, GraphProblem
from qforge.quant.method import register_method

_TINY = 1e-8


@register_method("Equalization")
class Equalization(GraphPass):
    """arXiv:1906.04721. Gives each channel the same weight range on both sides."""

    reads = "equalization.sweeps equalization.max_gain"

    def rewrite(self, problem: GraphProblem) -> ir.Model | None:
        regions = [region for region in problem.regions if all(map(has_weights, region.writers))]
        limit = self.settings.equalization.max_gain
        totals = [np.ones(region.channels) for region in regions]
        for _ in range(self.settings.equalization.sweeps):
            for region, total in zip(regions, totals, strict=True):
                made, read = problem.writer_ranges(region), problem.reader_ranges(region)
                wanted = np.where(np.minimum(made, read) > _TINY, np.sqrt(made / read.clip(_TINY)), 1)
                divisors = (total * wanted).clip(1 / limit, limit) / total
                problem.divide(region, divisors)
                total *= divisors
        return problem.rescaled()


@register_method("SmoothQuant")
class SmoothQuant(GraphPass):
    """arXiv:2211.10438, on the share of regions that the threshold gives, worst outliers first."""

    reads = "smooth_quant_* equalization.max_gain"

    def rewrite(self, problem: GraphProblem) -> ir.Model | None:
        settings, strength = self.settings, self.settings.smooth_quant_strength
        ranked = sorted(_peaks(problem), key=lambda pair: np.median(pair[1]) / max(pair[1].max(), _TINY))
        for region, peak in ranked[: math.ceil(settings.smooth_quant_threshold * len(ranked))]:
            read = problem.reader_ranges(region)
            divisors = peak.clip(1e-5) ** strength / read.clip(1e-5) ** (1 - strength)
            problem.divide(region, only_raising(divisors, peak, settings.equalization.max_gain))
        return problem.rescaled()


def _peaks(problem: GraphProblem) -> list[tuple[Region, np.ndarray]]:
    """Each region, with the largest magnitude in each of its channels."""
    by_batch = problem.measure(lambda rows: torch.maximum(rows.amax(0), -rows.amin(0)))
    return [(region, by_batch[region].max(0)) for region in problem.regions]


def only_raising(divisors: np.ndarray, peak: np.ndarray, max_gain: float) -> np.ndarray:
    """Rescales the divisors so that the tensor's range is unchanged. All-zero channels are left alone."""
    alive = peak > _TINY
    if not alive.any():
        return np.ones_like(peak)
    divisors = divisors * (peak / divisors).max() / peak.max()
    return np.where(alive, divisors.clip(1 / max_gain, max_gain), 1)
