"""One class for each sample, or one yes or no."""

import math
from typing import Self

import numpy as np

from qforge.core.graph import Sample
from qforge.core.op_traits import LAYERS, SOFTMAXES
from qforge.tasks.decisions import Decider, are_scores, expected_loss
from qforge.tasks.task import Evidence, Limits, Tally, Task
from qforge.tasks.views import DecisionView


class Classification(Task):
    name = "classification"
    needs = "an output with one row of scores for each sample"

    def __init__(self, output: str, examples: np.ndarray) -> None:
        self.reads = [output]
        self._width = examples.shape[1]
        self._is_probability = bool(examples.min() >= 0 and examples.max() <= 1)
        self.classes = max(self._width, 2)
        self._decider = Decider.of(self._rows(examples))
        # Among many classes, most changes are between two wrong answers and cost nothing.
        tolerated = min(max(0.7 * math.log2(self.classes), 2), 7)
        self.limits = Limits(max(tolerated / 3, 1.2), tolerated, 25)

    @classmethod
    def recognise(cls, evidence: Evidence, told: bool = False) -> Self | None:
        for name in filter(evidence.is_real, evidence.outputs):
            shape = evidence.shape(name)
            width = max(shape[1:] or shape, default=1)
            if math.prod(shape[1:] or shape) == width:
                rows = evidence.values(name).reshape(-1, width)
                if told or _holds_class_scores(name, rows, evidence):
                    return cls(name, rows)
        return None

    def decide(self, results: Sample) -> np.ndarray:
        """The class of each row of a batch."""
        return self._rows(results[self.reads[0]]).argmax(-1)

    def compare(self, exact: Sample, found: Sample) -> Tally:
        chances, _ = self._decider.chances(*(self._rows(each[self.reads[0]]) for each in (exact, found)))
        return Tally(
            len(chances), int((self.decide(exact) == self.decide(found)).sum()), float(chances.sum())
        )

    def loss(self, tally: Tally) -> float:
        return expected_loss(tally)

    def describe(self, tally: Tally) -> str:
        return (
            f"{tally.agreement:.1f}% of the predicted classes match the float model's "
            f"({100 - self.loss(tally):.1f}% expected on more data)"
        )

    def views(self, exact: Sample, found: Sample) -> list[DecisionView]:
        before, after = (self._rows(each[self.reads[0]]) for each in (exact, found))
        chances, _ = self._decider.chances(before, after)
        return [
            DecisionView(float(chance) * (a != b), int(a), int(b))
            for chance, a, b in zip(chances, before.argmax(-1), after.argmax(-1), strict=True)
        ]

    def _rows(self, scores: np.ndarray) -> np.ndarray:
        """A row of class scores for each sample. A single score becomes two classes, "no" and "yes"."""
        rows = scores.reshape(-1, self._width)
        if self._width > 1:
            return rows
        return np.hstack([1 - rows if self._is_probability else np.zeros_like(rows), rows])


def _holds_class_scores(name: str, rows: np.ndarray, evidence: Evidence) -> bool:
    last_op, is_named = evidence.last_op(name), evidence.is_called(name, "logit|prob|class|score")
    if rows.shape[1] == 1:
        is_probability = rows.min() >= 0 and rows.max() <= 1
        return last_op == "Sigmoid" or bool(is_named and is_probability)
    if last_op in SOFTMAXES or is_named:
        return True
    is_wide_enough = rows.shape[1] >= 8  # with fewer values we cannot tell scores from a regression
    is_head = last_op in LAYERS | {"GlobalAveragePool", "ReduceMean"} and not evidence.is_called(
        name, "emb|feat"
    )
    return is_head and is_wide_enough and are_scores(rows)
