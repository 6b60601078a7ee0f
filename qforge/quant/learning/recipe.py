"""The learned methods differ only in what they train."""

from dataclasses import dataclass

from qforge.config.schema import QuantConfig
from qforge.core import events
from qforge.quant.learning.parameters import FreeLayer, LearnedLayer, RoundingLayer


@dataclass(frozen=True)
class Recipe:
    name: str
    weights: type[LearnedLayer] = RoundingLayer
    learns_steps: bool = True
    learns_offsets: bool = False
    drops: bool = False


ADAROUND = Recipe("AdaRound", learns_steps=False)  # arXiv:2004.10568
BRECQ = Recipe("BRECQ")  # arXiv:2102.05426
QDROP = Recipe("QDrop", drops=True)  # arXiv:2203.05740
LSQ = Recipe("LSQ", FreeLayer, learns_offsets=True)  # arXiv:1902.08153 and 2004.09576


def chosen_recipes(settings: QuantConfig) -> list[Recipe]:
    """One way of learning the rounding, then LSQ."""
    switches = {
        QDROP: settings.enable_qdrop,
        BRECQ: settings.enable_brecq,
        ADAROUND: settings.enable_adaround,
    }
    rounding = [recipe for recipe, enabled in switches.items() if enabled]
    for included in rounding[1:]:
        events.note(f"{included.name} is part of {rounding[0].name}, so it does not run by itself.")
    return rounding[:1] + [LSQ] * settings.enable_lsq
