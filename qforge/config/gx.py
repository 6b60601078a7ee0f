"""The settings of NationalChip's cores. Most are gxnpuc's own keys, in lower case."""

from dataclasses import dataclass

from qforge.config.fields import setting


@dataclass
class GxConfig:
    compiler: str = setting(
        "auto",
        "The path of gxnpuc; `auto` to look on PATH and in the cache; `none` to only write its inputs. "
        "It is never taken from a config file.",
    )
    time_limit: float = setting(600.0, "The seconds that gxnpuc may take.", minimum=0.01)
