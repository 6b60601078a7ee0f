"""`quant=auto`: the cheapest mix of the target's types that meets a goal."""

from qforge.quant.auto.search import AutoResult, choose_precision_mix

__all__ = ["AutoResult", "choose_precision_mix"]
