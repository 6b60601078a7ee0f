"""Finding and running gxnpuc."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from qforge.config.gx import GxConfig
from qforge.core.errors import UserError
from qforge.core.files import cache_folder

CONFIG_FILE = "config.yaml"

_LINES_SHOWN = 12


@dataclass(frozen=True)
class Compiler:
    script: Path
    """Always the script. The package's module entry would ask an outside server for updates."""
    time_limit: float

    def run(self, folder: Path, *flags: str) -> str:
        """Returns what it printed."""
        # It runs on a Python of its own, which must not find our packages.
        environment = {
            key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONHOME")
        }
        try:
            done = subprocess.run(
                [self.script, *flags, CONFIG_FILE],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=self.time_limit,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise UserError(f"gxnpuc was stopped after {self.time_limit:g} s. Raise gx.time_limit.") from None
        except OSError as error:
            raise UserError(f"gx.compiler: cannot run {self.script}: {error.strerror}.") from None
        if done.returncode:
            raise UserError(
                f"gxnpuc failed with exit status {done.returncode}:\n{_complaint(done.stdout, done.stderr)}\n"
                "With gx.compiler=none, its inputs are written to gx/ and it is not run."
            )
        return done.stdout


def find_compiler(settings: GxConfig) -> Compiler | None:
    if settings.compiler == "none":
        return None
    if settings.compiler == "auto":
        found = shutil.which("gxnpuc") or shutil.which(toolchain_folder() / "bin" / "gxnpuc")
    elif not (found := shutil.which(os.path.expanduser(settings.compiler))):  # noqa: PTH111 (it never raises)
        raise UserError(
            f"gx.compiler: {settings.compiler} is not a program. Give the path of gxnpuc, auto or none."
        )
    return Compiler(Path(found).absolute(), settings.time_limit) if found else None


def toolchain_folder() -> Path:
    """Where `make gx-toolchain` installs."""
    return cache_folder() / "gx-toolchain"


def _complaint(*streams: str) -> str:
    """Its own errors are marked, on either stream; of a crash, the end of the traceback tells the most."""
    lines = [line.strip() for stream in streams for line in stream.splitlines() if line.strip()]
    marked = [line[line.index("[ERROR]") :] for line in lines if "[ERROR]" in line]
    return "\n".join(f"  {line}" for line in (marked or lines)[-_LINES_SHOWN:])
