"""The settings of Qualcomm's Hexagon NPUs."""

from dataclasses import dataclass

from qforge.config.fields import setting


@dataclass
class HexagonConfig:
    arch: int = setting(
        73, "The NPU's architecture, such as 73 for Hexagon v73.", choices=(68, 69, 73, 75, 79, 81)
    )
    soc_model: int = setting(
        0,
        "Qualcomm's number for your exact chip, which must have that architecture. 0 names none.",
        minimum=0,
    )
    compile: bool = setting(
        True, "Run Qualcomm's compiler, if it is installed. If false, only write its inputs."
    )
    check_samples: int | None = setting(
        None,
        "How many samples Qualcomm's simulator checks. If unset, 1 to 4, by the model's size.",
        minimum=0,
        maximum=4,
    )
    time_limit: float = setting(1800.0, "The seconds that compiling and simulating may take.", minimum=0.01)
