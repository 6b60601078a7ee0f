"""Adds random crops of the images, since the last layers would overfit the few patches that they see."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.functional import interpolate

from qforge.config.methods import CropSettings
from qforge.core import events
from qforge.core.graph import Sample, Samples, TensorSpec

_COLOURS = 3
_SMALLEST_SIDE = 32


class WithCrops:
    """Yields each sample followed by its crops, so that holding a sample out also holds out its crops."""

    def __init__(self, samples: Samples, inputs: list[TensorSpec], settings: CropSettings, seed: int) -> None:
        self._samples = samples
        self._settings = settings
        self._seed = seed
        self._colour_axes = {spec.name: axis for spec in inputs if (axis := _colour_axis(spec))}
        self.views = max(1, math.ceil(settings.fill_to / len(samples)))
        """How many samples each of the given ones becomes."""
        if self.views > 1 and not self._colour_axes:
            events.detail("No input is a colour image, so no crops are added to the samples.")
            self.views = 1

    def __len__(self) -> int:
        return len(self._samples) * self.views

    def __iter__(self) -> Iterator[Sample]:
        random = np.random.default_rng(self._seed % 2**64)
        for sample in self._samples:
            yield sample
            for view in range(1, self.views):
                size = random.uniform(self._settings.smallest, self._settings.largest)
                top, left = random.uniform(0, 1 - size, 2)
                mirrored = self._settings.mirror and view % 2 == 1
                yield sample | {
                    name: _enlarged(sample[name], axis, top, left, size, mirrored)
                    for name, axis in self._colour_axes.items()
                }


def _colour_axis(spec: TensorSpec) -> int | None:
    if spec.dtype == np.float32 and len(spec.shape) == 4:
        for axis, sides in ((1, spec.shape[2:]), (3, spec.shape[1:3])):
            if spec.shape[axis] == _COLOURS and min(sides) >= _SMALLEST_SIDE:
                return axis
    return None


def _enlarged(
    images: np.ndarray, axis: int, top: float, left: float, size: float, mirrored: bool
) -> np.ndarray:
    """`top`, `left` and `size` are shares of the image's sides."""
    whole = torch.tensor(images).movedim(axis, 1)
    height, width = whole.shape[2:]
    rows = slice(int(top * height), math.ceil((top + size) * height))
    columns = slice(int(left * width), math.ceil((left + size) * width))
    crop = interpolate(whole[..., rows, columns], (height, width), mode="bicubic")
    crop = crop.clamp_(whole.min(), whole.max())  # bicubic overshoots, and the input's range is set already
    return (crop.flip(3) if mirrored else crop).movedim(1, axis).contiguous().numpy()
