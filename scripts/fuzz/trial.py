"""Running one reader on one input, under the caps."""

import faulthandler
import resource
import signal
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random

from qforge.core import events
from qforge.core.errors import UserError

CPU_SECONDS = 3
MEMORY_BYTES = 1 << 30
_STUCK_SECONDS = 120

Read = Callable[[], object]
Subject = Callable[[Random, Path], Read]
"""Writes a damaged input into an empty folder, and returns the call that reads it."""


@dataclass(frozen=True)
class Outcome:
    accepted: bool = False
    fault: str = ""
    """What went wrong and where, in words that are the same for all inputs that hit it."""
    trace: str = ""


class _OutOfTime(BaseException):
    """Not an Exception, so that no reader can catch it."""


def attempt(read: Read) -> Outcome:
    try:
        with _capped(), events.listening(events.Sink()), warnings.catch_warnings(action="ignore"):
            read()
    except UserError as error:
        exhausted = [cause for cause in _causes(error) if _is_allocation(cause)]
        return _fault(exhausted[0]) if exhausted else Outcome()
    except (Exception, _OutOfTime) as error:
        return _fault(error)
    return Outcome(accepted=True)


def _is_allocation(error: BaseException) -> bool:
    """Python's parser, which reads .npy headers, also raises MemoryError, for mere deep nesting."""
    if not isinstance(error, MemoryError):
        return False
    return Path(traceback.extract_tb(error.__traceback__)[-1].filename).name != "ast.py"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def _fault(error: BaseException) -> Outcome:
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "qforge" in Path(frame.filename).parts] or frames
    where = f"{Path(ours[-1].filename).name}:{ours[-1].name}"
    trace = "".join(traceback.format_exception(error))
    return Outcome(fault=f"{type(error).__name__} in {where}", trace=trace)


@contextmanager
def _capped() -> Iterator[None]:
    """Needs Linux. Native code that never returns to Python ends the process, with a traceback."""

    def stop(*_: object) -> None:
        raise _OutOfTime

    before = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY_BYTES, before[1]))
    faulthandler.dump_traceback_later(_STUCK_SECONDS, exit=True)
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()
        resource.setrlimit(resource.RLIMIT_AS, before)
