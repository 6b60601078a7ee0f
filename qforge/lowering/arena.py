"""Place buffers in one block of memory, so that those alive at the same time never overlap."""

from collections.abc import Hashable, Mapping
from itertools import accumulate
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Name = TypeVar("Name", bound=Hashable)
Lifetime = tuple[int, int, int]
"""A buffer's size in bytes, the first step that uses it, and the last one (inclusive)."""

Integers = NDArray[np.int64]

# Each round places every buffer again, so long programs get fewer rounds.
_MOST_ROUNDS = 24
_MOST_PLACEMENTS = 20_000


def plan_arena(buffers: Mapping[Name, Lifetime], alignment: int = 1) -> tuple[dict[Name, int], int]:
    """Each buffer's offset, a multiple of `alignment`, and the size of the whole arena.

    The best layout is NP-hard to find. Placing the largest buffers first usually reaches the
    peak of live bytes, which no layout can beat. Where it does not, the buffer that sticks out
    furthest moves to the front of the queue and we try again.
    """
    if not buffers:
        return {}, 0
    sizes, firsts, lasts = np.array(list(buffers.values()), np.int64).T
    sizes = -(-sizes // alignment) * alignment
    lower_bound = peak_live_bytes(buffers, alignment)

    order = np.lexsort((firsts, -sizes)).tolist()
    best = offsets = _place(order, sizes, firsts, lasts)
    for _ in range(min(_MOST_ROUNDS, _MOST_PLACEMENTS // len(order))):
        if (best + sizes).max() <= lower_bound:
            break
        highest = int(np.argmax(offsets + sizes))
        order.remove(highest)
        order.insert(0, highest)
        offsets = _place(order, sizes, firsts, lasts)
        if (offsets + sizes).max() < (best + sizes).max():
            best = offsets
    return dict(zip(buffers, best.tolist(), strict=True)), int((best + sizes).max())


def peak_live_bytes(buffers: Mapping[Name, Lifetime], alignment: int = 1) -> int:
    """The most bytes in use at any one step, with each size rounded up to `alignment`."""
    changes = []
    for size, first, last in buffers.values():
        aligned = -(-size // alignment) * alignment
        changes += [(first, aligned), (last + 1, -aligned)]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def _place(order: list[int], sizes: Integers, firsts: Integers, lasts: Integers) -> Integers:
    """Give each buffer in turn the lowest gap between those already placed that live with it."""
    offsets = np.zeros_like(sizes)
    placed = np.zeros(len(sizes), bool)
    for index in order:
        rivals = np.flatnonzero(placed & (firsts <= lasts[index]) & (lasts >= firsts[index]))
        rivals = rivals[np.argsort(offsets[rivals])]
        gap_starts = np.maximum.accumulate(np.append(0, offsets[rivals] + sizes[rivals]))
        fits = np.append(offsets[rivals] - gap_starts[:-1] >= sizes[index], True)
        offsets[index] = gap_starts[np.argmax(fits)]
        placed[index] = True
    return offsets
