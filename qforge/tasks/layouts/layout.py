"""The base class of layouts, and the clues by which several of them are recognised."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from qforge.core.graph import Sample
from qforge.tasks.boxes import Boxes, corners_of
from qforge.tasks.outlines import Masks, Outline
from qforge.tasks.task import Evidence

Size = tuple[int, int]
"""The height and width of the model's input."""

FEWEST_PLACES = 10
MOST_QUERIES = 1000
"""A transformer detector has at most this many queries, and needs no NMS."""
MOST_OUTPUTS = 6
"""At most this many outputs are tried, since every order of them is."""

_LEAST_SIDE = 8
_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    name: str
    outputs: tuple[str, ...]
    """The tensors that hold the boxes."""
    classes: int | None = None
    """How many the model has, if the layout shows it. A last one for "no object" is not counted."""
    outline: Outline | None = None
    guesses_anchors: bool = False
    """If so, the boxes may all have wrong sizes, though alike in the float and the quantized model."""

    @property
    def reads(self) -> list[str]:
        return [*self.outputs, *([self.outline.prototypes] if isinstance(self.outline, Masks) else ())]

    @abstractmethod
    def decode(self, results: Sample, image: int, least: float) -> Boxes:
        """The final boxes of one picture of the batch, down to a least score."""

    @property
    def has_weights(self) -> bool:
        return type(self).weights is not Layout.weights

    def weights(self, results: Sample, image: int) -> Sample:
        """For each of `outputs`, how much an error in each element of one picture counts."""
        raise NotImplementedError


@dataclass(frozen=True)
class BoxForm:
    """How four columns describe a box."""

    are_corners: bool
    """If False, they are a centre and a size."""
    unit: tuple[int, ...]
    """The factors that turn them into pixels."""

    @classmethod
    def of(cls, boxes: np.ndarray, size: Size) -> "BoxForm | None":
        """None if these rows cannot be boxes."""
        are_corners = bool(np.mean((boxes[:, 2:] >= boxes[:, :2]).all(1)) > 0.98)
        if not are_corners and boxes[:, 2:].min() < 0:
            return None
        return cls(are_corners, unit_of(boxes, size))

    @property
    def is_normalised(self) -> bool:
        return max(self.unit) > 1

    def corners(self, boxes: np.ndarray) -> np.ndarray:
        return (boxes if self.are_corners else corners_of(boxes)) * np.array(self.unit, np.float32)

    def weights(self, boxes: np.ndarray) -> np.ndarray:
        """For each column, the share of the box's side that a change of 1 makes."""
        corners = self.corners(boxes)
        sides = np.tile(corners[:, 2:] - corners[:, :2], 2).clip(_LEAST_SIDE)
        return np.array(self.unit, np.float32) / sides


def unit_of(boxes: np.ndarray, size: Size) -> tuple[int, ...]:
    """The factors that turn boxes into pixels. All-zero boxes are NMS padding, so pixels are assumed."""
    return size[::-1] * 2 if 0 < np.abs(boxes).max(initial=0) <= 2 else (1,) * 4


def grid_of(size: Size, stride: int) -> Size:
    return -(-size[0] // stride), -(-size[1] // stride)


def cells_of(size: Size, strides: tuple[int, ...]) -> np.ndarray:
    """[places, 3]: the column, row and stride of each cell, level by level."""
    levels = [(np.indices(grid_of(size, stride))[::-1].reshape(2, -1).T, stride) for stride in strides]
    return np.concatenate([np.c_[at, np.full(len(at), stride)] for at, stride in levels]).astype(np.float32)


def pyramid_with(places: float, size: Size) -> tuple[int, ...] | None:
    """The usual strides whose grids have this many cells in all."""
    return next((s for s in _PYRAMIDS if sum(np.prod(grid_of(size, each)) for each in s) == places), None)


def around_cells(offsets: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """YOLOX's boxes as corners: a centre's offset from its cell, and the logarithm of a size, in strides."""
    centred = np.hstack([offsets[:, :2] + cells[:, :2], np.exp(offsets[:, 2:].clip(max=20))])
    return corners_of(centred * cells[:, 2:])


def find_masks(evidence: Evidence, size: Size) -> Masks | None:
    """A segmenter's prototypes are the one map at a quarter of the input's size."""
    grid = grid_of(size, 4)
    shapes = {name: evidence.shape(name) for name in filter(evidence.is_real, evidence.outputs)}
    maps = [name for name, shape in shapes.items() if len(shape) == 4 and grid in (shape[2:], shape[1:3])]
    if len(maps) != 1:
        return None
    shape = shapes[maps[0]]
    channels_last = shape[2:] != grid
    return Masks(maps[0], channels_last, shape[3 if channels_last else 1], size)


def by_place(table: np.ndarray, transposed: bool) -> np.ndarray:
    """[batch, places, columns]"""
    return table.swapaxes(1, 2) if transposed else table


def are_shares(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)
