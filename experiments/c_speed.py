"""The generated C against ONNX Runtime's int8 kernels, on one thread, in CPU time.

    python -m qforge input=resnet18.onnx calibration.dataset=images.tar output_dir=out
    python experiments/c_speed.py out

The two take turns, so that a change in the machine's load meets both.
"""

import argparse
import ctypes
import os
import resource
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from qforge.core.graph import TensorSpec
from qforge.runtime.program import Program
from qforge.runtime.program_file import load_executable
from qforge.runtime.simulator import run_with_processors
from qforge.targets.generic.c import write_c

Run = Callable[[], object]


def random_array(spec: TensorSpec) -> np.ndarray:
    rng = np.random.default_rng(0)
    if spec.dtype.kind == "f":
        return rng.normal(size=spec.shape).astype(spec.dtype)
    return rng.integers(0, 128 if spec.dtype.itemsize == 1 else 2, spec.shape).astype(spec.dtype)


def as_struct(specs: list[TensorSpec]) -> np.ndarray:
    return np.zeros((), np.dtype([(spec.name, spec.dtype, spec.shape) for spec in specs], align=True))


def in_c(program: Program, feeds: dict[str, np.ndarray], flags: list[str], folder: Path) -> Run:
    """Compiles the program, and checks its outputs against the simulator's."""
    started = time.process_time()
    write_c(program, folder)
    print(f"Generating: {time.process_time() - started:.1f} s")
    compiler, library = os.environ.get("CC", "cc"), folder / "model.so"
    subprocess.run(
        [compiler, *flags, "-shared", "-fPIC", *folder.glob("model*.c"), "-lm", "-o", library], check=True
    )
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"Compiling with {compiler} {' '.join(flags)}: {used.ru_utime + used.ru_stime:.1f} s")

    model = ctypes.CDLL(str(library))
    inputs, outputs = (as_struct([p.outer for p in ports]) for ports in (program.inputs, program.outputs))
    for name, array in feeds.items():
        inputs[name] = array

    def run() -> object:
        return model.model_run(*(ctypes.c_void_p(struct.ctypes.data) for struct in (inputs, outputs)))

    expected = run_with_processors(program, feeds)
    if run() or any(outputs[name].tobytes() != array.tobytes() for name, array in expected.items()):
        raise SystemExit("The C code and the simulator differ.")
    arena, weights = (
        ctypes.c_size_t.in_dll(model, f"model_{part}_size").value for part in ("arena", "weight")
    )
    print(f"Same bytes as the simulator. Arena {arena / 1e6:.2f} MB, weights {weights / 1e6:.2f} MB")
    return run


def in_onnx_runtime(path: Path, feeds: dict[str, np.ndarray], folder: Path) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    # A layer that it leaves in float would flatter us.
    counts = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    print(f"ONNX Runtime {onnxruntime.__version__} runs {dict(counts)}")
    return lambda: session.run(None, feeds)


def milliseconds(run: Run) -> float:
    started = time.process_time()
    run()
    return 1000 * (time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("build", type=Path, help="the output_dir of a build")
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--flags", default="-O3 -march=native")
    arguments = parser.parse_args()

    program = load_executable(arguments.build / "compiled.qfx").groups[0].program
    feeds = {port.outer.name: random_array(port.outer) for port in program.inputs}
    processed = {port.spec.name: port.process(feeds[port.outer.name]) for port in program.inputs}
    with tempfile.TemporaryDirectory() as folder:
        ours = in_c(program, feeds, arguments.flags.split(), Path(folder))
        theirs = in_onnx_runtime(arguments.build / "quant/model.qdq.onnx", processed, Path(folder))
        times = [(milliseconds(ours), milliseconds(theirs)) for _ in range(arguments.runs)]
    c, peer = map(statistics.median, zip(*times, strict=True))
    print(f"Median of {arguments.runs}: C {c:.1f} ms, ONNX Runtime {peer:.1f} ms, ratio {c / peer:.2f}")


if __name__ == "__main__":
    main()
