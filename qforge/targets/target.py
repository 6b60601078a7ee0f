"""What the pipeline asks of a chip. The defaults describe one without limits."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from qforge.config.schema import BuildConfig
from qforge.core import events
from qforge.core.graph import Sample, has_weights, move_to_cpu, name_of, npu_nodes
from qforge.core.limits import Limit
from qforge.core.next_step import NextStep
from qforge.core.plan import QuantPlan
from qforge.core.rewriting import Rewrite
from qforge.core.scheme import Scheme
from qforge.core.walking import behind_layers
from qforge.lowering.hardware import NOMINAL, Hardware
from qforge.targets.limits import describe, offenders
from qforge.targets.rewrites import rewrite


@dataclass(frozen=True)
class Handoff:
    """All that a vendor's compiler may need of a finished build."""

    config: BuildConfig
    float_model: ir.Model
    """The canonical graph that `plan` describes."""
    plan: QuantPlan
    qdq_model: ir.Model
    samples: Sequence[Sample]
    """A few calibration samples."""


class CompiledLayer(NamedTuple):
    """A row of a vendor's compiler's own table."""

    name: str
    op: str
    unit: str
    """`NPU` or `CPU`."""
    dtype: str = ""


@dataclass(frozen=True)
class ToolRun:
    """What a vendor's tool made of a hand-off."""

    tool: str
    """Its name and version."""
    steps: Sequence[NextStep] = ()
    layers: Sequence[CompiledLayer] = ()
    simulated: Sequence[Sample] = ()
    """For the first of the hand-off's samples, its simulator's real values by our tensors' names."""


class Target:
    """A scheme, a list of limits and an NPU to schedule for. Subclass it to write a vendor's files.

    Without `hardware`, its models never go through our lowering.
    """

    needs_program = False
    """Whether an op that our lowering lacks stops the build, and does not merely cost it the .qfx."""
    handoff_files: Sequence[str] = ()
    """What it always writes into its folder. A clash with the user's files is found before the work."""
    rewrites: Mapping[str, Rewrite] = {}
    """By op type, its own exact forms of a node that breaks a limit. They come before the shared ones."""

    def __init__(
        self, scheme: Scheme, limits: Sequence[Limit] = (), hardware: Hardware | None = NOMINAL
    ) -> None:
        self.scheme, self.limits, self.hardware = scheme, limits, hardware

    def adapt(self, model: ir.Model) -> ir.Model:
        """A canonical model that computes the same within the limits, as far as that can be done.

        It warns of each doubtful limit that is still broken. `model` is not changed.
        """
        if offenders(model.graph, self.limits):
            model = model.clone()
            rewrite(model, self.limits, self.rewrites)
            self._move_tails_to_cpu(model.graph)
        doubtful = [limit for limit in self.limits if not limit.fatal]
        for limit, nodes in offenders(model.graph, doubtful).items():
            events.warn(f"{self.scheme.name} may not run {describe(nodes)}: {limit}.")
        return model

    def unsupported(self, model: ir.Model) -> dict[str, str]:
        """The reason, by node name, for each node of an adapted model that the chip cannot run."""
        return {name_of(node): reason for node, reason in self._failures(model.graph).items()}

    def write_handoff(self, build: Handoff, folder: Path) -> Sequence[NextStep] | None:
        """Writes what the vendor's compiler reads into a subfolder of `folder`. May say what to do next."""
        return None

    def run_tool(self, build: Handoff, folder: Path) -> ToolRun | None:
        """Compiles and simulates what `write_handoff` wrote. None if the vendor's tool is not installed."""
        return None

    @staticmethod
    def compiled_models(folder: Path) -> Iterable[Path]:
        """What the vendor's tool has made of the hand-off in `folder`, if the user ran it."""
        return ()

    def _failures(self, graph: ir.Graph) -> dict[ir.Node, str]:
        return {
            node: f"on {self.scheme.name}, {'; '.join(broken)}"
            for node in npu_nodes(graph)
            if (broken := [str(limit) for limit in self.limits if limit.fatal and limit.broken_by(node)])
        }

    def _move_tails_to_cpu(self, graph: ir.Graph) -> None:
        """A tail comes after a layer with weights and leads to none: the real work stays on the NPU."""
        failures, movable = self._failures(graph), set(behind_layers(graph, has_weights))
        if tails := [node for node in failures if node in movable]:
            move_to_cpu(graph, tails)
            reasons = "; ".join(dict.fromkeys(failures[node] for node in tails))
            events.note(f"{describe(tails)} and all that follows will run in float on the CPU: {reasons}.")
