"""A build's files appear together when it has succeeded, so a failure leaves the last build whole."""

import errno
import fcntl
import json
import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from qforge.core import events
from qforge.core.build_files import CHECKPOINT_FOLDER, CONTEXT_FILE, PUBLISHING_FOLDER
from qforge.core.errors import UserError

_STAGING_FOLDER = ".staging"
_LOCK_FILE = ".lock"
_REPLACED_CONTEXT = ".replaced"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields a folder to write into. Its files move to `folder` if the block ends without an error."""
    stage = folder / _STAGING_FOLDER
    with ExitStack() as cleanup:
        try:
            cleanup.enter_context(_locked(folder))
            cleanup.callback(shutil.rmtree, stage, ignore_errors=True)
            _move_in(folder)  # these two deal with what a killed build left
            shutil.rmtree(stage, ignore_errors=True)
            stage.mkdir()
        except OSError as error:
            raise UserError(f"output_dir: cannot write to {folder}: {error.strerror}.") from error
        try:
            yield stage
            _publish(stage, folder)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise UserError(
                f"output_dir: cannot write to {folder}: {error.strerror}. Make room, and run it again."
            ) from error
        shutil.rmtree(folder / CHECKPOINT_FOLDER, ignore_errors=True)


def files_in(stage: Path) -> list[str]:
    return sorted(path.relative_to(stage).as_posix() for path in stage.rglob("*") if path.is_file())


def read_context(path: Path) -> dict[str, Any]:
    """A `CONTEXT_FILE`; empty if it is missing or damaged."""
    try:
        context = json.loads(path.read_bytes())
        return {**context, "files": [str(name) for name in context["files"]]}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock is the kernel's, so it ends with the process; a file left behind means nothing."""
    path = folder / _LOCK_FILE
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"output_dir: another build is writing to {folder}. Wait for it, or choose another."
                ) from None
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
                events.warn(f"The file system of {folder} has no locks: run one build at a time there.")
            if not os.fstat(file.fileno()).st_nlink:  # its holder removed it after we had opened it
                continue
            try:
                yield
                return
            finally:
                with suppress(OSError):
                    path.unlink()
                    folder.rmdir()  # only if nothing was ever built there


def _publish(stage: Path, folder: Path) -> None:
    """Finds what could make a move fail while the last build is still whole."""
    destinations = [folder / name for name in files_in(stage)]
    for destination in destinations:
        if destination.is_dir() or any(parent.is_file() for parent in destination.parents):
            raise UserError(f"output_dir: something else is in the way of {destination}.")
    for parent in {path.parent for path in (*destinations, *_listed_in(folder / CONTEXT_FILE, folder))}:
        parent.mkdir(parents=True, exist_ok=True)
        if not os.access(parent, os.W_OK):
            raise UserError(f"output_dir: cannot write to {parent}: it is read-only.")
    with _uninterrupted():
        stage.rename(folder / PUBLISHING_FOLDER)
        _move_in(folder)


def _move_in(folder: Path) -> None:
    """Can be cut short anywhere, and run again to finish.

    Old files go before new ones come, so two builds never mix. The context goes first and comes
    last, so a folder that has one is whole.
    """
    source = folder / PUBLISHING_FOLDER
    if (source / CONTEXT_FILE).exists():
        with suppress(FileNotFoundError):
            (folder / CONTEXT_FILE).replace(source / _REPLACED_CONTEXT)
        replaced = _listed_in(source / _REPLACED_CONTEXT, folder)
        for path in replaced:
            path.unlink()
        (source / _REPLACED_CONTEXT).unlink(missing_ok=True)
        for name in sorted(files_in(source), key=lambda name: name == CONTEXT_FILE):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).replace(folder / name)
        for path in replaced:
            for parent in path.relative_to(folder).parents[:-1]:
                with suppress(OSError):
                    (folder / parent).rmdir()
    shutil.rmtree(source, ignore_errors=True)


def _listed_in(context: Path, folder: Path) -> set[Path]:
    """What a build says it wrote. Anything else in the folder is the user's, and stays."""
    listed = (folder / name for name in read_context(context).get("files", ()))
    return {path for path in listed if path.is_file() and path.resolve().is_relative_to(folder.resolve())}


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C and `kill` back until the block is over."""
    caught: list[int] = []
    handlers = {}
    with suppress(ValueError):  # only the main thread may set handlers, and only it gets signals
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers[number] = signal.signal(number, lambda received, _: caught.append(received))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received in caught:
            signal.raise_signal(received)
