"""The chips that a model can be built for, by their `target_hardware` name."""

from collections.abc import Callable

from qforge.config.schema import BuildConfig
from qforge.errors import UserError, did_you_mean
from qforge.targets.ascend.target import USUAL_SOCS, AscendTarget
from qforge.targets.axera import AxeraTarget
from qforge.targets.axera.chips import CHIPS
from qforge.targets.generic import generic_target
from qforge.targets.limits import Limit, longest_axis
from qforge.targets.target import Handoff, Target

__all__ = ["Handoff", "Limit", "Target", "longest_axis", "register_target", "select_target", "target_names"]


def _gx_target(config: BuildConfig) -> Target:
    from qforge.targets.gx import GxTarget  # other builds need not load TensorFlow's protos

    return GxTarget(config)


_factories: dict[str, Callable[[BuildConfig], Target]] = {
    "GENERIC": generic_target,
    **dict.fromkeys(CHIPS, AxeraTarget),
    **dict.fromkeys(USUAL_SOCS, AscendTarget),
    **dict.fromkeys(("GRUS", "LEO", "LEO_MPE", "APUS"), _gx_target),
}


def register_target(name: str, factory: Callable[[BuildConfig], Target]) -> None:
    """Makes `target_hardware=name` build for what `factory` returns. Case does not matter."""
    if name.upper() in _factories:
        raise ValueError(f"a target named {name!r} is registered already")
    _factories[name.upper()] = factory


def target_names() -> list[str]:
    return sorted(_factories)


def select_target(config: BuildConfig) -> Target:
    name = str(config.target_hardware)
    if name.upper() not in _factories:
        raise UserError(
            f"target_hardware: {name!r} is not one of {', '.join(target_names())}."
            + did_you_mean(name, _factories)
        )
    return _factories[name.upper()](config)
