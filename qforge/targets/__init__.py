"""The chips that a model can be built for, by their `target_hardware` name."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from qforge.config.gx import GX_CORES
from qforge.config.schema import BuildConfig, HardwareType
from qforge.core.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from qforge.targets.target import Target

Factory = Callable[[BuildConfig], "Target"]


def _loaded_on_use(home: str) -> Factory:
    """A build needs only its own target, and `qforge op` none. Each is slow to import."""
    return lambda config: resolve_name(f"qforge.targets.{home}")(config)


_factories: dict[str, Factory] = {
    **{name: _loaded_on_use("axera:AxeraTarget") for name in HardwareType if name.startswith(("AX", "M"))},
    **{name: _loaded_on_use("ascend.target:AscendTarget") for name in HardwareType if "ASCEND" in name},
    **dict.fromkeys(GX_CORES, _loaded_on_use("gx:GxTarget")),
    "GENERIC": _loaded_on_use("generic:generic_target"),
}


def register_target(name: str, factory: Factory) -> None:
    """Makes `target_hardware=name` build for what `factory` returns. Case does not matter."""
    if name.upper() in _factories:
        raise ValueError(f"a target named {name!r} is registered already")
    _factories[name.upper()] = factory


def target_names() -> list[str]:
    return sorted(map(str, _factories))


def select_target(config: BuildConfig) -> "Target":
    name = str(config.target_hardware)
    if name.upper() not in _factories:
        raise UserError(
            f"target_hardware: {name!r} is not one of {', '.join(target_names())}."
            + did_you_mean(name, target_names())
        )
    return _factories[name.upper()](config)
