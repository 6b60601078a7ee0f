"""The folder `rockchip/`: what the toolkit reads and, if it is installed, what it makes."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from qforge.core.files import write_json, write_text
from qforge.core.graph import input_specs, name_of, npu_nodes, npu_outputs
from qforge.core.messages import abridged
from qforge.core.next_step import NextStep
from qforge.frontend import save_model
from qforge.targets.rockchip import toolkit
from qforge.targets.rockchip.inputs import BoardInput
from qforge.targets.target import Handoff, ToolRun
from qforge.targets.vendor_tool import ToolFailed, VendorTool

MODEL_FILE, JOB_FILE, BOARD_FILE, TABLE_FILE = "model.onnx", "rknn.json", "model.rknn", "layers.txt"

# The toolkit logs this and goes on. Its simulator is then right, and boards are reported to be wrong.
_REGISTER_OVERFLOW = "The bit width of field value exceeds the limit"


def board_inputs(build: Handoff) -> list[BoardInput]:
    """Those of the model's inputs that the NPU's part reads."""
    model = build.float_model
    read = {value.name for node in npu_nodes(model.graph) for value in node.inputs if value is not None}
    return [BoardInput.of(build.config, spec) for spec in input_specs(model) if spec.name in read]


def write_job(
    model: ir.Model, inputs: Sequence[BoardInput], chip: str, folder: Path, **settings: dict[str, object]
) -> None:
    """The model, the toolkit's settings and the script. `settings` adds to `config` and `build`."""
    save_model(model, folder / MODEL_FILE)
    config: dict[str, object] = {"target_platform": chip.lower()}
    if any(each.is_normalised for each in inputs):
        config["mean_values"] = [each.mean.tolist() for each in inputs]
        config["std_values"] = [each.std.tolist() for each in inputs]
    job = {
        "model": MODEL_FILE,
        "output": BOARD_FILE,
        "config": config | settings.get("config", {}),
        "build": {"do_quantization": False} | settings.get("build", {}),
    }
    write_json(job, folder / JOB_FILE)
    shutil.copyfile(Path(__file__).with_name(toolkit.SCRIPT_FILE), folder / toolkit.SCRIPT_FILE)


def how_to_finish(build: Handoff) -> NextStep:
    text = (
        f"There is no rockchip/{BOARD_FILE} yet, as the toolkit was not run. Run `qforge install-rknn` "
        f"and build again, or run rockchip/{toolkit.SCRIPT_FILE} with any Python that has {toolkit.NAME}."
    )
    return NextStep(f"{text} {_interface(build)}", f"python rockchip/{toolkit.SCRIPT_FILE}")


def run_toolkit(tool: VendorTool, build: Handoff, folder: Path) -> ToolRun:
    inputs, names = board_inputs(build), [name_of(value) for value in npu_outputs(build.float_model.graph)]
    feeds = ([each.as_fed(sample[each.spec.name]) for each in inputs] for sample in build.samples)
    try:
        simulated = [
            dict(zip(names, outputs, strict=True))
            for outputs in toolkit.compile_and_simulate(tool, folder, feeds)
        ]
        log = (folder / toolkit.LOG_FILE).read_text(encoding="utf-8")
        if _REGISTER_OVERFLOW in log:
            raise ToolFailed(
                f"{tool.name} says that a layer does not fit the NPU's registers, so a board would compute "
                f"wrong values. Try smaller input_shapes. Its message is in rockchip/{toolkit.LOG_FILE}."
            )
    except ToolFailed:
        (folder / BOARD_FILE).unlink(missing_ok=True)  # it has not been checked
        raise
    tool.written(folder / BOARD_FILE)
    write_text(folder / TABLE_FILE, table := toolkit.layer_table(log))
    step = NextStep(f"Load rockchip/{BOARD_FILE} on the board with Rockchip's runtime. {_interface(build)}")
    return ToolRun(toolkit.version_in(log), [step], toolkit.layers_in(table), simulated)


def _interface(build: Handoff) -> str:
    outputs = abridged([repr(value.name) for value in npu_outputs(build.float_model.graph)])
    inputs = board_inputs(build)
    built_in = " The mean and std are built in." * any(each.is_normalised for each in inputs)
    return f"The model takes {'; '.join(map(str, inputs))}.{built_in} It gives {outputs}."
