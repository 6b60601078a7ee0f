"""Compiles a kernel with the LLVM that llvmlite's wheel holds, and runs it on torch's own threads.

A kernel takes some tens of milliseconds to compile, so none is kept on disk.
"""

import ctypes
import struct
import threading
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from qforge.engine.compiled.language import FLOAT, INDEX, Array, Code, Number

_POINTER = ir.PointerType()
_ELEMENTS = {
    torch.float32: FLOAT,
    torch.float64: ir.DoubleType(),
    **{
        dtype: ir.IntType(8 * dtype.itemsize) for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)
    },
}
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_HEADER = 2  # words before the arguments: the number of parts, and the next part to take
_compiling = threading.Lock()

# Threads of our own would compete with OpenMP's, which spin between torch's operators.
_on_all_threads = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


class Kernel:
    """Decorates a function of a `Code`, CPU tensors and numbers. Call it with the number of parallel parts.

    It is compiled once for each combination of types and ranks. A tensor that it writes must share no memory
    with another argument.
    """

    def __init__(self, write: Callable[..., None]) -> None:
        self._write = write
        self._compiled: dict[tuple[object, ...], tuple[Any, object]] = {}

    def __call__(self, parts: int, *arguments: Tensor | float) -> None:
        kinds: list[object] = []
        words: list[float] = [parts, 0]
        for argument in arguments:
            if isinstance(argument, Tensor):
                kinds.append((argument.dtype, argument.ndim, argument.stride(-1) == 1))
                words += (argument.data_ptr(), *argument.shape, *argument.stride())
            else:
                kinds.append(isinstance(argument, int))
                words.append(argument)
        if (key := tuple(kinds)) not in self._compiled:
            with _compiling:
                self._compiled.setdefault(key, _machine_code(self._module(kinds)))
        entry, _ = self._compiled[key]
        layout = "".join("q" if isinstance(word, int) else "d" for word in words)
        block = ctypes.create_string_buffer(struct.pack(layout, *words))
        if parts > 1 and _on_all_threads:
            _on_all_threads(entry, block, torch.get_num_threads(), 0)
        else:
            entry(block)

    def _module(self, kinds: list[Any]) -> ir.Module:
        types: list[ir.Type] = []
        for kind in kinds:
            types += (
                [_POINTER, *[INDEX] * 2 * kind[1]] if isinstance(kind, tuple) else [INDEX if kind else FLOAT]
            )
        module = ir.Module()
        body = ir.Function(module, ir.FunctionType(ir.VoidType(), [INDEX, *types]), "body")
        body.attributes.add("noinline")
        builder, given = ir.IRBuilder(body.append_basic_block()), iter(body.args[1:])

        def stand_in(kind: Any) -> Array | Number:
            if not isinstance(kind, tuple):
                return Number(builder, next(given))
            (dtype, rank, is_dense), pointer = kind, next(given)
            pointer.add_attribute("noalias")
            shape, strides = ([Number(builder, next(given)) for _ in range(rank)] for _ in range(2))
            return Array(
                builder, pointer, _ELEMENTS[dtype], shape, [*strides[:-1], 1] if is_dense else strides
            )

        self._write(Code(builder, body.args[0]), *map(stand_in, kinds))
        builder.ret_void()
        _add_entry(body)
        return module


def _add_entry(body: ir.Function) -> None:
    """What each thread runs: it unpacks the arguments, and takes parts until none is left."""
    entry = ir.Function(body.module, ir.FunctionType(ir.VoidType(), [_POINTER]), "entry")
    start, test, work, end = (entry.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(start)

    def word(number: int) -> ir.Value:
        return builder.gep(entry.args[0], [INDEX(number)], source_etype=INDEX)

    def argument(number: int, kind: ir.Type) -> ir.Value:
        if kind == FLOAT:
            return builder.fptrunc(builder.load(word(number), typ=ir.DoubleType()), FLOAT)
        return builder.load(word(number), typ=kind)

    arguments = [argument(number, each.type) for number, each in enumerate(body.args[1:], _HEADER)]
    builder.branch(test)
    builder.position_at_end(test)
    part = builder.atomic_rmw("add", word(1), INDEX(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", part, argument(0, INDEX)), work, end)
    builder.position_at_end(work)
    builder.call(body, [part, *arguments])
    builder.branch(test)
    builder.position_at_end(end)
    builder.ret_void()


def _machine_code(module: ir.Module) -> tuple[Any, object]:
    """The entry point, and what owns its memory."""
    from llvmlite import binding as llvm  # a large library, which a small model never needs

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
    )
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization, tuning.loop_unrolling = True, False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    engine = llvm.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return _ENTRY(engine.get_function_address("entry")), engine
