"""The result of quantization as plain data. Fake-quant, exporters and the lowering all read it.

A node is evaluated like this, and a tensor or edge that the plan does not list stays FP32:

1. each input is rounded to `edges[node, index]`, unless its producer wrote it on that group already; 2. the
op runs in float, with `weights[node]` in place of its own weight and bias; 3. each output is rounded to
`tensors[output]`.

So the tensor between a Conv and its fused Relu is simply not listed. FP16 takes the place of a grid
in step 1 for the constants in `half_edges`, and in step 3 for the tensors in `half_tensors`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

LARGEST_HALF = 65504.0
FP32_MANTISSA = 23


def round_to_half(values: np.ndarray) -> np.ndarray:
    """The nearest FP16 numbers, held in FP32. Like a grid, it saturates."""
    return np.asarray(np.clip(values, -LARGEST_HALF, LARGEST_HALF)).astype(np.float16).astype(np.float32)


@dataclass(frozen=True)
class IntType:
    bits: int
    signed: bool
    narrow: bool = False
    """Leaves out the lowest code (±127, ±7). For weights only: QuantizeLinear cannot enforce it."""

    @property
    def qmin(self) -> int:
        return -(1 << (self.bits - 1)) + self.narrow if self.signed else 0

    @property
    def qmax(self) -> int:
        return (1 << (self.bits - self.signed)) - 1

    @property
    def storage(self) -> np.dtype:
        """The smallest NumPy type that holds the codes."""
        return np.dtype(f"{'' if self.signed else 'u'}int{8 if self.bits <= 8 else 16}")

    def __str__(self) -> str:
        return f"{'S' if self.signed else 'U'}{self.bits}"


@dataclass(frozen=True)
class Grid:
    """The values that a quantized tensor can take: scale · (code − zero_point). `scale` is exact in FP32."""

    dtype: IntType
    scale: float = 1.0
    zero_point: int = 0

    def quantize(self, values: np.ndarray) -> np.ndarray:
        """As QuantizeLinear: divide in FP32, ties to even, saturate."""
        with np.errstate(over="ignore"):
            codes = np.rint(np.asarray(values, np.float32) / np.float32(self.scale)) + self.zero_point
        return np.clip(codes, self.dtype.qmin, self.dtype.qmax).astype(self.dtype.storage)

    def dequantize(self, codes: np.ndarray) -> np.ndarray:
        return (codes.astype(np.float32) - self.zero_point) * np.float32(self.scale)


@dataclass(frozen=True)
class LayerWeights:
    """One node's own integer weights and corrected bias, even if the model shared the originals."""

    dtype: IntType
    codes: np.ndarray
    """In the shape of the node's weight."""
    scale: np.ndarray
    """FP32, one for each slice along `axis`, or a single one for the whole tensor."""
    zero_point: np.ndarray
    axis: int
    """The output channels' axis: 1 for ConvTranspose, whose groups share their scales; else 0."""
    bias: np.ndarray
    """FP32, one for each output channel."""
    integer_bias: bool
    """Whether the bias is stored as `bias_codes`. They then fit in 32 bits and give `bias` back."""

    def dequantize(self) -> np.ndarray:
        along_axis = [-1 if axis == self.axis else 1 for axis in range(self.codes.ndim)]
        centred = self.codes.astype(np.float32) - self.zero_point.reshape(along_axis).astype(np.float32)
        return centred * self.scale.reshape(along_axis)

    def bias_scale(self, input_scale: float) -> np.ndarray:
        """What one unit of each output channel's accumulator is worth."""
        return np.resize(self.scale, self.bias.shape) * np.float32(input_scale)

    def bias_codes(self, input_scale: float) -> np.ndarray:
        return np.rint(self.bias.astype(np.float64) / self.bias_scale(input_scale)).astype(np.int64)


class Edge(NamedTuple):
    node: str
    input: int


@dataclass(frozen=True)
class Datapath:
    """The hardware's limits on scales and biases. The plan carries them for any code that changes those."""

    grid_mantissa: int = FP32_MANTISSA
    """The mantissa bits, after the leading one, of an activation's scale; 0 allows only powers of two."""
    accumulator_mantissa: int = FP32_MANTISSA
    """The same for the product of a layer's input scale and weight scale."""
    per_tensor_ops: tuple[str, ...] = ()
    """The layers whose output channels must share one scale."""
    integer_bias: bool = True
    """Whether the bias is an integer, added in the accumulator at the accumulator's scale."""

    @property
    def snaps(self) -> bool:
        """Whether the hardware has only certain scales, to which ours must be rounded."""
        return min(self.grid_mantissa, self.accumulator_mantissa) < FP32_MANTISSA


@dataclass
class QuantPlan:
    groups: dict[str, Grid] = field(default_factory=dict)
    """The grid of each sharing group: tensors that use one scale and zero point. Named after the first."""
    tensors: dict[str, str] = field(default_factory=dict)
    """The group to whose grid each model input or node output is rounded."""
    edges: dict[Edge, str] = field(default_factory=dict)
    """The group to whose grid a node's input is rounded. It may be a constant, such as an addend."""
    weights: dict[str, LayerWeights] = field(default_factory=dict)
    """By node name. A layer that is not listed keeps its float weights."""
    half_tensors: set[str] = field(default_factory=set)
    """The model inputs and node outputs that are written in FP16."""
    half_edges: set[Edge] = field(default_factory=set)
    """The constants that are read in FP16, a float layer's weight and bias among them."""
    datapath: Datapath = Datapath()

    def tensor_grid(self, tensor: str) -> Grid | None:
        return self.groups[self.tensors[tensor]] if tensor in self.tensors else None

    def edge_grid(self, edge: Edge) -> Grid | None:
        return self.groups[self.edges[edge]] if edge in self.edges else None

    def has_only_a_range(self, tensor: str) -> bool:
        """Whether it has a group, for a vendor's compiler to read, although the chip does not round it."""
        return tensor in self.groups and tensor not in self.tensors

    def requantizes(self, edge: Edge, tensor: str) -> bool:
        """Whether `edge` rounds `tensor` itself: it is a constant, is float, or is on another group."""
        return edge in self.edges and self.edges[edge] != self.tensors.get(tensor)
