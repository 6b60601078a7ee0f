"""A tar file, a zip file or a folder, read member by member. Nothing is extracted."""

import bz2
import gzip
import lzma
import os
import posixpath
import re
import struct
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, cast

from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.files import text_of
from qforge.data.names import member_name, natural_order

MAX_MEMBER_BYTES = 512 << 20
MAX_MEMBERS = 2_000_000
WINDOW_BYTES = 256 << 20
"""How much of a compressed tar file is held in memory to put its members in name order."""

DAMAGED = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(OSError, EOFError, ValueError, RuntimeError, IndexError, OverflowError),
)
"""What the standard library raises on a bad archive."""

_MAX_TAR_HEADER_BYTES = 1 << 20
_TAR_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_UTF8_NAME = 0x800  # a zip entry's flag


def local_path(location: str) -> Path:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location):
        raise UserError(f"{location} is a remote path. Download the dataset and give its local path.")
    return Path(os.path.expanduser(location))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def open_archive(location: str) -> "Archive":
    path = local_path(location)
    with naming(str(path)):
        if path.is_dir():
            return Files(path, files_in(path))
        if not path.is_file():
            raise UserError(f"The dataset {path} does not exist.")
        # Tar first: a tar file whose last member is an .npz also looks like a zip file.
        if _is_tar(path):
            return Tar(path)
        if zipfile.is_zipfile(path):
            return Zip(path)
    raise UserError(f"{path} is not a folder, nor a whole tar, tar.gz or zip file.")


def open_zip(source: Path | IO[bytes]) -> zipfile.ZipFile:
    """Refuses BZip2 and LZMA, which zipfile unpacks with no bound, so a small member could fill memory."""
    file = zipfile.ZipFile(source)
    if any(
        entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in file.infolist()
    ):
        file.close()
        raise zipfile.BadZipFile("it is not compressed with Deflate, the usual method for zip files")
    return file


class Archive(ABC):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._sizes: dict[str, int] = {}

    @cached_property
    def names(self) -> list[str]:
        """The files in name order, numbers by their value, without hidden ones."""
        return sorted(self._sizes, key=natural_order)

    @abstractmethod
    def read(self, names: Sequence[str]) -> Iterator[bytes]:
        """The contents of `names`, in that order."""

    def text(self, name: str) -> str:
        (content,) = self.read([name])
        return text_of(content, self.path_of(name))

    def path_of(self, name: str) -> Path:
        """A path for messages only. A member of a tar or zip file does not exist on disk."""
        return self.path / name

    def describe(self, name: str) -> str:
        return f"{name} in {self.path}"

    def _list(self, name: str, size: int) -> None:
        if len(self._sizes) >= MAX_MEMBERS:
            raise UserError(f"{self.path} holds more than {MAX_MEMBERS:,} files. Use a part of it.")
        if not any(_is_hidden(part) for part in name.split("/")):
            self._sizes[name] = size

    def _refuse_oversized(self, name: str, size: int) -> None:
        if size > MAX_MEMBER_BYTES:
            raise UserError(
                f"{self.describe(name)} has {size:,} bytes; the limit is {MAX_MEMBER_BYTES >> 20} MiB a file."
            )

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        self._refuse_oversized(name, self._sizes[name])
        with naming(self.describe(name)):
            yield


class Files(Archive):
    """Files on disk: those of a folder, or those that the file `path` names."""

    def __init__(self, path: Path, files: Mapping[str, Path]) -> None:
        super().__init__(path)
        self.files = files
        for name, file in files.items():
            self._list(name, file.stat().st_size if file.exists() else 0)

    def path_of(self, name: str) -> Path:
        return self.files[name]

    def describe(self, name: str) -> str:
        return super().describe(name) if self.path.is_dir() else str(self.files[name])

    def read(self, names: Sequence[str]) -> Iterator[bytes]:
        for name in names:
            with self._reading(name):
                data = self.files[name].read_bytes()
            yield data


class Zip(Archive):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with open_zip(path) as file:
            entries = [entry for entry in file.infolist() if not entry.filename.endswith(("/", "\\"))]
        self._entries = {_zip_name(entry): entry for entry in entries}
        for name, entry in self._entries.items():
            self._list(name, entry.file_size)

    def read(self, names: Sequence[str]) -> Iterator[bytes]:
        with naming(str(self.path)), zipfile.ZipFile(self.path) as file:
            for name in names:
                with self._reading(name), file.open(self._entries[name]) as member:
                    # One more byte, so that the checksum is checked.
                    data = member.read(self._sizes[name] + 1)
                yield data


class Tar(Archive):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._compressed = _tar_opener(path) is not open
        self._entries: dict[str, tarfile.TarInfo] = {}
        self._held: dict[str, bytes] = {}
        links: dict[str, str] = {}
        with _tar_stream(path) as stream:
            for entry in _tar_entries(stream, path):
                name = member_name(entry.name)
                if self._compressed:  # even passing over a member means inflating it
                    self._refuse_oversized(name, entry.size)
                if entry.isfile():
                    self._entries[name] = entry
                    self._list(name, entry.size)
                elif entry.islnk() or entry.issym():
                    folder = posixpath.dirname(name) if entry.issym() else ""
                    links[name] = member_name(posixpath.normpath(posixpath.join(folder, entry.linkname)))
        self._follow(links)

    def read(self, names: Sequence[str]) -> Iterator[bytes]:
        with (
            naming(str(self.path)),
            _tar_stream(self.path) as stream,
            tarfile.TarFile(fileobj=stream) as file,
        ):
            if not self._compressed:
                yield from (self._content(file, name) for name in names)
                return
            # Seeking backwards restarts decompression, so read many members at a time in their stored order.
            for window in self._windows(names):
                held = self._held
                if not all(name in held for name in window):
                    held = self._held = {}
                    for name in sorted(window, key=lambda name: self._entries[name].offset):
                        held[name] = self._content(file, name)
                yield from (held[name] for name in window)

    def _windows(self, names: Sequence[str]) -> Iterator[list[str]]:
        window: list[str] = []
        size = 0
        for name in names:
            if window and size + self._sizes[name] > WINDOW_BYTES:
                yield window
                window, size = [], 0
            window.append(name)
            size += self._sizes[name]
        yield window

    def _content(self, file: tarfile.TarFile, name: str) -> bytes:
        with self._reading(name):
            member = file.extractfile(self._entries[name])
            assert member is not None
            return member.read()

    def _follow(self, links: dict[str, str]) -> None:
        for name, target in links.items():
            if target in self._entries:
                self._entries[name] = self._entries[target]
                self._list(name, self._entries[name].size)
        if broken := [name for name in links if name not in self._entries]:
            events.warn(
                f"{self.path}: skipping {len(broken)} links to files outside it, such as {broken[0]}. "
                "`tar -h` stores the files themselves."
            )


class _HeaderReader:
    """Limits tarfile's reads of headers, since it would allocate whatever size a header claims."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.seek, self.tell = stream.seek, stream.tell
        self.last = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_TAR_HEADER_BYTES:
            raise ValueError(f"a header gives the size {size:,}")
        self.last = self._stream.read(size)
        return self.last


def _tar_entries(stream: IO[bytes], path: Path) -> Iterator[tarfile.TarInfo]:
    reader = _HeaderReader(stream)
    last = None
    for entry in tarfile.TarFile(fileobj=cast(IO[bytes], reader)):
        if entry.size < 0 or (last and entry.offset <= last.offset):  # tarfile would loop forever
            raise ValueError("a header gives the size of a file as less than 0")
        yield (last := entry)
    # tarfile silently treats a truncated or damaged header as the end of the archive.
    rest = stream.read(1 << 20)  # normally all that is left, so gzip's checksum is checked too
    if reader.last != bytes(tarfile.BLOCKSIZE) or any(rest[: tarfile.BLOCKSIZE]):
        raise UserError(f"{path} is cut short or damaged after {last.name if last else 'its start'}.")


def _tar_opener(path: Path) -> Callable[..., Any]:
    with path.open("rb") as file:
        start = file.read(8)
    return next((opener for mark, opener in _TAR_OPENERS.items() if start.startswith(mark)), open)


def _tar_stream(path: Path) -> IO[bytes]:
    return cast(IO[bytes], _tar_opener(path)(path, "rb"))


def _is_tar(path: Path) -> bool:
    try:
        with _tar_stream(path) as stream:
            next(_tar_entries(stream, path), None)
    except tarfile.TarError:
        return False
    return True


@contextmanager
def naming(what: str) -> Iterator[None]:
    try:
        yield
    except DAMAGED as error:
        raise UserError(f"Cannot read {what}: {error}") from error


def _is_hidden(part: str) -> bool:
    return part == "__MACOSX" or (part.startswith(".") and part != "..")


def files_in(folder: Path) -> dict[str, Path]:
    files = _files_under(folder, frozenset())
    return {member_name(file.relative_to(folder).as_posix()): file for file in files}


def _files_under(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Follows links, from which datasets are often assembled, but stops at a cycle."""
    real = folder.resolve()
    if real in ancestors:
        return
    for path in folder.iterdir():
        if path.is_dir():
            if not _is_hidden(path.name):
                yield from _files_under(path, ancestors | {real})
        elif path.is_file() or not path.exists():  # a broken link is reported if it is needed
            yield path


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS stores UTF-8 without saying so. Other bytes are kept as they are, as in a folder's names."""
    if entry.flag_bits & _UTF8_NAME:
        return member_name(entry.filename)
    return member_name(entry.orig_filename.encode("cp437").decode(errors="surrogateescape"))
