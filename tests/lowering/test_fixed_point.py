from fractions import Fraction

import numpy as np
import pytest

from qforge.core.plan import Grid, IntType
from qforge.lowering.fixed_point import Accumulator, Term, on_grid
from qforge.lowering.primitives import constant


@pytest.mark.parametrize("seed", range(200))
def test_requantizing_equals_exact_arithmetic_but_next_to_a_tie(seed):
    """Over any widths, scales and divisors, with the extremes included: nothing may overflow."""
    rng = np.random.default_rng(seed)
    dtype = IntType(int(rng.integers(2, 17)), signed=bool(rng.integers(2)))
    grid = Grid(dtype, float(np.float32(10 ** rng.uniform(-6, 2))), int(rng.integers(dtype.qmin, dtype.qmax)))
    divisor = int(rng.choice([1, 6, 49, 10**5]))
    terms = []
    for _ in range(rng.integers(1, 4)):
        peak, zero = 2 ** int(rng.integers(1, 36)), int(rng.integers(-255, 255))
        values = np.array([-peak, peak, 0, *rng.integers(-peak, peak, 20)]) + zero
        scale = grid.scale * divisor * 2**dtype.bits / peak * 10 ** rng.uniform(-3, 1) * rng.choice([-1, 1])
        terms.append(Term(constant(values), float(scale), peak, zero))
    bias = float(rng.normal() * grid.scale * divisor * 10)

    codes = on_grid(Accumulator(terms, bias, constant(divisor), divisor), grid).data
    assert codes.dtype == dtype.storage
    for index, code in enumerate(codes.tolist()):
        total = Fraction(bias) + sum(Fraction(t.scale) * (int(t.value.data[index]) - t.zero) for t in terms)
        exact = total / divisor / Fraction(grid.scale) + grid.zero_point
        assert abs(code - min(max(exact, dtype.qmin), dtype.qmax)) < 0.52
