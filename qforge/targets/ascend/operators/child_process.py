"""Running the compiler and the user's code under a time limit."""

import os
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

_KEPT_OUTPUT = 1 << 16


@dataclass(frozen=True)
class Ending:
    status: int | None
    """None if time ran out, and negative for a signal."""
    output: str
    """The start of what the process printed."""


def run_limited(command: Sequence[str | Path], folder: Path, seconds: float) -> Ending:
    """Leaves nothing running, not even what the process itself started."""
    with (
        subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process,
        ThreadPoolExecutor(1) as reader,
    ):
        assert process.stdout
        output = reader.submit(_read_start, process.stdout)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        return Ending(status, output.result().decode(errors="replace").strip())


def _read_start(stream: IO[bytes]) -> bytes:
    """Drops the rest, so that a kernel that prints in an endless loop fills neither memory nor disk."""
    start = stream.read(_KEPT_OUTPUT)
    while stream.read(_KEPT_OUTPUT):
        pass
    return start
