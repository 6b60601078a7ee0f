import numpy as np
import pytest
import torch

from qforge.core.errors import UserError
from qforge.core.plan import Grid, IntType
from qforge.quant.observers import count_apart, grid_for, observer_class
from tests.graphs import quant_config

U4, S4, U8, S8 = IntType(4, False), IntType(4, True), IntType(8, False), IntType(8, True)
METHODS = ["MinMax", "Percentile", "MSE", "KL"]
SKEWED = (np.random.default_rng(0).laplace(size=20000) + 1).astype(np.float32)


def range_of(method, batches, dtype=U8, **constants):
    observer = observer_class(method)(quant_config(observer=constants))
    for batch in batches:
        observer.observe(torch.as_tensor(batch))
    return observer.range(dtype)


def error_of(values, bounds, dtype, power):
    grid = grid_for(*bounds, dtype)
    return np.mean(np.abs(grid.dequantize(grid.quantize(values)) - values) ** power)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "scale", "zero_point"),
    [
        (-1, 3, U8, 4 / 255, 64),
        (2, 3, U8, 3 / 255, 0),
        (-3, -2, U8, 3 / 255, 255),
        (-1, 3, S8, 3 / 127, 0),
        (-6, 3, S4, 6 / 7, 0),
        (-1, 2, IntType(2, False), 1, 1),
        (-1, 3, IntType(16, False), 4 / 65535, 16384),
    ],
)
def test_a_grid_holds_its_range_and_zero(low, high, dtype, scale, zero_point):
    assert grid_for(low, high, dtype) == Grid(dtype, float(np.float32(scale)), zero_point)


def test_min_max_covers_all_batches_whatever_their_layout():
    strided = torch.tensor([[1.0, 99], [-2, 99]]).T[:1]
    assert range_of("MinMax", [strided, torch.zeros(0, 3), torch.tensor(5.0)]) == (-2, 5)


@pytest.mark.parametrize("percentile", [90, 99, 99.9])
def test_percentile_is_numpys_quantile(percentile):
    expected = np.percentile(SKEWED, [100 - percentile, percentile])
    assert range_of("Percentile", [SKEWED], percentile=percentile) == pytest.approx(expected, abs=0.03)


def test_the_hundredth_percentile_is_min_max():
    assert range_of("Percentile", [SKEWED], percentile=100) == range_of("MinMax", [SKEWED])


@pytest.mark.parametrize("dtype", [U4, S4, IntType(2, False)], ids=str)
@pytest.mark.parametrize("power", [2, 4])
def test_mse_is_as_good_as_brute_force_on_the_raw_values(dtype, power):
    values, shares = SKEWED[:2000], np.linspace(0.05, 1, 20)
    candidates = [(values.min() * a, values.max() * b) for a in shares for b in shares]
    least = min(error_of(values, bounds, dtype, power) for bounds in candidates)
    assert error_of(values, range_of("MSE", [values], dtype, error_power=power), dtype, power) < 1.05 * least


def test_mse_does_not_clip_values_that_lie_on_the_min_max_grid():
    assert range_of("MSE", [np.arange(-5, 11, dtype=np.float32)], U4) == (-5, 10)


@pytest.mark.parametrize("relu", [False, True])
def test_kl_cuts_a_lone_outlier_and_keeps_the_bulk(relu):
    values = np.random.default_rng(0).normal(size=100000).astype(np.float32)
    values[0] = 40
    assert 3 < range_of("KL", [values.clip(0) if relu else values], U8 if relu else S8)[1] < 10


def test_kl_keeps_all_of_a_uniform_distribution():
    assert range_of("KL", [np.linspace(0, 3, 100000, dtype=np.float32)])[1] > 2.9


@pytest.mark.parametrize("method", METHODS)
def test_an_all_zero_first_batch_order_and_batch_size_do_not_matter(method):
    batches = [np.zeros(500, np.float32), SKEWED[:500] * 1e-6, SKEWED[:3000] / 9, SKEWED[3000:9000]]
    together = np.concatenate(batches)
    expected = range_of(method, [together], U4, percentile=99)
    for arranged in (batches, batches[::-1], np.array_split(together, 37)):
        assert range_of(method, arranged, U4, percentile=99) == expected


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [0, 2.5, -2.5, 4, 1e-30, -3e38])
def test_a_constant_tensor_gets_a_grid_that_holds_it(method, value):
    values = np.full(100, value, np.float32)
    grid = grid_for(*range_of(method, [values]), U8)
    assert 0 < grid.scale < np.inf
    assert grid.dequantize(grid.quantize(values)) == pytest.approx(values, rel=0.01, abs=1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_ranges_scale_with_the_data(method):
    expected = np.array(range_of(method, [SKEWED], U4))
    for gain in (2.0**-20, 2.0**40):
        assert range_of(method, [SKEWED * np.float32(gain)], U4) == pytest.approx(expected * gain)


@pytest.mark.parametrize("method", METHODS)
def test_sixteen_bits_are_finer_than_the_histogram_and_keep_min_max(method):
    assert range_of(method, [SKEWED], IntType(16, False), bins=8192) == (SKEWED.min(), SKEWED.max())


def test_a_misspelt_method_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean 'Percentile'"):
        observer_class("Percentil")


def test_the_histogram_for_cuda_has_numpys_counts():
    bins = np.random.default_rng(0).integers(0, 16, 5000, np.int32).clip(8)
    assert count_apart(torch.from_numpy(bins), 16).tolist() == np.bincount(bins, minlength=16).tolist()
