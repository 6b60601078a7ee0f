"""Telling the results of `run`, `compare`, `op debug` and sweeps from the user's files of the same names.

Each result is marked with its own hash, in an extended attribute. A list of hashes would be one more file in
folders that people loop over and compare. Where Python cannot set such attributes, as on macOS, the mark is
kept in qforge's cache instead.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from qforge.core.errors import UserError
from qforge.core.files import cache_folder, sha256_of, write_text

_ATTRIBUTE = "user.qforge.sha256"


def mark(path: Path) -> None:
    with suppress(OSError):  # an unmarked file is only ever refused, never lost
        digest = sha256_of(path)
        try:
            os.setxattr(path, _ATTRIBUTE, digest.encode())
        except (OSError, AttributeError):
            write_text(_cached_mark(path), digest)


def unmark(path: Path) -> None:
    with suppress(OSError, AttributeError):
        os.removexattr(path, _ATTRIBUTE)
    with suppress(OSError):
        _cached_mark(path).unlink()


def is_unmarked(path: Path) -> bool:
    return not _mark_of(path)


def refuse_replacing(paths: Iterable[Path], *, unmarked_are_ours: bool = False) -> None:
    """A copy has no mark, and nor has a file of release 0.1.0. The caller may know them by their content."""
    for path in filter(Path.is_file, paths):
        found = _mark_of(path)
        if (found or not unmarked_are_ours) and found != sha256_of(path).encode():
            problem = "has been changed since qforge wrote it" if found else "is not marked as qforge's own"
            raise UserError(
                f"{path} {problem}, and would be replaced. Move or delete it, or choose another output_dir."
            )


def _mark_of(path: Path) -> bytes:
    """Empty if the file has none."""
    with suppress(OSError, AttributeError):
        return os.getxattr(path, _ATTRIBUTE)
    with suppress(OSError):
        return _cached_mark(path).read_bytes()
    return b""


def _cached_mark(path: Path) -> Path:
    """Named after the inode, because a result is marked before it is renamed into place."""
    status = path.stat()
    return cache_folder() / "marks" / f"{status.st_dev}-{status.st_ino}"
