"""One sample kept as a file for each input, as `input_sample_dir` names it."""

from collections.abc import Sequence
from pathlib import Path

from qforge.core.errors import UserError, did_you_mean
from qforge.core.files import file_stems
from qforge.core.graph import Sample, TensorSpec
from qforge.data.archive import open_archive
from qforge.data.arrays import ArrayDecoder
from qforge.data.samples import SampleSet, Source


def open_sample_dir(path: str | Path, inputs: Sequence[TensorSpec]) -> Sample:
    folder = open_archive(str(path))
    names = folder.names
    stems = file_stems(spec.name for spec in inputs)
    sources = []
    for spec in inputs:
        wanted = [stems[spec.name] + suffix for suffix in (".bin", ".npy")]
        found = [name for name in wanted if name in names]
        if not found:
            raise UserError(
                f"{path} has no {' or '.join(wanted)} for the input {spec.name!r}."
                + did_you_mean(wanted[0], names)
            )
        sources.append(Source(folder, found[:1], ArrayDecoder([spec])))
    return next(iter(SampleSet(sources, inputs)))
