"""Where a tensor's values lie, against the range that its grid covers."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from qforge.core.plan import Grid, LayerWeights

BINS = 48
DRAWN_WEIGHTS = 8192


@dataclass(frozen=True)
class Histogram:
    """Equal bins from `start` to `end`."""

    start: float
    end: float
    counts: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, start: float, end: float) -> "Histogram":
        """Values beyond the ends count in the outer bins."""
        if end <= start:
            margin = abs(start) / 2 or 0.5
            start, end = start - margin, start + margin
        bins = ((values.astype(np.float64) - start) * (BINS / (end - start))).clip(0, BINS - 1)
        return cls(start, end, np.bincount(bins.astype(np.int64), minlength=BINS))

    @property
    def edges(self) -> np.ndarray:
        return np.linspace(self.start, self.end, len(self.counts) + 1)


@dataclass(frozen=True)
class Draw:
    """A random sample of a tensor's finite values, with the true extremes, which a sample would miss."""

    values: np.ndarray
    least: float
    most: float

    @classmethod
    def of(cls, flat: np.ndarray, count: int) -> "Draw | None":
        if flat.size and np.isfinite(least := flat.min()) and np.isfinite(most := flat.max()):
            return cls(flat[_positions(flat.size, count)], float(least), float(most))
        return cls.of(flat[np.isfinite(flat)], count) if flat.size else None

    def __add__(self, other: "Draw") -> "Draw":
        values = np.concatenate([self.values, other.values])
        return Draw(values, min(self.least, other.least), max(self.most, other.most))


@dataclass(frozen=True)
class Distribution:
    exact: Histogram
    rounded: Histogram | None = None
    """The same values on their grid, if they have one. It spans exactly the chosen range."""
    clipped: float = 0.0
    """The share of the drawn values that saturate."""


def activation_distribution(draw: Draw, grid: Grid | None) -> Distribution:
    if grid is None:
        return Distribution(Histogram.of(draw.values, draw.least, draw.most))
    low, high = grid.dequantize(np.array([grid.dtype.qmin, grid.dtype.qmax])).tolist()
    return _against(draw, grid.dequantize(grid.quantize(draw.values)), low, high, grid.scale)


def weight_distribution(weight: np.ndarray, layer: LayerWeights) -> Distribution:
    """Measured in codes, so that all channels share one range although each has its own scale."""
    where = np.unravel_index(_positions(weight.size, DRAWN_WEIGHTS), weight.shape)
    scale, zero_point = (
        np.resize(each, weight.shape[layer.axis])[where[layer.axis]]
        for each in (layer.scale, layer.zero_point)
    )
    codes = weight[where].astype(np.float64) / scale + zero_point
    draw = Draw(codes, float(codes.min()), float(codes.max()))
    return _against(draw, layer.codes[where], layer.dtype.qmin, layer.dtype.qmax, scale=1)


def _against(draw: Draw, rounded: np.ndarray, low: float, high: float, scale: float) -> Distribution:
    margin = 0.501 * scale  # a value this near to an end is only rounded
    saturated = (draw.values < low - margin) | (draw.values > high + margin)
    return Distribution(
        Histogram.of(draw.values, min(draw.least, low), max(draw.most, high)),
        Histogram.of(rounded, low, high),
        float(saturated.mean()),
    )


@lru_cache(maxsize=64)
def _positions(size: int, count: int) -> np.ndarray:
    """Random positions from a fixed seed. A regular stride could keep hitting the same channels."""
    return np.arange(size) if size <= count else np.sort(np.random.default_rng(0).integers(size, size=count))
