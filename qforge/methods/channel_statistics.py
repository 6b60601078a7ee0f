"""What each channel of a tensor holds, sample by sample, so that a choice can be checked on other samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qforge.quant.graph_pass import GraphProblem

_MOST_SAMPLES = 16


@dataclass(frozen=True)
class Channels:
    by_sample: np.ndarray
    """[samples, 4, channels]: the lowest value, the highest, the mean and the mean square."""

    @classmethod
    def joined(cls, tensors: Sequence[Self]) -> Self:
        """The combined statistics of tensors that have the same channels."""
        low, high, *means = np.stack([each.by_sample for each in tensors]).transpose(2, 0, 1, 3)
        return cls(np.stack([low.min(0), high.max(0), *(each.mean(0) for each in means)], 1))

    @property
    def low(self) -> np.ndarray:
        return self.by_sample[:, 0].min(0)

    @property
    def high(self) -> np.ndarray:
        return self.by_sample[:, 1].max(0)

    @property
    def mean(self) -> np.ndarray:
        return self.by_sample[:, 2].mean(0)

    @property
    def variance(self) -> np.ndarray:
        return (self.by_sample[:, 3].mean(0) - self.mean**2).clip(0)

    @property
    def halves(self) -> list[Self]:
        """The statistics of the even and of the odd samples. Empty if there is only one sample."""
        return [type(self)(self.by_sample[first::2]) for first in (0, 1) if len(self.by_sample) > 1]

    def peaks(self, about: np.ndarray | float = 0) -> np.ndarray:
        return np.maximum(self.high - about, about - self.low)


def measure_channels(problem: GraphProblem, axes: Mapping[ir.Value, int]) -> dict[ir.Value, Channels]:
    """`axes` gives the axis of each tensor's channels. Tensors that hold an infinity are left out."""

    def statistics(_: ir.Value, rows: Tensor) -> Tensor:
        return torch.stack([rows.amin(1), rows.amax(1), rows.mean(1), rows.square().mean(1)], 1)

    batches = problem.observe(axes, statistics, _MOST_SAMPLES)
    measured = {value: torch.cat(parts).double().cpu().numpy() for value, parts in batches.items()}
    return {value: Channels(each) for value, each in measured.items() if np.isfinite(each).all()}
