"""What the vendors' hand-offs have in common. Their folders get passed on, so they hold no user's data."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from qforge.core.files import write_text
from qforge.core.graph import Sample, input_specs, made_on_cpu
from qforge.core.messages import abridged
from qforge.core.next_step import NextStep
from qforge.core.plan import QuantPlan
from qforge.export.plain import make_plain
from qforge.frontend import save_model
from qforge.lowering.host import host_model

CPU_PART_FILE = "cpu_part.onnx"


def made_up_sample(model: ir.Model, plan: QuantPlan) -> Sample:
    """Random noise over each input's grid, or from 0 to 1 if it has none. Integer inputs are all 1."""
    random, sample = np.random.default_rng(0), {}
    for spec in input_specs(model):
        grid = plan.tensor_grid(spec.name)
        low, high = grid.dequantize(np.array([grid.dtype.qmin, grid.dtype.qmax])) if grid else (0, 1)
        values = random.uniform(low, high, spec.shape) if spec.dtype.kind == "f" else np.ones(spec.shape)
        sample[spec.name] = np.asarray(values, spec.dtype)
    return sample


def write_cpu_part(model: ir.Model, folder: Path) -> list[NextStep]:
    """The nodes that the chip leaves to the CPU, if there are any, as a float model of their own."""
    outputs = list(filter(made_on_cpu, model.graph.outputs))
    return save_cpu_part(host_model(model, outputs), folder) if outputs else []


def save_cpu_part(serialized: bytes, folder: Path) -> list[NextStep]:
    part = ir.from_proto(onnx.ModelProto.FromString(serialized))
    make_plain(part)
    save_model(part, folder / CPU_PART_FILE)
    reads, gives = (
        abridged([repr(v.name) for v in side]) for side in (part.graph.inputs, part.graph.outputs)
    )
    return [
        NextStep(
            f"The model ends on the CPU. Run {folder.name}/{CPU_PART_FILE} last, in any ONNX runtime. "
            f"It takes {reads} by those names, and gives {gives}."
        )
    ]


def write_script(path: Path, command: Sequence[str], checks: Sequence[str] = ()) -> str:
    """A script that runs `command` in its own folder. Returns the same as a line to type."""
    lines = ["#!/bin/sh", 'cd "$(dirname "$0")" || exit', *checks, f'exec {shlex.join(command)} "$@"', ""]
    write_text(path, "\n".join(lines))
    path.chmod(0o755)
    return f"(cd {path.parent.name} && {shlex.join(command)})"
