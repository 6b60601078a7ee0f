"""A program as dependency-free C99 that gives the simulator's bytes. See docs/reference/runtime.md.

The kernels are plain loops, in forms that compilers vectorise. Tensors and scratch memory share one arena by
their lifetimes, and constants are string literals, which compile quickly. A new ONNX op needs nothing here,
since it is lowered to the same primitives.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from qforge.config.schema import BuildConfig
from qforge.core import events
from qforge.core.files import file_stems, replacing
from qforge.core.next_step import NextStep
from qforge.lowering.primitives import Value
from qforge.runtime.program import Program
from qforge.targets.generic.c.dataflow import dataflow_of
from qforge.targets.generic.c.formulas import fuse
from qforge.targets.generic.c.kernels import write_step
from qforge.targets.generic.c.memory import ALIGNMENT, Memory
from qforge.targets.generic.c.syntax import identifiers, symbol_prefix
from qforge.targets.generic.c.templates import stream
from qforge.targets.handoff import save_cpu_part

__all__ = ["source_names", "wants_c", "write_c", "write_c_if_asked"]


@dataclass(frozen=True)
class _Field:
    """An input or output, as a member of its struct."""

    name: str
    identifier: str
    file: str
    value: Value


@dataclass(frozen=True)
class _Call:
    function: str
    arguments: list[str]
    node: str
    can_fail: bool


def wants_c(config: BuildConfig) -> bool:
    """Where `compiler.emit_c` is not set, only the generic target gets C."""
    asked = config.compiler.emit_c
    return config.target_hardware.upper() == "GENERIC" if asked is None else asked


def source_names(name: str) -> dict[str, str]:
    """The file that each template becomes."""
    templates = ("model.h", "model.c", "model_math.h", "model_weights.h", "model_weights.c", "main.c")
    return {template: template.replace("model", symbol_prefix(name)) for template in templates}


def write_c_if_asked(program: Program, config: BuildConfig, folder: Path) -> list[NextStep]:
    compiler, target = config.compiler, config.target_hardware.upper()
    if not wants_c(config):
        return []
    extra_shapes = any(processor.src_extra_shapes for processor in config.input_processors)
    if extra_shapes or compiler.static_batch_sizes or compiler.max_dynamic_batch_size:
        shapes = {port.outer.name: list(port.outer.shape) for port in program.inputs}
        events.warn(f"The C code takes only the shapes {shapes}. Other shapes and batches are in the .qfx.")
    info = f"{config.model.name or Path(config.input).name} for {target}"
    write_c(program, folder, Path(config.output_name).stem, info)
    step = NextStep(
        "Compile the C source, and run it on a folder that holds a .bin file for each input.",
        "cc -O2 c/*.c -lm -o model && ./model inputs results",
    )
    return [step, *(save_cpu_part(program.host.model, folder) if program.host else [])]


def write_c(program: Program, folder: Path, name: str = "model", model_info: str = "") -> None:
    """Writes the model and a `main.c` into `folder`. Its files and symbols start with `name`."""
    prefix, flow = symbol_prefix(name), dataflow_of(program)
    inputs = _fields(flow.inputs, "in_", file_stems(flow.inputs))
    # Outputs that only the host part gives keep their claim on a file name, as in `qforge run`.
    output_stems = file_stems([*(port.outer.name for port in program.outputs), *flow.outputs])
    outputs = _fields(flow.outputs, "out_", output_stems)

    formulas = fuse(flow.ops, set(flow.outputs.values()))
    steps = [write_step(each) for each in formulas if each.result.kind != "view" and each.result.size]
    fields = {each.value: f"input->{each.identifier}" for each in inputs}
    fields |= {each.value: f"output->{each.identifier}" for each in outputs}
    memory = Memory(steps, fields, f"{prefix}_weights")

    names: dict[str, str] = {}  # layers of the same form share a function
    definitions, calls = {}, []
    for step in steps:
        function = names.setdefault(step.definition(""), f"step{len(names)}")
        definitions[function] = step.definition(function)
        calls.append(_Call(function, memory.arguments(step), flow.nodes.get(step.result, ""), step.can_fail))

    model = {
        "prefix": prefix,
        "version": f"qforge {version('qforge')}",
        "model_info": model_info,
        "inputs": inputs,
        "preprocessing": {port.outer.name: port.built_in for port in program.inputs},
        "outputs": outputs,
        "memory": memory,
        "alignment": ALIGNMENT,
        "helpers": dict.fromkeys(helper for step in steps for helper in step.helpers),
        "definitions": definitions.values(),
        "calls": calls,
    }
    for template, file_name in source_names(name).items():
        with (
            replacing(folder / file_name) as partial,
            partial.open("w", encoding="ascii", newline="\n") as file,
        ):
            file.writelines(stream(template, **model))


def _fields(values: Mapping[str, Value], prefix: str, stems: Mapping[str, str]) -> list[_Field]:
    members = identifiers(values, prefix)
    return [_Field(name, members[name], f"{stems[name]}.bin", value) for name, value in values.items()]
