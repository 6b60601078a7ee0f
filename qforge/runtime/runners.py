"""Opening the model of `qforge run`, whichever kind it is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from qforge.config.inputs import TensorSettings, parse_input_shapes
from qforge.config.schema import PrecisionAnalysisMode
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import DQ, Q, Sample, TensorSpec, input_specs, name_of, shape_of
from qforge.frontend.interface import fix_input_shapes
from qforge.frontend.loading import read_model
from qforge.frontend.reference import RUNTIME_ERRORS, ReferenceSession
from qforge.runtime.executable import Executable
from qforge.runtime.program_file import SIGNATURE, blaming_file, load_executable
from qforge.runtime.simulator import run_with_processors

CompileQdq = Callable[[Path, dict[str, tuple[int, ...]]], Executable]
"""Compiles a Q/DQ model with these input shapes."""


@dataclass(frozen=True)
class Runner:
    inputs: list[TensorSpec]
    outputs: list[str]
    layers: list[str]
    """The inner tensors that `run` gives beside the outputs."""
    run: Callable[[Sequence[Sample]], list[Sample]]
    batch: int = 1
    """How many samples a file holds unless the user says otherwise."""


def open_model(
    path: Path,
    per_layer: bool,
    mode: str,
    group: int,
    config: TensorSettings | None,
    compile_qdq: CompileQdq | None,
) -> Runner:
    if _is_program(path):
        if config is not None:
            events.warn("--config is not used: a compiled model has its shapes and processors built in.")
        runner = _simulated(load_executable(path), group, per_layer)
        return replace(runner, run=blaming_file(path)(runner.run))

    if group:
        raise UserError(f"--group_index {group}: only a compiled model has groups of shapes.")
    model = read_model(path)
    if config is not None and (config.input_processors or config.output_processors):
        events.warn("The config's processors are not applied: only a compiled model has processors.")
    _fix_shapes(model.graph, parse_input_shapes(config.input_shapes) if config else {})
    if mode == PrecisionAnalysisMode.NPUBackend:
        if all(node.op_type != DQ for node in model.graph):
            events.warn(f"--mode NPUBackend has no effect: {path} is a float model.")
        elif compile_qdq is None:
            raise UserError(f"--mode NPUBackend needs {path} compiled. Run the build's compiled.qfx instead.")
        else:
            shapes = {name_of(value): shape_of(value) for value in model.graph.inputs if shape_of(value)}
            return _simulated(compile_qdq(path, shapes), group, per_layer)
    return _in_onnx_runtime(path, model, per_layer)


def _is_program(path: Path) -> bool:
    """Goes by the name as well as the signature, so that a damaged program is reported as one."""
    if path.suffix.lower() == ".qfx":
        return True
    try:
        with path.open("rb") as file:
            return file.read(len(SIGNATURE)) == SIGNATURE
    except OSError:
        return False  # the ONNX reader says what is wrong


def _simulated(executable: Executable, number: int, per_layer: bool) -> Runner:
    if number >= len(executable.groups):
        raise UserError(
            f"--group_index {number}: the model's groups of shapes are {list(range(len(executable.groups)))}."
        )
    group = executable.groups[number]
    program = group.program
    inputs, outputs = [port.outer for port in program.inputs], [port.outer.name for port in program.outputs]
    ends = {*outputs, *(spec.name for spec in inputs)}
    layers = [name for name in program.layer_outputs if per_layer and name not in ends]

    def run(samples: Sequence[Sample]) -> list[Sample]:
        """The layers come from the integer graph, since the instructions hold many only in tiles."""
        inner = [run_with_processors(program, sample, layers) if layers else {} for sample in samples]
        return [kept | results for kept, results in zip(inner, group.run(samples), strict=True)]

    return Runner(inputs, outputs, layers, run, group.largest_batch)


def _fix_shapes(graph: ir.Graph, shapes: dict[str, tuple[int, ...]]) -> None:
    """An open batch size becomes 1."""
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    for value in graph.inputs:
        if value.shape and not (isinstance(value.shape[0], int) and value.shape[0] >= 0):
            value.shape = ir.Shape([1, *value.shape[1:]])
    try:
        fix_input_shapes(graph, shapes)
    except UserError as error:
        raise UserError(
            f"{error} (`qforge run` reads input_shapes from the file given with --config.)"
        ) from None


def _in_onnx_runtime(path: Path, model: ir.Model, per_layer: bool) -> Runner:
    outputs = list(dict.fromkeys(name_of(value) for value in model.graph.outputs))
    layers = [name for name in _layer_outputs(model.graph) if name not in outputs] if per_layer else []
    try:
        session = ReferenceSession(model, [*outputs, *layers])
    except RUNTIME_ERRORS as error:
        raise UserError(f"ONNX Runtime cannot load {path}: {error}") from None

    def run(samples: Sequence[Sample]) -> list[Sample]:
        try:
            return list(map(session.run, samples))
        except RUNTIME_ERRORS as error:
            raise UserError(f"ONNX Runtime cannot run {path} on this input: {error}") from None

    return Runner(input_specs(model), outputs, layers, run)


def _layer_outputs(graph: ir.Graph) -> list[str]:
    """The tensors that depend on an input. Of a Q/DQ pair, only the rounded value that comes out of it."""
    computed = dict.fromkeys(graph.inputs)
    for node in graph:
        if any(value in computed for value in node.inputs):
            computed |= dict.fromkeys(value for value in node.outputs if value.name)
    return [
        name_of(value)
        for value in computed
        if (producer := value.producer())
        and producer.op_type != Q
        and {reader.op_type for reader in value.consumers()} != {Q}
    ]
