"""What the user sees of warnings and failures, and the exit status of each failure."""

import errno
import io
import sys
import traceback
from collections.abc import Callable

from qforge.core import events
from qforge.core.errors import CheckFailed, UserError, explaining_lack_of_memory

DONE, OUR_BUG, BAD_INPUT, CHECK_FAILED, INTERRUPTED = 0, 1, 2, 3, 130

# Errors that come from the path the user chose, such as a full disk, and so are not our bugs.
_BAD_PLACE = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENAMETOOLONG, errno.ENOTDIR)


class Terminal(events.Sink):
    """Plain lines, for whatever happens outside a build; a build has its own console."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def note(self, message: str) -> None:
        print(message, flush=True)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        print(f"warning: {message}", file=sys.stderr)


def exit_status(command: Callable[[], int | None]) -> int:
    """Runs `command` and reports its failure. Only a bug of ours gets a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a path may hold undecodable bytes
            stream.reconfigure(errors="backslashreplace")
    try:
        with explaining_lack_of_memory():
            return command() or DONE
    except CheckFailed as error:
        print(f"check failed: {error}", file=sys.stderr)
        return CHECK_FAILED
    except BrokenPipeError:  # as in `qforge build --help | head`
        sys.stdout = None  # otherwise Python tries to flush it again on exit
        return OUR_BUG
    except Exception as error:
        if isinstance(error, UserError) or (isinstance(error, OSError) and error.errno in _BAD_PLACE):
            print(f"error: {error}", file=sys.stderr)
            return BAD_INPUT
        traceback.print_exc()
        print("This is a bug in qforge. Please report it with the lines above.", file=sys.stderr)
        return OUR_BUG
