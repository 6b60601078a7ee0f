"""The integer graph as plain data: what the lowering writes, the file stores and the simulator runs."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from qforge.core.graph import TensorSpec
from qforge.runtime.processors import Chain, in_words


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    scale: float | None = None
    """Set if the tensor holds codes, each of which stands for scale · (code − zero_point)."""
    zero_point: int = 0

    def values_of(self, stored: np.ndarray) -> np.ndarray:
        """What the stored numbers mean: codes are dequantized, anything else is itself."""
        if self.scale is None:
            return stored
        return np.asarray((stored.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale))


@dataclass(frozen=True)
class Op:
    kind: str
    """A key of `qforge.runtime.kernels.KERNELS`."""
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any]
    node: str
    """The ONNX node that it is a part of; empty for the conversions at the model's inputs and outputs."""


@dataclass(frozen=True)
class Port:
    """An input or output of the model."""

    spec: TensorSpec
    """As the float model declares it. A dimension that depends on the data is -1."""
    tensor: str | None
    """The program's tensor that holds it in that type; None for an output of the host part."""
    chain: Chain | None = None
    """The processors between it and the caller."""

    @property
    def outer(self) -> TensorSpec:
        """What the caller passes or receives."""
        return self.chain.outer if self.chain else self.spec

    @property
    def built_in(self) -> str:
        """The processors, in words."""
        return ", then ".join(map(in_words, self.chain.steps if self.chain else ())) or "nothing"

    def process(self, array: np.ndarray) -> np.ndarray:
        return self.chain.apply(array) if self.chain else array


@dataclass(frozen=True)
class HostPart:
    """The float tail that an NPU cannot run."""

    model: bytes
    """A self-contained ONNX model."""
    inputs: dict[str, str]
    """The program's tensor for each of that model's inputs."""


@dataclass(frozen=True)
class Program:
    """Ops are in execution order. A tensor that the ONNX graph has too bears its ONNX name."""

    inputs: list[Port]
    outputs: list[Port]
    tensors: dict[str, Tensor]
    constants: dict[str, np.ndarray] = field(repr=False)
    ops: list[Op]
    layer_outputs: list[str]
    """The computed tensors that bear ONNX names, as opposed to the steps inside a layer."""
    host: HostPart | None = None

    @property
    def ends(self) -> list[str]:
        """The tensors that leave the NPU: for the caller, or for the host part."""
        outputs = [port.tensor for port in self.outputs if port.tensor is not None]
        return [*outputs, *(self.host.inputs.values() if self.host else ())]

    @cached_property
    def producers(self) -> dict[str, int]:
        """The position in `ops` of the op that writes each tensor."""
        return {op.output: position for position, op in enumerate(self.ops)}
