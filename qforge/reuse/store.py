"""Results on disk, one file each, named by a hash of everything that they were computed from.

A file is a line with the format's version, a checksum, and a safetensors body. It appears by a rename
and never changes, so any number of builds may share a folder without a lock.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from qforge.core import events
from qforge.core.files import replacing
from qforge.reuse.fingerprint import fingerprint
from qforge.reuse.software import software

_FORMAT = b"qforge entry 1\n"
_SUFFIX = ".entry"
_OUR_NAMES = re.compile(rf"\.?[0-9a-f]{{64}}\{_SUFFIX}(\.\d+\.partial)?")
_JSON = "json"
_SPARED_DISK = 10**9  # bytes that the cache leaves free, for the build's own files


@dataclass
class Entry:
    data: Any = None
    """Anything that JSON holds."""
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    messages: list[tuple[str, str]] = field(default_factory=list)
    """What the work reported: the name of each function in `events` that it called, and the message."""

    def repeat_messages(self) -> None:
        for kind, message in self.messages:
            {"note": events.note, "detail": events.detail, "warn": events.warn}[kind](message)


class _Messages(events.Sink):
    def __init__(self) -> None:
        self.heard: list[tuple[str, str]] = []

    def note(self, message: str) -> None:
        self.heard.append(("note", message))

    def detail(self, message: str) -> None:
        self.heard.append(("detail", message))

    def warn(self, message: str) -> None:
        self.heard.append(("warn", message))


@contextmanager
def overhearing() -> Iterator[list[tuple[str, str]]]:
    """Collects `Entry.messages`."""
    with events.listening(messages := _Messages()):
        yield messages.heard


class Store:
    """The base class, and the store that is used when caching is off: it keeps nothing."""

    def key(self, *inputs: object) -> str:
        return ""

    def load(self, key: str) -> Entry | None:
        return None

    def save(self, key: str, entry: Entry) -> None: ...

    def remember(self, inputs: Sequence[object], work: Callable[[], Entry]) -> Entry:
        """The result of `work` for these inputs, from the store if it is there. Its messages are repeated."""
        key = self.key(*inputs)
        if entry := self.load(key):
            entry.repeat_messages()
        else:
            with overhearing() as messages:
                entry = work()
            entry.messages = messages
            self.save(key, entry)
        return entry


class FolderStore(Store):
    def __init__(self, folder: Path, plugins: Sequence[str] = ()) -> None:
        self._folder = folder
        self._plugins = plugins

    def key(self, *inputs: object) -> str:
        return fingerprint(self._software, inputs)

    def load(self, key: str) -> Entry | None:
        """A file that is damaged, or of another format, counts as missing."""
        try:
            with self._path(key).open("rb", buffering=0) as file:
                head, body = file.read(len(_head(key, b""))), file.read()
        except OSError:
            return None
        if head != _head(key, body):
            return None
        stored = safetensors.numpy.load(body)
        data, names, messages = json.loads(stored[_JSON].tobytes())
        return Entry(data, {name: stored[str(number)] for number, name in enumerate(names)}, messages)

    def save(self, key: str, entry: Entry) -> None:
        text = json.dumps([entry.data, list(entry.arrays), entry.messages]).encode()
        stored = {str(number): np.asarray(x, order="C") for number, x in enumerate(entry.arrays.values())}
        body = safetensors.numpy.save(stored | {_JSON: np.frombuffer(text, np.uint8)})
        self._make_private_folder()
        with replacing(self._path(key)) as partial:
            partial.touch(0o600)
            with partial.open("wb") as file:
                file.writelines([_head(key, body), body])

    def clear(self) -> None:
        with suppress(OSError):
            for path in self._files():
                path.unlink()
            self._folder.rmdir()

    def _files(self) -> list[Path]:
        """Entries, and partial ones that killed builds left. Anything else in the folder is the user's."""
        return [path for path in self._folder.iterdir() if _OUR_NAMES.fullmatch(path.name)]

    def _make_private_folder(self) -> None:
        """Only the user may read it, since entries hold their images and weights."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)

    @cached_property
    def _software(self) -> str:
        """Computed at the first key and no sooner, so that the plug-ins have been imported."""
        return software(self._plugins)

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}{_SUFFIX}"


class Cache(FolderStore):
    """Bounded in size, and never a reason for a build to fail."""

    def __init__(self, folder: Path, limit: int, plugins: Sequence[str] = ()) -> None:
        super().__init__(folder, plugins)
        self._limit = self._room = limit

    def load(self, key: str) -> Entry | None:
        with suppress(OSError):
            os.utime(self._path(key))  # `trim` drops the entries with the oldest times
        return super().load(key)

    def save(self, key: str, entry: Entry) -> None:
        size = sum(array.nbytes for array in entry.arrays.values())
        if size >= self._room:
            return
        self._room -= size
        try:
            self._make_private_folder()
            if shutil.disk_usage(self._folder).free < size + _SPARED_DISK:
                self._give_up("its disk is nearly full")
            else:
                super().save(key, entry)
        except OSError as error:
            self._give_up(str(error.strerror))

    def trim(self) -> None:
        """Drops the least recently used entries, and makes private any that 0.1.0 left readable to others."""
        files = []
        with suppress(OSError):
            for path in self._files():
                with suppress(OSError):  # another build may be trimming too
                    status = path.stat()
                    if status.st_mode & 0o077:
                        path.chmod(0o600)
                    files.append((status.st_mtime_ns, status.st_size, path))
        kept = 0
        for _, size, path in sorted(files, reverse=True):
            if (kept := kept + size) > self._limit:
                with suppress(OSError):
                    path.unlink()

    def _give_up(self, reason: str) -> None:
        self._room = 0
        events.note(f"Not adding to the cache in {self._folder}: {reason}. QFORGE_CACHE sets another folder.")


def _head(key: str, body: bytes) -> bytes:
    checksum = hashlib.sha256(key.encode())
    checksum.update(body)
    return _FORMAT + checksum.digest()
