"""A symbol at each position: tokens, or the frames of a CTC model for text or speech."""

from itertools import groupby
from typing import Self

import numpy as np

from qforge.core.graph import Sample
from qforge.core.op_traits import NORMS, SOFTMAXES
from qforge.tasks.decisions import Decider, are_probabilities, expected_loss
from qforge.tasks.task import Evidence, Limits, Tally, Task

_BLANK_SHARE = 0.3
_NEGLIGIBLE_CHANCE = 1e-4
_HOPELESS = 1e-4  # the probability of a rival that rounding will not make the winner
_SYMBOLS_OF_A_LINE = 25


class Sequence(Task):
    name = "sequence"
    needs = "an output of [batch, positions, symbols]"
    mirrors = False

    def __init__(self, output: str, examples: np.ndarray, time_first: bool) -> None:
        self.reads, self._time_first = [output], time_first
        self._symbols = examples.shape[-1]
        rows = examples.reshape(-1, self._symbols)
        self._decider = Decider.of(rows)
        self.weighs = [output] if are_probabilities(rows) else ()
        shares = np.bincount(rows.argmax(-1), minlength=self._symbols) / len(rows)
        is_ctc = self._symbols > 10 and max(shares[0], shares[-1]) > _BLANK_SHARE
        self._blank = int(shares.argmax()) if is_ctc else None
        self.limits = Limits(2.5, 5, 40) if is_ctc else Limits(2.5, 5, 25)

    @classmethod
    def recognise(cls, evidence: Evidence, told: bool = False) -> Self | None:
        for name in filter(evidence.is_real, evidence.outputs):
            shape = evidence.shape(name)
            if len(shape) == 3 and shape[2] > 1 and (told or _holds_symbol_scores(name, evidence)):
                return cls(name, evidence.values(name), time_first=shape[1] == 1 < shape[0])
        return None

    def compare(self, exact: Sample, found: Sample) -> Tally:
        both = (each[self.reads[0]].swapaxes(0, self._time_first * 1) for each in (exact, found))
        return sum(map(self._compare_one, *both), Tally())

    def weights(self, exact: Sample) -> Sample:
        """A Softmax hides the errors of all but the few nearest ties, and the next sample has others.

        So a small probability counts nearly as its logarithm does, down to that of a hopeless rival.
        """
        chances = exact[self.reads[0]]
        return {self.reads[0]: (chances + _HOPELESS) ** -0.75 * (self._symbols / chances.size) ** 0.5}

    def loss(self, tally: Tally) -> float:
        return expected_loss(tally)

    def describe(self, tally: Tally) -> str:
        return (
            f"{tally.agreement:.1f}% of the {'tokens' if self._blank is None else 'strings'} "
            f"match the float model's ({100 - self.loss(tally):.1f}% expected on more data)"
        )

    def _compare_one(self, exact: np.ndarray, found: np.ndarray) -> Tally:
        chances, rivals = self._decider.chances(exact, found)
        path = exact.argmax(-1)
        if self._blank is None:
            return Tally(len(path), int((path == found.argmax(-1)).sum()), float(chances.sum()))
        string, survival = self._string(path), 1.0
        for frame in np.flatnonzero(chances > _NEGLIGIBLE_CHANCE):
            changed = path.copy()
            changed[frame] = rivals[frame]
            if self._string(changed) != string:  # a symbol that only starts a frame later changes nothing
                survival *= 1 - float(chances[frame])
        # A long string is judged per line of typical length. Otherwise no model would keep one unchanged.
        survival **= min(1, _SYMBOLS_OF_A_LINE / max(len(string), 1))
        return Tally(1, string == self._string(found.argmax(-1)), 1 - survival)

    def _string(self, path: np.ndarray) -> list[int]:
        return [symbol for symbol, _ in groupby(path.tolist()) if symbol != self._blank]


def _holds_symbol_scores(name: str, evidence: Evidence) -> bool:
    last_op, rows = evidence.last_op(name), evidence.values(name)
    if last_op in SOFTMAXES:
        return are_probabilities(rows if last_op == "Softmax" else np.exp(rows))
    if last_op in NORMS or evidence.is_called(name, "hidden|emb|feat"):
        return False
    peaks = (rows.max(-1) - rows.mean(-1)) / (rows.mean(-1) - rows.min(-1) + 1e-12)
    return evidence.is_called(name, "logit") or bool(last_op == "FullyConnected" and np.median(peaks) > 1.5)
