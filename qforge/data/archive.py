"""A tar file, a zip file or a folder, read member by member. Nothing is extracted."""

import lzma
import os
import posixpath
import re
import struct
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from qforge.core import events
from qforge.core.errors import UserError
from qforge.data import text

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
_TAR_EXTENSIONS = (b"x", b"X", b"g", tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_COMPRESSION_MARKS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_UTF8_NAME = 0x800  # a zip entry's flag


def open_archive(location: str) -> "Archive":
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location):
        raise UserError(f"{location} is a remote path. Download the dataset and give its local path.")
    path = Path(os.path.expanduser(location))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    with _naming(str(path)):
        if path.is_dir():
            return Folder(path)
        if not path.is_file():
            raise UserError(f"The dataset {path} does not exist.")
        # Tar first: a tar file whose last member is an .npz also looks like a zip file.
        if _is_tar(path):
            return Tar(path)
        if zipfile.is_zipfile(path):
            return Zip(path)
    raise UserError(f"{path} is not a folder, nor a whole tar, tar.gz or zip file.")


def open_zip(source: Path | IO[bytes]) -> zipfile.ZipFile:
    """Only Deflate is unpacked with a bound: by BZip2 or LZMA, a small member could fill the memory."""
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

    @property
    def names(self) -> list[str]:
        """The files in name order, without hidden ones."""
        return sorted(self._sizes)

    @abstractmethod
    def read(self, names: Sequence[str]) -> Iterator[bytes]:
        """The contents of `names`, in that order."""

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
        with _naming(self.describe(name)):
            yield


class Folder(Archive):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._files: dict[str, Path] = {}
        for file in _files_under(path, frozenset()):
            name = text.member_name(file.relative_to(path).as_posix())
            self._files[name] = file
            self._list(name, file.stat().st_size if file.exists() else 0)

    def read(self, names: Sequence[str]) -> Iterator[bytes]:
        for name in names:
            with self._reading(name):
                data = self._files[name].read_bytes()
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
        with _naming(str(self.path)), zipfile.ZipFile(self.path) as file:
            for name in names:
                with self._reading(name), file.open(self._entries[name]) as member:
                    data = member.read(self._sizes[name] + 1)  # one more reaches the end and its checksum
                yield data


class Tar(Archive):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with path.open("rb") as file:
            self._compressed = file.read(8).startswith(_COMPRESSION_MARKS)
        self._entries: dict[str, tarfile.TarInfo] = {}
        self._held: dict[str, bytes] = {}
        links: dict[str, str] = {}
        with _open_tar(path) as file:
            for entry in file:
                name = text.member_name(entry.name)
                if self._compressed:  # even passing over a member means inflating it
                    self._refuse_oversized(name, entry.size)
                if entry.isfile():
                    self._entries[name] = entry
                    self._list(name, entry.size)
                elif entry.islnk() or entry.issym():
                    folder = posixpath.dirname(name) if entry.issym() else ""
                    links[name] = text.member_name(posixpath.normpath(posixpath.join(folder, entry.linkname)))
            self._check_end(file)
        self._follow(links)

    def read(self, names: Sequence[str]) -> Iterator[bytes]:
        with _naming(str(self.path)), _open_tar(self.path) as file:
            if not self._compressed:
                yield from (self._content(file, name) for name in names)
                return
            # Going back in a compressed stream starts it again, so take many members in stored order.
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

    def _check_end(self, file: tarfile.TarFile) -> None:
        """tarfile takes a cut or damaged header for the end of the archive, without a word."""
        assert file.fileobj is not None
        cut_short = file.fileobj.tell() < file.offset + tarfile.BLOCKSIZE
        rest = file.fileobj.read(1 << 20)  # normally all that is left, so gzip's checksum is checked too
        if cut_short or any(rest[: tarfile.BLOCKSIZE]):
            last = next(reversed(self._entries), "its start")
            raise UserError(f"{self.path} is cut short or damaged after {last}.")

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


class _TarEntry(tarfile.TarInfo):
    """tarfile believes any size: it allocates a long header's, and a negative one sends it in circles."""

    def _proc_member(self, file: tarfile.TarFile) -> tarfile.TarInfo:  # the hook that it offers subclasses
        if self.size < 0 or (self.type in _TAR_EXTENSIONS and self.size > _MAX_TAR_HEADER_BYTES):
            raise ValueError(f"a header gives the size {self.size:,}")
        entry: tarfile.TarInfo = super()._proc_member(file)  # type: ignore[misc]
        if entry.size < 0 or file.offset <= self.offset:
            raise ValueError("a header gives a negative size")
        return entry


def _open_tar(path: Path) -> tarfile.TarFile:
    return tarfile.open(path, tarinfo=_TarEntry)


def _is_tar(path: Path) -> bool:
    try:
        with _open_tar(path):
            return True
    except tarfile.TarError:
        return False


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except DAMAGED as error:
        raise UserError(f"Cannot read {what}: {error}") from error


def _is_hidden(part: str) -> bool:
    return part == "__MACOSX" or (part.startswith(".") and part != "..")


def _files_under(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Follows links, from which datasets are often assembled, but not round a loop."""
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
    """macOS and Windows store names in their own encoding and do not say which."""
    if entry.flag_bits & _UTF8_NAME:
        return text.member_name(entry.filename)
    stored = entry.orig_filename.encode("cp437")
    from_windows = entry.create_system == 0
    return text.member_name(stored.decode(text.CODE_PAGE, "replace") if from_windows else text.decode(stored))
