"""The folder that a user copies to a machine with CANN."""

import shlex
from pathlib import Path

import onnx_ir as ir

from qforge.core.files import write_text
from qforge.core.graph import input_specs
from qforge.core.next_step import NextStep
from qforge.core.plan import QuantPlan
from qforge.frontend import save_model
from qforge.targets.ascend.custom import CustomOperators
from qforge.targets.ascend.deploy import record_text, to_deploy
from qforge.targets.ascend.layer_cases import Golden, write_layer_cases
from qforge.targets.ascend.operators import write_definition
from qforge.targets.handoff import made_up_sample, write_cpu_part, write_script
from qforge.targets.target import Handoff

_DEPLOY_FILE = "model.deploy.onnx"
_ONNX_FRAMEWORK = 5


def write_handoff(build: Handoff, soc: str, operators: CustomOperators, folder: Path) -> list[NextStep]:
    model, custom = operators.restore(build.float_model)
    deploy = to_deploy(model, build.plan)
    save_model(deploy, folder / _DEPLOY_FILE)
    save_model(to_deploy(model, QuantPlan()), folder / "model.float.onnx")
    write_text(folder / "record.txt", record_text(model, build.plan))
    steps = []
    for op_type, definition in {each.op_type: each for each in custom.values()}.items():
        write_definition(definition, folder / "operators" / f"{op_type}.json")
        command = shlex.join(["qforge", "op", "generate", f"ascend/operators/{op_type}.json"])
        steps.append(NextStep(f"ATC needs your kernel for {op_type}. This starts its project.", command))
    if build.config.ascend.layer_cases:
        golden = Golden(build.float_model, build.plan, made_up_sample(build.float_model, build.plan))
        write_layer_cases(model.graph, build.plan, golden, custom, folder / "cases")
    convert = NextStep(
        "Copy ascend/ to a machine with CANN, and convert it to model.om. ascend/atc.sh does the same.",
        write_script(folder / "atc.sh", _atc_command(deploy, soc)),
    )
    return [*steps, convert, *write_cpu_part(build.float_model, folder)]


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
