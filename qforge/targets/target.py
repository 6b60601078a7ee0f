"""What the pipeline asks of a chip. The defaults describe one without limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from qforge.graph import Sample
from qforge.quant.plan import QuantPlan
from qforge.quant.scheme import Scheme

if TYPE_CHECKING:
    from qforge.config.schema import BuildConfig


@dataclass(frozen=True)
class Handoff:
    """All that a vendor's compiler may need of a finished build."""

    config: "BuildConfig"
    float_model: ir.Model
    """The canonical graph that `plan` describes."""
    plan: QuantPlan
    qdq_model: ir.Model
    samples: Sequence[Sample]
    """A few calibration samples."""


class Target:
    """Subclass it, override what the chip restricts, and pass a factory to `register_target`."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme

    def adapt(self, model: ir.Model) -> ir.Model:
        """A canonical model that computes the same with ops that the chip has. `model` is not changed."""
        return model

    def unsupported(self, model: ir.Model) -> dict[str, str]:
        """The reason, by node name, for each node of an adapted model that the chip cannot run."""
        return {}

    def write_handoff(self, build: Handoff, folder: Path) -> None:
        """Writes what the vendor's compiler reads into a subfolder of `folder`."""
