"""The blocked layouts in which the matrix unit reads tensors. Whatever a block lacks is zeros."""

import numpy as np

_BLOCK_BYTES = 32
_BLOCK_ROWS = 16


def to_nc1hwc0(x: np.ndarray) -> np.ndarray:
    """From [N, C, H, W]."""
    return _blocked(x, 1, _c0(x)).transpose(0, 1, 3, 4, 2)


def to_fractal_z(weight: np.ndarray) -> np.ndarray:
    """From a convolution's [O, C, H, W] to [C1·H·W, O1, 16, C0]."""
    blocks = _blocked(to_nc1hwc0(weight), 0, _BLOCK_ROWS).transpose(2, 3, 4, 0, 1, 5)
    return blocks.reshape(-1, *blocks.shape[3:])


def to_fractal_nz(matrix: np.ndarray) -> np.ndarray:
    """From [..., M, N] to [..., N1, M1, 16, C0]."""
    columns = _blocked(matrix, matrix.ndim - 1, _c0(matrix))
    return np.moveaxis(_blocked(columns, matrix.ndim - 2, _BLOCK_ROWS), -2, -4)


def _c0(x: np.ndarray) -> int:
    return _BLOCK_BYTES // x.itemsize


def _blocked(x: np.ndarray, axis: int, size: int) -> np.ndarray:
    """With that axis split in two, of which the second is `size` long."""
    padded = np.pad(x, [(0, -length % size if at == axis else 0) for at, length in enumerate(x.shape)])
    return padded.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])
