"""How close one tensor is to another (SQNR, cosine, MSE), accumulated over any number of batches."""

import math
from dataclasses import dataclass

import numpy as np

from qforge.core.graph import SENTINEL
from qforge.core.memory import in_pieces

HEALTHY_DB = 20.0
"""An output with a lower SQNR, a cosine under 0.995, is worth looking into."""

EXACT_DB = 200.0  # stands for infinity, which JSON lacks
_CONSTANT = 1e-6  # FP32 sums cannot tell a smaller variance from none
_LARGEST = float(np.finfo(np.float32).max)


@dataclass
class Similarity:
    signal: float = 0.0
    noise: float = 0.0
    product: float = 0.0
    total: float = 0.0
    count: int = 0
    skipped: int = 0

    def add(self, exact: np.ndarray, approximate: np.ndarray) -> None:
        """Skips the places where `exact` is infinite or masked. Elsewhere, NaN is the largest error."""
        for reference, other in in_pieces(exact, approximate):
            self._add_flat(reference, other)

    def _add_flat(self, reference: np.ndarray, other: np.ndarray) -> None:
        if reference.dtype == np.float16:
            reference, other = reference.astype(np.float32), other.astype(np.float32)
        if reference.dtype != np.float32 or not np.isfinite(sums := _sums(reference, other)).all():
            reference, other = reference.astype(np.float64), other.astype(np.float64)
            self.skipped += int(reference.size - np.isfinite(reference).sum())
            real = np.abs(reference) < SENTINEL
            reference, other = reference[real], other[real]
            sums = _sums(reference, np.nan_to_num(other, nan=_LARGEST, posinf=_LARGEST, neginf=-_LARGEST))
        self.signal += sums[0]
        self.noise += sums[1]
        self.product += sums[2]
        self.total += float(reference.sum(dtype=np.float64))
        self.count += reference.size

    @property
    def spread(self) -> float:
        """The signal's energy without its mean. For a constant signal it is the whole energy."""
        varying = self.signal - self.total**2 / max(self.count, 1)
        return varying if varying > _CONSTANT * self.signal else self.signal

    @property
    def noise_percent(self) -> float:
        """The noise as a percentage of `spread`, so that a large offset cannot improve the score."""
        return min(100 * self.noise / (self.spread or _CONSTANT * max(self.count, 1)), 1e6)

    @property
    def sqnr_db(self) -> float:
        if not (self.noise and self.signal):
            return -EXACT_DB if self.noise else EXACT_DB
        return float(np.clip(10 * math.log10(self.signal / self.noise), -EXACT_DB, EXACT_DB))

    @property
    def cosine(self) -> float:
        lengths = math.sqrt(self.signal * max(self.signal + 2 * self.product + self.noise, 0))
        return min((self.signal + self.product) / lengths, 1.0) if lengths else float(not self.noise)

    @property
    def mse(self) -> float:
        return self.noise / max(self.count, 1)

    def figures(self) -> dict[str, float]:
        return {"sqnr_db": self.sqnr_db, "cosine": self.cosine}


def _sums(reference: np.ndarray, other: np.ndarray) -> tuple[float, float, float]:
    with np.errstate(over="ignore", invalid="ignore"):
        error = other - reference
        return float(reference @ reference), float(error @ error), float(reference @ error)
