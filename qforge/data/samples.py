"""Samples streamed from archives, as often as they are asked for."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import chain, cycle, groupby, islice
from typing import Protocol, TypeVar

import numpy as np

from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import Sample, TensorSpec
from qforge.data.archive import Archive
from qforge.data.arrays import Shape
from qforge.data.decoded import DecodedOnce
from qforge.data.fitting import Geometry
from qforge.data.images import ImageDecoder
from qforge.data.objects.truth import GroundTruth
from qforge.reuse.fingerprint import fingerprint

T = TypeVar("T")


class Decoder(Protocol):
    """Its error messages call the file "it", and the caller adds the file's name."""

    def decode(self, name: str, data: bytes) -> Sample: ...

    def check(self, name: str, data: bytes) -> dict[str, Shape]:
        """The shapes that `decode` would give, or its error, at the least cost."""


@dataclass(frozen=True)
class Source:
    """The members of one archive that feed one or more inputs."""

    archive: Archive
    members: Sequence[str]
    decoder: Decoder
    _digests: dict[str, str] = field(default_factory=dict)

    @property
    def identity(self) -> object:
        return self.decoder, self.members, self.digests

    @property
    def digests(self) -> list[str]:
        """Each member's hash. They are known only once every member has been read."""
        return [self._digests[name] for name in self.members]

    def at(self, places: Sequence[int]) -> "Source":
        return replace(self, members=[self.members[place] for place in places])

    def each(self, action: Callable[[str, bytes], T]) -> Iterator[T]:
        for name, data in zip(self.members, self.archive.read(self.members), strict=True):
            try:
                if self._digests.setdefault(name, digest := fingerprint(data)) != digest:
                    raise UserError("it has changed since the build began.")
                result = action(name, data)
            except UserError as error:
                raise UserError(f"Cannot use {self.archive.describe(name)}: {error}") from error
            yield result


class _Holds(Enum):
    SAMPLE = "a whole sample"
    ROW = "one row of a batch"
    SEQUENCE = "a sequence"


@dataclass(frozen=True)
class _Extent:
    holds: _Holds
    count: int = 1
    """The rows of the batch, or the time steps of the sequence."""

    def __str__(self) -> str:
        return self.holds.value + ("" if self.holds is _Holds.SAMPLE else f" of {self.count}")


class SampleSet:
    """Every member is checked here, so that a bad one stops a build before it has cost anything.

    `names` and `labels` have one entry for each member. Members that are rows of a batch are stacked,
    `members_per_sample` at a time. The last batch is filled up from the start, or dropped if there are
    labels, which must not count twice. A sample lacks a streaming model's state inputs.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        inputs: Sequence[TensorSpec],
        *,
        streaming: bool = False,
        labels: list[int] | None = None,
    ) -> None:
        self.names = list(sources[0].members)
        self.labels = labels
        self.class_folders = 0
        """As `Labels.folders`."""
        self.truth: GroundTruth | None = None
        """The labelled objects in each member, if it is a photo of a detection dataset."""
        self.sources = sources
        self._inputs = {spec.name: spec for spec in inputs}
        self._extents = self._check_members(streaming)
        first = self._extents[0]
        self.members_per_sample = first.count if first.holds is _Holds.ROW else 1
        self._drop_partial_batch()

    @property
    def identity(self) -> object:
        """What the samples are made from, which is quicker to hash than they are."""
        return self.sources, self._inputs, self._extents

    @property
    def digests(self) -> list[str]:
        """For each member, a hash of the contents of its files, whatever they are called."""
        return [
            fingerprint(parts) for parts in zip(*(source.digests for source in self.sources), strict=True)
        ]

    def image_decoder(self, name: str) -> ImageDecoder | None:
        """What prepares the input `name`, if it gets image files."""
        decoders = [
            source.decoder.images for source in self.sources if isinstance(source.decoder, DecodedOnce)
        ]
        return next((decoder for decoder in decoders if decoder.spec.name == name), None)

    def geometries(self) -> list[Geometry] | None:
        """Where each member's photo lies in the first input that gets images; None if none does."""
        for source in self.sources:
            if isinstance(source.decoder, DecodedOnce):
                return list(source.each(source.decoder.geometry))
        return None

    def fitted_photo(self, place: int) -> tuple[np.ndarray, Geometry] | None:
        """One member's pixels as that input gets them, before they are normalised."""
        for source in self.sources:
            if isinstance(source.decoder, DecodedOnce):
                images, [data] = source.decoder.images, source.at([place]).each(lambda _, data: data)
                return images.pixels(data), images.geometry(data)
        return None

    def with_truth(self, truth: GroundTruth) -> "SampleSet":
        labelled = copy.copy(self)
        labelled.truth = truth
        labelled._drop_partial_batch()
        return labelled

    def __len__(self) -> int:
        if self.members_per_sample > 1:
            return math.ceil(len(self.names) / self.members_per_sample)
        return sum(extent.count for extent in self._extents)

    def __iter__(self) -> Iterator[Sample]:
        if self.members_per_sample > 1:
            return self._batches()
        return chain.from_iterable(map(self._steps, self._members(), self._extents))

    def sequences(self) -> Iterator[list[Sample]]:
        """The runs of time steps over which a streaming model carries its state."""
        if self.members_per_sample > 1:
            yield list(self)
            return
        members = zip(self._members(), self._extents, strict=True)
        for holds, run in groupby(members, key=lambda pair: pair[1].holds):
            steps = (self._steps(member, extent) for member, extent in run)
            yield from steps if holds is _Holds.SEQUENCE else [list(chain.from_iterable(steps))]

    def subset(self, places: Sequence[int]) -> "SampleSet":
        """The samples of the members at these indices."""
        part = copy.copy(self)
        part._keep(places)
        part._drop_partial_batch()
        return part

    def _keep(self, places: Sequence[int]) -> None:
        self.names = [self.names[place] for place in places]
        self.labels = self.labels and [self.labels[place] for place in places]
        self.truth = self.truth and self.truth.at(places)
        self._extents = [self._extents[place] for place in places]
        self.sources = [source.at(places) for source in self.sources]

    def _drop_partial_batch(self) -> None:
        if self.labels is None and self.truth is None:
            return
        count, size = len(self.names), self.members_per_sample
        kept = count - count % size
        if not kept:
            raise UserError(
                f"{self.sources[0].archive.path} gives {count} samples, less than a batch of {size}."
            )
        if kept < count:
            events.warn(f"Evaluating {kept} of {count} samples, to fill the model's batches of {size}.")
            self._keep(range(kept))

    def _members(self) -> Iterator[Sample]:
        for parts in zip(*(source.each(source.decoder.decode) for source in self.sources), strict=True):
            arrays = {name: array for part in parts for name, array in part.items()}
            yield {name: arrays[name] for name in self._inputs}

    def _steps(self, member: Sample, extent: _Extent) -> list[Sample]:
        timed = {
            name: array.reshape(extent.count, *self._inputs[name].shape) for name, array in member.items()
        }
        return [{name: array[step, ...] for name, array in timed.items()} for step in range(extent.count)]

    def _batches(self) -> Iterator[Sample]:
        members, size = self._members(), self.members_per_sample
        first: list[Sample] = []
        while rows := list(islice(members, size)):
            first = first or rows
            rows = list(islice(chain(rows, cycle(first)), size))
            yield {
                name: np.stack([row[name].ravel() for row in rows]).reshape(spec.shape)
                for name, spec in self._inputs.items()
            }

    def _check_members(self, streaming: bool) -> list[_Extent]:
        extents: list[_Extent] = []
        with events.progress("Checking data", len(self.names) * len(self.sources)) as advance:
            for source in self.sources:
                for index, shapes in enumerate(source.each(source.decoder.check)):
                    where = source.archive.describe(source.members[index])
                    for name, shape in shapes.items():
                        extent = _extent(shape, self._inputs[name], streaming, where)
                        if index == len(extents):
                            extents.append(extent)
                        batched = _Holds.ROW in (extent.holds, extents[0].holds)
                        if extent != (expected := extents[0 if batched else index]):
                            raise UserError(
                                f"Cannot use {where}: for the input {name!r} it holds {extent}, "
                                f"but the data that it goes with holds {expected}."
                            )
                    advance(1)
        return extents


def _extent(shape: Shape, spec: TensorSpec, streaming: bool, where: str) -> _Extent:
    if spec.shape in (shape, (1, *shape)):  # a batch axis of length 1 may be left out
        return _Extent(_Holds.SAMPLE)
    if streaming and shape[1:] == spec.shape and shape[0] > 0:
        return _Extent(_Holds.SEQUENCE, shape[0])
    if len(spec.shape) > 1 and shape in (spec.shape[1:], (1, *spec.shape[1:])):
        return _Extent(_Holds.ROW, spec.shape[0])
    if shape[1:] in (spec.shape, spec.shape[1:]):
        advice = "Save one sample in each file, or a stack of samples in every file."
    else:
        advice = "Save it in that shape, or set the model's with input_shapes."
    raise UserError(
        f"Cannot use {where}: its shape is {list(shape)}, "
        f"but the input {spec.name!r} takes {list(spec.shape)}. {advice}"
    )
