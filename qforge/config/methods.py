"""Our own keys under `quant`: bit widths, method switches and each method's constants."""

from dataclasses import dataclass

from qforge.config.fields import setting


@dataclass
class MethodSettings:
    weight_bits: int = setting(8, "Width of the weights of every layer.", minimum=2, maximum=16)
    activation_bits: int = setting(8, "Width of every activation.", minimum=2, maximum=16)
    enable_solver: bool = setting(False, "Choose weights, scales and biases in closed form.")
    enable_qdrop: bool = setting(False, "BRECQ with activations left in float at random while it learns.")
    init: str = setting("solve", "Where the learned methods start.", choices=("solve", "nearest"))
