"""COCO's mAP of both models, and how much of the difference may be due to the choice of photos."""

import io
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from qforge.analysis.coco_matching import THRESHOLDS, evaluator

_RESAMPLES = 200
_RESAMPLES_AT_ONCE = 25


@dataclass
class Matches:
    """One model's answers. They are gathered photo by photo, and take 32 bytes each."""

    _answers: list[np.ndarray] = field(default_factory=list)
    _wanted: list[np.ndarray] = field(default_factory=list)

    def add(self, answers: np.ndarray, wanted: np.ndarray) -> None:
        self._answers.append(answers)
        self._wanted.append(wanted)

    @property
    def photos(self) -> int:
        return len(self._answers)

    @cached_property
    def by_label(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each class that has objects: its answers, the surest first, and each object's photo."""
        answers, wanted = np.concatenate(self._answers), np.concatenate(self._wanted)
        answers = answers[np.argsort(-answers["score"], kind="stable")]
        return {
            label: (answers[answers["label"] == label], wanted["photo"][wanted["label"] == label])
            for label in np.unique(wanted["label"]).tolist()
        }

    @cached_property
    def precision(self) -> np.ndarray:
        """The precision in %, by IoU threshold, by recall from 0 to 1, and by class."""
        evaluation = evaluator("bbox", self.by_label, sys.maxsize)
        # The evaluator gets all the photos as if they were one, with the matches already made.
        evaluation._paramsEval = evaluation.params
        evaluation.evalImgs = [
            {
                "dtScores": answers["score"],
                "dtMatches": answers["hit"].T,
                "dtIgnore": answers["ignored"].T,
                "gtIgnore": np.zeros(len(photos)),
            }
            for answers, photos in self.by_label.values()
        ]
        with redirect_stdout(io.StringIO()):
            evaluation.accumulate()
        return 100 * evaluation.eval["precision"][..., 0, 0]

    @property
    def map(self) -> float:
        return float(self.precision.mean())

    @property
    def map50(self) -> float:
        return float(self.precision[0].mean())

    def resampled(self, counts: np.ndarray) -> np.ndarray:
        """The mAP for each row of `counts`, which says how often each photo was drawn."""
        total, classes = np.zeros(len(counts)), np.zeros(len(counts))
        for answers, photos in self.by_label.values():
            objects = counts[:, photos].sum(1, keepdims=True)
            total += _average_precision(answers, counts[:, answers["photo"]], np.maximum(objects, 1))
            classes += objects[:, 0] > 0
        return 100 * total / np.maximum(classes, 1)


def _average_precision(answers: np.ndarray, counts: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """COCO's average precision of one class, for many resamples at once. Its own code is too slow."""
    telling = (answers["hit"] | answers["ignored"]).any(1)  # precision peaks only at a hit
    given, answers, counts = counts.cumsum(1)[:, telling], answers[telling], counts[:, telling]
    recalls, total = np.linspace(0, 1, 101), np.zeros(len(counts))
    for hit, ignored in zip(answers["hit"].T, answers["ignored"].T, strict=True):
        hits = (counts * (hit & ~ignored)).cumsum(1)
        precision = hits / np.maximum(given - (counts * ignored).cumsum(1), 1)
        best_from_here = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        reached = np.searchsorted(recalls, hits / objects, side="right")
        total += (best_from_here * np.diff(reached, prepend=0)).sum(1) / len(recalls)
    return total / THRESHOLDS


@dataclass
class MeanPrecision:
    """Both models' mAP for boxes, masks or keypoints."""

    exact: Matches = field(default_factory=Matches)
    found: Matches = field(default_factory=Matches)

    @property
    def loss(self) -> float:
        return self.exact.map - self.found.map

    @cached_property
    def margin(self) -> float:
        """Two standard errors of the loss, from a bootstrap that draws the same photos for both models."""
        rng, photos = np.random.default_rng(0), self.exact.photos
        draws = (
            rng.multinomial(photos, np.full(photos, 1 / photos), _RESAMPLES_AT_ONCE)
            for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE)
        )
        losses = [self.exact.resampled(counts) - self.found.resampled(counts) for counts in draws]
        return 2 * float(np.std(losses, ddof=1))

    def figures(self, prefix: str) -> dict[str, float]:
        return {
            f"{prefix}map": self.found.map,
            f"float_{prefix}map": self.exact.map,
            f"{prefix}map50": self.found.map50,
            f"float_{prefix}map50": self.exact.map50,
            f"{prefix}map_margin": self.margin,
        }
