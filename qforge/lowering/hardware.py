"""What the scheduler and the cost model know of an NPU. A target fills it in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CostConstants:
    """The numbers that are fitted to a chip's timings: at most eight. They never change a schedule."""

    matrix_efficiency: float = 1.0
    """The share of `Hardware.mac_rate` that a dense, aligned layer reaches."""
    result_macs: float = 0.0
    """The cost of finishing each result, in MACs. Short sums use the engine less well than long ones."""
    depthwise_efficiency: float = 0.1
    """The share of `Hardware.mac_rate` for a convolution with one input channel in each group."""
    vector_efficiency: float = 1.0
    bandwidth_efficiency: float = 1.0
    activation_traffic: float = 1.0
    """Scales the activation bytes that our schedule moves: a vendor's compiler spills other tensors."""
    instruction_us: float = 0.5
    """The time to start one transfer, matrix or vector instruction."""
    call_us: float = 0.0
    """The time to start and finish a whole run."""


@dataclass(frozen=True)
class Hardware:
    """An NPU. Each core has a matrix and a vector engine; all share the on-chip memory and the DDR bus."""

    name: str
    cores: int
    memory_bytes: int
    """The size of the on-chip memory."""
    bandwidth: float
    """To and from DDR, in bytes a second."""
    mac_rate: float
    """8-bit multiply-accumulates a second, for one core."""
    vector_rate: float
    """Elements a second, for one core."""
    channel_block: int = 16
    """The matrix engine works on this many channels at once, whether or not they are all there."""
    constants: CostConstants = CostConstants()


NOMINAL = Hardware(
    "a nominal NPU", cores=1, memory_bytes=4 << 20, bandwidth=8e9, mac_rate=1e12, vector_rate=64e9
)
"""No real chip. Its latencies serve only to compare one build with another."""
