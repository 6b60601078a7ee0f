"""The keys of `quant=auto`."""

from dataclasses import dataclass


@dataclass
class AutoSettings:
    pass
