"""Cholesky's factor and its systems for batches of matrices, in bands where `products` outruns LAPACK."""

import torch
from torch import Tensor

from qforge.engine import products

_BAND = 192


def _in_bands(matrices: Tensor) -> bool:
    return matrices.shape[1] > 4 * _BAND and products.is_quicker(matrices, _BAND, _BAND, _BAND)


def factorize(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """The lower factors, which lie by columns, and for each whether its matrix was not positive definite."""
    if not _in_bands(hessian):
        factor, failed = torch.linalg.cholesky_ex(hessian.mT)  # the same matrix, in LAPACK's order
        return factor, failed > 0
    upper, failed = torch.zeros_like(hessian), torch.zeros(len(hessian), dtype=torch.bool)
    for start in range(0, hessian.shape[1], _BAND):
        band, above = slice(start, start + _BAND), upper[:, :start]
        left = hessian[:, band, start:] - products.multiply(above[..., band].mT, above[..., start:])
        corner, failed_here = torch.linalg.cholesky_ex(left[..., :_BAND], upper=True)
        upper[:, band, band] = corner
        upper[:, band, band.stop :] = _solve_band(corner.mT, left[..., _BAND:], upper=False)
        failed |= failed_here > 0
    return upper.mT, failed


def solve(triangle: Tensor, sides: Tensor, upper: bool) -> Tensor:
    """X with `triangle` · X = `sides`."""
    if not _in_bands(triangle):
        return torch.linalg.solve_triangular(triangle, sides, upper=upper)
    found = sides.new_empty(sides.shape)
    for start in range(0, sides.shape[1], _BAND)[:: -1 if upper else 1]:
        band = slice(start, start + _BAND)
        known = slice(band.stop, None) if upper else slice(start)
        left = sides[:, band] - products.multiply(triangle[:, band, known], found[:, known])
        found[:, band] = _solve_band(triangle[:, band, band], left, upper)
    return found


def _solve_band(corner: Tensor, sides: Tensor, upper: bool) -> Tensor:
    """Turned over, so that LAPACK takes the sides as they lie."""
    return torch.linalg.solve_triangular(corner.mT, sides.mT, upper=not upper, left=False).mT
