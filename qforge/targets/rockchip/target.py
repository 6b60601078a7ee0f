"""RK3588, RK3576, RK3566 and RV1106. They differ only in what the toolkit is told to compile for."""

from pathlib import Path

import onnx_ir as ir

from qforge.config.schema import BuildConfig
from qforge.core.graph import input_specs
from qforge.core.next_step import NextStep
from qforge.core.rewriting import apply_rules
from qforge.core.scheme import Scheme
from qforge.targets.handoff import write_cpu_part
from qforge.targets.rockchip import handoff, toolkit
from qforge.targets.rockchip.fusion import stays_unrounded
from qforge.targets.rockchip.inputs import BoardInput, refuse_other_processing
from qforge.targets.rockchip.limits import LIMITS
from qforge.targets.rockchip.qdq import TOOLKIT_SETTINGS, for_toolkit
from qforge.targets.rockchip.rewrites import RULES
from qforge.targets.target import Handoff, Target, ToolRun

_FOLDER = "rockchip"


class RockchipTarget(Target):
    handoff_files = (handoff.MODEL_FILE, handoff.JOB_FILE, toolkit.SCRIPT_FILE)

    def __init__(self, config: BuildConfig) -> None:
        scheme = Scheme(
            config.target_hardware.upper(),
            weight_bits=(8,),
            activation_bits=(8,),
            narrow_weights=True,
            asymmetric_weights=False,
            float_ops=frozenset(),  # a layer in float among quantized ones can crash the toolkit
            stays_unrounded=stays_unrounded,
        )
        super().__init__(scheme, LIMITS, hardware=None)
        refuse_other_processing(config)
        self._config, self._toolkit = config, toolkit.find_toolkit(config.rockchip)

    def adapt(self, model: ir.Model) -> ir.Model:
        for spec in input_specs(model):
            BoardInput.of(self._config, spec)  # it refuses what a board cannot be fed
        model = model.clone()
        apply_rules(model, RULES)
        return super().adapt(model)

    def write_handoff(self, build: Handoff, folder: Path) -> list[NextStep]:
        inputs = handoff.board_inputs(build)
        handoff.write_job(
            for_toolkit(build, inputs), inputs, self.scheme.name, folder / _FOLDER, config=TOOLKIT_SETTINGS
        )
        last_steps = write_cpu_part(build.float_model, folder / _FOLDER)
        return last_steps if self._toolkit else [handoff.how_to_finish(build), *last_steps]

    def run_tool(self, build: Handoff, folder: Path) -> ToolRun | None:
        return handoff.run_toolkit(self._toolkit, build, folder / _FOLDER) if self._toolkit else None

    @staticmethod
    def compiled_models(folder: Path) -> list[Path]:
        return list(folder.glob("*.rknn"))
