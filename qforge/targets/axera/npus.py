"""The size and speed of Axera's NPUs. Little of it is published, so each figure says if it is assumed."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from qforge.lowering.hardware import CostConstants, Hardware

MIB = 1 << 20
CONSTANTS_FILE = Path(__file__).with_name("cost_constants.json")
"""Written by scripts/fit_cost_model.py."""
_FITTED = {chip: CostConstants(**each) for chip, each in json.loads(CONSTANTS_FILE.read_bytes()).items()}
_ALL_FIGURES = frozenset({"memory_bytes", "bandwidth", "mac_rate", "vector_rate"})


@dataclass(frozen=True)
class Npu:
    modes: dict[str, float]
    """The cores that each `npu_mode` uses. Half a core is shared in time, and has half the memory."""
    memory_bytes: int
    bandwidth: float
    mac_rate: float
    vector_rate: float
    basis: str
    """Where the figures come from."""
    assumed: frozenset[str] = _ALL_FIGURES
    constants: CostConstants = field(default_factory=CostConstants)

    def hardware(self, chip: str, mode: str) -> Hardware:
        cores = self.modes[mode]
        share = min(cores, 1)
        return Hardware(
            f"{chip} {mode}",
            cores=max(1, int(cores)),
            memory_bytes=int(self.memory_bytes * share),
            bandwidth=self.bandwidth,
            mac_rate=self.mac_rate * share,
            vector_rate=self.vector_rate * share,
            constants=self.constants,
        )

    def lent(self, basis: str, modes: dict[str, float] | None = None) -> "Npu":
        """As a stand-in for a chip whose figures are not known."""
        return replace(self, modes=modes or self.modes, basis=basis, assumed=_ALL_FIGURES)


_AX650 = Npu(
    {"NPU1": 1, "NPU2": 2, "NPU3": 3},
    memory_bytes=11 * MIB,
    bandwidth=20e9,
    mac_rate=1.8e12,
    vector_rate=64e9,
    basis="Rated 10.8 TOPS over three cores. The memory is as users report it.",
    assumed=frozenset({"bandwidth", "vector_rate"}),
    constants=_FITTED["AX650"],
)
_AX620E = Npu(
    {"NPU1": 0.5, "NPU2": 1},
    memory_bytes=3 * MIB,
    bandwidth=6e9,
    mac_rate=1.6e12,
    vector_rate=64e9,
    basis="The AX630C, rated 3.2 TOPS. The AX620Q is rated 2.4, and is slower than this.",
    assumed=_ALL_FIGURES - {"mac_rate"},
    constants=_FITTED["AX620E"],
)
_M57 = replace(_AX650.lent("One core of the AX650 stands in.", {"NPU1": 1}), constants=_FITTED["AX637"])
_AX615 = replace(
    _AX620E.lent("The AX630C at half its rates stands in."),
    bandwidth=3e9,
    mac_rate=0.8e12,
    vector_rate=32e9,
    constants=_FITTED["AX615"],
)

NPUS = {
    "AX650": _AX650,
    "M76H": _AX650.lent("The AX650, of the same generation, stands in."),
    "AX620E": _AX620E,
    "M57": _M57,
    "AX637": _M57,
    "AX615": _AX615,
    "AX620L": _AX615,
    "AX8860": _AX650.lent("Cores of the AX650 stand in.", {"NPU1": 1, "NPU2": 2, "NPU4": 4}),
}
