"""A build's files appear together when it has succeeded, so a failure leaves the last build whole."""

import errno
import filecmp
import os
import shutil
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from qforge.core import events
from qforge.core.build_files import (
    CHECKPOINT_FOLDER,
    CONTEXT_FILE,
    CURVES_FOLDER,
    PUBLISHING_FOLDER,
    STAGING_FOLDER,
)
from qforge.core.errors import UserError
from qforge.core.files import force_to_disk
from qforge.core.locking import locked
from qforge.core.messages import explaining_os_errors
from qforge.pipeline.manifest import files_in, read_context, record_hashes, refuse_losing_files
from qforge.reuse import discard_checkpoints
from qforge.targets import VENDORS, target_class

_REPLACED_CONTEXT = ".replaced"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def staging(folder: Path, planned: Iterable[str] = ()) -> Iterator[Path]:
    """Yields a folder to write into. Its files move to `folder` if the block ends without an error.

    If one of the `planned` files would take the place of the user's work, it refuses at once.
    """
    stage = folder / STAGING_FOLDER
    with locked(folder, "build"), ExitStack() as cleanup:
        with explaining_os_errors(f"output_dir: cannot write to {folder}"):
            cleanup.callback(shutil.rmtree, stage, ignore_errors=True)
            _move_in(folder)  # these two lines clean up after a build that was killed
            shutil.rmtree(stage, ignore_errors=True)
            for path in (folder / CHECKPOINT_FOLDER, folder / CURVES_FOLDER):
                if path.is_file():
                    raise UserError(f"output_dir: the file {path} is in the way of a folder of that name.")
            refuse_losing_files(folder, planned)
            stage.mkdir()
        try:
            yield stage
            _publish(stage, folder)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise UserError(
                f"output_dir: cannot write to {folder}: {error.strerror}. Make room, and run it again."
            ) from error
        discard_checkpoints(folder / CHECKPOINT_FOLDER)


def _publish(stage: Path, folder: Path) -> None:
    """Checks first for anything that could make a move fail, while the last build is still intact."""
    written, earlier = files_in(stage), _listed_in(folder / CONTEXT_FILE, folder)
    refuse_losing_files(folder, written)  # the user may have been editing meanwhile
    for parent in {path.parent for path in (*(folder / name for name in written), *earlier)}:
        parent.mkdir(parents=True, exist_ok=True)
        if not os.access(parent, os.W_OK):
            raise UserError(f"output_dir: cannot write to {parent}: it is read-only.")
    record_hashes(stage)
    for path in (*stage.rglob("*"), stage):
        force_to_disk(path)
    outdated = list(_outdated_models(stage, folder, earlier))
    with _uninterrupted():
        for path in outdated:
            names = (path.with_name(f"{path.name}.outdated{number or ''}") for number in count())
            renamed = path.rename(next(name for name in names if not name.exists()))
            events.warn(f"{path} was compiled from the build that this one replaces. It is now {renamed}.")
        stage.rename(folder / PUBLISHING_FOLDER)
        force_to_disk(folder)
        _move_in(folder)


def _outdated_models(stage: Path, folder: Path, earlier: set[Path]) -> Iterator[Path]:
    """The vendors' models that the user compiled from a hand-off which is about to change."""
    for vendor in dict.fromkeys(VENDORS.values()):
        hand_off = [str(path.relative_to(folder)) for path in earlier if path.is_relative_to(folder / vendor)]
        if not hand_off:
            continue
        models = set(filter(Path.is_file, target_class(vendor).compiled_models(folder / vendor))) - earlier
        if models and any(filecmp.cmpfiles(folder, stage, hand_off, shallow=False)[1:]):
            yield from sorted(models)


def _move_in(folder: Path) -> None:
    """Moves a finished build's files into `folder`. If interrupted, it can be run again to finish.

    Old files go before new ones come, so two builds never mix. The old build_context.json is removed first
    and the new one arrives last, so a folder that has one is complete.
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
