"""A vector for each sample or token, of which only the direction counts."""

import math
from typing import Self

import numpy as np

from qforge.core.graph import Sample, name_of
from qforge.core.op_traits import NORMS
from qforge.tasks.task import Evidence, Limits, Tally, Task

_FEWEST_DIMENSIONS = 64


class Embedding(Task):
    name = "embedding"
    needs = "an output of [batch, dimensions] or [batch, tokens, dimensions]"
    limits = Limits(0.5, 1, 10)

    def __init__(self, outputs: list[str], mask: str | None) -> None:
        self._outputs, self._mask = outputs, mask
        self.reads = [*outputs, mask] if mask else outputs

    @classmethod
    def recognise(cls, evidence: Evidence, told: bool = False) -> Self | None:
        outputs = [
            name
            for name in filter(evidence.is_real, evidence.outputs)
            if (vectors := _vectors(evidence.results[0][name])).ndim in (2, 3)
            and vectors.shape[-1] > 1
            and (told or _holds_embeddings(name, vectors, evidence))
        ]
        inputs = map(name_of, evidence.graph.inputs)
        masks = [
            n for n in inputs if evidence.is_called(n, "mask") and np.isin(evidence.values(n), (0, 1)).all()
        ]
        return cls(outputs, next(iter(masks), None)) if outputs else None

    def compare(self, exact: Sample, found: Sample) -> Tally:
        """Scores the worst output. Padding tokens are left out, as nobody reads them."""
        cosines = []
        for name in self._outputs:
            a, b = (_vectors(each[name]).astype(np.float64) for each in (exact, found))
            lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
            each = np.where((a == b).all(-1), 1, (a * b).sum(-1) / np.maximum(lengths, 1e-300))
            if self._mask and exact[self._mask].shape == each.shape and exact[self._mask].any():
                each = each[exact[self._mask] != 0]
            cosines.append(float(np.nan_to_num(each).mean()))
        return Tally(1, min(cosines), 1 - min(cosines))

    def describe(self, tally: Tally) -> str:
        return f"the embeddings have a mean cosine of {tally.agreement / 100:.4f}"


def _vectors(array: np.ndarray) -> np.ndarray:
    """A pooled map of [batch, channels, 1, 1] is one vector too."""
    return array.reshape(array.shape[:2]) if array.ndim > 2 and math.prod(array.shape[2:]) == 1 else array


def _holds_embeddings(name: str, vectors: np.ndarray, evidence: Evidence) -> bool:
    if np.allclose(np.linalg.norm(vectors.astype(np.float32), axis=-1), 1, atol=0.01):
        return True
    if vectors.shape[-1] < _FEWEST_DIMENSIONS:
        return evidence.is_called(name, "emb")
    return vectors.ndim == 2 or evidence.last_op(name) in NORMS or evidence.is_called(name, "emb|hidden|feat")
