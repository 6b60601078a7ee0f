"""The chips that a model can be built for, by their `target_hardware` name."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from qforge.config.gx import GX_CORES
from qforge.config.rockchip import ROCKCHIP_CHIPS
from qforge.config.schema import BuildConfig, HardwareType
from qforge.core.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from qforge.targets.target import Target

Factory = Callable[[BuildConfig], "Target"]

_CLASSES = {
    "axera": "axera:AxeraTarget",
    "ascend": "ascend.target:AscendTarget",
    "gx": "gx:GxTarget",
    "rockchip": "rockchip.target:RockchipTarget",
    "qualcomm": "hexagon.target:HexagonTarget",
}
VENDORS: dict[str, str] = {
    **{name: "axera" for name in HardwareType if name.startswith(("AX", "M"))},
    **{name: "ascend" for name in HardwareType if "ASCEND" in name},
    **dict.fromkeys(GX_CORES, "gx"),
    **dict.fromkeys(ROCKCHIP_CHIPS, "rockchip"),
    HardwareType.HEXAGON: "qualcomm",
}
"""For each chip, its vendor, after which the hand-off's folder is named."""


def target_class(vendor: str) -> Any:
    """Imported on demand, since each target is slow to import and a build needs only one."""
    return resolve_name(f"qforge.targets.{_CLASSES[vendor]}")


_factories: dict[str, Factory] = {
    **dict.fromkeys(VENDORS, lambda config: target_class(VENDORS[config.target_hardware.upper()])(config)),
    "GENERIC": lambda config: resolve_name("qforge.targets.generic:generic_target")(config),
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
