import numpy as np
import pytest

from qforge.targets.ascend.layouts import to_fractal_nz, to_fractal_z, to_nc1hwc0

BLOCK_WIDTHS = pytest.mark.parametrize(("dtype", "c0"), [(np.int8, 32), (np.float16, 16), (np.int32, 8)])


def nonzero(dtype, *shape):
    return np.random.default_rng(0).integers(1, 100, shape).astype(dtype)


def holds_only(packed, places, x):
    return np.array_equal(packed[places], x) and np.count_nonzero(packed) == x.size


def test_the_documented_examples():
    assert to_fractal_z(np.zeros((2, 2, 32, 32), np.float16).transpose(3, 2, 0, 1)).shape == (8, 2, 16, 16)
    nz = to_fractal_nz(np.arange(20 * 28, dtype=np.float16).reshape(20, 28))
    assert (nz.shape, nz[0, 0, 1, 0], nz[0, 1, 0, 0], nz[1, 0, 0, 0]) == ((2, 2, 16, 16), 28, 448, 16)


@BLOCK_WIDTHS
def test_nc1hwc0(dtype, c0):
    x = nonzero(dtype, 2, 37, 3, 5)
    n, c, h, w = np.indices(x.shape)
    assert to_nc1hwc0(x).shape == (2, -(-37 // c0), 3, 5, c0)
    assert holds_only(to_nc1hwc0(x), (n, c // c0, h, w, c % c0), x)


@BLOCK_WIDTHS
def test_fractal_z(dtype, c0):
    x = nonzero(dtype, 19, 37, 3, 2)
    o, c, h, w = np.indices(x.shape)
    assert to_fractal_z(x).shape == (-(-37 // c0) * 6, 2, 16, c0)
    assert holds_only(to_fractal_z(x), ((c // c0 * 3 + h) * 2 + w, o // 16, o % 16, c % c0), x)


@BLOCK_WIDTHS
def test_fractal_nz(dtype, c0):
    x = nonzero(dtype, 2, 35, 70)
    b, m, n = np.indices(x.shape)
    assert to_fractal_nz(x).shape == (2, -(-70 // c0), 3, 16, c0)
    assert holds_only(to_fractal_nz(x), (b, n // c0, m // 16, m % 16, n % c0), x)
