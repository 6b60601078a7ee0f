"""The folder that a user copies into Pulsar2's container. The same build always gives the same bytes."""

import io
import shlex
import shutil
import tarfile
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qforge.config.schema import BuildConfig, DataFormat, DataType, InputQuantConfig, ModelType
from qforge.core import events
from qforge.core.errors import CheckFailed, UserError
from qforge.core.files import file_stems, replacing, write_json
from qforge.core.graph import TensorSpec, input_specs, name_of, npu_nodes, npu_outputs
from qforge.core.next_step import NextStep
from qforge.core.plan import QuantPlan
from qforge.export.layer_configs import layer_configs, precision_of
from qforge.export.npu_part import npu_part
from qforge.export.qdq import to_qdq
from qforge.frontend import save_model
from qforge.targets.axera.chips import Chip
from qforge.targets.axera.pulsar2_config import SAMPLE_FOLDER, fallback_dataset, pulsar2_config
from qforge.targets.axera.rules import RULES
from qforge.targets.handoff import made_up_sample, write_cpu_part, write_script
from qforge.targets.limits import describe, offenders
from qforge.targets.target import Handoff

_MISCOMPILED = "narrow-elu"  # the one unproven form that builds and is then wrong


def write_handoff(build: Handoff, chip: Chip, folder: Path) -> list[NextStep]:
    """Checks the Q/DQ model, then writes it and the float fallback, each with a config and a command."""
    config, model = build.config, build.float_model
    cut = [name_of(value) for value in npu_outputs(model.graph)]
    if not cut:
        raise UserError("No part of the model can run on the NPU, so there is nothing to give to Pulsar2.")
    quantized = npu_part(build.qdq_model, cut)
    doubts = _enforce_rules(quantized, _beyond_our_control(build, quantized))
    if not chip.imports_qdq:
        doubts.append(f"Axera does not say whether it imports Q/DQ models for {chip.name}.")

    specs, stems = input_specs(quantized), file_stems(map(name_of, model.graph.inputs))
    _copy_check_inputs(config, [f"{stems[spec.name]}.bin" for spec in specs], folder)
    # Pulsar2 demands a dataset, though it takes every scale from the model.
    noise = made_up_sample(model, build.plan)
    made_up = [
        InputQuantConfig(s.name, f"calibration/{stems[s.name]}.tar", DataFormat.Numpy, -1) for s in specs
    ]
    for spec, entry in zip(specs, made_up, strict=True):
        _write_archive(noise[spec.name].astype(spec.dtype), folder / entry.calibration_dataset)
    wanted = [fallback_dataset(config, spec, f"data/{stems[spec.name]}.tar") for spec in specs]
    needs = {entry.calibration_dataset: _contents(entry, s) for s, entry in zip(specs, wanted, strict=True)}

    layers = layer_configs(model, build.plan)
    if any(entry.start_tensor_names for entry in layers):
        doubts.append(
            "Where layer_configs selects a fused layer by its tensors and Pulsar2 does not find them, take "
            "the layer's name from its frontend/optimized.onnx, as Axera's own recipes do."
        )

    def write(part: ir.Model, datasets: list[InputQuantConfig], kind: str, checks: Sequence[str] = ()) -> str:
        model_file, config_file = f"model{kind or '.qdq'}.onnx", f"pulsar2{kind}.json"
        settings = pulsar2_config(config, model, model_file, datasets, layers, quantized=not kind)
        save_model(part, folder / model_file)
        write_json(settings, folder / config_file)
        command = ["pulsar2", "build", "--config", config_file]
        for flag in ("input", "output_dir", "target_hardware"):
            command += [f"--{flag}", str(settings[flag])]
        return write_script(folder / f"build{kind}.sh", command, checks)

    command = write(quantized, made_up, "")
    pleas = {
        path: shlex.quote(f"Put your calibration data in {path}: {what}.") for path, what in needs.items()
    }
    checks = [f"test -f {path} || {{ echo {plea} >&2; exit 2; }}" for path, plea in pleas.items()]
    write(npu_part(to_qdq(model, QuantPlan()), cut), wanted, ".float", checks)
    fallback = (
        "If Pulsar2 refuses the model, axera/build.float.sh has it quantize the float model by itself. That "
        "needs real data, of which axera/ holds none, so add "
        + "; and ".join(f"axera/{path}, {what}" for path, what in needs.items())
    )
    return [
        NextStep(
            "Copy axera/ to where Pulsar2 runs, and compile it for the board. axera/build.sh does the same.",
            command,
        ),
        *write_cpu_part(model, folder),
        NextStep(" ".join([f"{fallback}.", *doubts])),
    ]


def _contents(dataset: InputQuantConfig, spec: TensorSpec) -> str:
    if dataset.calibration_format == DataFormat.Image:
        return "a tar of JPEG or PNG images"
    return f"a tar of .npy files, each {spec.dtype} of shape {list(spec.shape)} as the model takes it"


def _beyond_our_control(build: Handoff, model: ir.Model) -> Collection[str | None]:
    """The nodes whose form the user dictated. It is not our bug if one of them breaks a rule."""
    config = build.config
    if (
        config.model_type == ModelType.QuantONNX
        or config.onnx_opt.disable_onnx_optimization
        or config.quant.disable_quant_optimization
    ):
        return {node.name for node in model.graph}
    nodes = npu_nodes(build.float_model.graph)
    islands = {node.name for node in nodes if precision_of(node, build.plan).data_type == DataType.FP32}
    if islands or any(entry.output_data_type == DataType.FP32 for entry in config.quant.layer_configs):
        return islands | {node.name for node in nodes if node.outputs[0].name not in build.plan.tensors}
    return ()


def _enforce_rules(model: ir.Model, excused: Collection[str | None]) -> list[str]:
    """Returns a sentence for each form that is only unproven, about which a user can do nothing."""
    failed, doubts = [], []
    for rule, nodes in offenders(model.graph, RULES).items():
        sentence = f"is not known to import {describe(nodes)}: in Axera's own Q/DQ models, {rule}."
        if rule.fatal and (ours := [node for node in nodes if node.name not in excused]):
            failed.append(f"  {describe(ours)}: {rule}")
        elif rule.fatal or rule.name == _MISCOMPILED:
            events.warn(
                f"Pulsar2 {sentence} Give it other types in layer_configs, or use axera/build.float.sh."
            )
        else:
            doubts.append(f"It {sentence}")
    if failed:
        raise CheckFailed("\n".join(["The Q/DQ model breaks rules of Pulsar2's importer:", *failed]))
    return doubts


def _copy_check_inputs(config: BuildConfig, names: Sequence[str], folder: Path) -> None:
    if not config.compiler.input_sample_dir:
        return
    files = [Path(config.compiler.input_sample_dir) / name for name in names]
    if missing := [str(file) for file in files if not file.is_file()]:
        raise UserError(f"compiler.input_sample_dir: there is no {', '.join(missing)}.")
    for file in files:
        with replacing(folder / SAMPLE_FOLDER / file.name) as partial:
            shutil.copyfile(file, partial)
    events.note(f"axera/{SAMPLE_FOLDER}/ holds your own data: the files of compiler.input_sample_dir.")


def _write_archive(array: np.ndarray, path: Path) -> None:
    content = io.BytesIO()
    np.save(content, array, allow_pickle=False)
    member = tarfile.TarInfo("noise.npy")  # no date, no owner
    member.size = content.tell()
    content.seek(0)
    with replacing(path) as partial, tarfile.open(partial, "w") as archive:
        archive.addfile(member, content)
