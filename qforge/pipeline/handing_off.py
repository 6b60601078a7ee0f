"""The stage that writes a vendor's files, runs its tool, and checks the result in its simulator."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qforge.core.errors import CheckFailed
from qforge.core.next_step import NextStep
from qforge.targets.simulator_check import check_simulator, why_it_strays
from qforge.targets.target import Handoff, Target
from qforge.targets.vendor_tool import ToolFailed


@dataclass
class HandedOff:
    steps: list[NextStep] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    tool_failure: str = ""

    def raise_any_failure(self, folder: Path) -> None:
        """Comes last in a build: a failure here must not cost the files that took long to make."""
        if self.tool_failure:
            raise ToolFailed(f"{self.tool_failure}\nThe build's other files are in {folder}.")
        if (check := self.metrics.get("simulator")) and not check["passed"]:
            raise CheckFailed(f"{why_it_strays(check)}. The files are in {folder}, but do not deploy them.")


def hand_off(target: Target, build: Handoff, stage: Path) -> HandedOff:
    result = HandedOff()
    try:
        result.steps += target.write_handoff(build, stage) or ()
        run = target.run_tool(build, stage)
    except ToolFailed as failure:
        result.tool_failure = str(failure)
        result.steps.insert(0, NextStep(f"There is no file for the board. {str(failure).splitlines()[0]}"))
        return result
    if run:
        result.steps[:0] = run.steps
        if run.layers:
            result.metrics["compiled_layers"] = [layer._asdict() for layer in run.layers]
        if run.simulated:
            result.metrics["simulator"] = check_simulator(build, run)
    return result
