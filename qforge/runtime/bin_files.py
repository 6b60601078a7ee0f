"""`qforge run`: a model on folders of raw tensors, laid out and named as for `pulsar2 run`."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from qforge.config.inputs import TensorSettings
from qforge.config.schema import PrecisionAnalysisMode
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.files import file_stems, read_limited, replacing, text_of
from qforge.core.graph import Sample, TensorSpec
from qforge.core.marks import mark, refuse_replacing
from qforge.runtime.runners import CompileQdq, Runner, open_model

_LARGEST_LIST = 64 << 20
_LARGEST_RANDOM_INPUT = 4 << 30


def run_files(
    *,
    model: Path,
    output_dir: Path,
    input_dir: Path | None = None,
    list_file: Path | None = None,
    random_input: bool = False,
    batch_size: int | None = None,
    per_layer: bool = False,
    mode: str = PrecisionAnalysisMode.Reference,
    group_index: int = 0,
    target_hardware: str | None = None,
    config: TensorSettings | None = None,
    seed: int = 0,
    compile_qdq: CompileQdq | None = None,
) -> None:
    """Runs a float ONNX, Q/DQ ONNX or .qfx model. Every input file is checked before anything is written.

    NPUBackend mode on a Q/DQ model needs `compile_qdq`, since the runtime has no compiler of its own.
    """
    if input_dir is None and not random_input:
        raise UserError("Give --input_dir or --random_input.")
    if random_input and input_dir is not None:
        events.warn(f"--input_dir {input_dir} is not read, since the inputs are random.")
        input_dir = None
    if seed and not random_input:
        events.warn("--seed has no effect without --random_input.")
    if target_hardware:
        events.warn("--target_hardware has no effect: the simulated arithmetic is the same for every chip.")

    entries = _read_list(list_file, output_dir) if list_file else [Path()]
    runner = open_model(model, per_layer, mode, group_index, config, compile_qdq)
    runs = _runs_for(batch_size, runner.inputs) if batch_size else runner.batch
    for entry in entries:
        if input_dir is not None:
            _check_inputs(input_dir / entry, runner, runs, output_dir / entry)
        refuse_replacing(_results_in(output_dir / entry, runner, random_input))

    generator = np.random.default_rng(seed)
    with events.progress("Running", len(entries)) as advance:
        for entry in entries:
            try:
                if input_dir is None:
                    stacks = {spec.name: _random(spec, runs, generator) for spec in runner.inputs}
                else:
                    stacks = _read_inputs(input_dir / entry, runner.inputs, runs)
                results = runner.run([{n: stack[i, ...] for n, stack in stacks.items()} for i in range(runs)])
                _write_results(output_dir / entry, runner, results)
                if input_dir is None:
                    _write(output_dir / entry / "inputs", list(stacks), [stacks])
            except OSError as error:
                raise UserError(f"Cannot use {error.filename or output_dir}: {error.strerror}.") from None
            advance(1)
    events.note(f"The outputs are in {output_dir}.")


def _read_list(path: Path, output_dir: Path) -> list[Path]:
    content = read_limited(path, _LARGEST_LIST, "list")
    entries = []
    for number, line in enumerate(map(str.strip, text_of(content, path).splitlines()), start=1):
        if not line:
            continue
        if "\ufffd" in line:
            raise UserError(f"{path}, line {number}: {line!r} is not readable text. Save the file as UTF-8.")
        written = PureWindowsPath(line)  # knows both kinds of slash, and drives
        entry = Path(*written.parts)
        if written.anchor or ".." in written.parts or not _is_inside(output_dir / entry, output_dir):
            raise UserError(
                f"{path}, line {number}: {line!r} is not a subfolder of the input and output folders."
            )
        entries.append(entry)
    if not entries:
        raise UserError(f"The list {path} is empty. Each line names a subfolder of the input folder.")
    return list(dict.fromkeys(entries))


def _is_inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _runs_for(batch_size: int, inputs: Sequence[TensorSpec]) -> int:
    """How many feeds each set of files holds. Inputs whose first axes differ are one sample."""
    leading = {spec.shape[0] for spec in inputs if spec.shape}
    own = leading.pop() if len(leading) == 1 else 1
    if batch_size < 0 or batch_size % own:
        raise UserError(f"--batch_size {batch_size} is not a multiple of the model's own batch size, {own}.")
    return batch_size // own


def _paths(folder: Path, names: Sequence[str]) -> dict[str, Path]:
    return {name: folder / f"{stem}.bin" for name, stem in file_stems(names).items()}


def _results_in(folder: Path, runner: Runner, with_inputs: bool) -> Iterator[Path]:
    yield from _paths(folder, runner.outputs).values()
    if runner.layers:
        yield from (folder / "layers" / "index.json", *_paths(folder / "layers", runner.layers).values())
    if with_inputs:
        yield from _paths(folder / "inputs", [spec.name for spec in runner.inputs]).values()


def _bytes_of(spec: TensorSpec, runs: int) -> int:
    return runs * math.prod(spec.shape) * spec.dtype.itemsize


def _check_inputs(folder: Path, runner: Runner, runs: int, output_folder: Path) -> None:
    paths = _paths(folder, [spec.name for spec in runner.inputs])
    outputs = {path.resolve() for path in _paths(output_folder, runner.outputs).values()}
    for spec in runner.inputs:
        path, needed = paths[spec.name], _bytes_of(spec, runs)
        what = f"{f'{runs} times ' * (runs > 1)}{spec.dtype} {list(spec.shape)}"
        try:
            size = path.stat().st_size
        except OSError as error:
            raise UserError(
                f"The input {spec.name!r} ({what}) is read from {path}: {error.strerror}."
            ) from None
        if size != needed:
            raise UserError(f"{path} has {size} bytes, but the input {spec.name!r} takes {needed}: {what}.")
        if path.resolve() in outputs:
            raise UserError(f"An output would overwrite the input {path}. Choose another --output_dir.")


def _read_inputs(folder: Path, specs: Sequence[TensorSpec], runs: int) -> Sample:
    """Each input's tensors for all the runs, stacked."""
    paths, stacks = _paths(folder, [spec.name for spec in specs]), {}
    for spec in specs:
        stored = np.fromfile(paths[spec.name], np.uint8 if spec.dtype == bool else spec.dtype)
        stacks[spec.name] = stored.astype(spec.dtype, copy=False).reshape(runs, *spec.shape)
        if spec.dtype.kind == "f" and np.isnan(stored).any():
            events.warn(f"{paths[spec.name]} holds NaN. Is it really {spec.dtype}?")
    return stacks


def _random(spec: TensorSpec, runs: int, generator: np.random.Generator) -> np.ndarray:
    if _bytes_of(spec, runs) > _LARGEST_RANDOM_INPUT:
        raise UserError(f"The random input {spec.name!r} would be over 4 GiB. Lower --batch_size.")
    shape = (runs, *spec.shape)
    if spec.dtype.kind not in "biu":
        return generator.standard_normal(shape, np.float32).astype(spec.dtype)
    if spec.dtype.kind == "b" or spec.dtype.itemsize > 2:  # wide integers are indices or masks
        return generator.integers(0, 2, shape, spec.dtype)
    limits = np.iinfo(spec.dtype)
    return generator.integers(limits.min, limits.max, shape, spec.dtype, endpoint=True)


def _write_results(folder: Path, runner: Runner, results: Sequence[Sample]) -> None:
    first = results[0]
    for name in runner.outputs:
        if not _is_numeric(first[name]):
            raise UserError(f"The output {name!r} is not a tensor of numbers, so it has no .bin form.")
    _write(folder, runner.outputs, results)
    if layers := [name for name in runner.layers if _is_numeric(first[name])]:
        index = {
            name: {"file": path.name, "dtype": first[name].dtype.name, "shape": first[name].shape}
            for name, path in _write(folder / "layers", layers, results).items()
        }
        with replacing(folder / "layers" / "index.json") as partial:
            partial.write_text(json.dumps(index, indent=1, ensure_ascii=False), encoding="utf-8")
            mark(partial)


def _is_numeric(result: object) -> bool:
    return isinstance(result, np.ndarray) and not result.dtype.hasobject


def _write(folder: Path, names: Sequence[str], results: Sequence[Sample]) -> dict[str, Path]:
    paths = _paths(folder, names)
    for name, path in paths.items():
        with replacing(path) as partial:
            with partial.open("wb") as file:
                file.writelines(result[name].tobytes() for result in results)
            mark(partial)
    return paths
