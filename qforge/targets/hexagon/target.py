"""Hexagon as a target: its arithmetic, its hand-off, and the run of Qualcomm's compiler and simulator."""

import json
import re
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import onnx_ir as ir

from qforge.config.fields import changed_fields
from qforge.config.schema import BuildConfig, DataType, ModelType
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.files import write_json, write_text
from qforge.core.graph import made_on_cpu, name_of, npu_nodes, on_cpu
from qforge.core.next_step import NextStep
from qforge.core.op_traits import NORMS
from qforge.core.plan import IntType
from qforge.core.scheme import Scheme
from qforge.frontend import save_model
from qforge.quant.auto.costs import macs
from qforge.targets.handoff import CPU_PART_FILE, write_cpu_part
from qforge.targets.hexagon import compile_script
from qforge.targets.hexagon.compile_script import BOARD_FILE, MODEL_FILE, SETTINGS_FILE, TRACE_FILE
from qforge.targets.hexagon.limits import LIMITS
from qforge.targets.hexagon.qdq_form import qnn_form
from qforge.targets.hexagon.rewrites import REWRITES
from qforge.targets.target import CompiledLayer, Handoff, Target, ToolRun
from qforge.targets.vendor_tool import VendorTool

PACKAGE, FOLDER, SCRIPT_FILE = "onnxruntime-qnn", "qualcomm", "compile.py"
_FIRST_WITH_WIDE_FACTORS = 73
_MACS_TO_SIMULATE = 300e6  # a few seconds' worth


class HexagonTarget(Target):
    handoff_files = (MODEL_FILE, SETTINGS_FILE, SCRIPT_FILE)
    rewrites = REWRITES

    def __init__(self, config: BuildConfig) -> None:
        self._settings = config.hexagon
        self._has_wide_factors = wide = self._settings.arch >= _FIRST_WITH_WIDE_FACTORS
        scheme = Scheme(
            f"Hexagon v{self._settings.arch}",
            weight_bits=(4, 8, 16) if wide else (4, 8),
            activation_bits=(8, 16),
            narrow_weights=True,
            asymmetric_weights=False,
            float_ops=frozenset(),  # some chips lack FP16, and the simulator does not round as it would
            one_type_an_op=True,
            wide_ops=NORMS | {"CumSum", "LpNormalization", "Softmax"},
            narrow_ops=frozenset({"LRN"}),
            wide_factor=IntType(16, signed=True) if wide else IntType(8, signed=False),
        )
        super().__init__(scheme, LIMITS, hardware=None)
        if config.quant.conv_bias_data_type == DataType.FP32:
            raise UserError(f"quant.conv_bias_data_type: {scheme.name} adds a layer's bias in S32 only.")
        _refuse_processing(config)

    def write_handoff(self, build: Handoff, folder: Path) -> list[NextStep]:
        folder, model, settings = folder / FOLDER, build.float_model, self._settings
        save_model(qnn_form(model, build.plan, has_wide_gains=self._has_wide_factors), folder / MODEL_FILE)
        write_cpu_part(model, folder)  # the script joins it to the compiled model, so it needs no next step
        described = {
            "provider": {
                "htp_arch": str(settings.arch),
                "soc_model": str(settings.soc_model),
                "offload_graph_io_quantization": "0",
            },
            "cpu_part": CPU_PART_FILE if any(map(made_on_cpu, model.graph.outputs)) else None,
            "outputs": [name_of(value) for value in model.graph.outputs if value.producer()],
        }
        write_json(described, folder / SETTINGS_FILE)
        write_text(folder / SCRIPT_FILE, Path(compile_script.__file__).read_text(encoding="utf-8"))
        if settings.compile and _installed_version():
            return []
        return [
            NextStep(
                f"Compile {FOLDER}/{BOARD_FILE}, the file that a device loads. With Qualcomm's package "
                "installed, a build does this itself, and checks the result in Qualcomm's simulator.",
                f"pip install {PACKAGE} && python {FOLDER}/{SCRIPT_FILE}",
            )
        ]

    def run_tool(self, build: Handoff, folder: Path) -> ToolRun | None:
        if not (self._settings.compile and (version := _installed_version())):
            return None
        folder = (folder / FOLDER).absolute()
        tool = VendorTool(
            PACKAGE, Path(sys.executable), self._settings.time_limit, "hexagon", shares_our_packages=True
        )
        with tempfile.TemporaryDirectory() as scratch:
            work, samples = Path(scratch), build.samples[: self._samples_to_check(build.float_model)]
            files = [work / f"{number}.npz" for number in range(len(samples))]
            for path, sample in zip(files, samples, strict=True):
                compile_script.save_tensors(path, sample)
            with events.progress("Compiling and simulating", 1):
                tool.run(work, folder / SCRIPT_FILE, work, log=folder / "compile.log")
            tool.written(folder / BOARD_FILE)
            layers = _compiled_layers(tool.written(work / TRACE_FILE), build.float_model)
            simulated = list(map(compile_script.load_tensors, files))
        step = NextStep(
            f"Load {FOLDER}/{BOARD_FILE} on a {self.scheme.name} device, in ONNX Runtime with "
            f"{PACKAGE} {version} or later. Feed it what you feed the float model."
        )
        return ToolRun(f"{PACKAGE} {version}", [step], layers, simulated)

    @staticmethod
    def compiled_models(folder: Path) -> list[Path]:
        return [folder / BOARD_FILE]

    def _samples_to_check(self, model: ir.Model) -> int:
        if self._settings.check_samples is not None:
            return self._settings.check_samples
        return max(int(_MACS_TO_SIMULATE / (1 + sum(map(macs, npu_nodes(model.graph))))), 1)


def _refuse_processing(config: BuildConfig) -> None:
    """Refuses processing that cannot be built in, as the board file would then not match the config."""
    keys = [f"compiler.{key}" for key in changed_fields(config.compiler) if "batch" in key]
    keys += ["output_processors"] * bool(config.output_processors)
    # A restart inherits the mean and std as a processor, and prepares its samples with them.
    describing = ("tensor_",) if config.model_type == ModelType.ONNX else ("tensor_", "mean", "std")
    for number, processor in enumerate(config.input_processors):
        changed = (key for key in changed_fields(processor) if not key.startswith(describing))
        keys += [f"input_processors[{number}].{key}" for key in changed]
    if keys:
        raise UserError(
            f"{', '.join(keys)}: a Hexagon model has the float model's own inputs and outputs. "
            "Remove this, and do that work in your application."
        )


def _installed_version() -> str | None:
    return next((found.version for found in metadata.distributions(name=PACKAGE)), None)


def _compiled_layers(trace_file: Path, model: ir.Model) -> list[CompiledLayer]:
    """The NPU's ops as the compiler lists them, and then the nodes that we left to the CPU."""
    trace = json.loads(trace_file.read_text(encoding="utf-8"))
    on_npu = [
        CompiledLayer(re.sub(r"_token_\d+$", "", op["dst_name"]), op["dst_qnn_op_type"], "NPU")
        for graph in trace["subgraph_traces"]
        for op in graph["op_mappings"]
    ]
    return on_npu + [CompiledLayer(name_of(n), n.op_type, "CPU") for n in model.graph if on_cpu(n)]
