"""The folder that a user copies into Pulsar2's container. The same build always gives the same bytes."""

import io
import json
import shlex
import shutil
import tarfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from qforge.config.schema import BuildConfig, DataType, ModelType
from qforge.core import events
from qforge.core.errors import CheckFailed, UserError
from qforge.core.files import file_stems, replacing
from qforge.core.graph import input_specs, name_of, npu_nodes, npu_outputs
from qforge.core.plan import QuantPlan
from qforge.export.layer_configs import layer_configs, precision_of
from qforge.export.npu_part import npu_part
from qforge.export.qdq import to_qdq
from qforge.frontend import save_model
from qforge.targets.axera.pulsar2_config import SAMPLE_FOLDER, pulsar2_config
from qforge.targets.axera.rules import Rule, find_violations
from qforge.targets.limits import abridged
from qforge.targets.target import Handoff


def write_handoff(build: Handoff, folder: Path) -> None:
    """Checks the Q/DQ model, then writes it and the float fallback, each with a config and a command."""
    cut = [name_of(value) for value in npu_outputs(build.float_model.graph)]
    if not cut:
        raise UserError("No part of the model can run on the NPU, so there is nothing to give to Pulsar2.")
    quantized = npu_part(build.qdq_model, cut)
    _enforce_rules(quantized, _beyond_our_control(build, quantized))

    specs = input_specs(quantized)
    stems = file_stems(name_of(value) for value in build.float_model.graph.inputs)
    archives = {spec.name: f"calibration/{stems[spec.name]}.tar" for spec in specs}
    _copy_check_inputs(build.config, [f"{stems[spec.name]}.bin" for spec in specs], folder)
    for spec in specs:
        arrays = [sample[spec.name].astype(spec.dtype, copy=False) for sample in build.samples]
        _write_archive(arrays, folder / archives[spec.name])

    layers = layer_configs(build.float_model, build.plan)
    half_inputs = [spec.name for spec in input_specs(build.float_model) if spec.dtype == np.float16]
    fallback = npu_part(to_qdq(build.float_model, QuantPlan()), cut)
    for model, model_file, config_file, script in (
        (quantized, "model.qdq.onnx", "pulsar2.json", "build.sh"),
        (fallback, "model.float.onnx", "pulsar2.float.json", "build.float.sh"),
    ):
        settings = pulsar2_config(
            build.config,
            model,
            model_file=model_file,
            quantized=model is quantized,
            archives=archives,
            layers=layers,
            half_inputs=half_inputs,
        )
        save_model(model, folder / model_file)
        _write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", folder / config_file)
        _write_text(_script(settings, config_file), folder / script, mode=0o755)


def _beyond_our_control(build: Handoff, model: ir.Model) -> Collection[str | None]:
    """The nodes whose form the user dictated. A rule that one of them breaks is no fault of ours."""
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


def _enforce_rules(model: ir.Model, excused: Collection[str | None]) -> None:
    failed: dict[Rule, list[str]] = {}
    unproven: dict[Rule, list[str]] = {}
    for rule, subject in find_violations(model):
        (failed if rule.hard and subject not in excused else unproven).setdefault(rule, []).append(
            repr(subject)
        )
    for rule, subjects in unproven.items():
        events.warn(
            f"Pulsar2 is not known to import {abridged(subjects)}: in Axera's own Q/DQ models, {rule.text} "
            f"[{rule.name}]. If it refuses, use axera/build.float.sh."
        )
    if failed:
        lines = [f"  {abridged(subjects)}: {rule.text} [{rule.name}]" for rule, subjects in failed.items()]
        raise CheckFailed("\n".join(["The Q/DQ model breaks rules of Pulsar2's importer:", *lines]))


def _copy_check_inputs(config: BuildConfig, names: Sequence[str], folder: Path) -> None:
    if not config.compiler.input_sample_dir:
        return
    files = [Path(config.compiler.input_sample_dir) / name for name in names]
    if missing := [str(file) for file in files if not file.is_file()]:
        raise UserError(f"compiler.input_sample_dir: there is no {', '.join(missing)}.")
    for file in files:
        with replacing(folder / SAMPLE_FOLDER / file.name) as partial:
            shutil.copyfile(file, partial)


def _write_archive(arrays: Sequence[np.ndarray], path: Path) -> None:
    with replacing(path) as partial, tarfile.open(partial, "w") as archive:
        for index, array in enumerate(arrays):
            content = io.BytesIO()
            np.save(content, np.asarray(array, order="C"), allow_pickle=False)
            member = tarfile.TarInfo(f"{index:04}.npy")  # no date, no owner
            member.size = content.tell()
            content.seek(0)
            archive.addfile(member, content)


def _script(settings: dict[str, Any], config_file: str) -> str:
    command = ["pulsar2", "build", "--config", config_file]
    for flag in ("input", "output_dir", "target_hardware"):
        command += [f"--{flag}", str(settings[flag])]
    return f'#!/bin/sh\ncd "$(dirname "$0")" || exit\nexec {shlex.join(command)} "$@"\n'


def _write_text(text: str, path: Path, mode: int = 0o644) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")
        partial.chmod(mode)
