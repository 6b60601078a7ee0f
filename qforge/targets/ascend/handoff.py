"""The folder that a user copies to a machine with CANN."""

import shlex
from pathlib import Path

import onnx_ir as ir

from qforge.core import events
from qforge.core.files import replacing
from qforge.core.graph import input_specs
from qforge.core.plan import QuantPlan
from qforge.frontend import save_model
from qforge.targets.ascend.custom import CustomOperators
from qforge.targets.ascend.deploy import record_text, to_deploy
from qforge.targets.ascend.layer_cases import Golden, write_layer_cases
from qforge.targets.ascend.operators import write_definition
from qforge.targets.target import Handoff

_DEPLOY_FILE = "model.deploy.onnx"
_ONNX_FRAMEWORK = 5


def write_handoff(build: Handoff, soc: str, operators: CustomOperators, folder: Path) -> None:
    model, custom = operators.restore(build.float_model)
    deploy = to_deploy(model, build.plan)
    save_model(deploy, folder / _DEPLOY_FILE)
    save_model(to_deploy(model, QuantPlan()), folder / "model.float.onnx")
    _write_text(record_text(model, build.plan), folder / "record.txt")
    script = f'#!/bin/sh\ncd "$(dirname "$0")" || exit\nexec {shlex.join(_atc_command(deploy, soc))} "$@"\n'
    _write_text(script, folder / "atc.sh", mode=0o755)

    for op_type, definition in {each.op_type: each for each in custom.values()}.items():
        write_definition(definition, folder / "operators" / f"{op_type}.json")
        events.note(
            f"ATC needs your kernel for {op_type}. "
            f"`qforge op generate ascend/operators/{op_type}.json` starts its project."
        )
    if build.config.ascend.layer_cases:
        golden = Golden(build.float_model, build.plan, build.samples[0])
        write_layer_cases(model.graph, build.plan, golden, custom, folder / "cases")


def _atc_command(model: ir.Model, soc: str) -> list[str]:
    specs = input_specs(model)
    options = {
        "model": _DEPLOY_FILE,
        "framework": _ONNX_FRAMEWORK,
        "output": "model",
        "soc_version": soc,
        "input_shape": ";".join(f"{spec.name}:{','.join(map(str, spec.shape))}" for spec in specs),
        "input_format": "NCHW" if all(len(spec.shape) == 4 for spec in specs) else "ND",
    }
    return ["atc", *(f"--{name}={value}" for name, value in options.items())]


def _write_text(text: str, path: Path, mode: int = 0o644) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")
        partial.chmod(mode)
