"""Axera's NPUs, which are reached through their compiler, Pulsar2."""

from dataclasses import replace
from pathlib import Path

from qforge import events
from qforge.config.schema import BuildConfig
from qforge.errors import UserError
from qforge.targets.axera.chips import CHIPS
from qforge.targets.axera.handoff import write_handoff
from qforge.targets.axera.limits import limits_of
from qforge.targets.axera.npus import NPUS
from qforge.targets.target import Handoff, Target


class AxeraTarget(Target):
    def __init__(self, config: BuildConfig) -> None:
        self.chip = chip = CHIPS[config.target_hardware.upper()]
        npu = NPUS[chip.name]
        if config.npu_mode not in npu.modes:
            raise UserError(
                f"npu_mode: {chip.name} has no {config.npu_mode}. Set it to {' or '.join(npu.modes)}."
            )
        super().__init__(chip.scheme, limits_of(chip), npu.hardware(chip.name, config.npu_mode))
        if chip.borrowed_from:
            events.note(f"Axera lists no operators for {chip.name}; those of {chip.borrowed_from} stand in.")

    def write_handoff(self, build: Handoff, folder: Path) -> None:
        if not self.chip.imports_qdq:
            events.warn(
                f"Axera does not say whether Pulsar2 imports Q/DQ models for {self.chip.name}. "
                "If it refuses, use axera/build.float.sh."
            )
        config = replace(build.config, target_hardware=self.chip.name)
        write_handoff(replace(build, config=config), folder / "axera")
