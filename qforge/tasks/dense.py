"""A value for each pixel: a mask, a map of classes, or a picture such as a depth map."""

import math
from typing import Self

import numpy as np

from qforge.core.graph import Sample
from qforge.tasks.task import Evidence, Limits, Tally, Task
from qforge.tasks.views import MapView

_COARSEST = 8
_ENOUGH_VALUES = 1 << 22  # to tell a smooth map from noise
_SMALLEST_SIDE = 16
_COHERENT = 0.9
_GLARING = 0.05
"""An error of this share of the range is drawn at full strength."""


class Dense(Task):
    name = "dense"
    needs = "an output of [batch, channels, height, width] or [batch, height, width]"

    def __init__(self, output: str, maps: np.ndarray) -> None:
        self.reads = [output]
        self._is_mask = _is_mask(maps)
        self.has_regions = self._is_mask or _is_class_map(maps)
        self._peak = float(np.ptp(maps[np.isfinite(maps)])) or 1.0
        # For a picture the loss is the squared error, in % of the squared range: 43, 40 and 22 dB.
        self.limits = Limits(1.5, 3, 30) if self.has_regions else Limits(0.005, 0.01, 0.6)

    @classmethod
    def recognise(cls, evidence: Evidence, told: bool = False) -> Self | None:
        for name in filter(evidence.is_real, evidence.outputs):
            if len(evidence.shape(name)) in (3, 4):
                maps = _channels_first(evidence.values(name))
                if told or _is_map_of(evidence.image_size, maps):
                    return cls(name, maps)
        return None

    def regions(self, results: Sample) -> np.ndarray:
        """Each pixel's class, or for a mask whether it is set."""
        maps = _channels_first(results[self.reads[0]])
        return maps[:, 0] > 0.5 if self._is_mask else maps.argmax(1)

    def compare(self, exact: Sample, found: Sample) -> Tally:
        if not self.has_regions:
            a, b = (each[self.reads[0]].astype(np.float32) for each in (exact, found))
            error = float(np.nan_to_num(np.square(a - b)[np.isfinite(a)].mean(), nan=self._peak**2))
            return Tally(
                1, max(0.0, 1 - error / (float(a[np.isfinite(a)].var()) or 1)), error / self._peak**2
            )
        ours, theirs = self.regions(exact), self.regions(found)
        common = int((ours & theirs).sum() if self._is_mask else (ours == theirs).sum())
        either = int((ours | theirs).sum()) if self._is_mask else 2 * ours.size - common
        return Tally(either, common, either - common)

    def describe(self, tally: Tally) -> str:
        if self.has_regions:
            return f"the regions have an IoU of {tally.agreement:.1f}%"
        return f"the maps have a PSNR of {-10 * math.log10(max(tally.loss / 100, 1e-20)):.1f} dB"

    def views(self, exact: Sample, found: Sample) -> list[MapView]:
        if self.has_regions:
            planes = zip(self.regions(exact), self.regions(found), strict=True)
            return [MapView(100 * float(np.mean(a != b)), a != b, regions=a) for a, b in planes]
        a, b = (_channels_first(each[self.reads[0]]).astype(np.float32) for each in (exact, found))
        errors = np.nan_to_num(np.abs(a - b).max(1) / self._peak, nan=0, posinf=1)
        return [MapView(100 * float(each.mean()), (each / _GLARING).clip(0, 1)) for each in errors]


def _channels_first(maps: np.ndarray) -> np.ndarray:
    if maps.ndim == 3:
        return maps[:, None]
    return np.moveaxis(maps, -1, 1) if maps.shape[3] < min(maps.shape[1:3]) / 2 else maps


def _is_map_of(image_size: tuple[int, int] | None, maps: np.ndarray) -> bool:
    """Whether the output is a smooth map of the whole picture, and not just a layer's features."""
    if image_size is None or min(maps.shape[2:]) < _SMALLEST_SIDE:
        return False
    down, across = (ours / theirs for ours, theirs in zip(maps.shape[2:], image_size, strict=True))
    covers = math.isclose(down, across, rel_tol=0.1) and down >= 1 / _COARSEST
    real = np.nan_to_num(maps[:, :, :: maps.size // _ENOUGH_VALUES + 1], posinf=0, neginf=0)
    # For pure noise, the left side is twice the variance.
    is_smooth = np.square(np.diff(real, axis=-1)).mean() < real.var()
    return covers and bool(is_smooth) and (maps.shape[1] <= 4 or _is_class_map(maps))


def _is_mask(maps: np.ndarray) -> bool:
    are_odds = maps.shape[1] == 1 and maps.min() >= 0 and maps.max() <= 1
    return bool(are_odds and np.mean(np.abs(maps - 0.5) > 0.45) > 0.75)


def _is_class_map(maps: np.ndarray) -> bool:
    """Whether one channel clearly wins over whole regions. 3 or 4 channels may just be colours."""
    if maps.shape[1] == 1 or (maps.shape[1] <= 4 and not _are_logits_or_odds(maps)):
        return False
    classes = maps.argmax(1)
    return bool(np.mean(classes[..., 1:] == classes[..., :-1]) > _COHERENT and np.ptp(classes) > 0)


def _are_logits_or_odds(maps: np.ndarray) -> bool:
    """A picture's channels rise and fall together. Class scores go against each other."""
    centred = maps - maps.mean((0, 2, 3), keepdims=True)
    return bool(centred.sum(1).var() < 0.25 * centred.var() * maps.shape[1])
