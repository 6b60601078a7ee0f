"""How long each instruction takes, when nothing holds it up.

It takes the longer of its arithmetic and its DDR traffic, plus a fixed time to start. Channels are rounded up
to whole blocks, a 16-bit operand doubles the MACs, and 4-bit weights save traffic but no MAC time. Vector
work is counted in the bytes of the instruction's narrowest operand.

The fitted `CostConstants` also make up for wrong nominal rates, and for the ways in which a vendor's compiler
schedules better. So an efficiency can exceed 1, and none is a measurement of the hardware.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qforge.lowering.hardware import Hardware
from qforge.runtime.instructions import Instruction, Memory


@dataclass(frozen=True)
class Workload:
    """What each instruction asks of the chip. It does not depend on the constants, so it is found once.

    Arithmetic is counted in 8-bit operations, and includes what the engine wastes on padding.
    """

    dense_macs: np.ndarray
    dense_results: np.ndarray
    depthwise_macs: np.ndarray
    vector_elements: np.ndarray
    weight_bytes: np.ndarray
    activation_bytes: np.ndarray
    """The activations' bytes to and from DDR."""
    bandwidth_limit: np.ndarray


def workload_of(instructions: Sequence[Instruction], hardware: Hardware) -> Workload:
    rows = [
        (
            *_matrix_work(each, hardware.channel_block),
            _vector_work(each),
            *_traffic(each),
            each.bandwidth_limit or math.inf,
        )
        for each in instructions
    ]
    return Workload(*np.array(rows, np.float64).reshape(-1, 7).T.copy())


def durations(workload: Workload, hardware: Hardware) -> np.ndarray:
    """In seconds."""
    fitted = hardware.constants
    macs = (workload.dense_macs + workload.dense_results * fitted.result_macs) / fitted.matrix_efficiency
    macs += workload.depthwise_macs / fitted.depthwise_efficiency
    computing = macs / hardware.mac_rate
    computing += workload.vector_elements / (hardware.vector_rate * fitted.vector_efficiency)
    moved = workload.weight_bytes + workload.activation_bytes * fitted.activation_traffic
    moving = np.maximum(
        moved / (hardware.bandwidth * fitted.bandwidth_efficiency),
        (workload.weight_bytes + workload.activation_bytes) / workload.bandwidth_limit,
    )
    return np.maximum(computing, moving) + fitted.instruction_us * 1e-6


def macs_of(instruction: Instruction) -> int:
    """The multiply-accumulates that the result needs, whatever the engine wastes."""
    if instruction.kind == "conv":
        return instruction.write.size * math.prod(instruction.reads[2].shape[1:])
    return instruction.write.size * instruction.reads[2].shape[-1] if instruction.kind == "matmul" else 0


def _matrix_work(instruction: Instruction, block: int) -> tuple[float, float, float]:
    """Dense MACs, dense results and depthwise MACs."""
    if instruction.kind not in ("conv", "matmul"):
        return 0, 0, 0

    def padding(count: int) -> float:
        return math.ceil(count / block) * block / count if count else 1

    x, _, weight, _ = instruction.reads
    passes = x.dtype.itemsize * weight.dtype.itemsize
    macs, result = macs_of(instruction) * passes, instruction.write
    if instruction.kind == "matmul":
        return macs * padding(result.shape[-1]) * padding(weight.shape[-1]), result.size * passes, 0
    channels, groups = result.shape[1], instruction.attributes.get("groups", 1)
    if groups > 1 and weight.shape[1] == 1:
        return 0, 0, macs * padding(channels)
    # A row of the kernel is read at once, so a first layer's three channels need not each fill a block.
    row = weight.shape[1] * math.prod(weight.shape[2:][-1:])
    return macs * padding(channels // groups) * padding(row), result.size * passes, 0


def _vector_work(instruction: Instruction) -> float:
    if instruction.unit != "vector":  # the matrix engine requantizes as its results come out
        return 0
    result = instruction.write
    elements = instruction.reads[0].size if instruction.kind in ("reduce", "rank") else result.size
    # The narrowest operand sets the width: widening or narrowing codes is part of reading or writing them.
    operands = [each for each in (*instruction.reads, result) if each.size >= elements]
    if instruction.kind == "lookup":
        operands = [instruction.reads[0], result]
    width = min(each.dtype.itemsize for each in operands)
    if instruction.kind == "pool":  # one axis at a time, two elements a step
        return elements * width * max(1, sum(instruction.attributes["kernel"]) / 2)
    return elements * width


def _traffic(instruction: Instruction) -> tuple[int, int]:
    """Bytes of weights, and of activations."""
    if instruction.ddr_bytes and any(each.memory is Memory.WEIGHTS for each in instruction.reads):
        return instruction.ddr_bytes, 0
    return 0, instruction.ddr_bytes
