"""Compiles programs as C and compares them with the simulator. Many share one compile."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from qforge.core.files import file_stems
from qforge.core.graph import TensorSpec
from qforge.runtime.program import Op, Port, Program, Tensor
from qforge.runtime.simulator import run_with_processors
from qforge.targets.generic.c import write_c

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
SANITIZED = [*STRICT, "-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
# Without -std=c99, GCC fuses multiplications and additions unless the source forbids it.
FASTEST = ["-Wall", "-Wextra", "-Werror", "-O3", "-march=native"]


def compile_c(sources, executable, flags=STRICT, compiler="cc"):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    command = [compiler, *flags, *sorted(sources), "-lm", "-o", executable]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert not (done.returncode or done.stderr), done.stderr[:3000]
    return executable


def executable_for(program, folder, flags=STRICT, **options):
    write_c(program, folder / "c", **options)
    return compile_c((folder / "c").glob("*.c"), folder / "model", flags)


def execute(*command):
    return subprocess.run(command, capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"})


def write_inputs(feed, folder):
    folder.mkdir(exist_ok=True)
    for name, stem in file_stems(feed).items():
        (folder / f"{stem}.bin").write_bytes(feed[name].tobytes())
    return folder


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_as_simulator(cases, folder, flags):
    """`cases` maps a name to a program and its feed."""
    program, feed = side_by_side(cases)
    done = execute(executable_for(program, folder, flags), write_inputs(feed, folder / "in"), folder / "out")
    assert not (done.returncode or done.stderr), done.stderr.decode()
    expected = run_with_processors(program, feed)
    stems, wrong = file_stems(port.outer.name for port in program.outputs), {}
    for name, array in expected.items():
        actual = np.fromfile(folder / "out" / f"{stems[name]}.bin", array.dtype).reshape(array.shape)
        bits = f"u{array.itemsize}"
        # Hardware and compilers do not agree on the sign and payload of a NaN.
        differs = (actual.view(bits) != array.view(bits)) & ((actual == actual) | (array == array))
        if differs.any():
            wrong[name] = f"at {np.argwhere(differs)[0]}, {actual[differs][:3]} is not {array[differs][:3]}"
    assert expected
    assert not wrong, "\n".join(f"{name}: {how}" for name, how in wrong.items())


def side_by_side(cases):
    whole, feeds = Program([], [], {}, {}, [], []), {}
    for case, (program, feed) in cases.items():

        def own(name, case=case):
            return f"{case}/{name}"

        def port(port):
            chain = port.chain and replace(port.chain, outer=replace(port.outer, name=own(port.outer.name)))
            return Port(replace(port.spec, name=own(port.spec.name)), own(port.tensor), chain)

        whole.inputs.extend(map(port, program.inputs))
        whole.outputs.extend(map(port, program.outputs))
        whole.tensors.update({own(name): tensor for name, tensor in program.tensors.items()})
        whole.constants.update({own(name): data for name, data in program.constants.items()})
        whole.ops.extend(
            replace(op, inputs=tuple(map(own, op.inputs)), output=own(op.output), node=own(op.node))
            for op in program.ops
        )
        feeds |= {own(each.outer.name): feed[each.outer.name] for each in program.inputs}
    return whole, feeds


def one_op(kind, inputs, shape, dtype, constants=(), **attributes):
    """A program and its feed. The inputs at the positions in `constants` are stored in the program."""
    arrays = {f"x{index}": np.asarray(array) for index, array in enumerate(inputs)}
    stored = {f"x{index}": arrays[f"x{index}"] for index in constants}
    feed = {name: array for name, array in arrays.items() if name not in stored}
    tensors = {name: Tensor(array.shape, array.dtype) for name, array in arrays.items()}
    tensors["y"] = Tensor(tuple(shape), np.dtype(dtype))
    ports = {name: Port(TensorSpec(name, each.shape, each.dtype), name) for name, each in tensors.items()}
    op = Op(kind, tuple(arrays), "y", attributes, "node")
    return Program([ports[name] for name in feed], [ports["y"]], tensors, stored, [op], []), feed
