"""What a target tells the quantizer about its arithmetic. Algorithms see this, never the target."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class Scheme:
    name: str
    """The target's name, for messages."""
    weight_bits: tuple[int, ...] = tuple(range(2, 17))
    activation_bits: tuple[int, ...] = tuple(range(2, 17))
    narrow_weights: bool = False
    """Weights leave out the lowest code: ±127, ±7."""
    asymmetric_weights: bool = True
    """Weights may have a zero point."""
    signed_matmul: bool = False
    """A product of two activations needs both signed and symmetric, and attention stays so throughout."""
    float_ops: frozenset[str] | None = None
    """The op types that may be asked to run in FP32; None for all."""
    latency_ms: Callable[[ir.Node, int, int], float] | None = None
    """Estimates one node's time, given the bits of its inputs and of its weights."""
