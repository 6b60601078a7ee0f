"""How far a kernel's output is from the golden data."""

from dataclasses import dataclass

import numpy as np

TOLERANCES = {"float16": 1e-3, "bfloat16": 2**-7, "float32": 1e-5, "float64": 1e-12}
"""Both absolute and relative. Other types must match exactly."""


@dataclass(frozen=True)
class Comparison:
    name: str
    elements: int
    mismatches: int
    largest_error: float
    first_mismatch: str

    def __str__(self) -> str:
        if not self.mismatches:
            return f"{self.name}: all {self.elements:,} values match; largest error {self.largest_error:.3g}"
        return (
            f"{self.name}: {self.mismatches:,} of {self.elements:,} values differ; "
            f"largest error {self.largest_error:.3g}; first {self.first_mismatch}"
        )


def compare(
    name: str, actual: np.ndarray, golden: np.ndarray, rtol: float | None = None, atol: float | None = None
) -> Comparison:
    usual = TOLERANCES.get(golden.dtype.name, 0.0)
    found, wanted = np.atleast_1d(actual), np.atleast_1d(golden)
    if found.dtype == bool:  # a byte that was never written is neither true nor false
        found, wanted = found.view(np.uint8), wanted.view(np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        if usual:
            found, wanted = found.astype(np.float64), wanted.astype(np.float64)
            same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
            error = np.where(same, 0, np.nan_to_num(abs(found - wanted), nan=np.inf, posinf=np.inf))
        else:  # subtracted as integers, since float64 cannot tell large ones apart
            larger, smaller = np.maximum(found, wanted), np.minimum(found, wanted)
            error = (larger.astype(np.uint64) - smaller.astype(np.uint64)).astype(np.float64)
        allowed = (usual if atol is None else atol) + (usual if rtol is None else rtol) * abs(
            wanted.astype(float)
        )
        wrong = np.isinf(error) | (error > allowed)
    first = ""
    if wrong.any():
        at = np.unravel_index(wrong.argmax(), wrong.shape)
        first = f"at {list(map(int, at))}: {found[at]}, golden {wanted[at]}"
    return Comparison(name, golden.size, int(wrong.sum()), float(error.max(initial=0)), first)
