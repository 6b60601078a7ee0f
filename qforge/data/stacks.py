"""Arrays that hold many samples along their first axis, read as if each sample had a file."""

import io
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from qforge.core.graph import Sample, TensorSpec
from qforge.data.archive import Archive
from qforge.data.arrays import Shape
from qforge.data.samples import Source


def unstacked(source: Source, inputs: Sequence[TensorSpec]) -> Source:
    """Only the first file is looked at, so that a dataset of one file per sample is not read in full."""
    first = next(source.at([0]).each(source.decoder.check))
    if all(spec.shape == first[spec.name] for spec in inputs) or (_rows(first, inputs) or 0) < 2:
        return source
    rows = Rows(source, inputs)
    return Source(rows, list(rows.places), _RowDecoder([spec.name for spec in inputs]))


def _rows(shapes: dict[str, Shape], inputs: Sequence[TensorSpec]) -> int | None:
    counts = set()
    for spec in inputs:
        shape = shapes[spec.name]
        # With few axes, the first may be time, and another length is a mistake.
        batched = spec.shape[:1] == (1,) or len(spec.shape) > 3
        if not shape or spec.shape == (1, *shape):
            return None
        if shape[1:] != spec.shape and not (batched and shape[1:] == spec.shape[1:]):
            return None
        counts.add(shape[0])
    return counts.pop() if len(counts) == 1 else None


class Rows(Archive):
    """Row 3 of `all.npy` is `all[3].npy`. Its content is each input's array, one after the other."""

    def __init__(self, stacks: Source, inputs: Sequence[TensorSpec]) -> None:
        super().__init__(stacks.archive.path)
        self._stacks = stacks
        self.places: dict[str, tuple[int, int | None]] = {}
        """Each member's file among the stacks, and its row there; None for a file that is no stack."""
        for place, shapes in enumerate(stacks.each(stacks.decoder.check)):
            stem, suffix = posixpath.splitext(stacks.members[place])
            if count := _rows(shapes, inputs):
                for row in range(count):
                    self._add(f"{stem}[{row}]{suffix}", place, row)
            else:
                self._add(stem + suffix, place, None)

    def _add(self, name: str, place: int, row: int | None) -> None:
        self._list(name, 0)
        self.places[name] = place, row

    def read(self, names: Sequence[str]) -> Iterator[bytes]:
        runs = [(place, list(run)) for place, run in groupby(names, key=lambda name: self.places[name][0])]
        stacks = self._stacks.at([place for place, _ in runs])
        for (_, run), arrays in zip(runs, stacks.each(stacks.decoder.decode), strict=True):
            for name in run:
                row, content = self.places[name][1], io.BytesIO()
                for array in arrays.values():
                    np.save(content, array if row is None else array[row])
                yield content.getvalue()


@dataclass(frozen=True)
class _RowDecoder:
    inputs: list[str]

    def decode(self, name: str, data: bytes) -> Sample:
        content = io.BytesIO(data)
        return {tensor: np.load(content) for tensor in self.inputs}

    def check(self, name: str, data: bytes) -> dict[str, Shape]:
        return {tensor: array.shape for tensor, array in self.decode(name, data).items()}
