"""Runs work in a forked process, which may be stopped by a real signal at a chosen moment."""

import os
import signal
import sys
import traceback
import warnings

from qforge.cli.terminal import INTERRUPTED, exit_status
from qforge.core import events

_FILE_EVENTS = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.utime"}


def start(work):
    """Forked, to save importing torch again. Its exit status is the command line's."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of other threads
        if child := os.fork():
            return child
    status = 1
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        status = exit_status(lambda: work() and None)
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def wait(child):
    """The exit status, or minus the signal that ended it."""
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def run(work):
    return wait(start(work))


class Moments(events.Sink):
    """Counts each change to a file and each point of a curve; at the `last`, sends this process a signal."""

    def __init__(self, last=None, number=signal.SIGKILL):
        self.count, self._last, self._number = 0, last, number

    def during(self, work):
        """Only for a child: an audit hook cannot be removed."""
        sys.addaudithook(self._audit)
        with events.listening(self):
            work()

    def scalar(self, tag, value, step):
        self._tick()

    def _audit(self, event, arguments):
        if event in _FILE_EVENTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            self._tick()

    def _tick(self):
        self.count += 1
        if self.count == self._last:
            os.kill(os.getpid(), self._number)
