"""Reading files within limits, and writing them whole or not at all, under names that are safe."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from qforge.core.errors import UserError
from qforge.core.messages import explaining_os_errors

_LONGEST_STEM = 200  # file systems allow 255 bytes; leave room for a counter and a suffix


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        if path.exists():
            force_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def force_to_disk(path: Path) -> None:
    """Comes before an older file is given up for this one, or a power cut could lose both."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # a network share may have no such call for a folder
            raise
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Writes atomically. Undecodable bytes, as in some file names, are written as escapes."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def write_json(data: object, path: Path) -> None:
    """Not atomic, as it is for a build's staging folder, which is moved into place as a whole."""
    text = json.dumps(data, indent=2, ensure_ascii=False) + "\n"
    path.write_text(text, encoding="utf-8", errors="backslashreplace")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_limited(path: Path, limit: int, kind: str) -> bytes:
    """The whole file, if it has at most `limit` bytes. `kind` is what messages call it."""
    with explaining_os_errors(f"Cannot read the {kind} {path}"), path.open("rb") as stream:
        content = stream.read(limit + 1)
    if len(content) > limit:
        raise UserError(f"The {kind} {path} is over {limit >> 20} MiB, the limit.")
    return content


def text_of(content: bytes, path: Path) -> str:
    """UTF-8, with or without a BOM. Other bytes become U+FFFD, which does no harm in a comment."""
    if b"\0" in content:
        line = content.partition(b"\0")[0].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: this is not text; it may be UTF-16. Save the file as UTF-8.")
    return re.sub("\r\n?", "\n", content.decode("utf-8-sig", "replace"))


def file_stems(tensor_names: Iterable[str]) -> dict[str, str]:
    """Pulsar2's file name for each tensor; where two would collide, the later gets a counter."""
    stems: dict[str, str] = {}
    taken: set[str] = set()
    for name in dict.fromkeys(tensor_names):
        stem = plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_LONGEST_STEM]
        count = 1
        while stem in taken:
            count += 1
            stem = f"{plain}_{count}"
        taken.add(stem)
        stems[name] = stem
    return stems


def spreadsheet_text(cell: str) -> str:
    """A CSV cell that a spreadsheet will not take for a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula else cell


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("QFORGE_CACHE") or Path(caches) / "qforge")
