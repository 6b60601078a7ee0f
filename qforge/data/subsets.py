"""Choosing among a dataset's members by their names, so that no library's version changes the choice."""

import hashlib
from collections.abc import Sequence

from qforge.core.errors import UserError
from qforge.data.samples import SampleSet


def draw(names: Sequence[str], limit: int | None, seed: int, *, streaming: bool) -> list[int]:
    """The places of `limit` names. A larger draw starts with the smaller; a stream's is one stretch."""
    count = min(limit or len(names), len(names))
    order = sorted(range(len(names)), key=lambda place: _lot(f"{seed}/{names[place]}"))
    if not streaming:
        return order[:count]
    start = next(place for place in order if place + count <= len(names))
    return list(range(start, start + count))


def split_for_search(samples: SampleSet, share: float, *, streaming: bool) -> tuple[SampleSet, SampleSet]:
    """The samples to report on, and those to steer by: `share` of each class, or the end of a stream."""
    names, total = samples.names, len(samples.names)
    count = round(total * share)
    if not 0 < count < total:
        raise UserError(f"eval.search_share: {share:g} of {total} samples leaves one of the two parts empty.")
    if streaming:
        searched = set(range(total - count, total))
    else:
        labels = samples.labels or [0] * total
        by_class = sorted(range(total), key=lambda place: (labels[place], _lot(names[place])))
        searched = {by_class[step * total // count] for step in range(count)}
    return samples.subset(sorted(set(range(total)) - searched)), samples.subset(sorted(searched))


def _lot(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="surrogatepass")).digest()
