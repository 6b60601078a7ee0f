"""The settings of Rockchip's chips."""

from dataclasses import dataclass

from qforge.config.fields import setting

ROCKCHIP_CHIPS = ("RK3588", "RK3576", "RK3566", "RV1106")


@dataclass
class RockchipConfig:
    python: str = setting(
        "auto",
        "The Python that has rknn-toolkit2: its path, `auto` for the one that `qforge install-rknn` made, or "
        "`none` to write only the toolkit's inputs. It runs code, so no config file may set it.",
    )
    time_limit: float = setting(
        1800.0, "The seconds that the toolkit may take to compile and simulate the model.", minimum=0.01
    )
