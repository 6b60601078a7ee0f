"""The keys of the Ascend targets."""

from dataclasses import dataclass

from qforge.config.fields import setting


@dataclass
class AscendConfig:
    soc_version: str = setting(
        "", "ATC's name of the exact chip, as `npu-smi info` shows it; empty for the usual one."
    )
    operators: list[str] = setting([], "Definition files (JSON or Excel) of the model's custom operators.")
    layer_cases: bool = setting(
        False, "Write a debug case with golden data for every layer, and the Ascend C kernels that we have."
    )
