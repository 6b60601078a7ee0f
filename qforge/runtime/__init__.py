"""The program file, its simulator, and the two ways to run it: from Python and on .bin files."""

from typing import Any


def __getattr__(name: str) -> Any:
    """`run_files` loads on first use: it brings in the frontend, which a compiled model does not need."""
    if name != "run_files":
        raise AttributeError(f"module 'qforge.runtime' has no attribute {name!r}")
    from qforge.runtime.bin_files import run_files

    return run_files
