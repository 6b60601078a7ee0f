"""How near one tensor is to another, over as many batches as come."""

import math
from dataclasses import dataclass

import numpy as np

_EXACT_DB = 200.0  # stands for infinity, which JSON lacks


@dataclass
class Similarity:
    signal: float = 0.0
    noise: float = 0.0
    product: float = 0.0
    count: int = 0

    def add(self, exact: np.ndarray, approximate: np.ndarray) -> None:
        reference = exact.astype(np.float64).ravel()
        error = approximate.ravel() - reference
        self.signal += float(np.square(reference).sum())
        self.noise += float(np.square(error).sum())
        self.product += float((reference * error).sum())
        self.count += reference.size

    @property
    def sqnr_db(self) -> float:
        if not self.noise:
            return _EXACT_DB
        return min(10 * math.log10(self.signal / self.noise), _EXACT_DB) if self.signal else -_EXACT_DB

    @property
    def cosine(self) -> float:
        lengths = math.sqrt(self.signal * max(self.signal + 2 * self.product + self.noise, 0))
        return min((self.signal + self.product) / lengths, 1.0) if lengths else float(not self.noise)

    @property
    def mse(self) -> float:
        return self.noise / max(self.count, 1)
