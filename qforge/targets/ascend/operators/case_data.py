"""The arrays of a debug case: read from its files, made by its script, or random."""

import sys
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from qforge.core import events
from qforge.core.errors import UserError
from qforge.targets.ascend.operators.case import DTYPES, Case, CaseTensor
from qforge.targets.ascend.operators.child_process import run_limited


def case_arrays(case: Case, data_folder: Path, seconds: float) -> list[np.ndarray | None]:
    """For each of the case's tensors its input or its golden data; None for an output that has none."""
    random = case.gen_data and not case.data_script
    folders = [case.path.parent, Path()]
    if case.gen_data and case.data_script:
        _run_script(case, data_folder, seconds)
        folders.insert(0, data_folder)
    generator = np.random.default_rng(0)
    arrays: list[np.ndarray | None] = []
    for tensor in case.tensors:
        if tensor.value is not None:
            arrays.append(np.array(tensor.value, DTYPES[tensor.dtype]))
        elif tensor.is_output and (random or not tensor.data_file):
            arrays.append(None)
        elif random:
            arrays.append(_random(tensor, generator))
        else:
            arrays.append(
                _read(tensor, find(tensor.data_file or f"{tensor.name}.bin", folders, tensor.where))
            )
    return arrays


def find(written: str, folders: Sequence[Path], where: str) -> Path:
    """A case that was copied from another machine still works if its files lie beside it."""
    for folder in folders:
        if (folder / written).exists():
            return (folder / written).resolve()
    for folder in folders:
        for moved in (folder / written.replace("\\", "/"), folder / PureWindowsPath(written).name):
            if moved.is_file():
                events.warn(f"{where}: {written} does not exist; using {moved}.")
                return moved.resolve()
    raise UserError(f"{where}: {written} does not exist, beside the case or in the working directory.")


def _run_script(case: Case, data_folder: Path, seconds: float) -> None:
    script = find(case.data_script, [case.path.parent, Path()], f"{case.path}: data_script")
    data_folder.mkdir()
    ending = run_limited(
        [sys.executable, "-B", script, case.path.resolve(), data_folder], data_folder, seconds
    )
    if ending.status != 0:
        problem = f"ran for over {seconds:g} s" if ending.status is None else "failed"
        raise UserError(
            "\n".join([f"The data_script {script} {problem}.", *ending.output.splitlines()[-10:]])
        )


def _read(tensor: CaseTensor, path: Path) -> np.ndarray:
    if not path.is_file():
        raise UserError(f"{tensor.where}: {path} is not a file.")
    if (size := path.stat().st_size) != tensor.size:
        raise UserError(
            f"{tensor.where}: {path} has {size:,} bytes, but {tensor.dtype} {list(tensor.shape)} "
            f"takes {tensor.size:,}."
        )
    return np.fromfile(path, DTYPES[tensor.dtype]).reshape(tensor.shape)


def _random(tensor: CaseTensor, generator: np.random.Generator) -> np.ndarray:
    if "float" in tensor.dtype:
        return np.asarray(generator.uniform(-1, 1, tensor.shape)).astype(DTYPES[tensor.dtype])
    return np.asarray(
        generator.integers(2 if tensor.dtype == "bool" else 10, size=tensor.shape, dtype=tensor.dtype)
    )
