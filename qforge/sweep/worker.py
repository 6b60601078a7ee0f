"""The child process in which trials are built, so that a crash or a leak cannot end the sweep.

It serves one trial after another, because importing torch takes longer than a small build.
"""

import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, TypeVar

_Result = TypeVar("_Result")

_START = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as w; w.serve(int(sys.argv[1]))"
_STOP = b""
_INTERRUPTED = 130


class WorkerDied(Exception):
    """The worker ended without an answer."""


class _Worker:
    def __init__(self, environment: Mapping[str, str], cwd: str) -> None:
        self.started_with = dict(environment), cwd
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno()],
                env={**os.environ, **environment},
                cwd=cwd,
            )


_worker: _Worker | None = None
"""One for each of a launcher's processes. It is a global, as they unpickle a new runner for each trial."""


def run(task: Callable[[], _Result], environment: Mapping[str, str], cwd: str) -> _Result:
    """Runs `task` in the worker and returns its result. A different `environment` restarts the worker."""
    global _worker
    if _worker and (_worker.started_with != (environment, cwd) or _worker.process.poll() is not None):
        stop()
    worker = _worker = _worker or _Worker(environment, cwd)
    try:
        worker.connection.send_bytes(pickle.dumps(task))
        return worker.connection.recv()
    except KeyboardInterrupt:
        worker.process.send_signal(signal.SIGINT)
        stop()
        raise
    except (EOFError, ConnectionError):
        stop()
    status = worker.process.returncode
    if status == _INTERRUPTED:
        raise KeyboardInterrupt
    if status >= 0:
        raise WorkerDied(f"The trial's process exited with status {status}.")
    hint = " It may have run out of memory." if -status == signal.SIGKILL else ""
    raise WorkerDied(f"The trial's process ended on signal {-status} ({signal.strsignal(-status)}).{hint}")


def stop() -> None:
    """Waits until the worker is gone, and with it all that it held in memory or on a GPU."""
    global _worker
    worker, _worker = _worker, None
    if worker:
        with worker.connection:
            with suppress(ConnectionError):
                worker.connection.send_bytes(_STOP)
            worker.process.wait()


def serve(descriptor: int) -> None:
    """The worker's side."""
    connection, requests = Connection(descriptor), queue.SimpleQueue[bytes]()
    # A trial's child must not hold the pipe open, which would hide the worker's death.
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()
    signal.signal(signal.SIGINT, _interrupt_once)
    try:
        while (request := requests.get()) != _STOP:
            result = pickle.loads(request)()
            sys.stdout.flush()
            gc.collect()  # graphs are full of cycles, and the next trial needs their memory
            connection.send(result)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _listen(connection: Connection, requests: "queue.SimpleQueue[bytes]") -> NoReturn:
    with suppress(EOFError, OSError):
        while True:
            requests.put(connection.recv_bytes())
    os._exit(0)  # the sweep was killed; an orphan would keep its output folder locked


def _interrupt_once(*_: object) -> NoReturn:
    """Ctrl-C arrives from the terminal and again from the sweep. The second must not stop the clean-up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt
