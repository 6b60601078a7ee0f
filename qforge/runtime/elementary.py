"""Transcendental functions that give the same bits on every machine.

Maths libraries differ in the last place. These take float64 through + − × ÷ √ and exact changes of
exponent in a fixed order, and are good to 4e-9: finer than the FP32 that they are rounded to.
"""

import math
from collections.abc import Sequence

import numpy as np

_LN2 = 0.6931471805599453
_PI_HEAD, _PI_TAIL = 3.1415926218032837, 3.178650954705639e-08  # the head's 26 bits multiply exactly
_EXP_SERIES = [1 / math.factorial(n) for n in range(12)]
_ATANH_SERIES = [1 / (2 * n + 1) for n in range(9)]
_SIN_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(10)]
_ERF_SERIES = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(60)]
_ERF_IS_ONE = 4.2  # in FP32, from here on


def _horner(series: Sequence[float], x: np.ndarray) -> np.ndarray:
    total = np.full_like(x, series[-1])
    for coefficient in series[-2::-1]:
        total *= x
        total += coefficient
    return total


def exp(x: np.ndarray) -> np.ndarray:
    x = np.clip(x, -700, 700)
    twos = np.rint(x / _LN2)
    return np.ldexp(_horner(_EXP_SERIES, x - twos * _LN2), np.nan_to_num(twos).astype(np.int32))


def log(x: np.ndarray) -> np.ndarray:
    fraction, twos = np.frexp(x)
    small = fraction < math.sqrt(0.5)
    fraction = np.where(small, fraction * 2, fraction)
    ratio = (fraction - 1) / (fraction + 1)
    finite = 2 * ratio * _horner(_ATANH_SERIES, ratio * ratio) + (twos - small) * _LN2
    return np.select([x < 0, x == 0, x == np.inf], [np.nan, -np.inf, np.inf], finite)


def tanh(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < 1e-5, x, np.copysign(1 - 2 / (exp(2 * np.abs(x)) + 1), x))


def erf(x: np.ndarray) -> np.ndarray:
    x = np.clip(x, -_ERF_IS_ONE, _ERF_IS_ONE)
    return 2 / math.sqrt(math.pi) * x * exp(-x * x) * _horner(_ERF_SERIES, x * x)


def sin(x: np.ndarray) -> np.ndarray:
    half_turns = np.rint(x / math.pi)
    rest = np.clip(x - half_turns * _PI_HEAD - half_turns * _PI_TAIL, -math.pi / 2, math.pi / 2)
    return np.where(_is_odd(half_turns), -rest, rest) * _horner(_SIN_SERIES, rest * rest)


def cos(x: np.ndarray) -> np.ndarray:
    return sin(x + math.pi / 2)


def atan(x: np.ndarray) -> np.ndarray:
    x = np.clip(x, -1e100, 1e100)
    for _ in range(3):  # each halves the angle
        x = x / (1 + np.sqrt(1 + x * x))
    return 8 * x * _horner(_ATANH_SERIES, -x * x)


def power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    size = exp(exponent * log(np.abs(base)))
    return np.select(
        [(exponent == 0) | (base == 1), base >= 0, exponent != np.floor(exponent), _is_odd(exponent)],
        [1.0, size, np.nan, -size],
        size,
    )


def _is_odd(whole: np.ndarray) -> np.ndarray:
    return np.floor(whole / 2) * 2 != whole
