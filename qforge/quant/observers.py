"""The hook for calibration methods. An observer sees one sharing group's values and picks a range."""

import math
from collections.abc import Callable
from copy import copy
from typing import ClassVar, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from qforge import reuse
from qforge.config.schema import QuantConfig
from qforge.core.plan import Grid, IntType
from qforge.engine.compiled import passes
from qforge.quant.method import OBSERVERS, Method

_SMALLEST_SCALE = 1e-12  # keeps the product of an input's and a weight's scale a normal FP32
_EXCERPTS, _EXCERPT_SIZE = 16, 256
_BEYOND_BINS = 2.0**100
_GATHERING = ("__init__", "observe", "update")
_Observer = TypeVar("_Observer", bound="Observer")


def grid_for(low: float, high: float, dtype: IntType) -> Grid:
    """The finest grid that holds the range and an exact zero. Signed types are symmetric."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = max(-low, high) / dtype.qmax if dtype.signed else (high - low) / dtype.qmax
    scale = float(np.float32(max(scale, _SMALLEST_SCALE) if scale else 1 / dtype.qmax))
    return Grid(dtype, scale, 0 if dtype.signed else min(round(-low / scale), dtype.qmax))


class Observer(Method):
    """Min/max, and the base of every other method: override `update`, `range` or both."""

    chosen_by = "quant.calibration_method"
    weighs: ClassVar[bool] = False
    """Whether `weigh` is to be called, which takes a backward pass."""

    def __init__(self, settings: QuantConfig) -> None:
        super().__init__(settings)
        self.low = 0.0
        self.high = 0.0
        self._excerpts: list[Tensor] = []

    def observe(self, values: Tensor) -> None:
        flat = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True)).reshape(-1)
        if not len(flat):
            return
        ends = flat.new_empty(2)
        torch.aminmax(flat.detach(), out=(ends[0], ends[1]))
        low, high = ends.tolist()
        if not math.isfinite(high - low):
            raise FloatingPointError
        self.low, self.high = min(self.low, low), max(self.high, high)
        self._excerpts = [*self._excerpts[:_EXCERPTS], flat[:: len(flat) // _EXCERPT_SIZE + 1].clone()]
        self.update(flat)

    def update(self, values: Tensor) -> None:
        """Takes in one batch, flattened and on the device. `low` and `high` already cover it."""

    def weigh(self, values: Tensor, gradient: Tensor) -> None:
        """After `update`: a batch of samples, with the gradient of a random direction in the outputs."""

    def within(self, low: float, high: float) -> Self:
        """This observer, as if it had seen the values clipped to that span."""
        clipped = copy(self)
        clipped.low, clipped.high = max(self.low, low), min(self.high, high)
        return clipped

    def _gathered(self) -> dict[str, np.ndarray]:
        """The state that `observe` has built up, as arrays for `_adopt`."""
        excerpts = torch.cat([torch.zeros(0), *(excerpt.cpu() for excerpt in self._excerpts)])
        return {"ends": np.array([self.low, self.high]), "excerpts": excerpts.numpy()}

    def _adopt(self, gathered: dict[str, np.ndarray]) -> None:
        self.low, self.high = gathered["ends"].tolist()
        self._excerpts = [torch.tensor(gathered["excerpts"])]

    def range(self, dtype: IntType) -> tuple[float, float]:
        """The min/max range, one code wider if the values fall halfway between codes.

        Pixels scaled to ±1 all do. Ties round to the even code, so such a tensor would use only half of its
        codes, and every value would have the largest possible error.
        """
        scaled = torch.cat([torch.zeros(1), *(excerpt.cpu() for excerpt in self._excerpts)])
        scaled /= grid_for(self.low, self.high, dtype).scale
        ties = scaled[(scaled.frac().abs() - 0.5).abs() < 1e-3]
        tied = len(ties) > len(scaled) / 4 and len(ties.unique()) > 2
        widening = 1 + tied / dtype.qmax
        return self.low * widening, self.high * widening


def register_observer(name: str) -> Callable[[type[_Observer]], type[_Observer]]:
    """Class decorator: makes `quant.calibration_method=name` use this observer."""
    return OBSERVERS.adding(name)


def observer_class(name: str) -> type[Observer]:
    return OBSERVERS.find(name)


class HistogramObserver(Observer):
    """Bins span ± a power of two and grow by merging pairs, so order and batch size do not matter."""

    reads = "observer.bins"

    def __init__(self, settings: QuantConfig) -> None:
        super().__init__(settings)
        self._bins = settings.observer.bins
        self._reach = 2.0**-60
        self._counts = torch.zeros(2 * self._bins, dtype=torch.int64)

    def update(self, values: Tensor) -> None:
        if max(-self.low, self.high) > _BEYOND_BINS:
            return
        self._counts = self._counts.to(values.device)
        growth = math.frexp(max(-self.low, self.high) / self._reach)[1]
        if growth > 0:
            self._reach *= 2.0**growth
            merged = self._counts.view(-1, min(2**growth, self._bins)).sum(1)
            self._counts = torch.nn.functional.pad(merged, (self._bins - len(merged) // 2,) * 2)
        if passes.suits(values):
            self._counts += passes.histogram(values, self._bins / self._reach, self._bins)
        else:
            bins = (values * (self._bins / self._reach)).floor_().add_(self._bins).int()
            self._counts += (torch.bincount if bins.is_cpu else count_apart)(bins, minlength=2 * self._bins)

    def _gathered(self) -> dict[str, np.ndarray]:
        return super()._gathered() | {"reach": np.array(self._reach), "counts": self._counts.cpu().numpy()}

    def _adopt(self, gathered: dict[str, np.ndarray]) -> None:
        super()._adopt(gathered)
        self._reach, self._counts = gathered["reach"].item(), torch.tensor(gathered["counts"])

    def range(self, dtype: IntType) -> tuple[float, float]:
        finer_than_bins = 2**dtype.bits > self._bins // 2
        if finer_than_bins or not 0 < max(-self.low, self.high) <= _BEYOND_BINS:
            return self.low, self.high
        width = self._reach / self._bins
        centres = (np.arange(-self._bins, self._bins) + 0.5) * width
        low, high = self.search(centres, self._counts.double().cpu().numpy(), dtype)
        return max(low, self.low), min(high, self.high)

    def search(self, centres: np.ndarray, counts: np.ndarray, dtype: IntType) -> tuple[float, float]:
        raise NotImplementedError


class SharedObservations:
    """What observers gathered in earlier builds. One histogram serves every method, and min/max too."""

    def __init__(self, *inputs: object) -> None:
        """`inputs` is all that decides the values of the tensors."""
        self._cache = reuse.cache()
        self._inputs = self._cache.key("observations", inputs)

    def fill(self, observer: Observer, tensors: list[str]) -> bool:
        """Gives the observer its cached state. False if there is none, so it must see the samples."""
        if (keys := self._keys(observer, tensors)) and (entry := self._cache.load(keys[0])):
            observer._adopt(entry.arrays)
            return True
        return False

    def keep(self, observer: Observer, tensors: list[str]) -> None:
        for key in self._keys(observer, tensors):
            self._cache.save(key, reuse.Entry(arrays=observer._gathered()))

    def _keys(self, observer: Observer, tensors: list[str]) -> list[str]:
        """Cache keys, the observer's own first. Empty for a plug-in with state that we cannot store."""
        ours = HistogramObserver if isinstance(observer, HistogramObserver) else Observer
        if any(getattr(type(observer), name) is not getattr(ours, name) for name in _GATHERING):
            return []
        bins = [observer.settings.observer.bins] if ours is HistogramObserver else []
        return [self._cache.key(self._inputs, tensors, count) for count in (*bins, None)]


def count_apart(bins: Tensor, minlength: int) -> Tensor:
    """`torch.bincount` for CUDA. It spreads a Relu's zeros out, as they would contend for one counter."""
    middle, spare = minlength // 2, 1024
    elsewhere = torch.arange(minlength, minlength + spare, dtype=bins.dtype, device=bins.device)
    elsewhere = elsewhere.repeat(len(bins) // spare + 1)[: len(bins)]
    counts = torch.bincount(torch.where(bins == middle, elsewhere, bins), minlength=minlength + spare)
    counts[middle] = counts[minlength:].sum()
    return counts[:minlength]
