"""Axera's NPUs, which are reached through their compiler, Pulsar2."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from qforge.config.schema import BuildConfig
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.next_step import NextStep
from qforge.core.plan import QuantPlan
from qforge.lowering import lower
from qforge.lowering.batching import batched
from qforge.lowering.hardware import Hardware
from qforge.lowering.schedule import schedule
from qforge.lowering.settings import read_settings
from qforge.lowering.timeline import estimate_latency
from qforge.targets.axera.chips import CHIPS
from qforge.targets.axera.handoff import write_handoff
from qforge.targets.axera.limits import limits_of
from qforge.targets.axera.npus import NPUS
from qforge.targets.target import Handoff, Target


class AxeraTarget(Target):
    needs_program = True  # the search for wider types needs its latency
    handoff_files = (
        *("model.qdq.onnx", "pulsar2.json", "build.sh"),
        *("model.float.onnx", "pulsar2.float.json", "build.float.sh"),
    )

    def __init__(self, config: BuildConfig) -> None:
        self.chip = chip = CHIPS[config.target_hardware.upper()]
        npu = NPUS[chip.name]
        if config.npu_mode not in npu.modes:
            raise UserError(
                f"npu_mode: {chip.name} has no {config.npu_mode}. Set it to {' or '.join(npu.modes)}."
            )
        hardware = npu.hardware(chip.name, config.npu_mode)
        scheme = replace(chip.scheme, latency_ms=partial(_latency_ms, config, hardware))
        super().__init__(scheme, limits_of(chip), hardware)
        if chip.borrowed_from:
            events.note(f"Axera lists no operators for {chip.name}; those of {chip.borrowed_from} stand in.")

    def write_handoff(self, build: Handoff, folder: Path) -> list[NextStep]:
        config = replace(build.config, target_hardware=self.chip.name)
        return write_handoff(replace(build, config=config), self.chip, folder / "axera")

    @staticmethod
    def compiled_models(folder: Path) -> list[Path]:
        return [*folder.rglob("*.axmodel"), folder.parent / "compiled.axmodel"]


def _latency_ms(config: BuildConfig, hardware: Hardware, model: ir.Model, plan: QuantPlan) -> float:
    """What a build of this plan would report: the estimate for its smallest batch."""
    batch = min(config.compiler.static_batch_sizes, default=1)
    with events.muted():
        program = batched(lower(model, plan), batch) if batch > 1 else lower(model, plan)
        directives = read_settings(config.compiler, model).directives
        return estimate_latency(schedule(program, hardware, directives), hardware)
