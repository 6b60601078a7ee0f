"""A build's files appear together when it has succeeded, so a failure leaves the last build whole."""

import json
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qforge.errors import UserError

CONTEXT_FILE = "build_context.json"


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields a folder to write into. Its files move to `folder` if the block ends without an error."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=".staging-", dir=folder))
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {folder}: {error.strerror}.") from error
    try:
        yield stage
        _publish(stage, folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        with suppress(OSError):
            folder.rmdir()  # only if nothing was ever built there


def files_in(stage: Path) -> list[str]:
    return sorted(path.relative_to(stage).as_posix() for path in stage.rglob("*") if path.is_file())


def _publish(stage: Path, folder: Path) -> None:
    names = files_in(stage)
    stale = _earlier_files(folder) - {folder / name for name in names}
    for name in names:
        destination = folder / name
        if destination.is_dir() or any(parent.is_file() for parent in destination.parents):
            raise UserError(f"output_dir: something else is in the way of {destination}.")
    with _uninterrupted():
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).replace(folder / name)
        for path in stale:
            path.unlink()
            for parent in path.relative_to(folder).parents[:-1]:
                with suppress(OSError):
                    (folder / parent).rmdir()


def _earlier_files(folder: Path) -> set[Path]:
    """What the last build says it wrote. Anything else in the folder is the user's, and stays."""
    try:
        listed = [folder / name for name in json.loads((folder / CONTEXT_FILE).read_bytes())["files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return set()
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
