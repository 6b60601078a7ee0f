"""The calibration methods: which of a tensor's values its grid should hold."""

import numpy as np
import torch

from qforge.core.plan import IntType
from qforge.engine.compiled.kernel import Kernel
from qforge.engine.compiled.language import Array, Code, Number
from qforge.quant.observers import HistogramObserver, Observer, grid_for, register_observer

register_observer("MinMax")(Observer)


@register_observer("Percentile")
class Percentile(HistogramObserver):
    reads = "observer.percentile"

    def search(self, centres: np.ndarray, counts: np.ndarray, dtype: IntType) -> tuple[float, float]:
        kept = counts.sum() * self.settings.observer.percentile / 100
        half_bin = (centres[1] - centres[0]) / 2
        high = centres[np.argmax(counts.cumsum() >= kept)]
        low = centres[::-1][np.argmax(counts[::-1].cumsum() >= kept)]
        return float(low - half_bin), float(high + half_bin)


@register_observer("MSE")
class LeastError(HistogramObserver):
    """Shrinks each end in turn to the least Σ count·|x − Q(x)|^p. Min/max is always a candidate."""

    reads = "observer.error_power observer.candidates"

    def search(self, centres: np.ndarray, counts: np.ndarray, dtype: IntType) -> tuple[float, float]:
        constants = self.settings.observer
        values, weights = (torch.from_numpy(array[counts > 0]).float() for array in (centres, counts))
        values = values.clamp(self.low, self.high)
        shrinks = np.linspace(1, 0, constants.candidates, endpoint=False).tolist()
        unit = max(-self.low, self.high)  # errors are raised to a power: keep them near 1

        def best(ranges: list[tuple[float, float]]) -> tuple[float, float]:
            grids = [grid_for(low, high, dtype) for low, high in ranges]
            scale, zero = torch.tensor([(grid.scale, grid.zero_point) for grid in grids]).T
            bounds, errors = (dtype.qmin - zero, dtype.qmax - zero), torch.empty(len(grids))
            _errors(
                len(grids), values, weights, scale, *bounds, errors, 1 / unit, float(constants.error_power)
            )
            return ranges[int(errors.argmin())]

        low, high = best([(self.low * shrink, self.high * shrink) for shrink in shrinks])
        if self.low < 0 < self.high and not dtype.signed:
            low, high = best([(self.low * shrink, high) for shrink in shrinks])
            low, high = best([(low, self.high * shrink) for shrink in shrinks])
        return low, high


@Kernel
def _errors(
    code: Code,
    values: Array,
    counts: Array,
    scale: Array,
    lowest: Array,
    highest: Array,
    errors: Array,
    per_unit: Number,
    power: Number,
) -> None:
    """Each parallel part of the kernel computes the error of one candidate grid."""
    grid, total = code.part, code.sum(code.zero)
    for applies, raised in (
        (power.equals(2), lambda error: error * error),
        (abs(power - 2) > 0, lambda error: (error.log() * power).exp()),
    ):
        with code.when(applies):
            for i in code.range(0, values.shape[0]):
                rounded = (values[i] / scale[grid]).round().clamp(lowest[grid], highest[grid]) * scale[grid]
                total.add(counts[i] * raised((abs(rounded - values[i]) * per_unit).clamp(1e-18)))
    errors[grid] = total.total


@register_observer("KL")
class LeastDivergence(HistogramObserver):
    """Picks the threshold on |x| with the least KL divergence from the clipped to the quantized histogram."""

    reads = "observer.candidates"

    def search(self, centres: np.ndarray, counts: np.ndarray, dtype: IntType) -> tuple[float, float]:
        bins = len(counts) // 2
        width = float(centres[1] - centres[0])
        magnitudes = np.trim_zeros(counts[bins:] + counts[:bins][::-1], "b")
        magnitudes[0] = magnitudes[1:2].sum()  # a Relu's spike at zero is exact on any grid

        def divergence(kept_bins: int) -> float:
            limit = kept_bins * width
            scale = grid_for(max(self.low, -limit), min(self.high, limit), dtype).scale
            level = np.rint(centres[bins : bins + kept_bins] / scale).astype(int)
            clipped = magnitudes[:kept_bins].copy()
            clipped[-1] += magnitudes[kept_bins:].sum()
            used = clipped > 0
            pooled = (np.bincount(level, magnitudes[:kept_bins]) / np.bincount(level, used).clip(1))[level]
            p, q = (array[used] / max(array[used].sum(), 1) for array in (clipped, pooled))
            return float(np.sum(p * np.log(p / q.clip(1e-12))))

        fewest = min(2**dtype.bits, len(magnitudes))
        candidates = np.linspace(len(magnitudes), fewest, self.settings.observer.candidates).astype(int)
        limit = float(min(candidates, key=divergence) * width)
        return -limit, limit
