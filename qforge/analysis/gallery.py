"""The pictures on which the two models differ most, picked out as the samples go by."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from qforge.core.build_files import MOST_PHOTOS
from qforge.tasks.views import BoxView, View

SCORE_EDGES = np.linspace(0.05, 1, 20)


@dataclass
class Gallery:
    worst: list[tuple[int, View]] = field(default_factory=list)
    """Each view with its picture's index, the worst first."""
    seen: int = 0
    changed: int = 0
    score_counts: np.ndarray = field(default_factory=lambda: np.zeros((2, len(SCORE_EDGES) - 1), int))
    """A histogram of the float model's boxes, and one of the quantized model's."""

    def add(self, views: Iterable[View]) -> None:
        for view in views:
            if isinstance(view, BoxView):
                self.score_counts += [np.histogram(scores, SCORE_EDGES)[0] for scores in view.scores]
            if view.harm > 0:
                ranked = sorted([*self.worst, (self.seen, view)], key=lambda each: -each[1].harm)
                self.worst, self.changed = ranked[:MOST_PHOTOS], self.changed + 1
            self.seen += 1
