"""No vendor's limits and no hand-off: any op, 2 to 16 bits. For research and for C output."""

from qforge.config.schema import BuildConfig
from qforge.core.scheme import Scheme
from qforge.targets.target import Target


def generic_target(config: BuildConfig) -> Target:
    return Target(Scheme("generic"))
