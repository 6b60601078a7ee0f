"""Axera's NPUs, which are reached through their compiler, Pulsar2."""

from typing import TYPE_CHECKING

from qforge.targets.axera.chips import CHIPS
from qforge.targets.target import Target

if TYPE_CHECKING:
    from qforge.config.schema import BuildConfig


class AxeraTarget(Target):
    def __init__(self, config: "BuildConfig") -> None:
        self.chip = CHIPS[str(config.target_hardware).upper()]
        super().__init__(self.chip.scheme)
