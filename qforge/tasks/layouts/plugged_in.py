"""A head that only the user's decoder can read."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from qforge.core.errors import UserError, described
from qforge.core.graph import Sample, name_of
from qforge.tasks.boxes import Boxes, candidates, suppress
from qforge.tasks.layouts.layout import Layout, Size, are_shares
from qforge.tasks.task import Evidence

Decoder = Callable[[Sample, Size], tuple[ArrayLike, ArrayLike]]
"""From one picture's outputs to corners [places, 4] in the input's pixels, and scores [places, classes]."""


@dataclass(frozen=True, kw_only=True)
class PluggedIn(Layout):
    decoder: Decoder
    size: Size
    images: int

    @classmethod
    def tried_on(cls, evidence: Evidence, name: str, decoder: Decoder) -> "PluggedIn":
        """Runs the decoder once, so that a faulty one is reported before any time is spent."""
        if (size := evidence.image_size) is None:
            raise UserError(f"eval.task: the decoder {name} needs a model with a picture as input.")
        outputs = tuple(map(name_of, evidence.graph.outputs))
        layout = cls(name=name, outputs=outputs, decoder=decoder, size=size, images=evidence.images)
        _, scores = layout._read(evidence.results[0], 0)
        if scores.size and not are_shares(scores):
            raise UserError(
                f"eval.task: the decoder {name} must give scores from 0 to 1, "
                f"not from {scores.min():.3g} to {scores.max():.3g}. Is a sigmoid missing?"
            )
        return replace(layout, classes=scores.shape[1])

    def decode(self, results: Sample, image: int, least: float) -> Boxes:
        return suppress(candidates(*self._read(results, image), least))

    def _read(self, results: Sample, image: int) -> tuple[np.ndarray, np.ndarray]:
        """The decoder gets copies, as many of them work in place."""
        arrays = {name: results[name] for name in self.outputs}
        if self.images > 1:
            arrays = {name: array[image : image + 1] for name, array in arrays.items()}
        copies = {n: a.astype(np.float32 if a.dtype.kind == "f" else a.dtype) for n, a in arrays.items()}
        try:
            corners, scores = (np.asarray(each, np.float32) for each in self.decoder(copies, self.size))
        except Exception as error:
            raise UserError(f"eval.task: the decoder {self.name} raised {described(error)}") from error
        if scores.ndim != 2 or corners.shape != (len(scores), 4):
            raise UserError(
                f"eval.task: the decoder {self.name} must return corners [places, 4] and scores "
                f"[places, classes], not {list(corners.shape)} and {list(scores.shape)}."
            )
        return corners, scores
