"""Labelled objects, as a detector's metric needs them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qforge.data.fitting import Geometry


@dataclass(frozen=True)
class Object:
    label: int
    box: tuple[float, float, float, float]
    """Left, top, right and bottom."""
    crowd: bool = False
    """To be ignored rather than missed: COCO's crowds, and Pascal VOC's difficult objects."""
    polygons: Sequence[np.ndarray] = ()
    """The parts of its outline, each [points, 2]."""
    keypoints: np.ndarray | None = None
    """[points, 3]: x, y, and 0 (not labelled), 1 (hidden) or 2 (visible)."""
    run_lengths: dict[str, Any] | None = None
    """COCO's other form of a mask, as the file has it."""
    area: float | None = None
    """The mask's area, where the file states it."""

    def scaled(self, across: float, down: float) -> "Object":
        left, top, right, bottom = self.box
        return replace(
            self,
            box=(left * across, top * down, right * across, bottom * down),
            polygons=[polygon * (across, down) for polygon in self.polygons],
            keypoints=None if self.keypoints is None else self.keypoints * (across, down, 1),
            area=self.area and self.area * across * down,
        )


@dataclass(frozen=True)
class Photo:
    """Its objects are in the pixels of the upright original."""

    geometry: Geometry
    objects: Sequence[Object]

    @property
    def labels(self) -> np.ndarray:
        return np.array([each.label for each in self.objects], np.int64)

    @property
    def boxes(self) -> np.ndarray:
        return np.array([each.box for each in self.objects], np.float64).reshape(-1, 4)

    @property
    def crowd(self) -> np.ndarray:
        return np.array([each.crowd for each in self.objects], bool)


@dataclass(frozen=True)
class GroundTruth:
    photos: Sequence[Photo]
    """One for each member of the samples."""
    class_names: Sequence[str]
    """Each label's name; empty if neither the dataset nor the model has any."""
    category_ids: Sequence[int] = ()
    """Each label's COCO category id, if it has one. Some models use those ids as their classes."""

    def at(self, places: Sequence[int]) -> "GroundTruth":
        return replace(self, photos=[self.photos[place] for place in places])


@dataclass(frozen=True)
class Marked:
    """What a label file says of one photo."""

    objects: Sequence[Object] = ()
    frame: tuple[float, float] | None = None
    """The width and height that the coordinates refer to, if stated."""


@dataclass(frozen=True)
class Annotations:
    """The result of reading label files. A member that is not listed is not part of the dataset."""

    by_member: dict[str, Marked]
    class_names: Sequence[str] = field(default_factory=list)
    category_ids: Sequence[int] = ()
