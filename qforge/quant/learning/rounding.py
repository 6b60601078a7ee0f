"""The hook of a learned method: how one layer's integer weights depend on what is trained."""

from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.engine.fake_quant import Arithmetic
from qforge.quant.block_method import BlockMethod
from qforge.quant.learning.parameters import LearnedLayer
from qforge.quant.method import Method

CURVATURE_PER_STIFFNESS = 8


@dataclass
class Progress:
    """How far training has got. The tensors are updated in place, so that a CUDA graph sees changes."""

    done: Tensor
    """The share of the iterations that are done, from 0 towards 1."""
    beta: Tensor
    strength: Tensor
    """A regulariser's exponent and weight, on the schedule that `quant.finetune` sets."""
    arithmetic: Arithmetic = field(default_factory=Arithmetic)


class WeightRounding(Method):
    """There is one for each layer. `steps` are centred codes (code − zero point), in the weight's shape."""

    reads = (
        f"{BlockMethod.reads} finetune_* finetune.leaning finetune.scarcity_slowdown finetune.step_* "
        "finetune.weight_scale_rate finetune.bias_rate finetune.fast_path finetune.tf32"
    )
    fits_blocks = True
    learns_grids: ClassVar[bool] = True
    """Whether the activations' scales train too."""
    learns_zero_points: ClassVar[bool] = False
    drops_activations: ClassVar[bool] = False
    """Whether activations stay float at random while it trains."""
    rate_decays: ClassVar[bool] = True

    stiffness: Tensor | None = None
    """The loss's curvature for each weight, in the regulariser's units. It needs a `slope`."""

    def __init__(self, settings: QuantConfig, layer: LearnedLayer) -> None:
        super().__init__(settings)
        self.layer = layer

    def start(self, steps: Tensor) -> list[Tensor]:
        """Makes the tensors to train. `steps` are real numbers that round to the layer's present codes."""
        raise NotImplementedError

    def rate(self) -> float:
        """Adam's rate for those tensors, as a multiple of `finetune_lr`."""
        return 1.0

    def soft_steps(self, progress: Progress) -> Tensor:
        """The centred codes to train with. It must not read a tensor on the host, as `item` does."""
        raise NotImplementedError

    def hard_steps(self) -> Tensor:
        """The final centred codes: whole numbers from `layer.lowest` to `layer.highest`."""
        raise NotImplementedError

    def penalty(self, progress: Progress) -> Tensor | None:
        """A term to add to the loss."""
        return None

    def slope(self) -> Tensor | float | None:
        """The derivative of `soft_steps` by the first trained tensor, if that has one element per weight."""
        return None

    def curves(self, progress: Progress) -> dict[str, Tensor]:
        """Numbers for TensorBoard. Each is summed over the block's layers."""
        return {}
