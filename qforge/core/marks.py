"""Telling the results of `run`, `compare`, `op debug` and sweeps from the user's files of the same names.

Each carries its own hash as an extended attribute. A list of them would be one more file in folders
that people loop over and compare. Where there are no such attributes, as on macOS, nothing is refused.
"""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from qforge.core.errors import UserError
from qforge.core.files import sha256_of

_ATTRIBUTE = "user.qforge.sha256"


def mark(path: Path) -> None:
    with suppress(OSError, AttributeError):
        os.setxattr(path, _ATTRIBUTE, sha256_of(path).encode())


def unmark(path: Path) -> None:
    with suppress(OSError, AttributeError):
        os.removexattr(path, _ATTRIBUTE)


def is_unmarked(path: Path) -> bool:
    return _mark_of(path) == b""


def refuse_replacing(paths: Iterable[Path], *, unmarked_are_ours: bool = False) -> None:
    """A copy has no mark, and nor has a file of release 0.1.0. The caller may know them by their content."""
    for path in paths:
        found = _mark_of(path) if path.is_file() else None
        if found is None or (unmarked_are_ours and not found):
            continue
        if found != sha256_of(path).encode():
            problem = "has been changed since qforge wrote it" if found else "is not marked as qforge's own"
            raise UserError(
                f"{path} {problem}, and would be replaced. Move or delete it, or choose another output_dir."
            )


def _mark_of(path: Path) -> bytes | None:
    """Empty if the file has none; None if it could not have one."""
    try:
        return os.getxattr(path, _ATTRIBUTE)
    except (OSError, AttributeError) as error:
        return b"" if getattr(error, "errno", None) == errno.ENODATA else None
