"""How long each instruction takes, when nothing holds it up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qforge.lowering.hardware import Hardware
from qforge.runtime.instructions import Instruction


@dataclass(frozen=True)
class Workload:
    """What each instruction asks of the chip. It does not depend on the constants, so it is found once."""

    dense_macs: np.ndarray
    depthwise_macs: np.ndarray
    vector_elements: np.ndarray
    ddr_bytes: np.ndarray
    bandwidth_limit: np.ndarray


def workload_of(instructions: Sequence[Instruction], hardware: Hardware) -> Workload:
    rows = [
        (*_arithmetic(each, hardware), each.ddr_bytes, each.bandwidth_limit or math.inf)
        for each in instructions
    ]
    return Workload(*np.array(rows, np.float64).reshape(-1, 5).T)


def durations(workload: Workload, hardware: Hardware) -> np.ndarray:
    """In seconds."""
    fitted = hardware.constants
    macs = (
        workload.dense_macs / fitted.matrix_efficiency + workload.depthwise_macs / fitted.depthwise_efficiency
    )
    computing = macs / hardware.mac_rate
    computing += workload.vector_elements / (hardware.vector_rate * fitted.vector_efficiency)
    bandwidth = np.minimum(hardware.bandwidth * fitted.bandwidth_efficiency, workload.bandwidth_limit)
    return np.maximum(computing, workload.ddr_bytes / bandwidth) + fitted.instruction_us * 1e-6


def macs_of(instruction: Instruction) -> int:
    """The multiply-accumulates that the result needs, whatever the engine wastes."""
    if instruction.kind == "conv":
        return instruction.write.size * math.prod(instruction.reads[2].shape[1:])
    return instruction.write.size * instruction.reads[2].shape[-1] if instruction.kind == "matmul" else 0


def _arithmetic(instruction: Instruction, hardware: Hardware) -> tuple[float, float, float]:
    """Dense MACs, depthwise MACs and vector elements."""
    kind, result = instruction.kind, instruction.write
    if kind in ("conv", "matmul"):
        x, _, weight, _ = instruction.reads
        channels = result.shape[1 if kind == "conv" else -1]
        filled = channels / (math.ceil(channels / hardware.channel_block) * hardware.channel_block)
        macs = macs_of(instruction) * x.dtype.itemsize * weight.dtype.itemsize / filled
        return (
            (0, macs, 0)
            if instruction.attributes.get("groups", 1) > 1 and weight.shape[1] == 1
            else (macs, 0, 0)
        )
    if instruction.unit != "vector":  # the matrix engine requantizes as its results come out
        return 0, 0, 0
    if kind == "pool":
        return 0, 0, result.size * math.prod(instruction.attributes["kernel"])
    return 0, 0, instruction.reads[0].size if kind in ("reduce", "rank") else result.size
