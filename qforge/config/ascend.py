"""The keys of the Ascend targets."""

from dataclasses import dataclass

from qforge.config.fields import setting


@dataclass
class AscendConfig:
    soc_version: str = setting("", "ATC's name for your exact chip, as `npu-smi info` shows it.")
    operators: list[str] = setting([], "Definition files (JSON or Excel) of the model's custom operators.")
    missing_ops: list[str] = setting(
        [], "Standard op types that your ATC lacks, to be handed off as custom ones."
    )
    layer_cases: bool = setting(False, "Write a debug case, with the expected results, for every layer.")
