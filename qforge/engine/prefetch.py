"""Lets the host prepare the next batch while a GPU works on this one."""

import contextvars
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, each made on another thread while the caller has the one before."""
    context = contextvars.copy_context()  # the build's cache and listeners

    def make() -> Item | None:
        return context.run(lambda: next(items, None))

    # Two threads that each change the warning filters for a moment could leave the other's in place.
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
        coming = thread.submit(make)
        while (item := coming.result()) is not None:
            coming = thread.submit(make)
            yield item
