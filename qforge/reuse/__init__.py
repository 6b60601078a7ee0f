"""Work that need not be done twice: the cache that builds share, and one build's checkpoints.

A stage asks `cache()` or `checkpoints()` for the store. Outside `reusing`, both keep nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from qforge.config.schema import CacheConfig
from qforge.core import events
from qforge.core.files import cache_folder
from qforge.reuse.store import Cache, Entry, FolderStore, Store

__all__ = ["Entry", "cache", "checkpoints", "discard_checkpoints", "reusing"]

_NOTHING = Store()
_stores: ContextVar[tuple[Store, Store]] = ContextVar("stores", default=(_NOTHING, _NOTHING))


def cache() -> Store:
    return _stores.get()[0]


def checkpoints() -> Store:
    return _stores.get()[1]


def discard_checkpoints(folder: Path) -> None:
    FolderStore(folder).clear()


@contextmanager
def reusing(
    checkpoint_folder: Path, settings: CacheConfig, plugins: list[str], resume: bool
) -> Iterator[None]:
    if not resume:
        discard_checkpoints(checkpoint_folder)
    shared = None
    if settings.enabled:
        shared = Cache(cache_folder() / "results", int(settings.size_gb * 1e9), plugins)
    token = _stores.set((shared or _NOTHING, FolderStore(checkpoint_folder, plugins)))
    try:
        yield
    except KeyboardInterrupt:
        if resume and checkpoint_folder.exists():
            events.note("The finished blocks are kept: the same command goes on from them.")
        raise
    finally:
        _stores.reset(token)
        if shared:
            shared.trim()
