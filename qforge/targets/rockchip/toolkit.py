"""Installing, finding and running rknn-toolkit2, and reading what it prints."""

import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from qforge.config.rockchip import RockchipConfig
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.files import cache_folder
from qforge.targets.target import CompiledLayer
from qforge.targets.vendor_tool import VendorTool, find_program

NAME = "rknn-toolkit2"
SCRIPT_FILE, LOG_FILE = "convert.py", "toolkit.log"
LICENCE = (
    f"{NAME} is Rockchip's proprietary software. Its licence is free of charge, covers only work for "
    "Rockchip's products, and forbids reverse engineering."
)

_TOOLKIT = f"{NAME}==2.5.0"
# Its own requirements, but with the OpenCV that needs no desktop libraries.
_REQUIREMENTS = (
    *("torch==2.4.0", "numpy==1.26.4", "onnx==1.18.0", "protobuf==4.25.4", "onnxruntime", "scipy"),
    *("opencv-python-headless==4.11.0.86", "fast-histogram", "psutil", "ruamel.yaml", "tqdm"),
)
_TABLE = re.compile(r"Network Layer Information Table.*?\n(.*?)\n[^\n]*<<<<", re.DOTALL)
_LINE_START = re.compile(r"^\w RKNN: \[[\d:.]+\] ", re.MULTILINE)
_ROW = re.compile(r"^\d+ +(\w+) +(\w+) +(NPU|CPU) .*? \w+:(.*?) *$", re.MULTILINE)


def _environment() -> Path:
    return cache_folder() / "rockchip-toolkit"


def install(python: str) -> None:
    """Makes the toolkit's environment in the cache, from `python`. It can be run again after a failure."""
    events.note(f"{LICENCE}\nInstalling it in {_environment()}, which takes about 5 GB.")
    pip = [str(_environment() / "bin/python"), "-I", "-m", "pip", "install", "--no-compile"]
    try:
        subprocess.run([python, "-m", "venv", str(_environment())], check=True)
        subprocess.run([*pip, "--dry-run", "--no-deps", _TOOLKIT], check=True)  # before the large downloads
        subprocess.run([*pip, *_REQUIREMENTS], check=True)
        subprocess.run([*pip, "--no-deps", _TOOLKIT], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(
            f"{NAME} could not be installed: {error}\nIt needs Linux, and Python 3.12 or older, which "
            "--python can name."
        ) from None
    events.note("Done. Builds for Rockchip's chips now write rockchip/model.rknn.")


def find_toolkit(settings: RockchipConfig) -> VendorTool | None:
    # The toolkit is installed last, so an environment without it is one whose installation was cut short.
    installed = (
        [_environment() / "bin/python"] if any(_environment().glob("lib/*/site-packages/rknn")) else []
    )
    python = find_program("rockchip.python", settings.python, *installed)
    return VendorTool(NAME, python, settings.time_limit, "rockchip", error_mark="E RKNN:") if python else None


def compile_and_simulate(
    toolkit: VendorTool, folder: Path, feeds: Iterable[Sequence[np.ndarray]]
) -> Iterator[list[np.ndarray]]:
    """Runs the script in `folder`, and yields the outputs for each feed. No feed is left in `folder`."""
    with tempfile.TemporaryDirectory(dir=folder.parent.absolute()) as scratch:
        outputs = []
        for number, arrays in enumerate(feeds):
            np.savez(Path(scratch, f"{number}.in.npz"), *arrays)
            outputs.append(Path(scratch, f"{number}.out.npz"))
        # Unbuffered, or what Python prints would land in the middle of the compiler's table.
        toolkit.run(folder, "-Iu", SCRIPT_FILE, scratch, log=folder / LOG_FILE)
        for path in outputs:
            with np.load(toolkit.written(path)) as archive:
                yield list(archive.values())


def version_in(log: str) -> str:
    return " ".join([NAME, *re.findall(rf"{NAME} version: ([\w.]+)", log)[:1]])


def layer_table(log: str) -> str:
    """The compiler's own table, with shapes and cycles."""
    return "".join(f"{_LINE_START.sub('', table)}\n" for table in _TABLE.findall(log)[-1:])


def layers_in(table: str) -> list[CompiledLayer]:
    """The table's layers, without the rows that stand for the model's inputs and outputs."""
    rows = [CompiledLayer(name, op, unit, dtype) for op, dtype, unit, name in _ROW.findall(table)]
    return [row for row in rows if row.op not in ("InputOperator", "OutputOperator")]
