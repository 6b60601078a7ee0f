"""Finding and running a vendor's tool. It gets a process of its own, as it may crash or hang."""

import os
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from qforge.core.errors import UserError
from qforge.core.files import write_text

_LINES_SHOWN = 12


class ToolFailed(UserError):
    """The vendor's tool did not do its job. The build writes its other files before it reports this."""


@dataclass(frozen=True)
class VendorTool:
    name: str
    program: Path
    time_limit: float
    section: str
    """The group of settings that has its `time_limit`, for messages."""
    error_mark: str = "[ERROR]"
    """What the lines hold in which it says why it failed."""
    shares_our_packages: bool = False
    """Otherwise it runs on a Python of its own, which must not find them."""

    def run(self, folder: Path, *arguments: str | Path, log: Path | None = None) -> str:
        """Runs it in `folder`. Returns what it printed, which `log` gets however the run ends."""
        hidden = () if self.shares_our_packages else ("PYTHONPATH", "PYTHONHOME")
        try:
            done = subprocess.run(
                [self.program, *arguments],
                cwd=folder,
                env={key: value for key, value in os.environ.items() if key not in hidden},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=self.time_limit,
                check=False,
            )
            status, printed = done.returncode, done.stdout
        except subprocess.TimeoutExpired as stopped:
            status, printed = None, stopped.stdout or b""
        except OSError as error:
            raise ToolFailed(f"Cannot run {self.name} as {self.program}: {error.strerror}.") from None
        text = printed.decode(errors="replace")
        if log:
            write_text(log, text)
        if status != 0:
            where = f"\nAll that it printed is in {log.parent.name}/{log.name}." if log else ""
            raise ToolFailed(self._explained(status, text) + where)
        return text

    def written(self, path: Path) -> Path:
        """A file that a run without an error must have made."""
        if not path.is_file():
            raise ToolFailed(f"{self.name} ended without an error, but did not write {path.name}.")
        return path

    def _explained(self, status: int | None, printed: str) -> str:
        if status is None:
            return f"{self.name} was stopped after {self.time_limit:g} s. Raise {self.section}.time_limit."
        # Of a crash, which has no marked lines, the end tells the most.
        lines = [line.strip() for line in printed.splitlines() if line.strip()]
        marked = [line[line.index(self.error_mark) :] for line in lines if self.error_mark in line]
        ending = (
            f"failed with exit status {status}" if status > 0 else f"crashed ({signal.strsignal(-status)})"
        )
        shown = [f"  {line}" for line in (marked or lines)[-_LINES_SHOWN:]]
        return "\n".join([f"{self.name} {ending}{':' if shown else '.'}", *shown])


def find_program(key: str, choice: str, *usual: str | Path) -> Path | None:
    """What the setting `key` chooses: a path, `none`, or with `auto` the first of `usual` that exists."""
    if choice == "none":
        return None
    if choice == "auto":
        found = next(filter(None, map(shutil.which, usual)), None)
    elif not (found := shutil.which(os.path.expanduser(choice))):  # noqa: PTH111 (it never raises)
        raise UserError(f"{key}: {choice} is not a program. Give the path of one, auto or none.")
    return Path(found).absolute() if found else None
