"""Choosing among a dataset's members by their names, so that no library's version changes the choice."""

import hashlib
from collections.abc import Hashable, Sequence
from itertools import pairwise

from qforge.core.errors import UserError
from qforge.data.samples import SampleSet

_GOLDEN_SECTION = (5**0.5 - 1) / 2


def spread(groups: Sequence[Hashable], count: int) -> list[int]:
    """`count` places in order: as equal a share of each group as can be, and from all over each group."""
    members: dict[Hashable, list[int]] = {}
    for place, group in enumerate(groups):
        members.setdefault(group, []).append(place)
    shares = dict.fromkeys(members, 0)
    unspent = list(members)
    while count > 0 and (unspent := [group for group in unspent if shares[group] < len(members[group])]):
        for index in _evenly(len(unspent), min(count, len(unspent))):
            shares[unspent[index]] += 1
            count -= 1
    return sorted(
        places[index] for group, places in members.items() for index in _evenly(len(places), shares[group])
    )


def _evenly(total: int, count: int) -> list[int]:
    """One index from each of `count` equal intervals. A fixed stride could align with periodic data."""
    starts = [step * total // count for step in range(count)]
    return [
        start + int(step * _GOLDEN_SECTION % 1 * (end - start))
        for step, (start, end) in enumerate(pairwise([*starts, total]))
    ]


def draw(names: Sequence[str], limit: int | None, seed: int, *, streaming: bool) -> list[int]:
    """`limit` random indices. A larger draw extends a smaller one; for streaming they are consecutive."""
    count = min(limit or len(names), len(names))
    order = sorted(range(len(names)), key=lambda place: _lot(f"{seed}/{names[place]}"))
    if not streaming:
        return order[:count]
    start = next(place for place in order if place + count <= len(names))
    return list(range(start, start + count))


def split_for_search(samples: SampleSet, share: float, *, streaming: bool) -> tuple[SampleSet, SampleSet]:
    """The samples to report on, and those to search on: `share` of each class, or if streaming the end."""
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
