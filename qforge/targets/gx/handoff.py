"""The folder `gx/`: what gxnpuc reads and, if it is installed, what it writes."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from qforge.config.gx import GxConfig
from qforge.core import events
from qforge.core.next_step import NextStep
from qforge.core.plan import QuantPlan
from qforge.targets.gx.compiler import CONFIG_FILE
from qforge.targets.gx.cores import APUS, GRUS, LEO, Core
from qforge.targets.gx.lowering import Frozen, freeze
from qforge.targets.gx.overflow import check_half_range, named_means
from qforge.targets.gx.quant_file import with_our_scales
from qforge.targets.gx.translation import Held
from qforge.targets.target import Handoff
from qforge.targets.vendor_tool import VendorTool

_MODEL_FILE, _SAMPLES_FILE, _QUANT_FILE = "model.pb", "samples.txt", "quant.yaml"


def write_handoff(build: Handoff, core: Core, compiler: VendorTool | None, folder: Path) -> NextStep:
    config, graph = build.config, build.float_model.graph
    shrunk = named_means(graph, config.gx.mean_shrink_ops)
    if not core.is_integer:
        shrunk |= check_half_range(build.float_model, build.samples)
    frozen = freeze(graph, core, build.plan, config.quant.state_pairs, shrunk)
    assert not frozen.failures, frozen.failures
    inputs, outputs = _in_gxnpuc_order(frozen, config.quant.state_pairs)
    settings = _common_keys(config.gx, core, inputs, outputs) | _core_keys(
        config.gx, core, frozen, build.plan
    )

    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MODEL_FILE).write_bytes(frozen.proto.SerializeToString(deterministic=True))
    _write_yaml(settings, folder / CONFIG_FILE)
    interface = {"inputs": _described(inputs), "outputs": _described(outputs)}
    (folder / "interface.json").write_text(json.dumps(interface, indent=2) + "\n")
    if core is APUS:
        name, held = next(iter(inputs.items()))
        # The user's data goes into the folder only for a run of gxnpuc: ours, or one that they chose to make.
        samples = build.samples if compiler or config.gx.compiler == "none" else []
        rows = (sample[name].transpose(held.order).ravel().tolist() for sample in samples)
        (folder / _SAMPLES_FILE).write_text("".join("".join(f"{x:.9g}," for x in row) + "\n" for row in rows))

    if compiler is None:
        return _compile_by_hand(config.gx, core, settings["OUTPUT_FILE"])
    log_file = folder / "gxnpuc.log"
    try:
        if core is APUS:
            compiler.run(folder, "-q", CONFIG_FILE, log=log_file)
            entries = yaml.safe_load(compiler.written(folder / _QUANT_FILE).read_bytes())
            _write_yaml(
                with_our_scales(entries, frozen, build.plan, config.quant.state_pairs), folder / _QUANT_FILE
            )
        log = compiler.run(folder, "-m", CONFIG_FILE, log=log_file)
    finally:
        if core is APUS:  # Empty the user's data, but keep the file, since the config names it.
            (folder / _SAMPLES_FILE).write_text("")
    compiler.written(folder / settings["OUTPUT_FILE"])
    if config.gx.memory_info:
        events.note(log.strip())
    total = re.search(r"Total Memory Size: *(\d+)", log)
    size = f"; it needs {int(total[1]):,} bytes of memory" if total else ""
    return NextStep(
        f"gxnpuc has compiled gx/{settings['OUTPUT_FILE']} for {core.name}{size}. "
        "Add it to the firmware; gx/interface.json has its layouts."
    )


def _in_gxnpuc_order(frozen: Frozen, state_pairs: dict[str, str]) -> tuple[dict[str, Held], dict[str, Held]]:
    """It takes the inputs after the first for states, which the first outputs feed in turn."""
    pairs = {
        output: fed
        for output, fed in state_pairs.items()
        if output in frozen.outputs and fed in frozen.inputs
    }
    inputs = [*(name for name in frozen.inputs if name not in pairs.values()), *pairs.values()]
    outputs = dict.fromkeys([*pairs, *frozen.outputs])
    return {name: frozen.inputs[name] for name in inputs}, {name: frozen.outputs[name] for name in outputs}


def _common_keys(
    settings: GxConfig, core: Core, inputs: dict[str, Held], outputs: dict[str, Held]
) -> dict[str, Any]:
    return {
        "CORENAME": core.name,
        "PB_FILE" if core is LEO else "MODEL_FILE": _MODEL_FILE,
        "OUTPUT_FILE": settings.output_file or ("model.npu" if settings.output_type == "raw" else "model.h"),
        "OUTPUT_TYPE": settings.output_type,
        **({"MODEL_INFO": settings.model_info} if settings.model_info else {}),
        "INPUT_OPS": {held.tensor.name: list(held.tensor.shape) for held in inputs.values()},
        "OUTPUT_OPS": [held.tensor.name for held in outputs.values()],
        "COMPRESS": settings.compress,
    }


def _core_keys(settings: GxConfig, core: Core, frozen: Frozen, plan: QuantPlan) -> dict[str, Any]:
    kept = {
        name: kernel
        for name, kernel in frozen.kernels.items()
        if kernel.layer and kernel.layer not in plan.weights
    }
    if core is not GRUS and settings.compress and any(kernel.is_dense for kernel in kept.values()):
        events.warn(
            f"{core.name} compresses all dense layers or none, so gxnpuc will round the float ones too."
        )
    if core is APUS:
        return {"FRAMEWORK": "TF", "IN_FEATS_FILE": _SAMPLES_FILE, "QUANT_FILE": _QUANT_FILE}
    if core is LEO:
        return {
            "NPU_UNIT": settings.npu_unit,
            "CONV2D_COMPRESS": False,
            "COMPRESS_QUANT_BITS": settings.compress_quant_bits,
            "COMPRESS_TYPE": settings.compress_type,
            "SPACE_OPTIMIZATION": settings.space_optimization,
        }
    ranges = {}
    for name, kernel in frozen.kernels.items():
        if weights := plan.weights.get(kernel.layer or ""):
            scale, zero = weights.scale.item(), int(weights.zero_point.item())
            ranges[name] = [scale * (weights.dtype.qmin - zero), scale * (weights.dtype.qmax - zero)]
        elif kernel.layer is None:
            ranges[name] = [0.0, float(kernel.values.max())]
    return {
        "NPU_UNIT": settings.npu_unit,
        "CONV2D_COMPRESS": settings.conv2d_compress,
        "FP16_OUT_OPS": [frozen.outputs[name].tensor.name for name in settings.fp16_out_ops],
        "EXCLUDE_COMPRESS_OPS": [name for name, kernel in kept.items() if kernel.is_dense],
        "EXCLUDE_CONV2D_COMPRESS_OPS": [name for name, kernel in kept.items() if not kernel.is_dense],
        "WEIGHT_MIN_MAX": ranges,
    }


def _described(tensors: dict[str, Held]) -> dict[str, Any]:
    return {
        name: {"name": held.tensor.name, "shape": held.tensor.shape, "transpose": held.order}
        for name, held in tensors.items()
    }


def _compile_by_hand(settings: GxConfig, core: Core, output: str) -> NextStep:
    text, command = (
        f"There is no gx/{output} yet, as gxnpuc was not run. `make gx-toolchain` installs it.",
        f"gxnpuc {'-m ' * settings.memory_info}{CONFIG_FILE}",
    )
    if core is APUS and settings.compiler != "none":
        return NextStep(
            "Install gxnpuc (`make gx-toolchain`) and build again: our scales reach APUS only if qforge runs "
            f"it. To run it by hand instead, build with gx.compiler=none, which fills gx/{_SAMPLES_FILE}."
        )
    if core is APUS:
        command = f"gxnpuc -q {CONFIG_FILE} && {command}"
        events.warn(
            "Our scales reach APUS only if qforge runs gxnpuc. By hand, it takes its own min/max from "
            f"gx/{_SAMPLES_FILE}, which therefore holds a few of your own samples."
        )
    return NextStep(text, f"(cd gx && {command})")


def _write_yaml(data: Any, path: Path) -> None:
    path.write_text(yaml.safe_dump(data, sort_keys=False, default_flow_style=None))
