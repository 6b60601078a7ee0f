"""Both models' answers for one picture, in a form that is small enough to keep and ready to draw."""

from dataclasses import dataclass

import numpy as np

from qforge.tasks.boxes import Boxes


@dataclass(frozen=True)
class View:
    harm: float
    """Pictures are ranked by this. At 0, nothing has changed."""


@dataclass(frozen=True)
class BoxView(View):
    """Each pair is the float model's, then the quantized one's."""

    kept: tuple[Boxes, Boxes]
    moved: tuple[Boxes, Boxes]
    lost: Boxes
    new: Boxes
    scores: tuple[np.ndarray, np.ndarray]
    """The scores of all boxes, including those too faint to draw."""


@dataclass(frozen=True)
class MapView(View):
    """Its harm is in %: of the pixels that changed their region, or else of the values' range."""

    change: np.ndarray
    """[height, width], from 0 to 1."""
    regions: np.ndarray | None = None
    """The float model's class for each pixel."""


@dataclass(frozen=True)
class DecisionView(View):
    before: int
    after: int
