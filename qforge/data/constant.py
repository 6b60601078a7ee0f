"""Refusing data that says nothing about the ranges that a model will meet."""

from collections.abc import Iterator

import numpy as np

from qforge.core.errors import UserError
from qforge.core.graph import Sample
from qforge.data.decoded import DecodedOnce
from qforge.data.samples import SampleSet, Source

_COPIES = 4  # fewer identical samples are no worse than one


def refuse_constant(samples: SampleSet) -> None:
    """A mask or a type id may be constant while another input varies. Real data passes quickly."""
    where = " and ".join(dict.fromkeys(str(source.archive.path) for source in samples.sources))
    blank = [colour for source in samples.sources if (colour := _only_colour(source))]
    # Beside other inputs, a plain grey image may be a mask.
    if len(blank) == len(samples.sources) or any(len(colour) > 1 for colour in blank):
        raise UserError(
            f"The data in {where} is constant: every pixel of every image is read as {list(blank[0])}. "
            "Give real samples."
        )
    stream = iter(samples)
    first = next(stream)
    if len(samples) >= _COPIES and _all_equal(first, stream):
        raise UserError(f"The data in {where} is constant: all its samples are the same. Give real samples.")
    flat = all((array == array.flat[0]).all() for array in first.values() if array.size)
    if flat and sum(array.size for array in first.values()) > len(first) and _all_equal(first, iter(samples)):
        raise UserError(f"The data in {where} is constant: each input has a single value. Give real samples.")


def _all_equal(first: Sample, others: Iterator[Sample]) -> bool:
    return all(np.array_equal(sample[name], first[name]) for sample in others for name in first)


def _only_colour(source: Source) -> tuple[int, ...] | None:
    """The one colour of all the images, if so. It reads the files, as a letterbox would add a colour."""
    if not isinstance(decoder := source.decoder, DecodedOnce):
        return None
    colours = source.each(lambda name, data: decoder.images.only_colour(data))
    first = next(colours)
    return first if first and all(colour == first for colour in colours) else None
