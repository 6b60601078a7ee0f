"""Compiling a kernel against the CPU stand-in, and running it in a child process."""

import ctypes
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qforge.core import events
from qforge.core.errors import CheckFailed, UserError
from qforge.targets.ascend.operators import vocabulary
from qforge.targets.ascend.operators.case import DTYPES, Case, Parameter
from qforge.targets.ascend.operators.child_process import run_limited
from qforge.targets.ascend.operators.rendering import cpp_literal, render
from qforge.targets.ascend.operators.sources import Sources
from qforge.targets.ascend.operators.vocabulary import ARCHITECTURES

INCLUDE_FOLDER = Path(__file__).with_name("include")
USUAL_BLOCKS = 8
_COMPILE_SECONDS = 300
_CPP_TYPES = {"bool": "bool", "float16": "half", "float32": "float", "float64": "double"}


@dataclass
class _Slot:
    """A piece of global memory. The two entries of an in-place tensor share one."""

    name: str
    size: int
    is_output: bool = False


def cpp_type(dtype: str) -> str:
    return _CPP_TYPES.get(dtype, f"{dtype}_t")


class Launch:
    """A case's kernel, compiled in `folder`. `blocks` beats what the case and the code say."""

    def __init__(self, case: Case, sources: Sources, folder: Path, chip: str, blocks: int | None) -> None:
        self._case, self._folder = case, folder
        self._slots, self._slot_of = _assign_slots(case)
        forced = blocks or case.blocks
        self._blocks = forced or sources.stated_blocks() or USUAL_BLOCKS
        self._blocks_are_a_guess = not forced and not sources.host
        if case.attributes and not sources.host:
            events.warn(f"{case.path}: attrs are not used, as there is no op_host/ with a tiling function.")
        (folder / "main.cpp").write_bytes(os.fsencode(self._main(sources, bool(forced))))
        _compile(sources, folder, chip)

    def run(self, arrays: Sequence[np.ndarray | None], seconds: float) -> tuple[dict[int, np.ndarray], int]:
        """The outputs, by their place among the case's tensors, and the number of blocks that ran."""
        tensors = self._case.tensors
        for tensor, slot, array in zip(tensors, self._slot_of, arrays, strict=True):
            if array is not None and not tensor.is_output:
                (self._folder / f"{slot}.in").write_bytes(array.tobytes())
        for verdict in ("fault", "misfit", "blocks"):
            (self._folder / verdict).unlink(missing_ok=True)
        ending = run_limited([self._folder / "kernel", str(int(seconds) + 10)], self._folder, seconds)
        if ending.output:
            events.note(ending.output)
        self._raise_failure(ending.status, seconds)
        outputs = {
            index: np.fromfile(self._folder / f"{slot}.out", DTYPES[tensor.dtype]).reshape(tensor.shape)
            for index, (tensor, slot) in enumerate(zip(tensors, self._slot_of, strict=True))
            if tensor.is_output
        }
        return outputs, int.from_bytes((self._folder / "blocks").read_bytes(), sys.byteorder)

    def _raise_failure(self, status: int | None, seconds: float) -> None:
        if (misfit := self._folder / "misfit").exists():
            raise UserError(f"{self._case.path}: {misfit.read_text(errors='replace')}.")
        if (fault := self._folder / "fault").exists():
            message = fault.read_text(errors="replace") + "."
            if self._blocks_are_a_guess and "overflow in block" in message and "in block 0" not in message:
                message += f" The kernel was taken to have {self._blocks} blocks; --block_num changes that."
            raise CheckFailed(message)
        if status is None:
            raise CheckFailed(f"The kernel was stopped after {seconds:g} s; --timeout gives it longer.")
        if status < 0:
            raise CheckFailed(f"The kernel crashed: {signal.strsignal(-status)}.")
        if status or not (self._folder / "blocks").exists():
            raise CheckFailed(f"The kernel ended the process itself, with status {status}.")

    def _main(self, sources: Sources, blocks_are_forced: bool) -> str:
        case, slots = self._case, iter(self._slot_of)
        arguments, host_tensors = [], []
        inputs = {tensor.name for tensor in case.tensors if not tensor.is_output}
        for index, parameter in enumerate(case.parameters):
            own = [next(slots) for _ in parameter.tensors]
            arguments.append(_argument(parameter, own, parameter.is_output and parameter.name in inputs))
            side = "outputs" if parameter.is_output else "inputs"
            host_tensors += [(side, index, *pair) for pair in zip(parameter.tensors, own, strict=True)]
        return render(
            "main.cpp",
            sources=sources.kernels,
            host=sources.host,
            kernel_name=case.kernel_name,
            name_is_taken=_is_in_c_library(case.kernel_name),
            dtype_macros={
                each.name.upper(): cpp_type(each.dtype)
                for each in case.parameters
                if each.dtype and vocabulary.is_identifier(each.name)
            },
            formats=vocabulary.FORMATS.values(),
            slots=self._slots,
            arguments=arguments,
            spare=2 if case.fixed_order else 0,
            host_tensors=host_tensors,
            attributes=case.attributes,
            attribute_types={"int": "int64_t", "float": "float", "bool": "bool", "string": "char"},
            ge_type=vocabulary.ge_type,
            blocks=self._blocks,
            blocks_are_forced=blocks_are_forced,
            blocks_are_a_guess=self._blocks_are_a_guess,
        )


def _assign_slots(case: Case) -> tuple[list[_Slot], list[int]]:
    """The slots, and which one each of the case's tensors has."""
    tensors = list(enumerate(case.tensors))
    slots = [_Slot(tensor.name, tensor.size) for _, tensor in tensors if not tensor.is_output]
    slot_of = dict(zip((index for index, t in tensors if not t.is_output), range(len(slots)), strict=True))
    inputs = slots.copy()
    for index, tensor in tensors:
        if tensor.is_output:
            twins = (at for at, slot in enumerate(inputs) if slot.name == tensor.name and not slot.is_output)
            slot_of[index] = next(twins, len(slots))
            if slot_of[index] == len(slots):
                slots.append(_Slot(tensor.name, tensor.size))
            slots[slot_of[index]].is_output = True
    return slots, [slot_of[index] for index, _ in tensors]


def _argument(parameter: Parameter, slots: list[int], in_place: bool) -> str:
    """A `standin::Argument`."""
    name, kind = cpp_literal(parameter.name), "SECOND_NAME" if in_place else "TENSOR"
    if not slots:
        rest = "nullptr"
    elif parameter.is_list:
        header = [n for t in parameter.tensors for n in (len(t.shape) | len(slots) << 32, *t.shape)]
        addresses = ", ".join(f"slot_{slot}_" for slot in slots)
        rest = (
            f"standin::tensor_list({name}, {cpp_literal([8 * (1 + len(header)), *header])}, {{{addresses}}})"
        )
    else:
        tensor = parameter.tensors[0]
        rest = f"slot_{slots[0]}_, {tensor.size}"
        if tensor.value is not None:
            kind = "SCALAR"
            rest += f", {tensor.value}.0L" if isinstance(tensor.value, int) else f", {tensor.value!r}"
    return f"{{standin::Argument::{kind}, {name}, {rest}}}"


def _is_in_c_library(name: str) -> bool:
    """A kernel may be called `abs` or `exp` on the chip, but here it would clash."""
    return hasattr(ctypes.CDLL(None), name)


def _compile(sources: Sources, folder: Path, chip: str) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise UserError(
            f"The C++ compiler {compiler[0]!r} was not found. Install g++ or clang++, or set CXX."
        )
    command = [
        *compiler,
        *("-std=c++17", "-O0", "-w", "-fwrapv", "-ffp-contract=off", "-pipe"),
        f"-D__NPU_ARCH__={ARCHITECTURES[chip]}",
        *(f"-I{include}" for include in (INCLUDE_FOLDER, *sources.includes)),
        *("main.cpp", "-o", "kernel"),
    ]
    ending = run_limited(command, folder, _COMPILE_SECONDS)
    if ending.status != 0:
        lines = ending.output.splitlines() or [f"The compiler said nothing in {_COMPILE_SECONDS} s."]
        errors = [
            line for line in lines if "error" in line or "undefined" in line or "required from here" in line
        ]
        heading = f"{sources.kernels[0]} does not compile against the CPU stand-in (a subset of Ascend C):"
        raise UserError("\n".join([heading, *(errors or lines)[:10]]))
