"""The back end's one entry: from a quantized model to a checked .qfx, its profile and its figures."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from qforge.config.inputs import TensorSettings, input_processor
from qforge.config.schema import CompilerConfig, ModelType
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import Sample, input_specs, on_cpu
from qforge.core.messages import blaming, counted
from qforge.core.next_step import NextStep
from qforge.core.plan import QuantPlan
from qforge.data.sample_dir import open_sample_dir
from qforge.lowering.batching import batched
from qforge.lowering.checking import check_variant
from qforge.lowering.hardware import Hardware
from qforge.lowering.integer_graph import lower
from qforge.lowering.profile import write_profile
from qforge.lowering.schedule import schedule
from qforge.lowering.settings import Settings, batch_limit, idle_settings, read_settings
from qforge.lowering.timeline import estimate_latency
from qforge.runtime.executable import Executable, ShapeGroup, Variant, with_batch
from qforge.runtime.instructions import Memory
from qforge.runtime.program import Program
from qforge.runtime.program_file import save_executable

LARGEST_BATCH = 1024

InputShapes = dict[str, tuple[int, ...]]
Reshaped = Callable[[InputShapes], tuple[ir.Model, QuantPlan]]
"""Gives the same quantized model at other input shapes."""


class BackEndSettings(TensorSettings, Protocol):
    compiler: CompilerConfig
    model_type: ModelType
    output_name: str


@dataclass(frozen=True)
class Compiled:
    executable: Executable
    hardware: Hardware
    metrics: dict[str, Any]
    """`latency_ms` and `program`, for metrics.json."""
    next_steps: list[NextStep]

    @property
    def program(self) -> Program:
        """The integer graph at the main shapes, for one sample."""
        return self.executable.groups[0].program


def check_compiler_settings(config: BackEndSettings, model: ir.Model) -> None:
    """Raises or warns about all in `compiler.*` that can be judged before quantizing."""
    compiler = config.compiler
    read_settings(compiler, model)
    if _extra_shapes(config, model):
        _require_source_model(config, "src_extra_shapes")
    if batch_limit(compiler) > LARGEST_BATCH:
        raise UserError(f"compiler: a batch of {batch_limit(compiler)} is over the limit, {LARGEST_BATCH}.")
    if batch_limit(compiler) > 1 and any(map(on_cpu, model.graph)):
        raise UserError(
            "compiler: a model with a part on the CPU cannot be batched. Cut that part off with "
            "output_names, or unset static_batch_sizes and max_dynamic_batch_size."
        )
    if batch_limit(compiler) > 1 and compiler.disable_ir_fix:
        _require_source_model(config, "compiler.disable_ir_fix")
    for sentence in idle_settings(compiler):
        events.warn(sentence)


def _extra_shapes(config: BackEndSettings, model: ir.Model) -> list[InputShapes]:
    """The shapes of groups 1, 2 and so on. An input that lists none keeps its main shape."""
    listed = {}
    for spec in input_specs(model):
        if shapes := [tuple(each.shape) for each in input_processor(config, spec.name).src_extra_shapes]:
            listed[spec.name] = shapes
        if wrong := next((shape for shape in shapes if len(shape) != len(spec.shape)), None):
            raise UserError(
                f"src_extra_shapes: {list(wrong)} is no shape for {spec.name!r}, which is {list(spec.shape)}."
            )
    if len(set(map(len, listed.values()))) > 1:
        counts = ", ".join(f"{name!r} has {len(shapes)}" for name, shapes in listed.items())
        raise UserError(f"src_extra_shapes: each input needs as many shapes as the others, but {counts}.")
    return [dict(zip(listed, shapes, strict=True)) for shapes in zip(*listed.values(), strict=True)]


def _require_source_model(config: BackEndSettings, setting: str) -> None:
    if config.model_type not in (ModelType.ONNX, ModelType.QuantONNX):
        raise UserError(f"{setting} needs the ONNX model itself: a saved build has its shapes built in.")


def compile_model(
    model: ir.Model,
    plan: QuantPlan,
    reshaped: Reshaped,
    config: BackEndSettings,
    hardware: Hardware,
    samples: Sequence[Sample],
    folder: Path,
) -> Compiled:
    """Writes the .qfx and any profile into `folder`. `compiler.check` runs on the first of `samples`."""

    def lower_at(shapes: InputShapes) -> Program:
        return lower(*reshaped(shapes), config)

    settings = read_settings(config.compiler, model)
    groups = [_group(lower(model, plan, config), lower_at, hardware, settings)]
    for shapes in _extra_shapes(config, model):
        with blaming(f"src_extra_shapes { {name: list(shape) for name, shape in shapes.items()} }"):
            groups.append(_group(lower_at(shapes), lower_at, hardware, settings))
    compressed = any(each.enable_data_soft_compression for each in settings.all)
    executable = Executable(hardware.name, groups, compressed)

    if any(each.check for each in settings.all):
        _check(executable, samples, settings)
    path = folder / f"{Path(config.output_name).stem}.qfx"
    save_executable(executable, path)
    if config.compiler.npu_perf:
        for number, group in enumerate(groups):
            for variant in group.variants:
                write_profile(
                    variant, hardware, folder / f"compiler/debug/subgraph_npu_{number}/b{variant.batch}"
                )
    step = NextStep(
        "Try the integer program on this machine. It is our own format, which no board loads.",
        f"qforge run --model {shlex.quote(f'./{path.name}')} --random_input --output_dir results",
    )
    return Compiled(executable, hardware, _metrics(executable, path), [step])


def _group(
    program: Program, lower_at: Callable[[InputShapes], Program], hardware: Hardware, settings: Settings
) -> ShapeGroup:
    compiler = settings.main

    def variant(batch: int) -> Variant:
        own = program
        if batch > 1:
            own = (
                _batched_as_written(program, batch, lower_at)
                if compiler.disable_ir_fix
                else batched(program, batch)
            )
        scheduled = schedule(own, hardware, settings.directives)
        return Variant(batch, own, scheduled, estimate_latency(scheduled, hardware))

    variants = [variant(batch) for batch in sorted(set(compiler.static_batch_sizes)) or [1]]
    while (last := variants[-1]).batch * 2 <= compiler.max_dynamic_batch_size:
        doubled = variant(last.batch * 2)
        if doubled.latency_ms > 2 * last.latency_ms:
            events.note(f"Batches stop at {last.batch}: {doubled.batch} would be slower for each sample.")
            break
        variants.append(doubled)
    return ShapeGroup(program, variants)


def _batched_as_written(program: Program, batch: int, lower_at: Callable[[InputShapes], Program]) -> Program:
    """The model's own graph, with longer first axes and no repairs."""
    with blaming(f"compiler.disable_ir_fix leaves the model as it is, and at batch {batch}"):
        wider = lower_at({port.spec.name: with_batch(port.spec, batch).shape for port in program.inputs})
        for one, many in zip(program.outputs, wider.outputs, strict=True):
            if many.spec != with_batch(one.spec, batch):
                raise UserError(
                    f"the output {one.spec.name!r} goes from {list(one.spec.shape)} to "
                    f"{list(many.spec.shape)}. A Reshape may have the batch size built in."
                )
    return wider


def _check(executable: Executable, samples: Sequence[Sample], settings: Settings) -> None:
    if folder := settings.main.input_sample_dir:
        ports = executable.groups[0].program.inputs
        with blaming("compiler.input_sample_dir"):
            given = open_sample_dir(folder, [port.outer for port in ports])
        samples = [{port.spec.name: port.process(given[port.spec.name]) for port in ports}]
    compared = 0
    for group in executable.groups:
        # For other shapes the same values are repeated, which keeps indices and masks valid.
        specs = [port.spec for port in group.program.inputs]
        fitted = [
            {spec.name: np.resize(sample[spec.name], spec.shape) for spec in specs} for sample in samples
        ]
        compared += sum(check_variant(each, each.feeds_for(fitted), settings) for each in group.variants)
    if compared:
        events.note(f"The instructions agree with the integer graph on {counted(compared, 'tensor')}.")
    else:
        events.warn("compiler.check compared nothing: check_tensor_black_list covers every tensor.")


def _metrics(executable: Executable, path: Path) -> dict[str, Any]:
    variants = [
        {
            "shape_group": number,
            "batch": variant.batch,
            "latency_ms": variant.latency_ms,
            "instructions": len(variant.schedule.instructions),
            "arena_bytes": variant.schedule.sizes[Memory.ARENA],
            "on_chip_bytes": variant.schedule.sizes[Memory.CHIP],
            "constant_bytes": variant.schedule.sizes[Memory.WEIGHTS],
            "ddr_traffic_bytes": sum(each.ddr_bytes for each in variant.schedule.work),
        }
        for number, group in enumerate(executable.groups)
        for variant in group.variants
    ]
    program = {
        "hardware": executable.hardware,
        "latency_is": "an estimate",
        "file_bytes": path.stat().st_size,
    }
    return {"latency_ms": variants[0]["latency_ms"], "program": program | {"variants": variants}}
