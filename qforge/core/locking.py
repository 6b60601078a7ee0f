"""One writer to a folder at a time."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from qforge.core import events
from qforge.core.errors import UserError


@contextmanager
def locked(folder: Path, writer: str) -> Iterator[None]:
    """Keeps out another `writer`, such as a build. The lock is the kernel's, and ends with the process."""
    path = folder / f".qforge-{writer}-lock"
    lock = FileLock(path, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(
            f"output_dir: another {writer} is writing to {folder}. Wait for it, or choose another."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise UserError(f"output_dir: cannot write to {folder}: {error.strerror}.") from error
        events.warn(f"The file system of {folder} has no locks: run one {writer} at a time there.")
    try:
        yield
    finally:
        with suppress(OSError):
            # Removed while it is still held. filelock never locks a file that has been removed.
            path.unlink()
        lock.release()
        with suppress(OSError):
            folder.rmdir()  # only if nothing was ever written there
