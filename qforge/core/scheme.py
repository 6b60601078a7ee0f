"""What a target tells the quantizer about its arithmetic. Algorithms see this, never the target."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

import onnx_ir as ir

from qforge.core.plan import Datapath, IntType, QuantPlan


class Integers(Enum):
    """Where activations are integers. Everywhere else, activations and constants are FP16."""

    EVERYWHERE = auto()
    LAYER_INPUTS = auto()
    """Only where a layer with weights reads them."""
    NOWHERE = auto()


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
    latency_ms: Callable[[ir.Model, QuantPlan], float] | None = field(default=None, compare=False)
    """Estimates the time of one run."""
    integers: Integers = Integers.EVERYWHERE
    activation_type: IntType | None = None
    """The type of every activation, if the config has no say in it."""
    weight_type: Callable[[ir.Node], IntType | None] | None = None
    """Gives each layer's weight type, if the config has no say in it. None leaves the weights float."""
    datapath: Datapath = field(default_factory=Datapath)
    runs_custom_ops: bool = False
    """A custom op is handed off whole, for the user's own kernel, so nothing inside it is quantized."""
    narrow_ops: frozenset[str] = frozenset()
    """The op types that are not to be widened, as the vendor's compiler gets them wrong at 16 bits."""
    stays_unrounded: Callable[[ir.Value], bool] | None = None
    """Whether the chip hands a layer's result to its one reader as it is. The plan keeps only its range."""
    one_type_an_op: bool = False
    """An op writes the type that it reads, and no narrower than its weights. Types change between ops."""
    wide_ops: frozenset[str] = frozenset()
    """Under `one_type_an_op`, the op types that exist only at the widest integers."""
    wide_factor: IntType | None = None
    """The type in which a MatMul of more than 8 bits reads its second operand, if the chip dictates one."""

    @property
    def has_no_float(self) -> bool:
        return self.float_ops is not None and not self.float_ops

    @property
    def computes_in_half(self) -> bool:
        return self.integers != Integers.EVERYWHERE

    @property
    def dictates_types(self) -> bool:
        return bool(self.computes_in_half or self.activation_type or self.weight_type)
