"""The families of Ascend chips that kernels are written for."""

import re

from qforge.core.errors import UserError

DEFAULT_CHIP = "ascend910b"
ARCHITECTURES = {"ascend310p": 2002, "ascend910b": 2201, "ascend310b": 3002}


def chip_family(name: str) -> str:
    """Also takes one chip's name, as in Ascend910B3 or msopgen's ai_core-ascend310p1."""
    family = re.sub(r"^ai_core-|[1-4]$", "", name.lower())
    if family not in ARCHITECTURES:
        raise UserError(f"The chip {name!r} is not of the families {', '.join(ARCHITECTURES)}.")
    return family
