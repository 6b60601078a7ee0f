"""How near one tensor is to another, over as many batches as come."""

import math
from dataclasses import dataclass

import numpy as np

HEALTHY_DB = 20.0
"""An output with a lower SQNR, a cosine under 0.995, is worth looking into."""

EXACT_DB = 200.0  # stands for infinity, which JSON lacks
_LARGEST = float(np.finfo(np.float32).max)


@dataclass
class Similarity:
    signal: float = 0.0
    noise: float = 0.0
    product: float = 0.0
    count: int = 0
    skipped: int = 0

    def add(self, exact: np.ndarray, approximate: np.ndarray) -> None:
        """Where `exact` is not finite there is nothing to be near. Elsewhere, NaN is the worst error."""
        reference, other = exact.ravel(), approximate.ravel()
        if reference.dtype != np.float32 or not np.isfinite(sums := _sums(reference, other)).all():
            finite = np.isfinite(reference)
            self.skipped += int(finite.size - finite.sum())
            reference, other = reference[finite].astype(np.float64), other[finite].astype(np.float64)
            sums = _sums(reference, np.nan_to_num(other, nan=_LARGEST, posinf=_LARGEST, neginf=-_LARGEST))
        self.signal += sums[0]
        self.noise += sums[1]
        self.product += sums[2]
        self.count += reference.size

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
