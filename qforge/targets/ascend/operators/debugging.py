"""Running a debug case on the CPU stand-in and judging its outputs."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qforge.core import events
from qforge.core.errors import CheckFailed
from qforge.core.files import file_stems
from qforge.core.marks import mark, refuse_replacing
from qforge.core.messages import counted
from qforge.targets.ascend.operators.case_data import case_arrays
from qforge.targets.ascend.operators.comparison import Comparison, compare
from qforge.targets.ascend.operators.launching import Launch
from qforge.targets.ascend.operators.loading import load_case
from qforge.targets.ascend.operators.rendering import write_files
from qforge.targets.ascend.operators.sources import find_sources
from qforge.targets.ascend.operators.vocabulary import DEFAULT_CHIP, chip_family


@dataclass(frozen=True)
class DebugOptions:
    output_dir: Path | None = None
    """Gets each output as `<name>.actual.bin`, and inputs that were generated as `<name>.generated.bin`."""
    project: Path | None = None
    chip: str = DEFAULT_CHIP
    block_num: int | None = None
    timeout: float = 60
    rtol: float | None = None
    atol: float | None = None


def debug_case(path: Path, options: DebugOptions | None = None) -> list[Comparison]:
    """Runs the user's code. Raises CheckFailed for a fault in the kernel or a mismatch."""
    options = options or DebugOptions()
    case, chip = load_case(path), chip_family(options.chip)
    sources = find_sources(case, options.project)
    with tempfile.TemporaryDirectory(prefix="qforge-op-") as scratch:
        arrays = case_arrays(case, Path(scratch) / "data", options.timeout)
        launch = Launch(case, sources, Path(scratch), chip, options.block_num)
        outputs, blocks = launch.run(arrays, options.timeout)
    events.note(f"Ran {case.kernel_name} in {counted(blocks, 'block')} on the CPU stand-in for {chip}.")
    tensors = case.tensors
    if options.output_dir:
        generated = {
            index: array
            for index, array in enumerate(arrays)
            if case.gen_data and array is not None and not tensors[index].is_output
        }
        files = _named([tensors[i].name for i in outputs], outputs.values(), "actual")
        files |= _named([tensors[i].name for i in generated], generated.values(), "generated")
        refuse_replacing(options.output_dir / name for name in files)
        write_files(options.output_dir, files)
        for name in files:
            mark(options.output_dir / name)
    comparisons = []
    for index, actual in outputs.items():
        if (golden := arrays[index]) is None:
            events.note(f"{tensors[index].name}: not compared, as it has no golden data")
        else:
            comparisons.append(compare(tensors[index].name, actual, golden, options.rtol, options.atol))
            events.note(str(comparisons[-1]))
    if failed := [comparison.name for comparison in comparisons if comparison.mismatches]:
        raise CheckFailed(f"{path}: mismatch with the golden data in {', '.join(failed)}.")
    return comparisons


def _named(names: list[str], arrays: Iterable[np.ndarray], label: str) -> dict[str, bytes]:
    """The tensors of a list may all have one name."""
    unique = [name if names.count(name) == 1 else f"{name}.{at}" for at, name in enumerate(names)]
    stems = file_stems(unique)
    return {f"{stems[name]}.{label}.bin": array.tobytes() for name, array in zip(unique, arrays, strict=True)}
