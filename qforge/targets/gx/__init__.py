"""NationalChip's NPUs, which are reached through their compiler, gxnpuc."""

from qforge.config.schema import BuildConfig
from qforge.quant.scheme import Scheme
from qforge.targets.target import Target


class GxTarget(Target):
    def __init__(self, config: BuildConfig) -> None:
        super().__init__(Scheme(str(config.target_hardware).upper()))
